"""Traces a net's evaluation pass at other batch sizes and sequence lengths."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.interop.onnx.lowering.programs import LoweredProgram, lower_program
from leafsolve.layers.containers import Container
from leafsolve.layers.losses import Criterion
from leafsolve.layers.tape import Tape
from leafsolve.net.builder import GraphBuilder
from leafsolve.net.graph import NetGraph
from leafsolve.net.topology import Topology
from leafsolve.ops import DType, Tensor
from leafsolve.ops.index import replace_item

LengthDims = Mapping[str, int]  # by input name, the dimension that has the sequence length


class SizedTrace(NamedTuple):
    sizes: Sequence[int]  # the batch size, and the sequence length if that varies
    topology: Topology
    inputs: list[Tensor]
    outputs: list[Tensor]


class NetTracer:
    """Traces `graph`, without its losses and metrics, from the inputs `input_names` to the layers `output_names`."""

    def __init__(
        self,
        graph: NetGraph,
        weights: Mapping[str, StoredArray],
        input_names: Sequence[str],
        output_names: Sequence[str],
    ) -> None:
        self.graph = graph
        self.input_names = input_names
        self.output_names = output_names
        self.constraints = dict(graph.index_constraints)
        self._parameters = {name: parameter.copy_unbound() for name, parameter in graph.parameters.items()}
        self.weights = {
            x.data: np.asarray(weights[name], np.float32).reshape(x.data.shape) for name, x in self._parameters.items()
        }
        self._layers = []
        for position, layer in enumerate(graph.standalone_layers, 1):
            if not isinstance(layer, Criterion):
                self._layers.append(layer.copy_unbound({}))
                self._layers[-1].name = layer.get_name(position)

    def trace_net(self, sizes: Sequence[int], length_dims: LengthDims) -> SizedTrace:
        inputs = {}
        is_truncated = False
        for name, (_, source) in self.graph.topology.inputs.items():
            shape = (sizes[0], *source.shape[1:])
            if name in length_dims:
                is_truncated = sizes[1] < shape[length_dims[name]]
                shape = replace_item(shape, length_dims[name], sizes[1])
            inputs[name] = Tensor(shape, dtype=DType.INT32 if name in self.constraints else DType.FLOAT32)
        tape = Tape(training=False)
        tape.is_exporting = True
        topology = GraphBuilder(tape, inputs, self._parameters, is_truncated).build(self._layers)
        tensors = inputs | {name: y for node in topology.all_nodes.values() for name, y in node.named_outputs.items()}
        outputs = [tensors[name] for name in self.output_names]
        return SizedTrace(sizes, topology, [inputs[name] for name in self.input_names], outputs)

    def try_tracing(self, sizes: Sequence[int], length_dims: LengthDims) -> SizedTrace | None:
        """Return the trace, or None if a layer rejects `sizes` or would need other parameters for them."""
        try:
            trace = self.trace_net(sizes, length_dims)
        except (InputError, IndexError, ValueError):
            return None
        for node in trace.topology.all_nodes.values():
            if node.layer.reach == "all" and not isinstance(node.layer, Container):  # others may use a prefix
                for key, param in node.layer.weights(*(x.shape for x in node.input_tensors)).items():
                    if key in node.parameters and node.parameters[key].shape != tuple(param.saved_shape or param.shape):
                        return None
        return trace

    def lower_trace(self, trace: SizedTrace) -> LoweredProgram:
        topology = trace.topology
        limits = {
            topology.inputs[name].tensor: constraint.limit
            for name, constraint in self.constraints.items()
            if constraint.ignored_value is None and constraint.min_value >= 0
        }
        nodes = topology.all_nodes.values()
        return lower_program(topology.tape.ops, trace.inputs, trace.outputs, self.weights, nodes, limits)
