"""Nets as graphs: names, fan-out, sharing, freezing, and the errors of graph construction."""

import numpy as np
import pytest
import torch

import leafsolve
from leafsolve import InputError, Model, Net
from leafsolve.layers import Linear, ReLU
from leafsolve.net.builder import GraphBuilder
from leafsolve.net.gradcheck import check_graph
from leafsolve.net.graph import NetGraph
from leafsolve.net.probe import run_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import ReferenceBackend
from tests.helpers import MLP, make_config, make_samples

INPUTS = {"data": (5, 7), "label": (5,)}


def make_linear(name, output_count=7, **options):
    return {"type": "Linear", "name": name, "num_output": output_count, **options}


def test_fan_out_sharing_and_weighted_losses_match_pytorch():
    layers = [
        {"type": "Sequential", "name": "left", "layers": [make_linear("fc"), {"type": "TanH"}]},
        {"type": "Sequential", "name": "right", "layers": [make_linear("fc"), {"type": "TanH"}], "share": "left"},
        {"type": "Multiply", "name": "both", "inputs": ["left", "right", "left"]},
        {"type": "SoftmaxCrossEntropy", "loss_weight": 2},
        {"type": "MeanSquaredError", "inputs": ["left.fc", "data"], "loss_weight": 0.25},
    ]
    net, batch = Net(layers, INPUTS), make_samples(5)
    assert net.learnable_weights_names() == ["left.fc.weight", "left.fc.bias"]
    w, b = (torch.tensor(array.numpy(), requires_grad=True) for array in net.learnable_weights_data())
    x, y = map(torch.tensor, batch.values())
    left = (x @ w.T + b).tanh()
    loss = (
        2 * torch.nn.functional.cross_entropy(left * (left @ w.T + b).tanh() * left, y)
        + ((x @ w.T + b - x) ** 2).mean() / 4
    )
    loss.backward()
    assert float(net.forward(**batch)) == pytest.approx(loss.item(), rel=1e-5)
    net.backward()
    for gradient, tensor in zip(net.learnable_weights_gradients(), (w, b), strict=True):
        np.testing.assert_allclose(gradient.numpy(), tensor.grad, atol=1e-5)


def test_names_and_multipliers_of_nested_layers():
    inner = [make_linear("fc", lr_mult=2, params={"bias": {"lr_mult": 5}}), {"type": "PReLU"}]
    net = Net(
        [{"type": "Residual", "name": "block", "layers": inner, "repeat": 2, "lr_mult": 3}],
        INPUTS,
        backend=ReferenceBackend(),
    )
    assert net.learnable_weights_names() == [
        f"block.{i}.{name}" for i in "01" for name in ("fc.weight", "fc.bias", "prelu2.weight")
    ]
    assert net.learnable_weights_lr() == net.layers[0].learnable_weights_lr() == [6, 30, 3] * 2
    assert [weight.decay_mult for weight in net.table.parameters] == [1, 0, 0] * 2


@pytest.mark.parametrize(
    ("options", "is_updated"), [({}, True), ({"lr_mult": 0}, False), ({"lr_mult": 0, "frozen": False}, True)]
)
def test_frozen_batch_norm_keeps_its_statistics(options, is_updated):
    net = Net([{"type": "BatchNorm", "name": "norm", **options}, *MLP], INPUTS, backend=ReferenceBackend())
    net.forward(**make_samples(5))
    assert net.table.get_arrays()["norm.running_mean"].numpy().any() == is_updated


def test_dropout_is_a_function_of_seed_and_pass():
    ones = {"data": np.ones((50, 8, 10, 10), np.float32)}
    dropout = {"type": "Dropout", "ratio": 0.3}
    results, _, output_gradient = run_layers(open_backend(), [dropout], ones)
    assert np.unique(results["output"]).tolist() == pytest.approx([0, 1 / 0.7])
    assert (results["output"] == 0).mean() == pytest.approx(0.3, abs=0.01)
    np.testing.assert_allclose(results["d data"], output_gradient * results["output"], rtol=1e-6)
    stacked_output = run_layers(open_backend(), [dropout, dropout], ones)[0]["output"]
    assert (stacked_output == 0).mean() == pytest.approx(0.51, abs=0.01)

    def compute_losses(seed):
        net = Net([dropout, {"type": "SoftmaxCrossEntropy"}], INPUTS, seed=seed)
        return [float(net.forward(**make_samples(5))) for _ in range(3)]

    assert compute_losses(1) == compute_losses(1)
    assert len({*compute_losses(1), *compute_losses(2)}) == 6


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            [make_linear("a", 3), make_linear("b", 4), {"type": "Add", "inputs": ["a", "b"]}],
            r"add3: .*\(5, 3\) from a and \(5, 4\) from b",
        ),
        ([{"type": "Residual", "layers": [make_linear("a", 3)]}], r"\(5, 3\) from residual1.a to \(5, 7\) from data"),
        ([make_linear("a"), {"type": "MeanSquaredError"}], r"target should have shape \(5, 7\)"),
        ([make_linear("first"), make_linear("b", inputs="frist")], "did you mean 'first'"),
        ([make_linear("a"), make_linear("a")], "another layer has this name"),
        ([make_linear("a", 3), make_linear("b", 3, share="a")], r"a.weight has shape \(3, 7\)"),
        ([make_linear("a"), make_linear("b", share="a", lr_mult=2)], "belongs on a"),
        ([make_linear("a", params={"bais": {}})], "did you mean 'bias'"),
        ([{"type": "ReLU", "lr_mult": 2}], "no weights"),
        ([{"type": "Add"}], "cannot take 1 input"),
        ([make_linear("a", inputs=["data", "data"])], "cannot take 2 inputs"),
        ([{"type": "Convolution", "num_output": 1, "kernel_size": 1}], "Reshape"),
        ([{"type": "Reshape", "shape": [2, 3]}], "cannot hold the 7"),
        ([{"type": "Slice", "stop": 9}], "7 positions"),
        ([{"type": "Sequential", "repeat": 10**9, "layers": [{"type": "Dropout"}]}], "at most 10,000 layers"),
        ([Linear(num_output=7)] * 2, "listed twice"),
    ],
)
def test_invalid_graph_is_rejected(layers, message):
    with pytest.raises(InputError, match=message):
        Net(layers, INPUTS, backend=ReferenceBackend())


def test_layer_without_weights_may_be_listed_twice():
    assert Net([ReLU()] * 2, INPUTS, backend=ReferenceBackend()).predict(-np.ones((2, 7))).tolist() == [[0] * 7] * 2


def test_gradient_check_accepts_a_shared_parameter():
    layers = [make_linear("a"), make_linear("b", params={"weight": {"share": "a"}}), "SoftmaxCrossEntropy"]
    errors = dict(check_graph(Net(layers, INPUTS, backend=ReferenceBackend()).graph))
    assert errors["b"] < 1e-4


def test_nets_from_one_graph_have_independent_parameters():
    graph = NetGraph([Linear(num_output=2)], {"data": (5, 7)})
    backend = ReferenceBackend()
    first, second = (Net.from_graph(graph, backend) for _ in range(2))
    first.layers[0].learnable_weights_data()[0].assign(np.zeros((2, 7)))
    x = make_samples()["data"]
    assert not first.predict(x).any()
    np.testing.assert_allclose(second.predict(x), x @ Model(second).weights()["linear1.weight"].T)
    assert second.predict(x).all()


def test_training_loading_and_export_build_the_graph_once(monkeypatch):
    build_counts = {NetGraph: 0, GraphBuilder: 0}

    def count_constructions(cls):
        construct = cls.__init__

        def construct_and_count(self, *arguments, **options):
            build_counts[cls] += 1
            construct(self, *arguments, **options)

        monkeypatch.setattr(cls, "__init__", construct_and_count)

    for cls in build_counts:
        count_constructions(cls)
    leafsolve.train(make_config(), "run")
    assert build_counts == {NetGraph: 1, GraphBuilder: 2}  # the graph, and its training pass
    model = leafsolve.load("run")
    assert build_counts == {NetGraph: 2, GraphBuilder: 3}
    model.export("model.onnx")
    assert build_counts == {NetGraph: 2, GraphBuilder: 7}  # a pass at each of four batch sizes
