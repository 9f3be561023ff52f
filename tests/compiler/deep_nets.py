"""The training steps of nets with several blocks, for tests of planning."""

from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.trace import TrainingTrace

CONVOLUTION = {"type": "Convolution", "num_output": 16, "kernel_size": 3, "pad": 1}
CONVOLUTION_BLOCK = {"type": "Residual", "layers": [CONVOLUTION, {"type": "BatchNorm"}, {"type": "Dropout"}]}
TRANSFORMER_BLOCK = {"type": "Transformer", "num_heads": 2}


def trace_training_step(layers, sample_shape):
    """Return the ops of a forward and a backward pass of `layers` with a loss."""
    layers = [*layers, {"type": "Linear", "num_output": 3}, {"type": "SoftmaxCrossEntropy"}]
    graph = NetGraph(list(map(Layer.from_config, layers)), {"data": (8, *sample_shape), "label": (8,)})
    return TrainingTrace(graph).ops
