"""Lowers the ops between some input and output tensors to a graph."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.interop.onnx.graph import OnnxGraph
from leafsolve.interop.onnx.lowering.fused_layers import FusedOp, is_fusable
from leafsolve.interop.onnx.lowering.loops import lower_loop
from leafsolve.interop.onnx.lowering.maps import lower_map
from leafsolve.interop.onnx.lowering.tensors import TensorTable
from leafsolve.layers.recurrent import Recurrent
from leafsolve.net.node import Node
from leafsolve.ops import Host, Loop, Map, Op, Tensor
from leafsolve.ops.graph import eliminate_dead_ops


class LoweredProgram(NamedTuple):
    """A graph that computes the float32 values `outputs` from the values `inputs`, which it does not define."""

    graph: OnnxGraph
    inputs: list[str]
    outputs: list[str]


def select_ops(ops: Sequence[Op], outputs: Iterable[Tensor]) -> list[Op]:
    """Return the ops that `outputs` depend on, or raise `InputError` if ONNX cannot express one."""
    live_tensors = set(outputs)
    selected = eliminate_dead_ops(ops, live_tensors)
    for op in selected:
        if isinstance(op, Host):
            raise InputError(
                f"layer {op.label} cannot be exported to ONNX: it runs NumPy code on the host; define emit instead"
            )
        if any(tensor.persistent and tensor.root in live_tensors for tensor in op.outputs):
            raise InputError(f"layer {op.label} cannot be exported to ONNX: it keeps a state between predictions")
    return selected


def _fuse_layers(ops: Sequence[Op], nodes: Iterable[Node]) -> list[Op]:
    """Return `ops` with a `FusedOp` for the writers of each fusable node's output, unless a parent's loop is one."""
    loop_outputs = {tensor for op in ops if isinstance(op, Loop) for tensor in op.outputs}
    fused_ops = {
        node.output: FusedOp(node)
        for node in nodes
        if is_fusable(node) and (isinstance(node.layer, Recurrent) or node.output not in loop_outputs)
    }
    last_writers = {tensor: op for op in ops for tensor in op.outputs}
    result: list[Op] = []
    for op in ops:
        outputs = [tensor for tensor in op.outputs if tensor in fused_ops]
        result += [cast(Op, fused_ops[y]) for y in outputs if last_writers[y] is op] if outputs else [op]
    return result


def lower_program(
    ops: Sequence[Op], inputs: Sequence[Tensor], outputs: Sequence[Tensor], weights: Mapping[Tensor, Array],
    nodes: Iterable[Node] = (), validated_limits: Mapping[Tensor, int] = {},
) -> LoweredProgram:  # fmt: skip
    """Lower `ops`. An input of an integer type is an int64 value, and any other is float32.

    Args:
        ops: In execution order.
        inputs: The tensors that the caller provides.
        outputs: The tensors to compute.
        weights: The values of the parameters.
        nodes: The layers that may be replaced by a fused operator.
        validated_limits: The exclusive upper bound of each input that holds indices.
    """
    graph = OnnxGraph("leafsolve/net")
    tensors = TensorTable(graph, weights)
    tensors.validated_limits.update(validated_limits)
    input_names = [graph.create_name() for _ in inputs]
    for tensor, name in zip(inputs, input_names, strict=True):
        tensors.set_value(tensor, name)
    ops = select_ops(_fuse_layers(ops, nodes), outputs)
    read_counts = Counter([*outputs, *(tensor for op in ops for tensor in op.inputs)])
    for op in ops:
        if isinstance(op, FusedOp):
            op.lower_layer(tensors)
        elif isinstance(op, Loop):
            lower_loop(tensors, op, {y for y in op.outputs if read_counts[y] > (y in op.inputs)})
        else:
            lower_map(tensors, cast(Map, op))
    return LoweredProgram(graph, input_names, list(map(tensors.get_value, outputs)))
