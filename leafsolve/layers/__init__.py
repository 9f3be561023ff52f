"""Layers. Defining a subclass of `Layer` makes it a `type` for configs."""

from typing import TYPE_CHECKING

from leafsolve.layers.activations import (
    ELU,
    GELU,
    Add,
    Dropout,
    HardSigmoid,
    HardSwish,
    Maximum,
    Multiply,
    PReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softplus,
    TanH,
)
from leafsolve.layers.arithmetic import Abs, Clip, Erf, Exp, Log, Power, Scale
from leafsolve.layers.attention import Attention
from leafsolve.layers.base import Layer, Padded, Positionwise
from leafsolve.layers.classification import Accuracy, Hinge, NegativeLogLikelihood, SoftmaxCrossEntropy
from leafsolve.layers.containers import Block, Residual, Sequential
from leafsolve.layers.convolution import Convolution, Deconvolution
from leafsolve.layers.custom import Elementwise, NumpyLayer
from leafsolve.layers.detection import Detections, PriorBox
from leafsolve.layers.ensembles import Ensemble, Members
from leafsolve.layers.graph.layer import Graph
from leafsolve.layers.linear import Bins, ClassToken, Embedding, GridEmbedding, Linear, PositionEmbedding
from leafsolve.layers.losses import (
    BinaryAccuracy,
    Contrastive,
    Huber,
    Loss,
    MeanAbsoluteError,
    MeanSquaredError,
    Metric,
    Poisson,
    Quantile,
    SigmoidCrossEntropy,
)
from leafsolve.layers.normalization import LRN, BatchNorm, GroupNorm, LayerNorm, Normalize, RMSNorm
from leafsolve.layers.pooling import Pooling
from leafsolve.layers.recurrent import GRU, LSTM, RNN
from leafsolve.layers.reductions import ArgMax, Reduce
from leafsolve.layers.resampling import Resize, Unpool, Upsample
from leafsolve.layers.shapes import ChannelShuffle, Concat, Crop, Flatten, Pad, Permute, Reshape, SamePad, Slice
from leafsolve.layers.softmax import LogSoftmax, Softmax
from leafsolve.layers.tape import Tape
from leafsolve.layers.tokens import SegmentEmbedding, TokenPooling
from leafsolve.layers.transformer import Transformer
from leafsolve.params import (
    MSRA,
    Bilinear,
    Constant,
    Gaussian,
    Initializer,
    Param,
    PositiveUnitball,
    Uniform,
    Xavier,
)

if TYPE_CHECKING:
    from leafsolve.interop.pretrained import Pretrained
else:

    def __getattr__(name: str) -> type[Layer]:
        if name != "Pretrained":
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return Layer.find_type(name)


__all__ = [
    "ELU", "GELU", "GRU", "LRN", "LSTM", "MSRA", "RNN", "Abs", "Accuracy", "Add", "ArgMax", "Attention", "BatchNorm",
    "Bilinear", "BinaryAccuracy", "Bins", "Block", "ChannelShuffle", "ClassToken", "Clip", "Concat", "Constant",
    "Contrastive", "Convolution", "Crop", "Deconvolution", "Detections", "Dropout", "Elementwise", "Embedding",
    "Ensemble", "Erf", "Exp", "Flatten", "Gaussian", "Graph", "GridEmbedding", "GroupNorm", "HardSigmoid", "HardSwish",
    "Hinge", "Huber", "Initializer", "Layer", "LayerNorm", "Linear", "Log", "LogSoftmax", "Loss", "Maximum",
    "MeanAbsoluteError", "MeanSquaredError", "Members", "Metric", "Multiply", "NegativeLogLikelihood", "Normalize",
    "NumpyLayer", "PReLU", "Pad", "Padded", "Param", "Permute", "Poisson", "Pooling", "PositionEmbedding",
    "Positionwise", "PositiveUnitball", "Power", "Pretrained", "PriorBox", "Quantile", "RMSNorm", "ReLU", "Reduce",
    "Reshape", "Residual", "Resize", "SamePad", "Scale", "SegmentEmbedding", "Sequential", "SiLU", "Sigmoid",
    "SigmoidCrossEntropy", "Slice", "Softmax", "SoftmaxCrossEntropy", "Softplus", "TanH", "Tape", "TokenPooling",
    "Transformer", "Uniform", "Unpool", "Upsample", "Xavier",
]  # fmt: skip
