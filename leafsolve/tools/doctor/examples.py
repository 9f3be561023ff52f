"""A small config and inputs for every built-in layer, used by the device self-test and the test suite."""

from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.ops import Shape

# Input shapes.
IMAGE = (3, 6, 7, 5)
SEQUENCE = (3, 4, 11)
MATRIX = (5, 7)

INPUT_NAMES = ("data", "b", "c")
CLASS_OPTIONS: dict[str, Any] = {"class_weights": [1.0, 2.0, 0.5, 0.0], "ignore_label": 1}


class Example(NamedTuple):
    config: dict[str, Any]  # of one layer, named "it"
    arrays: dict[str, Array]  # its inputs by name


def make_indices(limit: int, *shape: int) -> Array:
    """Return an array of `shape` with deterministic integers in [0, limit)."""
    return np.arange(np.prod(shape)).reshape(shape) * 7 % limit


def make_example(layer_type: str, *inputs: Shape | Array, **options: Any) -> Example:
    """Return an example of `layer_type` with `options`. An input that is a shape gets standard normal values."""
    rng = np.random.default_rng(0)
    values = [rng.standard_normal(item, np.float32) if isinstance(item, tuple) else item for item in inputs]
    arrays = dict(zip(INPUT_NAMES, values, strict=False))
    config = {"type": layer_type, "name": "it", "inputs": list(arrays), **options}
    if "lengths" in options:
        batch_size, *_, max_length = values[-1].shape
        arrays[options["lengths"]] = np.linspace(max_length, 1, batch_size).astype(int)
    return Example(config, arrays)


LAYER_EXAMPLES = [
    make_example("Linear", MATRIX, num_output=3),
    make_example("Linear", IMAGE, num_output=17, bias=False),
    make_example("Convolution", IMAGE, num_output=5, kernel_size=3, pad=1),
    make_example(
        "Convolution", IMAGE, num_output=4, kernel_size=(3, 2), stride=(2, 1), pad=(2, 0), dilation=2, group=2
    ),
    make_example("Convolution", IMAGE, num_output=6, kernel_size=3, stride=2, group=6, bias=False),
    make_example("Convolution", SEQUENCE, num_output=5, kernel_size=2, stride=3),
    make_example("Deconvolution", IMAGE, num_output=4, kernel_size=4, stride=2, pad=1, group=2),
    make_example("Deconvolution", SEQUENCE, num_output=3, kernel_size=3, stride=2, dilation=2),
    make_example("Deconvolution", IMAGE, num_output=2, kernel_size=1, stride=3, bias=False),
    make_example("Embedding", make_indices(5, 3, 4), num_embeddings=6, num_output=19),
    make_example("Pooling", IMAGE, kernel_size=2),
    make_example("Pooling", IMAGE, kernel_size=3, stride=2, pad=1, round_mode="ceil"),
    make_example("Pooling", (2, 3, 8, 6), pool="average", kernel_size=3, stride=2, pad=1, round_mode="ceil"),
    make_example("Pooling", SEQUENCE, pool="average", kernel_size=2, stride=3),
    make_example("Pooling", IMAGE, global_pooling=True),
    make_example("Pooling", IMAGE, pool="average", global_pooling=True),
    make_example("Upsample", IMAGE, scale=(2, 3)),
    make_example("Resize", IMAGE, size=(9, 3)),
    make_example("Resize", SEQUENCE, scale=2, coordinates="align_corners"),
    make_example("Resize", IMAGE, (3, 1, 4, 12), mode="nearest", coordinates="asymmetric"),
    make_example("Unpool", (3, 6, 4, 3), IMAGE, kernel_size=2),
    make_example("Reduce", IMAGE, operation="mean", axes=[1, -1], keep=True),
    make_example("ArgMax", SEQUENCE, axis=2, top_k=2),
    make_example("Pad", IMAGE, before=(0, 2), after=1, value=-1.5),
    make_example("Pad", IMAGE, before=(0, 2), after=4, reflect=True),
    make_example("Crop", IMAGE, (3, 1, 4, 4), offset=(2, 1)),
    make_example("ChannelShuffle", IMAGE, group=2),
    make_example("SamePad", IMAGE, kernel_size=(3, 5), stride=2),
    make_example("ClassToken", SEQUENCE),
    make_example("GridEmbedding", IMAGE, size=(3, 13)),
    *(make_example(layer_type, IMAGE) for layer_type in ("HardSigmoid", "HardSwish")),
    make_example("Normalize", SEQUENCE),
    make_example("Softmax", IMAGE, axis=-1),
    make_example("GELU", MATRIX, approximate=True),
    make_example("Erf", MATRIX),
    make_example("Bins", MATRIX, num_bins=4, num_output=3),
    make_example("BatchNorm", IMAGE),
    make_example("BatchNorm", MATRIX, eps=0.1, momentum=0.3, affine=False),
    make_example("BatchNorm", SEQUENCE, frozen=True),
    make_example("LayerNorm", IMAGE),
    make_example("LayerNorm", MATRIX, eps=0.1, bias=False),
    make_example("GroupNorm", IMAGE, group=3),
    make_example("GroupNorm", SEQUENCE, group=2, affine=False),
    make_example("LRN", IMAGE),
    make_example("LRN", SEQUENCE, size=4, alpha=2.0, beta=0.6, k=2.0),
    *(
        make_example(layer_type, IMAGE)
        for layer_type in ("ReLU", "PReLU", "ELU", "GELU", "SiLU", "Sigmoid", "TanH", "Softplus", "Flatten")
    ),
    make_example("ReLU", MATRIX, negative_slope=-0.3),
    make_example("ELU", MATRIX, alpha=0.4),
    make_example("PReLU", SEQUENCE, channel_shared=True),
    make_example("Scale", IMAGE),
    make_example("Scale", IMAGE, num_axes=2, weight=False),
    make_example("Power", MATRIX, power=1.3, scale=0.2, shift=2.0),
    make_example("Clip", MATRIX, min=-0.5, max=1.0),
    make_example("Abs", MATRIX),
    make_example("Exp", MATRIX),
    make_example("Log", (make_indices(5, *MATRIX) + 0.5).astype(np.float32)),
    *(make_example(layer_type, shape) for layer_type in ("Softmax", "LogSoftmax") for shape in (MATRIX, IMAGE)),
    make_example("Dropout", IMAGE, ratio=0.3),
    *(make_example(layer_type, IMAGE, (3, 6, 1, 1), (3, 1, 7, 5)) for layer_type in ("Add", "Multiply", "Maximum")),
    make_example("Concat", IMAGE, (3, 1, 7, 5), IMAGE),
    make_example("Concat", SEQUENCE, (3, 4, 2), axis=-1),
    make_example("Slice", IMAGE, start=1, stop=-2),
    make_example("Slice", IMAGE, axis=2, start=3),
    make_example("Reshape", IMAGE, shape=[5, -1, 3]),
    make_example("Permute", IMAGE, order=[0, 3, 1, 2]),
    make_example("Linear", SEQUENCE, num_output=5, flatten=False),
    make_example("LayerNorm", SEQUENCE, over="channels"),
    make_example("RMSNorm", SEQUENCE),
    make_example("PositionEmbedding", SEQUENCE, max_length=13),
    make_example("PositionEmbedding", (2, 4, 6), make_indices(3, 2, 6), padding_index=1),
    make_example("SegmentEmbedding", (2, 4, 5), make_indices(2, 2, 5)),
    make_example("TokenPooling", SEQUENCE, pool="weighted", skip=2, lengths="length"),
    make_example("Attention", (2, 4, 150), num_heads=2, relative_buckets=32, lengths="length"),
    make_example("Pooling", SEQUENCE, global_pooling=True, lengths="length"),
    make_example("Pooling", SEQUENCE, pool="average", global_pooling=True, lengths="length"),
    make_example("Attention", SEQUENCE, num_heads=2, causal=True, rotary=True),
    make_example("Attention", SEQUENCE, (3, 4, 6), num_heads=1, bias=False, lengths="length"),
    make_example("Attention", (2, 4, 150), num_heads=2, causal=True, lengths="length"),
    make_example("Transformer", SEQUENCE, num_heads=2, hidden=7, activation="relu", norm_first=False, lengths="length"),
    make_example(
        "Transformer", (2, 6, 150), num_heads=4, num_kv_heads=2, head_size=4, causal=True, sliding_window=20,
        rotary=True, rotary_base=500.0, qk_norm=True, bias=False, qkv_bias=True, gated=True, hidden=7,
        activation="silu", norm="rms",
    ),
    make_example("RNN", SEQUENCE, num_output=3, output="last", bias=False),
    make_example("GRU", SEQUENCE, num_output=5, bidirectional=True, output="last", lengths="length"),
    make_example("LSTM", SEQUENCE, num_output=5, bidirectional=True, lengths="length"),
    make_example("Sequential", MATRIX, layers=[{"type": "Linear", "num_output": 4}, {"type": "TanH"}], repeat=2),
    make_example("Net", MATRIX, layers=[{"type": "Linear", "num_output": 4, "inputs": "data"}]),
    make_example("Residual", MATRIX, layers=[{"type": "Linear", "num_output": 7}]),
    make_example(
        "Residual", MATRIX, layers=[{"type": "Linear", "num_output": 2}], shortcut=[{"type": "Linear", "num_output": 2}]
    ),
]  # fmt: skip
CRITERION_EXAMPLES = [
    make_example("SoftmaxCrossEntropy", MATRIX, make_indices(7, 5)),
    make_example(
        "SoftmaxCrossEntropy", SEQUENCE, make_indices(4, 3, 11), label_smoothing=0.2, loss_weight=0.5, **CLASS_OPTIONS
    ),
    make_example("NegativeLogLikelihood", SEQUENCE, make_indices(4, 3, 11), **CLASS_OPTIONS),
    make_example("SigmoidCrossEntropy", MATRIX, make_indices(5, *MATRIX) / 4),
    *(make_example(layer_type, IMAGE, IMAGE) for layer_type in ("MeanSquaredError", "MeanAbsoluteError", "Huber")),
    make_example("Poisson", MATRIX, MATRIX),
    make_example("Quantile", (4, 6), (4, 2), quantiles=[0.1, 0.5, 0.8]),
    make_example("Huber", MATRIX, MATRIX, delta=0.3, reduction="per_sample"),
    make_example("Hinge", MATRIX, make_indices(3, 5)),
    make_example("Hinge", MATRIX, make_indices(3, 5), squared=True),
    make_example("Contrastive", MATRIX, MATRIX, make_indices(2, 5), margin=4.0),
    make_example("Accuracy", (20, 3), make_indices(3, 20)),
    make_example("Accuracy", SEQUENCE, make_indices(4, 3, 11), top_k=2, ignore_label=0),
    make_example("BinaryAccuracy", MATRIX, make_indices(2, *MATRIX)),
]
