"""Storage types, and the replacement of copies by views."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import leafsolve
from leafsolve import Net, check_layer
from leafsolve.compiler.views import eliminate_copies
from leafsolve.layers.base import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.probe import run_layers
from leafsolve.net.trace import Trace
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import DType, Graph, ReferenceBackend, Tensor, eliminate_dead_code
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import assert_close, make_config, make_layer, mark_thorough_except, sample_normal

BACKENDS = {
    "numpy": ReferenceBackend,
    "cpu": partial(open_backend, kernels="cpu"),
    "gpu": partial(open_backend, kernels="gpu"),
}
BFLOAT16_TIES = (np.arange(0x3F80, 0x3F88, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
VALUES = np.float32(
    [*BFLOAT16_TIES, 0, -0.7, 2.9, 255.5, 300, -3e9, 3e9, 3.4e38, np.inf, -np.inf, np.nan, *sample_normal(24) * 100]
)


def round_values(dtype):
    if dtype == "bfloat16":
        return torch.tensor(VALUES).bfloat16().float().numpy()
    if dtype == "float16":
        return torch.tensor(VALUES).half().float().numpy()
    return np.float32(
        [0 if np.isnan(x) else int(np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)) for x in VALUES.tolist()]
    )


@pytest.mark.parametrize("backend_name", BACKENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int32", "int8", "uint8"])
def test_store_rounds_even_between_fusible_ops(dtype, backend_name):
    backend = BACKENDS[backend_name]()
    graph = Graph()
    x = Tensor.constant(VALUES)
    narrow = graph.map(x.shape, x.at, dtype=dtype)
    result = Tensor.row_major(x.shape, persistent=True)
    graph.fill(result, lambda i: -narrow[i])
    backend.compile(graph.ops)[0]()
    np.testing.assert_array_equal(np.float32(backend.read(result)), -round_values(dtype))


@pytest.mark.parametrize("backend_name", BACKENDS)
def test_int32_index_is_exact_above_the_float32_integer_range(backend_name):
    backend = BACKENDS[backend_name]()
    graph = Graph()
    size = 2**24 + 4
    table = Tensor.row_major([size], dtype="uint8", persistent=True)
    result = Tensor.row_major([4], persistent=True)
    indices = Tensor.row_major([4], dtype="int32", persistent=True)
    backend.write(table, np.arange(size) % 251)
    backend.write(indices, np.arange(size - 4, size))
    reversed_indices = graph.map([4], lambda i: indices[3 - i], dtype="int32")
    graph.fill(result, lambda i: table[reversed_indices[i]])
    backend.compile(graph.ops)[0]()
    assert backend.read(result).tolist() == [i % 251 for i in range(size - 1, size - 5, -1)]


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", mark_thorough_except(["bfloat16", "float16", "int8", "uint8"], "uint8"))
def test_contractions_accept_narrow_operands(dtype, kernels):
    def emit_projection(tape, x, weight):
        return tape.einsum("nchw,oc->nohw", x, tape.cast(weight, "bfloat16"))

    cast = make_layer(lambda tape, x: tape.cast(x, dtype))
    cast.name = "cast"
    projection = make_layer(emit_projection, weight=(21, 19))
    projection.inputs = "cast"
    convolution = {"type": "Convolution", "name": "conv", "num_output": 21, "kernel_size": 3, "pad": 1}
    layers = [cast, convolution, projection, {"type": "Add", "inputs": ["conv", projection.name]}]
    arrays = {"data": 20 * abs(sample_normal(8, 19, 12, 12))}
    actual, expected = (
        run_layers(backend, layers, arrays)[0] for backend in (open_backend(kernels=kernels), ReferenceBackend())
    )
    assert ("d data" in actual) == ("float" in dtype)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gradient_check_ignores_rounding(dtype):
    assert check_layer(make_layer(lambda tape, x: tape.elementwise(np.sin, tape.cast(x, dtype))), (3, 4)) < 1e-4


def test_weights_load_from_a_bfloat16_file():
    weight = torch.randn(2, 2).bfloat16()
    save_file({"linear1.weight": weight}, "w.safetensors")
    net = Net([{"type": "Linear", "num_output": 2}], {"data": (1, 2)}, weights="w.safetensors")
    np.testing.assert_array_equal(net.learnable_weights_data()[0], weight.float())


def test_uint8_pixels_and_int32_labels_train_like_floats():
    pixels = np.random.default_rng(0).integers(256, size=(30, 3, 5, 4), dtype=np.uint8)
    scaling = {"mean": [90, 100, 110], "scale": 0.01, "std": [1, 2, 3], "augment": True, "val": 0.2}
    configs = [make_config(data={"train": (x, np.arange(30) % 4), **scaling}) for x in (pixels, np.float32(pixels))]
    input_buffers = create_train_step(Job(configs[0]), {}).loader.trace.input_buffers
    assert (input_buffers["data"].dtype, input_buffers["label"].dtype) == (DType.UINT8, DType.INT32)
    uint8_model, float_model = (leafsolve.train(config).model for config in configs)
    assert_close(uint8_model.weights(), float_model.weights(), 1e-6)
    np.testing.assert_allclose(uint8_model.predict(pixels), uint8_model.predict(np.float32(pixels)), atol=1e-6)


CONV = {"type": "Convolution", "num_output": 8, "kernel_size": 1, "bias": False}


def emit_head_product(tape, x):
    split = tape.permute(tape.reshape(x, (4, 2, 4, 5, 6)), (0, 1, 3, 4, 2))
    return tape.reshape(tape.einsum("nhijd,nhijd->nhdij", split, split), x.shape)


@pytest.mark.parametrize(
    ("layers", "copy_count"),
    [
        ([{"type": "Slice", "start": 2, "stop": 7}], 0),
        ([{"type": "Slice", "axis": 2, "start": 1}, CONV | {"kernel_size": 3, "pad": 1}], 1),  # padding must be zeros
        ([{"type": "Reshape", "shape": [8, 30]}], 0),
        ([{"type": "Reshape", "shape": [4, 10, 6]}], 1),
        ([CONV | {"name": "b"}, {"type": "Concat", "inputs": ["a", "b"]}], 0),
        ([make_layer(emit_head_product)], 0),
        ([{"type": "Dropout"}], 0),
    ],
)
def test_copies_become_views_where_the_layout_allows(layers, copy_count):
    layers = [CONV | {"name": "a"}, *layers, CONV]
    arrays = {"data": sample_normal(4, 3, 5, 6)}
    trace = Trace(NetGraph(list(map(Layer.from_config, layers)), {"data": (4, 3, 5, 6)}), training=True)
    trace.copy_to_persistent(trace.topology.output.tensor)
    ops = eliminate_copies(eliminate_dead_code([trace.tape.ops]))[0][1:-1]  # without the input and output copies
    assert sum(not op.loads or op.values[0].op == "load" for op in ops) == copy_count
    assert_close(run_layers(open_backend(), layers, arrays)[0], run_layers(ReferenceBackend(), layers, arrays)[0], 1e-5)
