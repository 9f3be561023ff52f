"""Named datasets, downloaded from a loopback server."""

import gzip
import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from leafsolve import InputError
from leafsolve.data.arrays.named import IDX_FILES, NAMED_DATASETS, read_named_dataset

PIXELS = np.random.default_rng(0).integers(256, size=(6, 3072), dtype=np.uint8)


@pytest.fixture
def publish_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def publish_files(name, files):
        for file, content in files.items():
            Path(file).write_bytes(content)
        md5 = {file: hashlib.md5(content).hexdigest() for file, content in files.items()}
        local = replace(
            NAMED_DATASETS[name], url=f"http://127.0.0.1:{server.server_port}/", md5=md5, system_directory=None
        )
        monkeypatch.setitem(NAMED_DATASETS, name, local)

    yield publish_files
    server.shutdown()
    server.server_close()


def make_idx_files():
    def encode_idx(array):
        return gzip.compress(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())

    images, labels = PIXELS[:, :784].reshape(6, 28, 28), np.arange(6, dtype=np.uint8)
    return dict(zip(IDX_FILES, map(encode_idx, (images[:4], labels[:4], images[4:], labels[4:])), strict=True))


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_idx_files_are_downloaded_once(publish_dataset, name):
    publish_dataset(name, make_idx_files())
    read_named_dataset(name)
    for file in IDX_FILES:
        Path(file).unlink()
    train, test = read_named_dataset(name)
    assert np.array_equal(train.arrays["data"], PIXELS[:4, :784].reshape(4, 1, 28, 28))
    assert test.arrays["label"].tolist() == [4, 5]


def test_download_with_wrong_checksum_is_rejected_and_not_cached(publish_dataset):
    publish_dataset("mnist", make_idx_files())
    Path(IDX_FILES[0]).write_bytes(b"something else")
    with pytest.raises(InputError, match=r"(?i)could not download.*md5"):
        read_named_dataset("mnist")
    assert not list(Path("cache/mnist").iterdir())


def test_cifar_records_are_parsed_in_order(publish_dataset):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for i, name in reversed(list(enumerate([*(f"data_batch_{k}" for k in range(1, 6)), "test_batch"]))):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO(bytes([i]) + PIXELS[i].tobytes()))
    publish_dataset("cifar10", {"cifar-10-binary.tar.gz": content.getvalue()})
    train, test = read_named_dataset("cifar10")
    assert train.arrays["label"].tolist() == [0, 1, 2, 3, 4]
    assert np.array_equal(test.arrays["data"], PIXELS[5].reshape(1, 3, 32, 32))


def test_bundled_digits_match_scikit_learn():
    (train, test), source = read_named_dataset("digits"), load_digits()
    assert (len(train), len(test)) == (1438, 359)
    assert np.array_equal(test.arrays["data"][:, 0], source.images[4::5])
    assert np.array_equal(train.arrays["label"], np.delete(source.target, slice(4, None, 5)))
