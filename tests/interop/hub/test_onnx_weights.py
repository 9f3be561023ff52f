"""ONNX files with a tokenizer beside them, against the tokenizers library and ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import leafsolve
from leafsolve import InputError
from tests.helpers import load_reference_model
from tests.layers.graph.helpers import make_model

VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "a", "great", "film"]
TEXTS = ["a great film", "", " great  plot "]
PAIRS = [("a film", "great"), ("film", "a great a")]


def write_repository(file_name="onnx/model.onnx", is_classifier=False, **config):
    """Write a graph in which each input, and the ID of the padding, affects the output. Return the tokenizer."""
    nodes = [
        helper.make_node("Add", ["input_ids", "token_type_ids"], ["typed"]),
        helper.make_node("Add", ["typed", "attention_mask"], ["indices"]),
        helper.make_node("Gather", ["table", "indices"], ["embedded"]),
        helper.make_node("ReduceMax", ["embedded"], ["pooled"], axes=[1], keepdims=0),
    ]
    inputs = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.zeros((1, 1), np.int64))
    table = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
    model = make_model(nodes, inputs, ["pooled" if is_classifier else "embedded"], batch_size="batch", table=table)
    for graph_input in model.graph.input:
        graph_input.type.tensor_type.shape.dim[1].dim_param = "length"
    Path("model/onnx").mkdir(parents=True)
    onnx.save(model, f"model/{file_name}")
    if config:
        Path("model/config.json").write_text(json.dumps(config))

    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_padding(pad_id=1)
    tokenizer.save("model/tokenizer.json")
    return tokenizer


def run_reference(tokenizer, texts, file_name="onnx/model.onnx"):
    encodings = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    arrays = {name: np.array([getattr(each, field) for each in encodings]) for name, field in fields.items()}
    return arrays, onnxruntime.InferenceSession(f"model/{file_name}").run(None, arrays)[0]


@pytest.mark.parametrize("file_name", ["model.onnx", "onnx/model.onnx"])
def test_file_takes_texts_pairs_and_arrays(file_name):
    tokenizer = write_repository(file_name)
    model = load_reference_model(leafsolve.import_onnx(f"model/{file_name}", "imported"))
    for texts in (TEXTS, PAIRS):
        arrays, expected = run_reference(tokenizer, texts, file_name)
        np.savez("arrays.npz", **arrays)
        for data in (texts, arrays, "arrays.npz"):
            np.testing.assert_allclose(model.predict(data), expected)


def test_hub_classifier_has_its_classes_and_its_length():
    labels = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "bad", 1: "good"}}
    tokenizer = write_repository(is_classifier=True, model_type="bert", max_position_embeddings=4, **labels)
    tokenizer.enable_truncation(4)
    model = load_reference_model(leafsolve.import_hub("model", "imported"))
    np.testing.assert_allclose(model.predict({"text": TEXTS}), run_reference(tokenizer, TEXTS)[1])
    assert model.classes == ["bad", "good"]

    model.export("exported.onnx")
    restored = load_reference_model(leafsolve.import_onnx("exported.onnx", "restored"))
    np.testing.assert_allclose(restored.predict(TEXTS), model.predict(TEXTS))


def test_hub_rejects_a_side_file_that_the_graph_lacks():
    write_repository(model_type="bert")
    Path("model/modules.json").write_text("[]")
    with pytest.raises(InputError, match=r"modules\.json"):
        leafsolve.import_hub("model", "imported")


def test_file_with_an_unsupported_tokenizer_takes_only_arrays(capsys):
    write_repository()
    Path("model/tokenizer_config.json").write_text('{"reverse_words": true}')
    model = load_reference_model(leafsolve.import_onnx("model/onnx/model.onnx", "imported"))
    assert "reverse_words" in capsys.readouterr().err
    with pytest.raises(InputError, match="the model takes arrays"):
        model.predict(TEXTS)
