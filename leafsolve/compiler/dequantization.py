"""Replaces the loads of quantized tensors by loads of their int8 values and their scales.

A matmul reads the int8 values directly. Its scales multiply the sum if they are constant along the reduction, as in a
forward pass, and otherwise the other operand. A convolution reads a float32 copy, which Winograd's method needs.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from leafsolve.ops import DType, Expr, Graph, Host, Index, Loop, Map, Op, Phases, Tensor
from leafsolve.ops.graph import flatten_loops
from leafsolve.ops.rewriting import reindex_expr, rewrite_exprs
from leafsolve.ops.tensor import covers_tensor, is_in_bounds
from leafsolve.ops.window import ConvolutionInfo


def lower_quantized_loads(phases: Phases) -> Phases:
    """Return `phases` in which only `Host` ops read a tensor that has `quantized` storage."""
    ops = [op for ops in phases for op in flatten_loops(ops)]
    if not any(tensor.quantized for op in ops for tensor in op.inputs):
        return phases
    lowering = _Lowering(Counter(tensor for op in ops for tensor in op.outputs))
    return list(map(lowering.lower_phase, phases))


def _is_quantized_load(node: Expr) -> bool:
    return node.op == "load" and node.data.tensor.quantized is not None


def _load_factors(load: Expr) -> tuple[Expr, Expr]:
    """Return the int8 value and the scale whose product is `load`, or 0 out of bounds."""
    values, scales = load.data.tensor.quantized
    return values.at(*load.indices), scales.at(load.indices[0])


class _Lowering:
    def __init__(self, writer_counts: Counter[Tensor]) -> None:
        self._writer_counts = writer_counts
        self._graph = Graph()
        self._views: dict[Tensor, tuple[Expr, Expr]] = {}  # the target and the load of each copy, such as a slice
        self._float_copies: dict[Tensor, Tensor] = {}

    def lower_phase(self, ops: Iterable[Op]) -> list[Op]:
        for op in ops:
            self._graph.label = op.label
            if isinstance(op, Loop):
                body = Graph(op.label)
                for body_op in op.body:
                    body.add_op(self._lower_map(body_op, body))
                op = op.replace_body(body.ops)
            elif not isinstance(op, Host):
                op = self._lower_map(op, self._graph)
            self._graph.add_op(op)
        return self._graph.take_ops()

    def _lower_map(self, op: Map, body: Graph) -> Map:
        """Return `op` without quantized loads, after adding the ops that it needs to `body`."""
        if not any(tensor.quantized or tensor in self._views for tensor in op.inputs):
            return op
        if op.convolution:
            windows, *tensors = op.convolution
            op = replace(op, convolution=ConvolutionInfo(windows, *map(self._get_float_copy, tensors)))
            return op.transform_exprs(partial(rewrite_exprs, rule=self._load_float_copy))
        op = op.transform_exprs(partial(rewrite_exprs, rule=self._resolve_view))
        if body is self._graph:
            self._record_view(op)
        for rule in (partial(self._lower_dot, op, body), self._lower_load):
            op = op.transform_exprs(partial(rewrite_exprs, rule=rule))
        return op

    def _record_view(self, op: Map) -> None:
        target, value = op.targets[0], op.values[0]
        tensor = target.data.tensor
        is_scratch = not (tensor.persistent or tensor.base or tensor.subtensors) and tensor.dtype is DType.FLOAT32
        is_only_write = self._writer_counts[tensor] == 1 and covers_tensor(target) and not op.ordered_axes
        if is_scratch and is_only_write and _is_quantized_load(value) and not value.children:
            self._views[tensor] = target, value

    def _resolve_view(self, node: Expr) -> Expr:
        if node.op != "load" or node.data.tensor not in self._views or not is_in_bounds(node):
            return node
        target, value = self._views[node.data.tensor]
        return reindex_expr(value, target.indices, *node.indices)

    def _lower_dot(self, op: Map, body: Graph, node: Expr) -> Expr:
        if node.op != "dot":
            return node
        operands, factor = list(node.args), None
        for side in (1, 0):
            weight, other = operands[side], operands[1 - side]
            if not _is_quantized_load(weight):
                continue
            value, scale = _load_factors(weight)
            if weight.data.fill or _is_quantized_load(other):
                operands[side] = self._load_float_copy(weight)
            elif scale.axes.isdisjoint(node.data):
                operands[side], factor = value, scale
            elif scale.axes <= other.axes:
                indices = [Index.of(axis) for axis in (*op.axes, *node.data) if axis in other.axes]
                operands[side], operands[1 - side] = value, body.tensor(indices, other * scale).at(*indices)
            else:
                operands[side] = self._load_float_copy(weight)
        dot = Expr("dot", operands, data=node.data)
        return dot if factor is None else dot * factor

    def _lower_load(self, node: Expr) -> Expr:
        if not _is_quantized_load(node) or node.data.fill:
            return self._load_float_copy(node)
        value, scale = _load_factors(node)
        return value * scale

    def _load_float_copy(self, node: Expr) -> Expr:
        if not _is_quantized_load(node):
            return node
        return self._get_float_copy(node.data.tensor).at(*node.indices, fill=node.data.fill)

    def _get_float_copy(self, tensor: Tensor) -> Tensor:
        if tensor.quantized and tensor not in self._float_copies:
            self._float_copies[tensor] = tensor.create_like()
            self._graph.fill(self._float_copies[tensor], lambda *indices: self._lower_load(tensor.at(*indices)))
        return self._float_copies.get(tensor, tensor)
