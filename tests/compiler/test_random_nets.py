"""Seeded random nets of irregular sizes, whose kernels must match the float64 reference on every target."""

import random
from itertools import cycle

import numpy as np
import pytest

from benchmarks.nets import MAIN, conv, linear, pool
from leafsolve import InputError
from leafsolve.compiler.cpu import fusion_groups, winograd
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.trace import Trace
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import eliminate_dead_code
from tests.compiler.helpers import create_backend, run_with_reference
from tests.helpers import assert_close, mark_thorough_except

SEEDS = range(24)
WIDTHS = [1, 2, 3, 7, 13, 16, 17, 31, 32, 53, 67]
TARGETS = {
    "native": None,
    "avx2-many-cores": CpuTarget(lanes=8, registers=16, cores=64),
    "one-core": CpuTarget(cores=1),
    "neon": CpuTarget(lanes=4, registers=32, cores=3),
    "avx512": CpuTarget(lanes=16, registers=32, cores=5),
    "gpu": GpuTarget(max_group_size=256, cores=80),
    "small-gpu": GpuTarget(max_group_size=32, local_floats=1024),
}
CPU_PASSES = {"fusion groups": (fusion_groups, "_slice_members"), "winograd": (winograd, "_WinogradBuilder")}


def get_target(name):
    return TARGETS[name] or open_backend(kernels="cpu").target


@pytest.fixture
def applied_passes(monkeypatch):
    """The names of the CPU passes that have changed a plan so far."""
    names = set()

    def record_calls(name, function):
        return lambda *arguments: names.add(name) or function(*arguments)

    for name, (module, attribute) in CPU_PASSES.items():
        monkeypatch.setattr(module, attribute, record_calls(name, getattr(module, attribute)))
    return names


def sample_layer(choose, shape, input_names):
    def choose_size(*choices):
        return [choose(choices) for _ in shape[2:]] if choose([True, False]) else choose(choices)

    group = choose([1, 1, 1, *(count for count in (2, shape[1]) if shape[1] % count == 0)])
    convolution = {
        "num_output": group * choose(WIDTHS[: 11 if group == 1 else 3]),
        "group": group,
        "bias": choose([True, False]),
        "kernel_size": choose_size(1, 2, 3, 3, 5),
        "stride": choose_size(1, 1, 2, 3),
        "pad": choose_size(0, 1, 2),
        "dilation": choose_size(1, 1, 1, 2),
    }
    pooling = {
        "kernel_size": choose_size(2, 3),
        "stride": choose_size(1, 2, 3),
        "pad": choose_size(0, 1),
        "round_mode": choose(["floor", "ceil"]),
    }
    new_shapes = [[shape[1], -1], [-1, shape[-1]], [-1, 1, shape[1]], shape[:0:-1]]
    return choose([
        *[{"type": "Convolution", **convolution}] * 5,
        {"type": "Deconvolution", **convolution},
        *[{"type": "Pooling", "pool": choose(["max", "average"]), **pooling}] * 2,
        {"type": "Linear", "num_output": choose(WIDTHS)},
        {"type": choose(["TanH", "SiLU", "ELU", "Dropout", "Softmax", "LRN"])},
        {"type": choose(["BatchNorm", "LayerNorm"]), "eps": 0.1},
        {"type": "GroupNorm", "group": choose([1, group, shape[1]]), "eps": 0.1},
        *[{
            "type": "Slice", "axis": choose([1, 1, 2, -1]), "start": choose([0, 1, 3]), "stop": choose([None, -1, 5]),
        }] * 2,
        *[{"type": "Reshape", "shape": choose(new_shapes)}] * 2,
        {"type": choose(["Add", "Multiply", "Concat"]), "inputs": [input_names[-1], choose(input_names)]},
    ])  # fmt: skip


def sample_net(seed):
    """Return six random layers and their input arrays."""
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    batch_size, channel_count = choose([1, 2, 5, 11, 19]), choose(WIDTHS[:9])
    spatial_shape = [choose([1, 5, 8, 13]) for _ in range(choose([1, 2, 2, 2]))]
    shape, layers = (batch_size, channel_count, *spatial_shape), []
    data = rng.standard_normal(shape, np.float32)
    if seed % 4 == 3:
        data = rng.integers(9, size=(batch_size, *spatial_shape))
        layers.append({"type": "Embedding", "name": "layer0", "num_embeddings": 9, "num_output": channel_count})
    while len(layers) < 6:
        input_names = ["data", *(layer["name"] for layer in layers)]
        layer = sample_layer(choose, shape, input_names) | {"name": f"layer{len(layers)}"}
        try:
            graph = NetGraph([Layer.from_config(config) for config in [*layers, layer]], {"data": data.shape})
        except InputError:
            continue
        if np.prod(graph.output_shape) < 100_000:
            layers.append(layer)
            shape = graph.output_shape
    return layers, {"data": data}


def test_random_nets_cover_the_layer_types():
    types = {layer["type"] for seed in SEEDS for layer in sample_net(seed)[0]}
    assert types >= {"Embedding", "Slice", "Reshape", "GroupNorm", "Concat", "Deconvolution", "Pooling", "Linear"}


@pytest.mark.parametrize("seed", mark_thorough_except(SEEDS, *SEEDS[:5]))
def test_random_net_matches_reference(seed):
    backend = create_backend(get_target(list(TARGETS)[seed % len(TARGETS)]), optimized=bool(seed % 6))
    assert_close(*run_with_reference(backend, *sample_net(seed)), 1e-3)


@pytest.mark.parametrize(
    ("target_name", "shape"),
    mark_thorough_except(
        [*zip(TARGETS, cycle([(64, 3, 13, 11), (59, 20, 10, 9), (61, 17, 40)]))],
        "native",
        key=lambda case: case[0],
    ),
)
def test_fusion_groups_and_winograd_match_reference(target_name, shape, applied_passes, monkeypatch):
    """The net is large enough for both CPU passes, and the cores cannot divide its batch evenly."""
    monkeypatch.setattr(winograd, "MAX_COST_RATIO", 100)
    layers = [
        conv(21, 3, 1), {"type": "BatchNorm"}, {"type": "TanH"},
        {"type": "Residual", "layers": [conv(32, 5, 1), {"type": "Dropout"}, conv(21, 3, 2)]},
        pool("average"), conv(40, [4, 3][: len(shape) - 2], 0),
        conv(16, 3, 1, stride=2), {"type": "Deconvolution", "num_output": 16, "kernel_size": 3},
        linear(10),
    ]  # fmt: skip
    target, arrays = get_target(target_name), {"data": np.random.default_rng(0).standard_normal(shape, np.float32)}
    actual, expected = run_with_reference(create_backend(target), layers, arrays)
    del expected["d convolution1.bias"]  # batch normalization makes it zero, so it holds only rounding error
    assert_close(actual, expected, 2e-4)
    assert applied_passes == (set(CPU_PASSES) if isinstance(target, CpuTarget) else set())


@pytest.mark.parametrize("target_name", ["neon", "avx512"])
@pytest.mark.parametrize("net_name", ["lenet", "quick", "resnet20"])
def test_benchmark_nets_use_fusion_groups_and_winograd(net_name, target_name, applied_passes):
    case = MAIN[net_name]
    layers = list(map(Layer.from_config, case.layers[:6]))
    trace = Trace(NetGraph(layers, {"data": (60, *case.sample)}), training=False)
    trace.copy_to_persistent(trace.topology.output.tensor)
    TARGETS[target_name].optimize_phases(eliminate_dead_code([trace.tape.ops]))
    assert applied_passes == set(CPU_PASSES)


@pytest.mark.parametrize("target_name", mark_thorough_except(["native", "neon", "gpu"], "native", "gpu"))
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (linear(211), (67, 4099)),
        ({"type": "Reshape", "shape": [19, 37, 35]}, (3, 35, 19, 37)),
        (linear(1), (5003, 1)),
        (conv(37, 3, 1), (13, 131, 9, 10)),
        (conv(32, 5, 1), (7, 20, 17, 15)),
        (conv(5, 7, 3, 2), (1, 3, 97, 101)),
    ],
)
@pytest.mark.thorough
def test_layers_large_enough_to_split_match_reference(layer, shape, target_name):
    arrays = {"data": np.random.default_rng(0).standard_normal(shape, np.float32)}
    assert_close(*run_with_reference(create_backend(get_target(target_name)), [layer], arrays), 1e-4)
