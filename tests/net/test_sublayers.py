"""Layers that call layers, and sublayers that are walked, configured and replaced by name."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import leafsolve
import leafsolve.interop.pretrained
from leafsolve import InputError, Model, Net, check_layer
from leafsolve.config.plugins import load_plugin
from leafsolve.layers import Add, Attention, Block, Dropout, Layer, Linear, Pooling, ReLU, TanH
from leafsolve.net.gradcheck import check_graph
from leafsolve.net.probe import run_layers
from leafsolve.ops import ReferenceBackend
from leafsolve.training.job import Job
from tests.helpers import assert_close, assert_same_bits, make_config, sample_normal

ADAPTER_PLUGIN = """
import numpy as np
from leafsolve.layers import Linear

class LowRank(Linear):
    rank: int = 2

    def declare_sublayers(self, shape):
        options = {"flatten": self.flatten, "bias": False}
        return {
            "lora_A": Linear(num_output=self.rank, **options),
            "lora_B": Linear(num_output=self.num_output, params={"weight": {"init": "constant"}}, **options),
        }

    def emit(self, tape, x, lora_A, lora_B, **weights):
        return tape.elementwise(np.add, super().emit(tape, x, **weights), lora_B(lora_A(x)))
"""
X = sample_normal(12, 8, 5)
SHAPES = {"data": (4, 8, 5)}
BLOCK = {"type": "Transformer", "name": "block", "num_heads": 2, "repeat": 2}
HEAD = [{"type": "Linear", "name": "head", "num_output": 2}, {"type": "SoftmaxCrossEntropy"}]


@pytest.fixture
def adapter_path():
    path = Path("adapter.py")
    path.write_text(ADAPTER_PLUGIN)
    load_plugin(path)
    return path


def make_sequence_config(layers, **sections):
    data = {"train": {"data": X, "label": np.arange(len(X)) % 2}, "batch_size": 4}
    return make_config(data=data, net=layers, **sections)


def build_net(layers, shapes=SHAPES):
    return Net(layers, shapes, backend=ReferenceBackend())


def define_composite(sublayers, function, base=Layer):
    """Return a layer named "it" with `sublayers`, whose `emit` is `function`."""

    class Composite(base, abstract=True):
        def declare_sublayers(self, *shapes):
            return sublayers

        def emit(self, tape, *inputs, **arguments):
            return function(tape, *inputs, **arguments)

    return Composite(name="it")


def test_layers_are_walked_by_name_with_their_parameters():
    net = build_net([BLOCK | {"repeat": 1}])
    layers = net.get_layers()
    attention = ["self_attn", *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out"))]
    sublayer_names = ["norm1", *attention, "add1", "norm2", "linear1", "activation", "linear2", "add2"]
    assert list(layers) == ["block", *(f"block.{name}" for name in sublayer_names)]
    assert layers["block.linear1"].num_output == 32
    assert layers["block.self_attn"].learnable_weights_names() == [
        f"block.self_attn.{name}" for name in ("in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias")
    ]
    assert set(net.learnable_weights_names()) == {
        f"block.{name}" for name in torch.nn.TransformerEncoderLayer(8, 2).state_dict()
    }


def test_output_of_an_internal_sublayer_is_available_by_name():
    net = build_net([Attention(name="attention", num_heads=2)])
    expected = np.einsum("oc,ncl->nol", net.learnable_weights_data()[0].numpy()[8:16], X)
    assert_close(net.outputs(X, "attention.k_proj"), {"attention.k_proj": expected}, 1e-6)
    assert list(net.outputs(X)) == ["attention"]


def test_params_reach_sublayers_and_the_most_specific_key_wins():
    params = {"1.linear1.bias": {"lr_mult": 5}, "*.bias": {"lr_mult": 2, "decay_mult": 1}, "*": {"lr_mult": 0}}
    overrides = {"0.linear1": {"lr_mult": 10, "params": {"bias": {"lr_mult": 7}}}}
    parameters = build_net([BLOCK | {"lr_mult": 3, "params": params, "sublayers": overrides}]).graph.parameters
    expected = {
        "0.linear1.weight": (0, 1),
        "0.linear1.bias": (3 * 2 * 10 * 7, 1),
        "1.linear1.bias": (3 * 5, 0),
        "1.self_attn.out_proj.bias": (3 * 2, 1),
    }
    for name, multipliers in expected.items():
        parameter = parameters[f"block.{name}"]
        assert (parameter.lr_mult, parameter.decay_mult) == multipliers, name


def test_set_reaches_sublayers():
    overrides = [
        'net.block.sublayers."0.linear1".num_output=3',
        'net.block.sublayers."*.activation"=TanH',
        'net.block.params."1.self_attn.out_proj.weight".lr_mult=0',
    ]
    graph = Job(make_sequence_config([BLOCK, *HEAD]), overrides).graph
    assert [graph.parameter_shapes[f"block.{index}.linear2.weight"] for index in range(2)] == [(8, 3), (8, 32)]
    assert [type(graph.nodes[f"block.{index}.activation"].layer) for index in range(2)] == [TanH, TanH]
    frozen_names = [name for name, parameter in graph.parameters.items() if parameter.is_frozen]
    assert frozen_names == ["block.1.self_attn.out_proj.weight"]


def test_adapted_attention_matches_pytorch_with_merged_weights(adapter_path):
    overrides = {"q_proj": "LowRank", "out_proj": {"type": "LowRank", "rank": 3}}
    layer = {"type": "Attention", "name": "it", "num_heads": 2, "sublayers": overrides}
    results, initial_weights, output_gradient = run_layers(ReferenceBackend(), [layer], {"data": X})
    tensors = {name: torch.tensor(array).double().requires_grad_() for name, array in initial_weights.items()}

    def compute_delta(name):
        return tensors[f"it.{name}.lora_B.weight"] @ tensors[f"it.{name}.lora_A.weight"]

    module = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    merged = {name: tensors[f"it.{name}"] for name in module.state_dict()}
    merged["in_proj_weight"] = merged["in_proj_weight"] + torch.cat([compute_delta("q_proj"), torch.zeros(16, 8)])
    merged["out_proj.weight"] = merged["out_proj.weight"] + compute_delta("out_proj")
    x = torch.tensor(X).double().transpose(1, 2)
    output = torch.func.functional_call(module, merged, (x, x, x))[0].transpose(1, 2)
    output.backward(torch.tensor(output_gradient))
    expected = {f"d {name}": tensor.grad.numpy() for name, tensor in tensors.items()}
    assert_close(results, expected | {"output": output.detach().numpy()}, 1e-9)
    assert initial_weights["it.out_proj.lora_A.weight"].shape == (3, 8)


def test_adapter_fine_tunes_a_pretrained_model(adapter_path):
    base = Model(Net([BLOCK, *HEAD], SHAPES | {"label": (4,)}, seed=7))
    base.save("base.safetensors")
    body = {
        "type": "Pretrained",
        "model": "base.safetensors",
        "sublayers": {"*.v_proj": "LowRank", "block.1.linear1": "LowRank"},
        "params": {"*": {"lr_mult": 0}, "*.lora_?.weight": {"lr_mult": 1}},
    }

    def train(out, max_iter, resume=False):
        config = make_sequence_config([body, HEAD[1]], plugins=str(adapter_path), train={"max_iter": max_iter})
        return leafsolve.train(config, out, resume=resume).model

    model = train("uninterrupted", 20)
    weights = model.weights()
    base_weights = {f"body.{name}": array for name, array in base.weights().items()}
    assert_same_bits({name: weights[name] for name in base_weights}, base_weights)
    adapted = ["0.self_attn.v_proj", "1.self_attn.v_proj", "1.linear1"]
    adapter_names = {f"body.block.{name}.lora_{factor}.weight" for name in adapted for factor in "AB"}
    assert weights.keys() - base_weights.keys() == adapter_names
    data = {"data": X, "label": np.arange(len(X)) % 2}
    assert model.evaluate(data)["loss"] < 0.8 * base.evaluate(data)["loss"]

    train("run", 10)
    assert_same_bits(train("run", 20, resume=True).weights(), weights)
    Path("base.safetensors").unlink()
    np.testing.assert_array_equal(leafsolve.load("run").predict(X), model.predict(X))
    model.export("model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": X})
    np.testing.assert_allclose(exported, model.predict(X), atol=1e-5)


def test_multiplier_of_a_sublayer_may_change_on_resume():
    config = make_sequence_config([BLOCK | {"repeat": 1}, *HEAD], train={"max_iter": 2})
    before = leafsolve.train(config, "run").model.weights()
    overrides = ["train.max_iter=4", "net.block.sublayers.linear1.lr_mult=0"]
    after = leafsolve.train(config, "run", resume=True, overrides=overrides).model.weights()
    assert np.array_equal(after["block.linear1.weight"], before["block.linear1.weight"])
    assert not np.array_equal(after["block.linear2.weight"], before["block.linear2.weight"])


def test_replace_layers_returns_a_net_with_the_same_weights(adapter_path):
    net = Net([BLOCK, Linear(num_output=3)], SHAPES, backend=ReferenceBackend(), seed=1)
    for array in net.learnable_weights_data():
        array.assign(array.numpy() + 0.1)
    adapted = net.replace_layers({"*.q_proj": "LowRank", "linear2": {"type": "LowRank", "rank": 1}})
    names = [name for name, layer in adapted.get_layers().items() if type(layer).__name__ == "LowRank"]
    assert names == ["block.0.self_attn.q_proj", "block.1.self_attn.q_proj", "linear2"]
    np.testing.assert_allclose(adapted.predict(X), net.predict(X), atol=1e-12)
    assert all(error < 1e-4 for _, error in check_graph(adapted.graph))
    with pytest.raises(InputError, match=r"did you mean 'block\.\d\.linear1'"):
        net.replace_layers({"block.linear1": "ReLU"})


def test_adapters_listed_under_reinit_are_added_to_trained_weights(adapter_path):
    base_model = leafsolve.train(make_sequence_config([BLOCK, *HEAD], train={"max_iter": 2}), "base").model
    layers = [BLOCK | {"sublayers": {"*.q_proj": "LowRank"}}, *HEAD]
    config = make_sequence_config(layers, train={"max_iter": 1, "weights": "base/model.safetensors"})
    adapter_names = [f"block.{index}.self_attn.q_proj.lora_{part}" for index in "01" for part in "AB"]
    for reinit in ("*.lora_*", adapter_names):
        weights = leafsolve.train(config, overrides={"train.reinit": reinit, "solver.base_lr": 0}).model.weights()
        assert weights.keys() - base_model.weights().keys() == {f"{name}.weight" for name in adapter_names}
        assert all(np.array_equal(weights[name], value) for name, value in base_model.weights().items())


def test_resized_sublayer_of_a_pretrained_model_starts_from_scratch(capsys):
    base_net = Net([BLOCK, HEAD[0]], SHAPES, backend=ReferenceBackend(), seed=1)
    base_weights = Model(base_net).weights()
    Model(base_net).save("base.safetensors")
    body = {"type": "Pretrained", "model": "base.safetensors"}
    overridden = build_net([body | {"sublayers": {"head": {"num_output": 3}}}])
    replaced = build_net([body]).replace_layers({"body.head": {"num_output": 3}})
    assert "start from scratch: body.head.weight, body.head.bias" in capsys.readouterr().err
    for net in (overridden, replaced):
        weights = Model(net).weights()
        assert weights["body.head.weight"].shape == (3, 40)
        assert np.array_equal(weights["body.block.0.linear1.weight"], base_weights["block.0.linear1.weight"])
    with pytest.raises(InputError, match=r"body.head.weight has shape"):
        build_net([body], {"data": (4, 8, 6)})


def test_invalid_key_from_an_override_is_attributed_to_that_override():
    with pytest.raises(InputError, match=r"^--set net.block.sublayers.fc.lr_mult=0: layer block: has no sublayer 'fc'"):
        Job(make_sequence_config([BLOCK, *HEAD]), ["net.block.sublayers.fc.lr_mult=0"])


def test_unquoted_pattern_is_explained():
    with pytest.raises(InputError, match="put a pattern in quotes"):
        Job(make_sequence_config([BLOCK, *HEAD]), ["net.block.params={*.bias: {lr_mult: 2}}"])


def test_layer_object_replaces_every_option():
    sequential = {"type": "Sequential", "name": "s", "layers": [Linear(name="fc", num_output=3, bias=False, lr_mult=2)]}
    net = build_net([sequential | {"sublayers": {"fc": Linear(num_output=5)}}])
    assert net.graph.parameter_shapes == {"s.fc.weight": (5, 40), "s.fc.bias": (5,)}
    assert net.learnable_weights_lr() == [1, 1]


def test_pattern_does_not_apply_inside_a_layer_that_it_matches(adapter_path):
    net = build_net([Attention(name="it", num_heads=2, sublayers={"q_*": "LowRank"})])
    assert type(net.get_layers()["it.q_proj.lora_A"]) is Linear


def test_sublayer_called_twice_shares_its_parameters():
    layer = define_composite({"fc": Linear(num_output=3)}, lambda tape, x, fc: fc(tape.elementwise(np.tanh, fc(x))))
    net, x = build_net([layer], {"data": (2, 3)}), sample_normal(2, 3)
    weight, bias = (array.numpy() for array in net.learnable_weights_data())
    np.testing.assert_allclose(net.predict(x), np.tanh(x @ weight.T + bias) @ weight.T + bias, atol=1e-6)
    assert check_layer(layer, (2, 3)) < 1e-4


def test_sublayer_receives_the_lengths_of_its_parents_input():
    pooling = Pooling(pool="average", global_pooling=True)
    layer = define_composite({"pool": pooling}, lambda tape, x, pool: pool(tape.elementwise(np.negative, x)))
    net = build_net([layer], SHAPES | {"data.length": (4,)})
    output = net.predict(X, **{"data.length": np.full(len(X), 2)})
    np.testing.assert_allclose(output[..., 0], -X[..., :2].mean(axis=2), atol=1e-6)


def test_each_sublayer_samples_independent_noise():
    sublayers = {"first": Dropout(), "second": Dropout()}
    layer = define_composite(sublayers, lambda tape, x, first, second: second(first(x)))
    results = run_layers(ReferenceBackend(), [layer], {"data": np.ones((100, 100))})[0]
    assert (results["output"] == 0).mean() == pytest.approx(0.75, abs=0.02)


def test_plugin_block_repeats_and_exports():
    class ResidualLinear(Block):
        def declare_sublayers(self, shape):
            return {"fc": Linear(num_output=shape[1], flatten=False), "relu": ReLU(), "add": Add()}

        def emit(self, tape, x, fc, relu, add):
            return add(x, relu(fc(x)))

    model = Model(build_net([ResidualLinear(name="it", repeat=2, sublayers={"1.relu": "TanH"})]))
    weights = model.weights()
    expected = X + np.maximum(weights["it.0.fc.weight"] @ X, 0)
    expected += np.tanh(weights["it.1.fc.weight"] @ expected)
    model.export("model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": X})
    for output in (model.predict(X), exported):
        np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([BLOCK | {"sublayers": {"linear1": {}}}], r"has no sublayer 'linear1' \(did you mean '\d.linear1'"),
        ([BLOCK | {"sublayers": {"1": {}}}], r"has no sublayer '1' \(did you mean '1\.\*'"),
        ([BLOCK | {"params": {"*.linear1": {}}}], r"did you mean '\*\.linear1\.\*'"),
        ([BLOCK | {"params": {"*.wieght": {}}}], r"layer block: has no tensor '\*.wieght'"),
        ([BLOCK | {"sublayers": {"0.linear1": {"num_outptu": 1}}}], "block.0.linear1: .*did you mean 'num_output'"),
        ([BLOCK | {"sublayers": {"0.linear1": "Lineer"}}], "did you mean 'Linear'"),
        ([BLOCK | {"sublayers": {"0.linear1": {"name": "fc"}}}], "cannot be renamed"),
        ([BLOCK | {"sublayers": {"0.linear1": {"inputs": "data"}}}], "inputs does not apply"),
        ([BLOCK | {"sublayers": {"0.linear1": 3}}], "a layer type or a mapping of options, not 3"),
        ([BLOCK | {"sublayers": {"0.linear1": {"type": "Pretrained", "model": "m"}}}], "cannot add .* Pretrained"),
        ([BLOCK | {"sublayers": {"*.q_proj": {"lr_mult": 0}}}], "q_proj: lr_mult does not apply"),
        (
            [BLOCK | {"sublayers": {"*.q_proj": {"num_output": 2}}}],
            r"shape \(8, 8\), but Linear declares shape \(2, 8\)",
        ),
        ([BLOCK | {"repeat": 5000}], "at most 10,000 layers"),
        ([ReLU(sublayers={"fc": {}})], "has no sublayer 'fc'"),
        ([BLOCK, ReLU(inputs="block.0.self_attn.q_proj")], "no data array or earlier layer is named"),
        ([define_composite({"fc": ReLU()}, lambda tape, x, fc: fc(3))], "fc should be called with one or more tensors"),
        (
            [define_composite({"fc": ReLU()}, lambda tape, x, fc: fc(tape.elementwise(np.negative, x)), Block)],
            "a Block may only call its sublayers",
        ),
    ],
)
def test_invalid_use_of_sublayers_is_rejected(layers, message):
    with pytest.raises(InputError, match=message):
        build_net(layers)


def test_sublayer_with_weights_must_run_in_evaluation():
    layer = define_composite({"fc": Linear(num_output=1)}, lambda tape, x, fc: fc(x) if tape.training else x)
    with pytest.raises(InputError, match=r"layer it\.fc: weight is used only in some passes"):
        build_net([layer]).forward(X[:4])


def test_error_in_a_sublayer_names_its_line_and_inputs_once():
    Path("c.yaml").write_text(
        "data: {dataset: digits}\nsolver: SGD\ntrain: {epochs: 1}\nnet:\n- {type: Reshape, shape: [8, 8]}\n"
        "- type: Transformer\n  num_heads: 2\n  sublayers:\n    self_attn: {num_heads: 3}\n"
    )
    with pytest.raises(InputError) as raised:
        Job("c.yaml")
    assert str(raised.value).startswith("c.yaml:9: layer transformer2.self_attn: num_heads should divide")
    assert str(raised.value).count("it receives") == 1
