"""Downloads from a mock of the hub on the loopback interface, and their reuse offline."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.interop.hub.importer import convert_repository
from leafsolve.interop.hub.repository import Repository
from tests.interop.hub.checkpoints import update_json, write_bert

NAME = "example/bert"
COMMIT = "a" * 40
FILE_NAMES = ("config.json", "model.safetensors", "vocab.txt")


class HubHandler(BaseHTTPRequestHandler):
    """Serves the directory "model"."""

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": path.name, "size": 3_000_000} for path in Path("model").iterdir()]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = Path("model", self.path.rpartition("/")[2]).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def requested_paths(monkeypatch):
    write_bert()
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requested_paths = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        yield server.requested_paths
        server.shutdown()


def download_model(revision=None):
    """Return the notices of a conversion."""
    messages = []
    repository = Repository(NAME, revision, log=messages.append)
    assert convert_repository(repository).model.graph.output_shape[1] == 2
    assert repository.revision == COMMIT
    return messages


def test_download_is_announced_once_and_reused_offline(requested_paths, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)  # overflows a connect
    assert download_model() == [f"Downloading model.safetensors (3 MB) of {NAME} from the Hugging Face hub"]
    assert download_model() == []
    requested_paths.clear()
    assert download_model(COMMIT) == requested_paths == []

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree("cache")
    assert download_model() == download_model("main") == download_model(COMMIT) == requested_paths == []


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_download_of_another_program_is_reused_offline(requested_paths, monkeypatch, revision):
    for file_name in FILE_NAMES:
        huggingface_hub.hf_hub_download(NAME, file_name, revision=revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert download_model() == []
    with pytest.raises(InputError, match="the hub cannot be reached"):
        download_model("other-branch")


def test_embedding_model_with_unknown_pooling_is_rejected_offline(requested_paths, monkeypatch):
    shutil.rmtree("model")
    write_bert("BertModel")
    for file_name in FILE_NAMES:
        huggingface_hub.hf_hub_download(NAME, file_name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"modules\.json \(is not cached"):
        convert_repository(Repository(NAME))
    assert convert_repository(Repository(NAME, ignore=["modules.json"])).model.graph.output_name == "embedding"


def test_settings_are_rejected_before_the_weights_are_downloaded(requested_paths):
    update_json("model/config.json", new_key=1)
    update_json("model/adapter_config.json", r=8)
    with pytest.raises(InputError, match=r"config.json:new_key.*\n  adapter_config.json"):
        leafsolve.import_hub(NAME, "out")
    assert not any("safetensors" in path for path in requested_paths)
