"""The option `dtype` of Pretrained: on the device, in files, and against a device's limits."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError, Model, Net
from leafsolve.base.errors import DeviceMemoryError
from leafsolve.compiler.buffer_assignment import get_buffer_bytes
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.interop.pretrained import Pretrained
from leafsolve.net.graph import NetGraph
from leafsolve.ops import DType, ReferenceBackend, Tensor
from leafsolve.storage.model_file import ModelFile, read_model, write_model
from tests.helpers import sample_normal

INPUTS = {"data": (2, 20)}
LAYERS = [{"type": "Linear", "name": "fc", "num_output": 30}]
WEIGHTS = {"fc.weight": sample_normal(30, 20).astype(ml_dtypes.bfloat16), "fc.bias": sample_normal(30)}
PATH = "base.safetensors"


class LimitedBackend(ReferenceBackend):
    """Allows 1000 bytes in one buffer."""

    def require_memory(self, sizes):
        if max(sizes) > 1000:
            raise DeviceMemoryError(max(sizes), 1000, "in one buffer", "this device")


@pytest.fixture(autouse=True)
def write_base_model(isolate_test):
    graph = NetGraph([leafsolve.layers.Layer.from_config(layer) for layer in LAYERS], INPUTS)
    write_model(PATH, ModelFile.create(graph, WEIGHTS, Preprocessing()))


def create_net(model=PATH, backend_type=ReferenceBackend, **options):
    return Net([Pretrained(model=model, **options)], INPUTS, backend=backend_type())


@pytest.mark.parametrize(
    ("dtype", "stored_dtype", "tolerance"),
    [("auto", "bfloat16", 0), ("float32", "float32", 0), ("float16", "float16", 1e-7), ("int8", "int8", 0.02)],
)
def test_frozen_matrices_keep_their_dtype_in_files_and_in_onnx(dtype, stored_dtype, tolerance):
    model = Model(create_net(lr_mult=0, dtype=dtype))
    weight = model.weights()["body.fc.weight"]
    np.testing.assert_allclose(weight, WEIGHTS["fc.weight"].astype(float), rtol=0, atol=tolerance)
    model.save("saved.safetensors")
    tensors = load_file("saved.safetensors")
    assert (tensors["body.fc.weight"].dtype.name, tensors["body.fc.bias"].dtype.name) == (stored_dtype, "float32")

    loaded = leafsolve.load("saved.safetensors")
    assert loaded.net.graph.parameters["body.fc.weight"].dtype == stored_dtype
    np.testing.assert_array_equal(loaded.weights()["body.fc.weight"], weight)
    loaded.export("model.onnx")
    x = sample_normal(2, 20)
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": x})
    np.testing.assert_allclose(output, x @ weight.T + WEIGHTS["fc.bias"], atol=1e-5)


def test_int8_model_is_unfrozen_with_its_values():
    model = Model(create_net(lr_mult=0, dtype="int8"))
    model.save("int8.safetensors")
    net = create_net("int8.safetensors", sublayers={"body": {"lr_mult": 1}})
    parameter = net.graph.parameters["body.body.fc.weight"]
    assert (parameter.is_trained, parameter.dtype) == (True, DType.FLOAT32)
    np.testing.assert_array_equal(Model(net).weights()[parameter.name], model.weights()["body.fc.weight"])


def test_dtype_needs_a_frozen_matrix():
    with pytest.raises(InputError, match="dtype int8 applies to frozen matrices, and the layer has none"):
        create_net(dtype="int8")


def test_narrow_model_that_was_loaded_for_prediction_trains_only_in_a_new_net():
    net = leafsolve.load(PATH).net
    assert net.graph.parameters["fc.weight"].dtype is DType.BFLOAT16
    with pytest.raises(InputError, match=r"Net\(\[net\], inputs\)"):
        net.forward(sample_normal(2, 20))
    assert all(parameter.is_trained for parameter in Net([net], INPUTS).graph.parameters.values())


def test_buffer_limit_names_the_weights_and_a_remedy_that_works():
    with pytest.raises(DeviceMemoryError, match=r"for its trained weights.*lr_mult: 0"):
        create_net(backend_type=LimitedBackend)
    with pytest.raises(DeviceMemoryError, match=r"for body.fc.weight.*int8"):
        create_net(backend_type=LimitedBackend, lr_mult=0)
    assert create_net(backend_type=LimitedBackend, lr_mult=0, dtype="int8").table.frozen[0].nbytes == 30 * (20 + 4)


def test_float32_model_whose_flat_tensor_exceeds_the_buffer_limit_loads_for_prediction():
    layers = [{"type": "Sequential", "repeat": 3, "layers": [{"type": "Linear", "num_output": 12, "bias": False}]}]
    Model(Net(layers, {"data": (2, 12)}, backend=ReferenceBackend())).save("deep.safetensors")
    graph, weights, *_ = read_model("deep.safetensors")
    assert len(Net.from_graph(graph, LimitedBackend(), weights=weights, is_trainable=False).table.frozen) == 3


def test_tensor_beyond_32_bit_offsets_is_rejected():
    assert get_buffer_bytes(Tensor.row_major((152_000, 8192))) > 2**32
    with pytest.raises(DeviceMemoryError, match="32-bit indexing"):
        get_buffer_bytes(Tensor.row_major((2**16, 2**15), dtype=DType.INT8))
