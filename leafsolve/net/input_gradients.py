"""The gradient of a net's output with respect to an input, in evaluation mode."""

from collections.abc import Mapping

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.net.inference import Inference
from leafsolve.net.trace import Trace
from leafsolve.ops import Tensor
from leafsolve.ops.tensor import treat_as_constant


class InputGradientPass:
    """A forward and a backward pass of `inference.graph` on `batch_size` samples, for the input `input_name`."""

    def __init__(self, inference: Inference, input_name: str, batch_size: int) -> None:
        graph = inference.graph
        self._inference = inference
        self._trace = trace = Trace(graph, False, batch_size)
        output, variable = trace.topology.output.tensor, trace.inputs[input_name]
        self._output_gradient = Tensor.row_major(output.shape, persistent=True)
        gradient = trace.emit_backward({output: self._output_gradient.at}, [variable]).get_gradient(variable)
        self._result = Tensor.row_major(variable.shape, persistent=True)
        trace.tape.fill(self._result, gradient.at if gradient else lambda *indices: 0)
        with treat_as_constant(parameter.data for parameter in graph.parameters.values()):
            (self._program,) = inference.backend.compile(trace.tape.take_ops())

    def compute_gradient(self, batch: Mapping[str, Array], output_weights: Array) -> Array:
        """Return for each sample of `batch` the gradient of the sum of its outputs times `output_weights`."""
        backend = self._inference.backend
        with self._inference.lock:
            self._trace.upload_batches(backend, batch)
            backend.write(self._output_gradient, np.broadcast_to(output_weights, self._output_gradient.shape))
            self._program(seed=0, draw=0)
            return backend.read(self._result)
