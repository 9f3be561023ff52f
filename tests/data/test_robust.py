"""The default model of a table: its robust features, its ensemble and its predictions."""

import io
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import leafsolve
from leafsolve.base import arrays
from leafsolve.data.arrays import records
from leafsolve.data.dates.formats import DateFormat
from leafsolve.data.robust import FeatureEncoding, RankEncoding
from leafsolve.interop.onnx.graph import OnnxGraph
from leafsolve.interop.onnx.tables import export_table_input
from leafsolve.ops import ReferenceBackend
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import MLP, assert_same_bits, make_config, make_samples, run_cli, sample_normal


def make_houses(row_count=2400):
    rng = np.random.default_rng(0)
    sold = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1400, size=row_count), "D")
    area = rng.lognormal(size=row_count)
    street = rng.integers(60, size=row_count)
    garden = rng.random(row_count) < 0.5
    price = np.log(area) + (sold.day_of_week > 4) + np.sin(sold.day_of_year / 58.1) + street % 3 + 2 * garden
    return pd.DataFrame(
        {
            "house_id": [f"00{i}" for i in range(row_count)],
            "sold": sold.strftime("%d/%m/%Y"),
            "area": area,
            "built": rng.integers(1900, 2020, row_count),
            "garden": np.where(garden, rng.random(row_count), np.nan),
            "street": [f"s{i}" for i in street],
            "roof": [*rng.choice(["flat", "tile", None], row_count - 1), "gold"],
            "price": price,
        }
    )


@pytest.mark.thorough
def test_table_with_every_column_type_is_learned_exported_resumed_and_finetuned():
    frame = make_houses()
    frame.to_csv("t.csv", index=False)
    write_initial_config(Path("c.yaml"), Path("t.csv"), ["data.target=price"])
    run = leafsolve.train("c.yaml", "run", overrides=["train.max_iter=700"])
    results, model = run.metrics[-1], run.model
    assert results["r2"] > 0.97
    assert results["mae"] < results["baseline_mae"] / 5
    assert [column.categories for column in model.preprocessing.inputs.columns if column.name == "roof"] == [
        ["flat", "tile"]
    ]
    outliers = frame[:3].assign(built=0, street="elsewhere")
    assert np.abs(model.predict(outliers)[:, 0] - outliers["price"]).max() < 3

    predictions = pd.read_csv(io.StringIO(run_cli("predict", "run", "t.csv").stdout), dtype={"house_id": str})
    assert list(predictions) == ["prediction", "house_id"]
    assert predictions["house_id"].equals(frame["house_id"])

    model.export("m.onnx")
    inputs = {name: np.float32(frame[name]) for name in ("area", "built", "garden")}
    inputs |= {name: frame[name].fillna("").to_numpy(object) for name in ("street", "roof")}
    inputs["sold"] = (pd.to_datetime(frame["sold"], dayfirst=True) - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("m.onnx").run(None, inputs)[0], model.predict(frame), atol=1e-3
    )

    leafsolve.train("c.yaml", "parts", overrides=["train.max_iter=300"])
    resumed = leafsolve.train("c.yaml", "parts", overrides=["train.max_iter=700"], resume=True).model
    assert_same_bits(resumed.weights(), model.weights())
    write_initial_config(Path("again.yaml"), Path("t.csv"), ["data.target=price"], base_model="run")
    assert Job("again.yaml").graph.output_shape[1:] == (1,)


@pytest.mark.parametrize("loss", ["SoftmaxCrossEntropy", "MeanSquaredError"])
def test_each_member_has_its_own_loss_and_predictions_are_their_mean(loss):
    x, y = sample_normal(5, 4), np.arange(5) % 3 if loss == "SoftmaxCrossEntropy" else sample_normal(5, 3, seed=1)
    layers = [{"type": "Members", "count": 3}, {"type": "Ensemble", "num_output": 3}, {"type": loss}]
    net = leafsolve.Net(layers, {"data": x.shape, "label": y.shape}, backend=ReferenceBackend())
    scales, heads, bias = (torch.tensor(weight.numpy(), requires_grad=True) for weight in net.learnable_weights_data())
    member_outputs = [(torch.tensor(x) * scales[:, k]) @ heads[k].T + bias for k in range(3)]
    compute_loss = F.cross_entropy if y.ndim == 1 else F.mse_loss
    expected = sum(compute_loss(output.float(), torch.tensor(y)) for output in member_outputs) / 3
    assert float(net.forward(x, y)) == pytest.approx(expected.item(), 1e-5)
    net.backward()
    expected.backward()
    np.testing.assert_allclose(net.learnable_weights_gradients()[0].numpy(), scales.grad, atol=1e-5)
    np.testing.assert_allclose(net.predict(x), (sum(member_outputs) / 3).detach(), atol=1e-5)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_large_files_stay_on_disk_and_read_the_same(monkeypatch, compression):
    with h5py.File("d.h5", "w") as file:
        for name, array in make_samples().items():
            file.create_dataset(name, data=array, compression=compression)
    make_houses(300).to_parquet("t.parquet")
    table_options = {"train": "t.parquet", "target": "roof", "features": "robust"}
    configs = [make_config(data={"train": "d.h5"}), make_config(data=table_options, net=MLP)]
    expected = [Job(config).data.train.compute_digest() for config in configs]
    for module in (arrays, records):
        monkeypatch.setattr(module, "MAX_IN_MEMORY_BYTES", 100)
    datasets = [Job(config).data.train for config in configs]
    assert [data.compute_digest() for data in datasets] == expected
    assert not datasets[0].arrays["data"].flags.owndata
    assert isinstance(datasets[1].arrays["data"].compact.base, np.memmap)


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"])
def test_date_cycles_use_local_time_also_in_onnx(zone):
    times = pd.date_range("2021-01-01", "2022-06-01", freq="150min", tz=zone)
    frame = pd.DataFrame({"time": times, "y": np.arange(len(times)) % 7 / 2})
    data = {"train": frame, "target": "y", "features": "robust"}
    net = [{"type": "Concat", "inputs": ["data", "ranks"]}, {"type": "Linear", "num_output": 1}]
    job = Job(make_config(data=data, net=[*net, {"type": "MeanSquaredError"}]))
    ranks = job.data.train.get_batch(np.arange(len(times)))["ranks"]
    for column, keys in [(2, [times.day_of_week, times.time]), (3, times.time)]:
        assert (pd.Series(ranks[:, column]).groupby(keys).nunique() == 1).all()

    graph = OnnxGraph()
    graph.add_output("ranks", export_table_input(graph, job.data.preprocessing.inputs)["ranks"], (4,), np.float32)
    model = graph.build_model()
    inputs = {"time": np.array([time.timestamp() for time in times])}
    exported = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]
    np.testing.assert_allclose(exported, ranks, atol=1e-5)


def test_date_cycles_of_earlier_formats_stay_in_utc():
    ranks = RankEncoding(period=86_400, knots=[0, 86_400], levels=[-1, 1])
    encoding = FeatureEncoding(ranks=[ranks], date_format=DateFormat(zone="Asia/Kolkata"))
    assert next(encoding.compute_ranks(np.array([43_200.0]))) == 0
