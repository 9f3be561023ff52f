"""Text columns: tokenization, padding and length bucketing."""

import json
import subprocess
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import leafsolve
from leafsolve import InputError
from leafsolve.config.document import to_yaml
from leafsolve.net import bucketing
from leafsolve.net.inference import Inference
from leafsolve.ops import ReferenceBackend
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import COMMAND, assert_close, assert_same_bits, mark_thorough_except, run_cli
from tests.training.test_mpi import MPIEXEC

NEUTRAL_WORDS = ["the", "a", "film,", "plot", "was", "quite", "café", '"so"', "and\nthen", "it's"]
EMBEDDING = {"type": "Embedding", "num_embeddings": 120, "num_output": 8}
MEAN = {"type": "Pooling", "pool": "average", "global_pooling": True}
BODIES = {
    "bag": [MEAN],
    "encoder": [{"type": "PositionEmbedding"}, {"type": "Transformer", "num_heads": 2}, MEAN],
    "lstm": [{"type": "LSTM", "num_output": 5, "bidirectional": True, "output": "last"}],
}


def make_reviews(row_count=200, max_word_count=60):
    rng = np.random.default_rng(0)
    sentiments, word_counts = rng.choice(["Great", "awful"], row_count), rng.integers(6, 12, row_count)
    word_counts[::17] = max_word_count
    texts = [
        " ".join(rng.permutation([sentiment, *rng.choice(NEUTRAL_WORDS, n)]))
        for sentiment, n in zip(sentiments, word_counts, strict=True)
    ]
    return pd.DataFrame({"review": texts, "liked": np.where(sentiments == "Great", "yes", "no")})


def write_text_config(body, **data):
    make_reviews().to_csv("t.csv", index=False)
    return {
        "data": {"train": "t.csv", "target": "liked", "batch_size": 6} | data,
        "net": [EMBEDDING, *BODIES[body], {"type": "Linear", "num_output": 2}, {"type": "SoftmaxCrossEntropy"}],
        "solver": {"type": "Momentum", "base_lr": 0.02},
        "train": {"max_iter": 12},
    }


def test_init_train_and_predict_on_every_form_of_text():
    make_reviews().assign(id=range(200)).to_csv("t.csv", index=False)
    run_cli("init", "t.csv", "--target", "liked")
    assert leafsolve.train("config.yaml", "run").metrics[-1]["accuracy"] == 1
    model, texts = leafsolve.load("run"), ["GREAT plot", "it was awful 😀", ""]
    Path("new.txt").write_text("\n".join(texts[:2]), encoding="utf-8")
    for source in (texts, pd.Series(texts), {"review": texts}, pd.DataFrame({"Review": texts}), "new.txt"):
        assert model.classify(source)[:2].tolist() == ["yes", "no"]
    assert len(model.predict(texts)) == 3


def test_text_is_combined_with_other_columns():
    frame = make_reviews(400)
    frame["stars"] = np.random.default_rng(1).normal(size=400)
    frame["y"] = frame["stars"] + 2 * (frame.pop("liked") == "yes")
    frame.to_csv("t.csv", index=False)
    write_initial_config(Path("c.yaml"), Path("t.csv"))
    run = leafsolve.train("c.yaml")
    assert run.metrics[-1]["r2"] > 0.9
    run.model.export("m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    ids = Tokenizer.from_str(session.get_modelmeta().custom_metadata_map["tokenizer"]).encode(frame["review"][1]).ids
    padded = np.pad([ids], ((0, 0), (0, run.model.preprocessing.inputs.text.length - len(ids))))
    inputs = {"stars": np.float32(frame["stars"][1:2]), "text": padded, "text.length": np.array([len(ids)])}
    np.testing.assert_allclose(session.run(None, inputs)[0], run.model.predict(frame[1:2]), atol=1e-5)


def test_tokenizer_is_fitted_to_training_rows_only():
    config, frame = write_text_config("bag"), make_reviews()
    frame.loc[Job(config).data.val.indices, "review"] += " zzz zzz"
    frame.to_csv("t.csv", index=False)
    assert "z" not in json.loads(Job(config).data.preprocessing.inputs.text.tokenizer)["model"]["vocab"]


@pytest.mark.parametrize("body", mark_thorough_except(BODIES, "encoder"))
def test_length_bucketing_does_not_change_results(body, monkeypatch):
    config = write_text_config(body)
    padding = bucketing.find_length_buckets(Job(config).graph)
    assert len(set(padding.get_bucket_lengths(Job(config).data.train, np.arange(180)))) >= 3
    bucketed = leafsolve.train(config).model
    outputs = bucketed.predict(make_reviews())
    np.testing.assert_allclose(bucketed.predict(make_reviews()[3:4]), outputs[3:4], atol=1e-5)
    monkeypatch.setattr(bucketing, "MIN_BUCKET_LENGTH", 10**6)
    reference = leafsolve.train(config).model
    assert_close(bucketed.weights(), reference.weights(), 1e-4)
    np.testing.assert_allclose(reference.predict(make_reviews()), outputs, atol=1e-4)


def test_net_that_reads_padding_is_not_bucketed():
    config = write_text_config("bag")
    config["net"].insert(1, {"type": "Convolution", "num_output": 4, "kernel_size": 3, "pad": 1})
    assert bucketing.find_length_buckets(Job(config).graph) is None


@pytest.mark.parametrize(
    ("reads_padding", "is_per_position", "is_truncated"),
    [(False, False, True), (False, True, False), (True, False, False)],
)
def test_prediction_is_truncated_only_if_that_is_exact(reads_padding, is_per_position, is_truncated):
    config = write_text_config("bag")
    if reads_padding:
        config["net"][1] = {"type": "LSTM", "num_output": 2}  # the Linear after it flattens all positions
    job = Job(config)
    graph, backend = job.graph, ReferenceBackend()
    output_name = next(iter(graph.nodes)) if is_per_position else graph.output_name
    buckets = bucketing.find_candidate_buckets(graph)
    index = buckets.get_bucket_lengths(job.data.train, np.arange(20)).argmin()
    with (
        patch.object(graph, "emit_pass", wraps=graph.emit_pass) as emit_pass,
        patch.object(backend, "compile", wraps=backend.compile) as compile_ops,
    ):
        outputs = Inference(graph, backend).predict(job.data.train.select_range(range(index, index + 1)), [output_name])
    assert [call.kwargs["is_truncated"] for call in emit_pass.mock_calls] == ([True] if is_truncated else [True, False])
    assert compile_ops.call_count == 1
    assert outputs[output_name].shape == (1, *graph.layer_output_shapes[output_name][1:])


@pytest.mark.thorough
def test_text_resumes_exactly_and_matches_over_mpi():
    Path("c.yaml").write_text(to_yaml(write_text_config("lstm", length=24)))
    reference = leafsolve.train("c.yaml").model.weights()
    leafsolve.train("c.yaml", "parts", overrides=["train.max_iter=5"])
    assert_same_bits(leafsolve.train("c.yaml", "parts", resume=True).model.weights(), reference)
    subprocess.run(
        [MPIEXEC, "-n", "2", *COMMAND, "train", "c.yaml", "--out", "mpi"], stdin=subprocess.DEVNULL, check=True
    )
    assert_close(load_file("mpi/model.safetensors"), reference, 1e-3)


def test_truncation_warning_names_the_row(capsys):
    model = leafsolve.train(write_text_config("bag", length=8)).model
    capsys.readouterr()
    model.predict(["fine", "the " * 30])
    assert "first 8 tokens of a text, which truncates 1 text: row 2 has 30" in " ".join(capsys.readouterr().err.split())


def test_embedding_smaller_than_vocabulary_is_rejected():
    with pytest.raises(InputError, match=r"layer embedding1: the tokenizer has \d+ tokens, but this layer only 9"):
        Job(write_text_config("bag"), ["net.0.num_embeddings=9"])
