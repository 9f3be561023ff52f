"""What a classifier's outputs mean, against the pipelines of transformers."""

import numpy as np
import pandas as pd
import pytest
import transformers

import leafsolve
from leafsolve import InputError
from tests.helpers import load_reference_model
from tests.interop.hub.checkpoints import run_text_model, update_json, write_bert
from tests.interop.hub.mutations import convert_directory

TEXT = "a great film"
IDENTITY = "torch.nn.modules.linear.Identity"


def compute_csv_columns(model):
    batch = model.task.format_csv_batch(model.predict([TEXT]), model.preprocessing)
    return batch[0], batch[1][0]


@pytest.mark.parametrize(
    ("problem_type", "labels", "task_name", "header"),
    [
        (None, "abc", "classes", ["prediction", "a", "b", "c"]),
        ("single_label_classification", "ab", "classes", ["prediction", "a", "b"]),
        ("multi_label_classification", "ab", "multilabel", ["prediction_a", "prediction_b"]),
        ("regression", "ab", "values", ["prediction_a", "prediction_b"]),
        ("regression", "a", "values", ["prediction"]),
        (None, "a", "multilabel", ["prediction_a"]),
    ],
)
def test_problem_type_selects_the_task(problem_type, labels, task_name, header):
    write_bert(problem_type=problem_type, id2label=dict(enumerate(labels)))
    results = transformers.pipeline("text-classification", "model", device="cpu")(TEXT, top_k=None)
    expected = {result["label"]: result["score"] for result in results}
    model = load_reference_model(leafsolve.import_hub("model", "out"))
    actual_header, values = compute_csv_columns(model)
    assert (model.task.name, actual_header) == (task_name, header)
    np.testing.assert_allclose(values, [expected[label] for label in labels], atol=1e-5)


def test_imported_model_without_a_loss_is_not_evaluated():
    write_bert(problem_type="regression", id2label={0: "a", 1: "b"})
    with pytest.raises(InputError, match="no loss or metric"):
        convert_directory("model").evaluate(pd.DataFrame({"text": [TEXT], "a": [1], "b": [2]}))


@pytest.mark.parametrize(
    ("file_name", "values"),
    [
        ("config.json", {"sbert_ce_default_activation_function": IDENTITY}),
        ("config.json", {"sentence_transformers": {"activation_fn": IDENTITY, "version": "4.1.0"}}),
        ("config_sentence_transformers.json", {"activation_fn": IDENTITY}),
    ],
)
def test_cross_encoder_activation_is_applied(file_name, values):
    write_bert(num_labels=1)
    update_json(f"model/{file_name}", **values)
    np.testing.assert_allclose(compute_csv_columns(convert_directory("model"))[1], run_text_model([TEXT])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("id2label", {"0": "a", "1": "b", "2": "c"}),
        ("id2label", {"1": "a", "2": "b"}),
        ("num_labels", 3),
        ("problem_type", "ranking"),
        ("sbert_ce_default_activation_function", "torch.nn.modules.activation.Tanh"),
    ],
)
def test_unsupported_head_is_rejected(key, value):
    write_bert()
    update_json("model/config.json", **{key: value})
    with pytest.raises(InputError, match=f"config.json:{key}"):
        convert_directory("model")
