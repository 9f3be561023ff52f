"""Checks the general form of each plug-in layer at more sizes, since its code may branch on them.

At the smallest sizes the form is run: an axis of size 1 has no loop, and bounds decide more comparisons, so those
traces cannot be compared node by node.
"""

from collections.abc import Sequence

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.interop.onnx.graph import OnnxGraph, declare_value
from leafsolve.interop.onnx.lowering.programs import lower_program, select_ops
from leafsolve.interop.onnx.lowering.tensors import get_value_dtype
from leafsolve.interop.onnx.sizes.formulas import SizeDependenceError
from leafsolve.interop.onnx.sizes.generalization import GeneralProgram
from leafsolve.interop.onnx.sizes.tracing import LengthDims, NetTracer, SizedTrace
from leafsolve.layers import Elementwise
from leafsolve.ops import Map, Op, ReferenceBackend, Tensor
from leafsolve.ops.graph import flatten_loops

TOLERANCE = 1e-3  # relative to the largest output
# One between each two powers of 2, and multiples of the usual block sizes.
PROBE_SIZES = (12, 25, 48, 100, 192, 360, 1000, 1680)


def find_plugin_labels(tracer: NetTracer, trace: SizedTrace) -> set[str]:
    """Return the labels of the plug-in layers that the outputs depend on, and whose code can read the sizes."""
    nodes = [node for node in tracer.graph.distinct_plugin_nodes if not isinstance(node.layer, Elementwise)]
    live_labels = {op.label for op in select_ops(trace.topology.tape.ops, trace.outputs)}
    return live_labels.intersection(node.op_label for node in nodes)


def _list_probe_sizes(traces: Sequence[SizedTrace]) -> list[Sequence[int]]:
    """Return more sizes to trace, with lengths in the range of `traces`. Large batches have short lengths."""
    if len(traces[0].sizes) == 1:
        return [(batch_size,) for batch_size in PROBE_SIZES]
    lengths = [trace.sizes[1] for trace in traces]
    return list(zip(reversed(PROBE_SIZES), np.clip(PROBE_SIZES, min(lengths), max(lengths)).tolist(), strict=True))


def verify_plugins(
    tracer: NetTracer, traces: Sequence[SizedTrace], small_sizes: Sequence[Sequence[int]], length_dims: LengthDims,
    period: int,
) -> None:  # fmt: skip
    """Raise `SizeDependenceError` unless the general form of `traces` holds for each plug-in at other sizes too."""
    labels = find_plugin_labels(tracer, traces[0])
    if not labels:
        return
    small_traces = [tracer.try_tracing(sizes, length_dims) for sizes in small_sizes]
    traces = [*traces, *filter(None, (tracer.try_tracing(sizes, length_dims) for sizes in _list_probe_sizes(traces)))]
    for label in sorted(labels):
        programs = [lower_program(*_isolate_layer(trace, label), tracer.weights) for trace in traces]
        program = GeneralProgram(programs, [trace.sizes for trace in traces], period)
        if not all(trace and _agrees_with_ops(tracer, program, trace, label) for trace in small_traces):
            raise SizeDependenceError


def _isolate_layer(trace: SizedTrace, label: str) -> tuple[list[Op], list[Tensor], list[Tensor]]:
    """Return the ops, the inputs and the outputs of the layer `label`. The net's inputs provide its lengths."""
    node = trace.topology.all_nodes[label]
    ops = [op for op in trace.topology.tape.ops if set(op.outputs).isdisjoint(node.input_tensors)]
    outputs = list(node.outputs.values())
    return select_ops(ops, outputs), list(dict.fromkeys([*node.input_tensors, *trace.inputs])), outputs


def _agrees_with_ops(tracer: NetTracer, program: GeneralProgram, trace: SizedTrace, label: str) -> bool:
    ops, inputs, outputs = _isolate_layer(trace, label)
    if any(node.op == "random" for op in flatten_loops(ops) if isinstance(op, Map) for node in op.nodes):
        return True
    rng = np.random.default_rng(0)
    arrays: dict[Tensor, Array] = {x: rng.standard_normal(x.shape, np.float32) for x in inputs}
    for tensor, constraint in trace.topology.tape.index_constraints:
        if tensor in arrays:
            arrays[tensor] = rng.integers(constraint.min_value, constraint.limit, tensor.shape)
    arrays = {tensor: array.astype(get_value_dtype(tensor)) for tensor, array in arrays.items()}

    backend = ReferenceBackend()
    for tensor in {tensor for op in ops for tensor in op.inputs}.union(inputs):
        if tensor in arrays or tensor in tracer.weights:
            backend.write(tensor, arrays[tensor] if tensor in arrays else tracer.weights[tensor])
    try:
        results = _run_program(program, list(arrays.values()), trace.sizes)
    except Exception:  # the evaluator raises various types for operands whose shapes do not match
        return False
    return all(map(_is_close, results, backend.evaluate_ops(ops, outputs)))


def _run_program(program: GeneralProgram, arrays: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
    from onnx.reference import ReferenceEvaluator  # slow to import

    graph = OnnxGraph()
    feeds = {graph.create_name(): array for array in arrays}
    graph.inputs = [declare_value(name, array.dtype) for name, array in feeds.items()]
    for index, value in enumerate(program.emit_nodes(graph, list(feeds), list(map(graph.add_integers, sizes)))):
        graph.add_output(f"output {index}", value, (), np.float32)
    with np.errstate(all="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(graph.build_model()).run(None, feeds)))


def _is_close(actual: Array, expected: Array) -> bool:
    tolerance = TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, equal_nan=True)
