"""Attributions of tables and arrays, against exact Shapley values."""

import csv
import io
import itertools
import math

import numpy as np
import pandas as pd
import pytest

from leafsolve import InputError, Model, Net
from leafsolve.data.robust import list_feature_sources
from leafsolve.model.explanation import shapley
from leafsolve.model.explanation.files import write_explanation_csv
from leafsolve.ops import ReferenceBackend
from leafsolve.tasks import infer_task
from leafsolve.training.job import Job
from tests.helpers import ROOT, load_reference_model, make_config, sample_normal


def build_layers(output_count, loss):
    return [
        {"type": "Linear", "name": "hidden", "num_output": 6},
        {"type": "TanH"},
        {"type": "Linear", "name": "output", "num_output": output_count},
        {"type": loss},
    ]


def create_array_model(column_count, output_count=2, loss="MeanSquaredError", weights=None):
    label_shape = (4,) if loss == "SoftmaxCrossEntropy" else (4, output_count)
    shapes = {"data": (4, column_count), "label": label_shape}
    return Model(Net(build_layers(output_count, loss), shapes, backend=ReferenceBackend(), weights=weights))


def create_table_model(table, layers, **data):
    """Return an untrained model with the preprocessing that is fitted to `table`."""
    job = Job(make_config(data={"train": table, **data}, net=layers))
    preprocessing = job.data.preprocessing
    return Model(Net.from_graph(job.graph, ReferenceBackend()), preprocessing, infer_task(job.graph, preprocessing))


def make_table(row_count=160):
    generator = np.random.default_rng(0)
    return pd.DataFrame({
        "amount": np.where(generator.random(row_count) < 0.1, np.nan, generator.normal(50, 10, row_count)),
        "town": [f"town {index % 40}" for index in range(row_count)],
        "plan": np.where(np.arange(row_count) % 8, "basic", "premium"),
        "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.integers(900, size=row_count), "D"),
        "y": generator.normal(1000, 100, row_count),
    })  # fmt: skip


def create_robust_model(table, **data):
    layers = [
        {"type": "Embedding", "inputs": "codes", "num_embeddings": 42, "num_output": 2},
        {"type": "Flatten", "name": "embedded"},
        {"type": "Concat", "inputs": ["data", "ranks", "embedded"]},
        *build_layers(1, "MeanSquaredError"),
    ]
    return create_table_model(table, layers, target="y", features="robust", **data)


def compute_exact_values(predict, row, background):
    """Return the Shapley values (outputs, columns) of the one-row frame `row`, by the formula over all coalitions."""
    names = list(background)
    coalitions = [frozenset(c) for size in range(len(names) + 1) for c in itertools.combinations(names, size)]
    frames = [background.assign(**{name: [row[name].iloc[0]] * len(background) for name in c}) for c in coalitions]
    outputs = predict(pd.concat(frames, ignore_index=True)).reshape(len(frames), len(background), -1)
    value = dict(zip(coalitions, outputs.mean(axis=1, dtype=float), strict=True))

    def compute_value(name):
        others = (c for c in coalitions if name not in c)
        return sum((value[c | {name}] - value[c]) / math.comb(len(names) - 1, len(c)) for c in others) / len(names)

    return np.transpose(list(map(compute_value, names)))


def read_csv_lines(model, data):
    file = io.StringIO()
    write_explanation_csv(file, model.explain(data), model.load_dataset(data, ["output"]))
    return list(csv.DictReader(io.StringIO(file.getvalue())))


@pytest.mark.parametrize(("column_count", "tolerance"), [(1, 1e-5), (3, 1e-5), (7, 0.05)])
def test_array_values_match_exact_shapley_values(column_count, tolerance):
    model = create_array_model(column_count)
    rows, background = sample_normal(3, column_count), sample_normal(5, column_count, seed=1)
    result = model.explain(rows, background=background)
    assert result.columns == [f"data[{index}]" for index in range(column_count)]
    for row, values in zip(rows, result.values, strict=True):
        frames = (pd.DataFrame(array, columns=result.columns) for array in (row[None], background))
        expected = compute_exact_values(lambda frame: model.predict(frame.to_numpy()), *frames)
        np.testing.assert_allclose(values, expected, atol=tolerance * np.abs(expected).max())
    np.testing.assert_allclose(result.baselines[0], model.predict(background).mean(axis=0), atol=1e-6)


def test_encoded_columns_match_exact_shapley_values_of_raw_columns(monkeypatch):
    monkeypatch.setattr(shapley, "MAX_EXACT_COLUMNS", 4)
    table = make_table()
    model, inputs = create_robust_model(table), table.drop(columns="y")
    result = model.explain(inputs[30:32], background=inputs[:12])
    assert result.columns == list(inputs)
    assert result.targets.tolist() == [["y"], ["y"]]
    for index, values in enumerate(result.values, 30):
        np.testing.assert_allclose(values, compute_exact_values(model.predict, inputs[index:], inputs[:12]), atol=1e-3)


def test_list_and_text_are_one_column_each():
    generator = np.random.default_rng(0)
    table = pd.DataFrame({
        "vector": generator.normal(size=(40, 3)).tolist(),
        "tags": [["red", "green", "blue"][index % 3 :] for index in range(40)],
        "note": [" ".join(generator.choice(["good", "bad", "food"], 1 + index % 5)) for index in range(40)],
        "y": generator.normal(size=40),
    })  # fmt: skip
    layers = [
        {"type": "Embedding", "inputs": "text", "num_embeddings": 64, "num_output": 2},
        {"type": "Pooling", "name": "pooled", "pool": "average", "global_pooling": True},
        {"type": "Flatten", "name": "words"},
        {"type": "Concat", "inputs": ["data", "words"]},
        *build_layers(1, "MeanSquaredError"),
    ]
    model, inputs = create_table_model(table, layers, target="y", text=["note"]), table.drop(columns="y")
    result = model.explain(inputs[9:10], background=inputs[:4])
    assert result.columns == list(inputs)
    np.testing.assert_allclose(result.values[0], compute_exact_values(model.predict, inputs[9:], inputs[:4]), atol=1e-5)
    alone = model.explain(inputs[9:10])
    np.testing.assert_allclose(alone.baselines + alone.values.sum(axis=2), model.predict(inputs[9:10]), atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "output_count"),
    [("SoftmaxCrossEntropy", 2), ("SoftmaxCrossEntropy", 3), ("SigmoidCrossEntropy", 1), ("SigmoidCrossEntropy", 3)],
)
def test_attributions_add_up_to_probabilities_and_unused_column_gets_zero(loss, output_count):
    weight = sample_normal(6, 6)
    weight[:, 2] = 0
    model, rows = create_array_model(6, output_count, loss, {"hidden.weight": weight}), sample_normal(18, 6)
    result = model.explain(rows)
    probabilities = model.probabilities(model.predict(rows))
    if len(model.classes or ()) == 2:
        probabilities = probabilities[:, 1:]
    elif model.classes:
        assert result.targets[:, 0].tolist() == list(map(str, model.classify(rows)))
        probabilities = probabilities.max(axis=1, keepdims=True)
    np.testing.assert_allclose(result.baselines + result.values.sum(axis=2), probabilities, atol=1e-6)
    assert not result.values[..., 2].any()
    assert list(result.importance)[-1] == "data[2]"


def test_target_selects_a_class_and_results_do_not_depend_on_other_rows():
    model, rows = create_array_model(5, 3, "SoftmaxCrossEntropy"), sample_normal(60, 5)
    result = model.explain(rows[:3], target=1, background=rows)
    np.testing.assert_allclose(result.predictions[:, 0], model.probabilities(model.predict(rows[:3]))[:, 1], atol=1e-6)
    np.testing.assert_array_equal(model.explain(rows[2:3], target="1", background=rows).values, result.values[2:])
    with pytest.raises(InputError, match="has no output 'cat'"):
        model.explain(rows, target="cat")


def test_background_summary_has_the_mean_prediction():
    model, rows = create_array_model(3, 1), sample_normal(1000, 3)
    predictions = model.predict(rows)
    baseline = model.explain(rows[:1], background=rows).baselines.item()
    assert abs(baseline - predictions.mean()) < 0.02 * predictions.std()


def test_one_row_is_compared_with_training_statistics():
    table = make_table()[["amount", "plan", "y"]]
    model = create_table_model(table, build_layers(1, "MeanSquaredError"), target="y")
    result = model.explain(table[:1].drop(columns="y"))
    typical_rows = pd.DataFrame({"amount": table.amount.mean(), "plan": ["premium"] + ["basic"] * 7})
    expected = compute_exact_values(model.predict, table, typical_rows)
    np.testing.assert_allclose(result.values[0], expected, atol=1e-3)
    assert np.abs(expected).min() > 0.1


def test_one_row_with_robust_features_adds_up():
    table = make_table()
    model = create_robust_model(table)
    result = model.explain(table[:1])
    assert result.values.all()
    np.testing.assert_allclose(result.baselines + result.values.sum(axis=2), model.predict(table[:1]), rtol=1e-6)
    inputs, dataset = model.preprocessing.table_input, model.load_dataset(table, ["output"])
    sources = list_feature_sources(inputs.feature_columns, inputs.encodings)
    assert {name: (len(sources[name]),) for name in sources} == {
        name: dataset.get_sample_shape(name) for name in sources
    }


def test_format_2_model_without_category_counts_is_explained():
    directory = ROOT / "tests/fixtures/format-2/table_regression"
    model, row = load_reference_model(directory / "run/model.safetensors"), pd.read_csv(directory / "data.csv")[:1]
    assert all(column.counts is None for column in model.preprocessing.inputs.get_columns())
    result = model.explain(row)
    np.testing.assert_allclose(result.baselines + result.values.sum(axis=2), model.predict(row), rtol=1e-5, atol=1e-6)


def test_csv_has_a_line_for_each_target_and_keeps_user_titles():
    table = pd.DataFrame(sample_normal(20, 4), columns=["baseline", "=1+1", "u", "@v"])
    model = create_table_model(table, build_layers(2, "MeanSquaredError"), target=["u", "@v"])
    lines = read_csv_lines(model, table[:2].assign(order_id=["a", "=b"]))
    assert list(lines[0]) == ["baseline", "'=1+1", "baseline_", "prediction", "target", "row", "order_id"]
    texts = [(line["target"], line["row"], line["order_id"]) for line in lines]
    assert texts == [("u", "0", "a"), ("'@v", "0", "a"), ("u", "1", "'=b"), ("'@v", "1", "'=b")]
    totals = [sum(map(float, list(line.values())[:3])) for line in lines]
    np.testing.assert_allclose(totals, model.predict(table[:2]).ravel(), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "message"),
    [("forecast", "task is forecast"), ("language", "task is language"), ("segmentation", "vector of outputs")],
)
def test_other_tasks_are_rejected(name, message):
    with pytest.raises(InputError, match=message):
        load_reference_model(ROOT / "tests/fixtures/format-2" / name / "run/model.safetensors").explain("unread.csv")
