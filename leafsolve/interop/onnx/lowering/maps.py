"""Lowers a `Map` op: each subexpression becomes an array over the loop axes that it depends on."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from onnx import TensorProto

from leafsolve.base.errors import InputError
from leafsolve.interop.onnx.lowering.accesses import AccessLowering
from leafsolve.interop.onnx.lowering.arrays import LabelledArray
from leafsolve.interop.onnx.lowering.contractions import contract_arrays, list_factors
from leafsolve.interop.onnx.lowering.functions import lower_function, round_to_bfloat16
from leafsolve.interop.onnx.lowering.tensors import TensorTable
from leafsolve.interop.onnx.lowering.windows import lower_convolution, lower_pooling
from leafsolve.ops import DType, Expr, Index, Map, to_expr, where
from leafsolve.ops.index import Axis, IndexTerm, LoopCounter, collect_axes, count_points


def lower_map(tensors: TensorTable, op: Map, counters: Sequence[str] = ()) -> None:
    """Add the nodes of `op`. `counters` are the int64 scalars of the enclosing loop, by level."""
    if not lower_convolution(tensors, op):
        _MapLowering(tensors, op, counters).lower_stores()


def _convert_to_dtype(value: LabelledArray, dtype: DType) -> LabelledArray:
    """Round `value` as a store to a tensor of `dtype` does."""
    if dtype is DType.FLOAT16:
        return value.cast().apply_operator("Cast", to=TensorProto.FLOAT16).apply_operator("Cast", to=TensorProto.FLOAT)
    if not dtype.is_integer:
        return round_to_bfloat16(value.cast()) if dtype is DType.BFLOAT16 else value.cast()
    limits = np.iinfo(dtype.numpy_dtype)
    if value.dtype is np.float32:
        is_number = value.apply_operator("Equal", value, dtype=np.bool_)
        value = is_number.apply_operator("Where", value, 0).apply_operator("Clip", limits.min, limits.max)
    return value.cast(np.int64).apply_operator("Clip", limits.min, limits.max)


class _MapLowering:
    def __init__(self, tensors: TensorTable, op: Map, counters: Sequence[str]) -> None:
        self._tensors = tensors
        self._graph = tensors.graph
        self._op = op
        self._counters = counters
        self._accesses = AccessLowering(tensors, self._evaluate_index)
        self._values: dict[Expr, LabelledArray] = {}

    def lower_stores(self) -> None:
        op = self._op
        for node in (*op.values, *(child for target in op.targets for child in target.children)):
            self._evaluate(node)  # all loads precede all stores
        for target, value in zip(op.targets, op.values, strict=True):
            self._accesses.lower_store(op, target, _convert_to_dtype(self._evaluate(value), target.data.tensor.dtype))

    def _evaluate(self, node: Expr) -> LabelledArray:
        if node.op == "constant":  # one for each use, since a size may equal another constant by coincidence
            return LabelledArray.from_scalar(self._graph, node.data)
        if node not in self._values:
            self._values[node] = self._lower_node(node)
        return self._values[node]

    def _lower_node(self, node: Expr) -> LabelledArray:
        match node.op:
            case "scalar":
                raise InputError(f"layer {self._op.label} cannot be exported to ONNX: it reads a run-time scalar")
            case "index":
                return self._evaluate_index(node.indices[0])
            case "load":
                return self._accesses.lower_load(node)
            case "random":
                template = LabelledArray.from_scalar(self._graph, 0).broadcast_to(collect_axes(node.indices))
                return template.apply_operator("RandomUniformLike")
            case "max" | "min":
                pooled = lower_pooling(self._tensors, node.op, node.args[0], node.data)
                return pooled or self._evaluate(node.args[0]).cast().reduce_axes(f"Reduce{node.op.title()}", node.data)
            case "sum":
                term, *limit = node.args
                if limit:
                    term = where(to_expr(Index.of(node.data[0])) < limit[0], term, 0)
                return self._lower_sum(list(list_factors(term, node.data)), node.data)
            case "dot":
                return self._lower_sum(node.args, node.data)
        return lower_function(node, self._evaluate)

    def _lower_sum(self, factors: Sequence[Expr], reduced_axes: Sequence[Axis]) -> LabelledArray:
        """Return the sum of the product of `factors` over `reduced_axes`."""
        varying = [factor for factor in factors if not factor.axes.isdisjoint(reduced_axes)]
        used_axes = [axis for axis in reduced_axes if any(axis in factor.axes for factor in varying)]
        multipliers = [self._evaluate(factor) for factor in factors if factor.axes.isdisjoint(reduced_axes)]
        if len(used_axes) < len(reduced_axes):
            repeat_count = count_points(reduced_axes) // count_points(used_axes)
            multipliers.append(LabelledArray.from_scalar(self._graph, repeat_count))
        return self._multiply([*([self._sum_product(varying, used_axes)] if varying else []), *multipliers])

    def _sum_product(self, factors: Sequence[Expr], reduced_axes: Sequence[Axis]) -> LabelledArray:
        largest_axes = max((factor.axes for factor in factors), key=len)
        left = [factor for factor in factors if factor.axes <= largest_axes]
        right = [factor for factor in factors if not factor.axes <= largest_axes]
        if len(factors) == 1:
            pooled = lower_pooling(self._tensors, "sum", factors[0], reduced_axes)
            return pooled or self._evaluate(factors[0]).cast().reduce_axes("ReduceSum", reduced_axes)
        groups = (left, right) if right else (left[:-1], left[-1:])
        a, b = (self._multiply(list(map(self._evaluate, group))) for group in groups)
        return contract_arrays(a, b, reduced_axes)

    @staticmethod
    def _multiply(arrays: Sequence[LabelledArray]) -> LabelledArray:
        return reduce(lambda a, b: a.apply_operator("Mul", b), (array.cast() for array in arrays))

    def _evaluate_index(self, index: Index) -> LabelledArray:
        summands = [
            self._evaluate_term(term) if factor == 1 else self._evaluate_term(term).apply_operator("Mul", factor)
            for term, factor in index.terms.items()
        ]
        if index.offset or not summands:
            summands.insert(0, LabelledArray.from_scalar(self._graph, index.offset, np.int64))
        return reduce(lambda a, b: a.apply_operator("Add", b), summands)

    def _evaluate_term(self, term: IndexTerm) -> LabelledArray:
        graph = self._graph
        if isinstance(term, LoopCounter):
            return LabelledArray(graph, self._counters[term.level], (), np.int64)
        if isinstance(term, Axis):
            bounds = (graph.add_constant(bound, np.int64) for bound in (0, term.size, 1))
            return LabelledArray(graph, graph.add_node("Range", *bounds), (term,), np.int64)
        return self._evaluate(term.value).cast(np.int64)
