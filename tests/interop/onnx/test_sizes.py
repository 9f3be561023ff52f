"""The batch sizes and sequence lengths that exported files accept."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from leafsolve.layers import Layer
from tests.interop.onnx.export_helpers import assert_exports, create_model, export_session

EMBEDDING = {"type": "Embedding", "num_embeddings": 9, "num_output": 4}
MEAN = {"type": "Pooling", "pool": "average", "global_pooling": True}
TEXT_NETS = {
    "encoder": [{"type": "PositionEmbedding"}, {"type": "Transformer", "num_heads": 2}, MEAN],
    "decoder": [{"type": "Transformer", "num_heads": 2, "causal": True, "rotary": True}],
    "grouped decoder": [
        {
            "type": "Transformer", "repeat": 2, "num_heads": 4, "num_kv_heads": 2, "head_size": 2, "causal": True,
            "sliding_window": 7, "qk_norm": True, "gated": True, "rotary": True,
            "rotary_scaling": {"type": "yarn", "factor": 2, "original_length": 10},
        }
    ],
    "class token": [{"type": "ClassToken"}, {"type": "Attention", "num_heads": 1}, MEAN],
    "recurrent": [{"type": "LSTM", "num_output": 3, "bidirectional": True, "output": "last"}],
    "convolution": [{"type": "Convolution", "num_output": 3, "kernel_size": 3, "pad": 1}, MEAN],
    "strides": [
        {"type": "Convolution", "num_output": 3, "kernel_size": 3, "pad": 1, "stride": 3},
        {"type": "Pooling", "kernel_size": 3, "pad": 1, "stride": 2},
        MEAN,
    ],
}  # fmt: skip


def create_text_model(layers, length):
    return create_model([EMBEDDING, *layers], **{"data": (2, length), "data.length": (2,)})


def make_tokens(lengths, width):
    tokens = np.random.default_rng(0).integers(1, 9, (len(lengths), width))
    return {"data": np.where(np.arange(width) < np.c_[lengths], tokens, 0), "data.length": np.array(lengths)}


def run_session(session, arrays):
    return session.run(None, {value.name: arrays[value.name] for value in session.get_inputs()})[0]


def test_window_applies_beyond_the_length_of_the_model():
    assert_exports(
        [{"type": "Attention", "num_heads": 2, "causal": True, "sliding_window": 90}], [(2, 4, 5), (1, 4, 120)]
    )


@pytest.mark.parametrize("name", TEXT_NETS)
def test_shorter_text_gives_the_result_of_the_padded_one(name):
    full_length = 140 if name == "decoder" else 20  # above 128, attention has several blocks
    model = create_text_model(TEXT_NETS[name], full_length)
    session = export_session(model)
    assert session.get_inputs()[0].shape == ["rows", "length"]
    arrays = make_tokens([1, 2, 3, 8, 5, 7, 13, full_length], full_length)
    expected = model.net.predict(**arrays)
    for samples in ([0], [1, 0], [2], [3], [4, 1, 5], [7, 6]):
        lengths = arrays["data.length"][samples]
        actual = run_session(session, {"data": arrays["data"][samples, : max(lengths)], "data.length": lengths})
        np.testing.assert_allclose(actual, expected[samples, ..., : actual.shape[-1]], atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "length", "bounds"),
    [
        ({"type": "PositionEmbedding", "max_length": 20}, 21, "from 1 to 20"),
        ({"type": "Convolution", "num_output": 2, "kernel_size": 4}, 3, "at least 4"),
    ],
)
def test_length_out_of_range_is_rejected(layer, length, bounds):
    session = export_session(create_text_model([layer, MEAN], 10))
    assert run_session(session, make_tokens([20], 20)).shape[0] == 1
    with pytest.raises(InvalidArgument, match=f"the sequence length must be {bounds}"):
        run_session(session, make_tokens([length], length))


@pytest.mark.parametrize(
    "layers",
    [
        [{"type": "Linear", "num_output": 2}],
        [{"type": "Reduce", "operation": "mean", "mask_padding": False}],
        [{"type": "Flatten"}, {"type": "Reduce", "operation": "mean"}],
        [{"type": "Flatten"}],
    ],
)
def test_net_that_depends_on_its_padding_declares_its_length(layers):
    assert export_session(create_text_model(layers, 10)).get_inputs()[0].shape == ["rows", 10]


def create_scaling_layer(get_factor):
    class ScaledBySize(Layer):
        def emit(self, tape, x):
            return tape.elementwise(lambda value: value * get_factor(x.shape[0], x.shape[2]), x)

    return ScaledBySize()


@pytest.mark.parametrize(
    ("get_factor", "declared_shape"),
    [
        (lambda batch_size, length: -2 / (length + 1) ** 0.5, ["rows", 4, "length"]),
        (lambda batch_size, length: 3 / length, ["rows", 4, "length"]),
        (lambda batch_size, length: np.log(length + 2), ["rows", 4, 6]),
        (lambda batch_size, length: 2 if length > 500 else 3, ["rows", 4, 6]),
        (lambda batch_size, length: 2 if length == 1 else 3, ["rows", 4, 6]),
        (lambda batch_size, length: 2 + length % 2, ["rows", 4, 6]),
        (lambda batch_size, length: 2 if length % 7 == 0 else 3, ["rows", 4, 6]),
        (lambda batch_size, length: 2 if 64 < length <= 128 else 3, ["rows", 4, 6]),
        (lambda batch_size, length: 2 if batch_size > 1500 else 3, [3, 4, 6]),
        (lambda batch_size, length: 2 if batch_size % 25 == 0 else 3, [3, 4, 6]),
        (lambda batch_size, length: 2 if batch_size == 1 else 3, [3, 4, 6]),
    ],
)
def test_size_is_dynamic_only_if_a_formula_holds(get_factor, declared_shape):
    sizes = zip(declared_shape, (5, 4, 11), strict=True)
    other_shape = tuple(size if isinstance(declared, str) else declared for declared, size in sizes)
    session = assert_exports([create_scaling_layer(get_factor)], [(3, 4, 6), other_shape])
    assert session.get_inputs()[0].shape == declared_shape


def test_plugin_takes_only_the_range_of_lengths_that_was_traced():
    layer = create_scaling_layer(lambda batch_size, length: min(length, 4096))
    session = assert_exports([layer], [(3, 4, 6), (1, 4, 2048)])
    with pytest.raises(InvalidArgument, match="the sequence length must be from 1 to 2048"):
        session.run(None, {"data": np.ones((1, 4, 5000), np.float32)})
