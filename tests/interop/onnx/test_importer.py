"""Imported ONNX graphs, against ONNX Runtime and PyTorch."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper, parser
from PIL import Image
from torch import nn
from torch.nn import functional as F

import leafsolve
from leafsolve import InputError, Model, Net
from leafsolve.ops import ReferenceBackend
from tests.helpers import load_reference_model, run_cli, sample_normal
from tests.layer_cases import LAYER_CASES

# Layers whose exported graphs have operators that the importer does not support.
NON_IMPORTABLE_LAYERS = ("Attention", "Transformer", "RNN", "GRU", "LSTM", "ClassToken", "ArgMax", "Bins", "Unpool")


def write_model(body, input_shape="N,4,7,6", **initializers):
    """Write m.onnx, with a graph from x to y whose nodes are `body` in ONNX's text syntax."""
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[{input_shape}] x) => (float[] y) {{ {body} }}'
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items()
    )
    onnx.save(model, "m.onnx")


def import_model(**options):
    return load_reference_model(leafsolve.import_onnx("m.onnx", "out", **options))


KERNEL = sample_normal(4, 4, 3, 2)
SCALES = np.float32([1, 1, 2, 1.5])
GRAPH_INITIALIZERS = {
    "y = Conv <pads = [0, 2, 1, 0], strides = [2, 1]> (x, w)": {"w": KERNEL},
    'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w)': {"w": KERNEL},
    "y = ConvTranspose <pads = [1, 0, 0, 0], strides = [2, 3], output_padding = [1, 2]> (x, w)": {"w": KERNEL},
    'y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)': {"w": KERNEL},
    'y = MaxPool <auto_pad = "SAME_UPPER", kernel_shape = [2, 3], strides = [2, 2]> (x)': {},
    "y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2], ceil_mode = 1> (x)": {},
    "y = AveragePool <kernel_shape = [3, 2], pads = [0, 1, 2, 0], count_include_pad = 1> (x)": {},
    'y = Resize <mode = "linear"> (x, , s)': {"s": SCALES},
    'y = Resize <nearest_mode = "round_prefer_ceil"> (x, , s)': {"s": SCALES[[0, 2, 3, 1]]},
    "y = Pad (x, p)": {"p": [0, 1, 2, 0, 0, 0, 1, 0]},
    "a = Sub (c, x) b = Div (a, d) y = Min (b, x)": {"c": sample_normal(6), "d": 3 + sample_normal(4, 7, 1) ** 2},
    "a = MatMul (x, w) b = HardSwish (a) y = Softmax <axis = 2> (b)": {"w": sample_normal(6, 5)},
    "s = Shape (x) n = Gather (s, z) t = Concat <axis = 0> (n, m) y = Reshape (x, t)": {"z": [0], "m": [-1, 7]},
    "a, b = Split <axis = 1> (x) c = Unsqueeze (b, i) y = Tile (c, r)": {"i": [3], "r": [1, 1, 1, 2, 1]},
    "a = ReduceMean <axes = [1, 2], keepdims = 0> (x) y = Gemm <alpha = 2.0> (a, w, c)": {
        "w": sample_normal(6, 3),
        "c": sample_normal(3),
    },
}


@pytest.mark.parametrize("body", GRAPH_INITIALIZERS)
def test_operators_match_onnx_runtime(body):
    write_model(body, **GRAPH_INITIALIZERS[body])
    x = sample_normal(3, 4, 7, 6)
    (expected,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": x})
    np.testing.assert_allclose(import_model().predict(x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "arrays"),
    [case for case in LAYER_CASES if not case.id.startswith(NON_IMPORTABLE_LAYERS) and "lengths" not in case.id],
)
def test_exported_layer_round_trips(config, arrays):
    net = Net([config], {name: array.shape for name, array in arrays.items()}, backend=ReferenceBackend())
    for array in net.table.get_arrays().values():
        array.assign(np.random.default_rng(0).uniform(0.1, 1, array.shape))
    Model(net).export("m.onnx")
    np.testing.assert_allclose(import_model().predict(**arrays), net.predict(**arrays), rtol=1e-4, atol=1e-5)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 4, 3, 2, 1)
        self.up = nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)

    def forward(self, x):
        hidden = F.silu(self.down(x))
        upsampled = F.interpolate(hidden, scale_factor=2, mode="bilinear")
        return torch.cat([self.up(hidden), upsampled, x], 1), hidden.mean((2, 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_static_graph_takes_any_batch_and_image_size_and_keeps_all_outputs():
    module, x = UNet(), torch.rand(3, 3, 10, 14)
    torch.onnx.export(module, x[:1, :, :8, :8], "m.onnx", output_names=["mask", "code"], dynamo=False)
    run_cli("import", "onnx", "m.onnx", "--out", "out", "--set", "data.scale=0.5")
    outputs = load_reference_model("out").outputs(2 * x.numpy(), ["mask", "code"])
    for actual, expected in zip(outputs.values(), module(x), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)

    Image.new("RGB", (6, 12), (2, 4, 6)).save("a.png")
    run_cli("predict", "out", "a.png", "--out", "all.npz")
    np.testing.assert_allclose(np.load("all.npz")["mask"][0, -3:], np.ones((3, 12, 6)) * [[[1]], [[2]], [[3]]])


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("s = ReduceSum (x, a) y = Div (s, n)", {"a": [2, 3], "n": np.float32(42)}),
        ("y = Mul (x, c)", {"c": np.float32(1 / 7)}),
        ("y = AveragePool <kernel_shape = [7, 6], strides = [7, 6]> (x)", {}),
        ("y = Slice (x, b, e, a)", {"b": [2], "e": [5], "a": [2]}),
        ("y = Resize (x, , , s)", {"s": [1, 3, 14, 12]}),
        ("y = Reshape (x, s)", {"s": [1, 3, -1, 6]}),
    ],
)
def test_constants_of_a_fixed_image_size_are_not_used_at_another(body, constants):
    write_model(body, "1,3,7,6", **constants)
    model = import_model()
    with pytest.raises(InputError, match=r"shape \(3, 7, 6\), not \(3, 9, 8\)"):
        model.predict(sample_normal(2, 3, 9, 8))
    with pytest.raises(InputError, match=r"node .* may hold only for that size"):
        Net(model.net.graph.layers, {"data": (2, 3, 9, 8)}, backend=ReferenceBackend())
    expected = model.predict(np.ones((1, 3, 7, 6)))
    np.testing.assert_array_equal(model.predict([Image.new("RGB", (8, 9), (1, 1, 1))]), expected)


def test_channels_last_graph_takes_images():
    write_model("y = Relu (x)", "N,5,6,3")
    outputs = import_model(overrides={"data.mean": [1, 2, 3]}).predict([Image.new("RGB", (6, 5), (2, 4, 6))])
    np.testing.assert_allclose(outputs[0], np.broadcast_to([1, 2, 3], (5, 6, 3)))


def test_each_unsupported_feature_is_reported_once():
    write_model("a = Det (x) b = Det (a) c = Relu <slope = 2.0> (b) d = my.Relu (c) y = Exp (d, x)")
    with pytest.raises(InputError) as error:
        import_model()
    features = [line.split(": ")[-1] for line in str(error.value).splitlines()[1:]]
    assert features == [
        "the operator Det (and in 1 more location)",
        "the attribute slope of Relu",
        "the operator my.Relu",
        "input 2 of Exp",
    ]
    assert not Path("out").exists()


def test_dynamic_sizes_are_computed_for_each_input():
    body = "s = Shape <start = 2> (x) n = ReduceProd (s) f = Cast <to = 1> (n) y = Div (x, f)"
    write_model(body, "N,3,H,W")
    model = import_model()
    for x in (sample_normal(2, 3, 5, 4), sample_normal(1, 3, 2, 9)):
        np.testing.assert_allclose(model.predict(x), x / x[0, 0].size, rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"), [("b = LeakyRelu <alpha: float = @slope> (a)", ""), ("b = my.F (a)", "nested")]
)
def test_local_function_is_expanded_unless_it_is_recursive(body, message):
    imports = 'opset_import: ["": 17, "my": 1]'
    graph = f"<ir_version: 8, {imports}> g (float[N,3] x) => (float[N,3] y) {{ y = my.F <slope = 0.5> (x) }}"
    onnx.save(parser.parse_model(f'{graph} <domain: "my", {imports}> F <slope> (a) => (b) {{ {body} }}'), "m.onnx")
    if message:
        with pytest.raises(InputError, match=message):
            import_model()
    else:
        np.testing.assert_array_equal(import_model().predict(np.float32([[-2, 0, 2]])), [[-1, 0, 2]])


def test_predict_on_an_onnx_file_suggests_importing_it():
    write_model("y = Relu (x)")
    assert "leafsolve import onnx" in run_cli("predict", "m.onnx", "m.onnx", status=2).stderr


def test_truncated_file_is_rejected():
    write_model("y = Relu (x)")
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes()[:-30])
    with pytest.raises(InputError, match="is corrupt"):
        import_model()
