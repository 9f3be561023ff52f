"""Exports a net with its array inputs, for the sizes that it can take."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import get_lengths_name
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.interop.onnx.graph import LENGTH_AXIS_NAME, DeclaredShape, OnnxGraph
from leafsolve.interop.onnx.inputs import allows_any_length, export_array_input
from leafsolve.interop.onnx.lowering.programs import select_ops
from leafsolve.interop.onnx.sizes.selection import SizedProgram, derive_program
from leafsolve.interop.onnx.sizes.tracing import NetTracer
from leafsolve.storage.model_file import ModelFile


class NetOutput(NamedTuple):
    value: str
    sample_shape: DeclaredShape


def export_net(
    graph: OnnxGraph, model: ModelFile, output_names: Sequence[str], encoded_inputs: Mapping[str, str]
) -> tuple[list[NetOutput], int | None]:
    """Add the net of `model` to `graph`. Return its outputs, and its batch size if that is fixed.

    Args:
        graph: Receives the nodes, and an input for each array that the outputs need.
        model: The model.
        output_names: The layer outputs to compute.
        encoded_inputs: The values of the net's inputs that `graph` already computes.
    """
    topology, shapes, preprocessing = model.graph.topology, model.graph.input_shapes, model.preprocessing
    outputs = [topology.outputs[name] for name in output_names]
    select_ops(topology.tape.ops, outputs)  # rejects a NumPy layer before it is called at other sizes
    live_tensors = topology.find_dependencies(outputs)
    input_names = [name for name, tensor in topology.inputs.values() if tensor in live_tensors]
    tracer = NetTracer(model.graph, model.weights, input_names, output_names)
    transform = preprocessing.array_input or ArrayInput()
    resizable_names = [name for name in shapes if name not in encoded_inputs and allows_any_length(transform, name)]
    has_lengths = any(get_lengths_name(name) in topology.inputs for name in input_names)
    sized = derive_program(tracer, resizable_names, has_lengths or bool(preprocessing.inputs.get_text_encoder()))

    length_dims = {name: dim for name, dim in sized.length_dims.items() if name in input_names}
    values = {}
    for name in input_names:
        holds_indices = name in tracer.constraints
        value = encoded_inputs.get(name) or export_array_input(
            graph, name, topology.inputs[name].tensor.shape[1:], transform, holds_indices, length_dims.get(name)
        )
        values[name] = graph.add_cast(value, np.int64 if holds_indices else np.float32)
    size_values = [graph.add_node("Shape", values[input_names[0]], end=1)]
    if length_dims:
        lengths = [graph.add_node("Shape", name, start=dim, end=dim + 1) for name, dim in length_dims.items()]
        size_values.append(lengths[0])
        if zero := _add_length_check(graph, lengths, sized):
            name = next(iter(length_dims))
            values[name] = graph.add_node("Add", values[name], graph.add_node("CastLike", zero, values[name]))
    results = sized.program.emit_nodes(graph, list(values.values()), size_values)
    return [NetOutput(value, _declare_shape(sized, index)) for index, value in enumerate(results)], sized.batch_size


def _add_length_check(graph: OnnxGraph, lengths: Sequence[str], sized: SizedProgram) -> str | None:
    """Add a zero whose node fails unless `lengths` are equal and in range. ONNX has no assertion, so it is a Gather."""
    length, *others = lengths
    violations = [graph.add_node("Not", graph.add_node("Equal", length, other)) for other in others]
    if sized.min_length > 1:
        violations.append(graph.add_node("Less", length, graph.add_integers(sized.min_length)))
    if sized.max_length:
        violations.append(graph.add_node("Greater", length, graph.add_integers(sized.max_length)))
    if not violations:
        return None
    is_violated = reduce(lambda a, b: graph.add_node("Or", a, b), violations)
    zero = graph.add_node("Gather", graph.add_integers(0), graph.add_cast(is_violated, np.int64))
    bounds = f"from {sized.min_length} to {sized.max_length}" if sized.max_length else f"at least {sized.min_length}"
    graph.nodes[-1].name = f"the sequence length must be {bounds}{', and equal in all inputs' if others else ''}"
    return zero


def _declare_shape(sized: SizedProgram, output_index: int) -> DeclaredShape:
    """Return the sample shape of an output, with a name for the sequence length and None for other dynamic sizes."""
    lengths = tuple(trace.sizes[-1] for trace in sized.traces) if sized.length_dims else None
    shapes = [trace.outputs[output_index].shape[1:] for trace in sized.traces]
    return [
        sizes[0] if len(set(sizes)) == 1 else LENGTH_AXIS_NAME if sizes == lengths else None
        for sizes in zip(*shapes, strict=True)
    ]
