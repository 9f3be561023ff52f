"""The options of current decoders, packed sequences and the key and value cache."""

import numpy as np
import pytest
import torch

from leafsolve import InputError, check_layer
from leafsolve.base.arrays import POSITIONS_NAME
from leafsolve.layers import Attention, Elementwise, Layer, Positionwise, Tape, attention_blocks, cached_attention
from leafsolve.net.graph import NetGraph
from leafsolve.net.probe import RUNTIME_SCALARS, Probe, run_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Loop, ReferenceBackend, Tensor
from leafsolve.params import ParameterStore
from tests.helpers import assert_close, sample_normal
from tests.reference import build_torch_module

DECODER = {
    "type": "Transformer", "num_heads": 4, "num_kv_heads": 2, "head_size": 4, "hidden": 5, "causal": True,
    "rotary": True, "qk_norm": True, "gated": True, "norm": "rms",
}  # fmt: skip


@pytest.fixture
def small_blocks(monkeypatch):
    for name in ("MAX_SINGLE_BLOCK_LENGTH", "MIN_BLOCK_SIZE", "BLOCK_ALIGNMENT"):
        monkeypatch.setattr(attention_blocks, name, 4)


def sample_options(rng):
    choices = {
        "num_kv_heads": [1, 2, 4], "head_size": [2, 6], "qk_norm": [True], "qkv_bias": [False, True], "bias": [False],
        "relative_buckets": [8], "rotary_base": [50.0], "sliding_window": [1, 4, 5, 6, 11, 40],
    }  # fmt: skip
    options = {name: rng.choice(values).item() for name, values in choices.items() if rng.random() < 0.6}
    return {"type": "Attention", "name": "it", "num_heads": 4, "rotary": True, "causal": True} | options


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.usefixtures("small_blocks")
def test_random_options_match_pytorch(seed):
    rng = np.random.default_rng(seed)
    config = sample_options(rng) | {"num_kv_heads": (1, 2, 4)[seed % 3], "lengths": "length", "inputs": ["data"]}
    config["causal"] = "sliding_window" in config or seed % 4 == 0
    arrays = {"data": sample_normal(2, 8, 19)}
    if seed % 2:
        arrays["memory"] = sample_normal(2, 8, rng.choice([9, 19, 27]))
        config["inputs"].append("memory")
    arrays["length"] = np.array([arrays[config["inputs"][-1]].shape[2], 6])
    actual, weights, upstream = run_layers(ReferenceBackend(), [config], arrays)

    module = build_torch_module(config, (2, 8, 19)).double()
    module.load_state_dict({name.removeprefix("it."): torch.tensor(value) for name, value in weights.items()})
    inputs = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in arrays.items()}
    output = module(*inputs.values())
    output.backward(torch.tensor(upstream))
    tensors = {name: inputs[name] for name in config["inputs"]} | dict(module.named_parameters("it"))
    expected = {"output": output.detach()} | {f"d {name}": tensor.grad for name, tensor in tensors.items()}
    for name, tensor in expected.items():
        np.testing.assert_allclose(actual[name], tensor, atol=1e-9, err_msg=name)


def test_grouped_heads_with_dropout_pass_the_gradient_check():
    check_layer(Attention(num_heads=4, num_kv_heads=2, causal=True, sliding_window=3, dropout=0.3), (2, 8, 5))


def create_positions(*rows):
    return np.array([np.concatenate([np.arange(length) for length in lengths]) for lengths in rows])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("small_blocks")
def test_packed_sequences_have_their_own_outputs(seed):
    layers = [{"type": "PositionEmbedding", "max_length": 22}, sample_options(np.random.default_rng(seed)), DECODER]
    rows = (3, 1, 13, 5), (8, 14)
    x = sample_normal(2, 8, 22)
    packed = run_layers(ReferenceBackend(), layers, {"data": x, POSITIONS_NAME: create_positions(*rows)})[0]["output"]
    for n, lengths in enumerate(rows):
        for length, stop in zip(lengths, np.cumsum(lengths), strict=True):
            sequence = np.s_[n : n + 1, :, stop - length : stop]
            alone = run_layers(ReferenceBackend(), layers, {"data": x[sequence]}, training=False)[0]["output"]
            np.testing.assert_allclose(packed[sequence], alone, atol=1e-9)


@pytest.mark.usefixtures("small_blocks")
def test_packed_sequences_pass_a_directional_gradient_check():
    backend, rng = ReferenceBackend(), np.random.default_rng(0)
    layers = [DECODER | {"relative_buckets": 8}]
    probe = Probe(backend, layers, {"data": (1, 8, 18), POSITIONS_NAME: (1, 18)}, rng)
    backend.write(probe.inputs[POSITIONS_NAME], create_positions((5, 10, 3)))
    backend.write(probe.inputs["data"], sample_normal(1, 8, 18))
    results = probe.compute_results()
    for name, tensor in probe.variables.items():
        value, step = backend.read(tensor).copy(), 1e-6 * rng.standard_normal(tensor.shape)
        objectives = []
        for sign in (1, -1, 0):
            backend.write(tensor, value + sign * step)
            objectives.append(probe.compute_objective())
        assert np.vdot(results[f"d {name}"], step) == pytest.approx((objectives[0] - objectives[1]) / 2, rel=1e-4)


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("gpu", marks=pytest.mark.thorough)])
def test_kernels_that_skip_blocks_match_the_reference_backend(kernels, monkeypatch):
    positions = create_positions((70, 59, 1, 140, 30), (128, 172))
    monkeypatch.setitem(RUNTIME_SCALARS, "positions", positions)
    layers = [{"type": "Attention", "num_heads": 2, "num_kv_heads": 1, "causal": True, "rotary": True}]
    arrays = {"data": sample_normal(2, 8, 300), POSITIONS_NAME: positions}
    actual, expected = (
        run_layers(backend, layers, arrays)[0] for backend in (open_backend(kernels=kernels), ReferenceBackend())
    )
    assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize(
    ("options", "values"), [({"sliding_window": 100}, {}), ({}, {"positions": np.arange(4096)[None] % 100})]
)
def test_work_is_linear_in_the_length_with_a_window_or_short_sequences(options, values):
    def count_flops(length):
        shapes = {"data": (1, 8, length)} | ({POSITIONS_NAME: (1, length)} if values else {})
        ops = NetGraph([Layer.from_config(DECODER | options)], shapes).topology.tape.ops
        (loop,) = (op for op in ops if isinstance(op, Loop))
        iterations = loop.iteration_space.select_iterations(loop.iteration_space.list_iterations(), values)
        return len(iterations) * sum(op.flops for op in loop.body)

    assert count_flops(4096) < 2.3 * count_flops(2048)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 6, "relative_buckets": 8}])
def test_cached_passes_of_any_length_match_a_full_pass(options, monkeypatch):
    monkeypatch.setattr(cached_attention, "MAX_BLOCK_SIZE", 4)
    layers = [{"type": "PositionEmbedding"}, DECODER | options | {"repeat": 2}]
    x = sample_normal(1, 8, 23)
    results, weights, _ = run_layers(ReferenceBackend(), layers, {"data": x}, training=False)
    graph = NetGraph(list(map(Layer.from_config, layers)), {"data": x.shape})
    backend, caches = ReferenceBackend(), {}
    for name, array in ParameterStore(graph.parameters.values(), backend).get_arrays().items():
        array.assign(weights[name])
    for start, stop in ((0, 3), (3, 13), (13, 14), (14, 23)):
        tape = Tape(False, context_length=23, caches=caches)
        inputs = {"data": Tensor((1, 8, stop - start), persistent=True)}
        y = graph.emit_pass(tape, inputs, is_truncated=True).output.tensor
        tape.fill(output := y.create_like(persistent=True), y.at)
        backend.write(inputs["data"], x[..., start:stop])
        backend.compile(tape.ops)[0](position=start, last_index=stop - start - 1)
        np.testing.assert_allclose(backend.read(output), results["output"][..., start:stop], atol=1e-9)


class PositionRamp(Positionwise, abstract=True):
    def emit(self, tape, x):
        return tape.map(x.shape, lambda n, c, t: x[n, c, t] + tape.get_position(n, t))


class Square(Elementwise, abstract=True):
    def formula(self, x):
        return x * x


def build_packed_graph(layer):
    return NetGraph([Layer.from_config(layer)], {"data": (2, 4, 6), POSITIONS_NAME: (2, 6)})


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "GRU", "num_output": 2},
        {"type": "Convolution", "num_output": 2, "kernel_size": 3},
        {"type": "LayerNorm"},
        {"type": "BatchNorm"},
        {"type": "Scale", "num_axes": 2},
        {"type": "Softmax", "axis": 2},
        {"type": "Linear", "num_output": 2},
        {"type": "Transformer", "num_heads": 2},
        {"type": "Attention", "num_heads": 2, "causal": True, "inputs": ["data", "data"]},
        {"type": "Sequential", "layers": [{"type": "ClassToken"}]},
    ],
    ids=lambda layer: layer["type"],
)
def test_layer_that_would_mix_packed_sequences_is_rejected(layer):
    with pytest.raises(InputError, match=r"culprit.*packed"):
        build_packed_graph(layer | {"name": "culprit"})


def test_plugin_with_its_own_ops_must_declare_that_it_supports_packing(monkeypatch):
    build_packed_graph(Square())
    with pytest.raises(InputError, match="supports_packing = True"):
        build_packed_graph(PositionRamp())
    monkeypatch.setattr(PositionRamp, "supports_packing", True)
    build_packed_graph(PositionRamp())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_heads": 3}, "num_kv_heads should divide num_heads, 4"),
        ({"sliding_window": 3}, "sliding_window applies only with causal: true"),
        ({"rotary_base": 100}, "rotary_base applies only with rotary: true"),
        ({"rotary_scaling": {"type": "linear", "factor": 2}}, "rotary_scaling applies only with rotary: true"),
        ({"eps": 1e-3}, "eps applies only with qk_norm: true"),
        ({"rotary": True, "head_size": 3}, "even number of channels in each head, not 3"),
        ({"num_kv_heads": 2, "sublayers": {"k_proj": {"num_output": 8}}}, "8 channels, not 2 heads of 2"),
    ],
)
def test_inconsistent_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        NetGraph([Attention(num_heads=4, **options)], {"data": (1, 8, 3)})
