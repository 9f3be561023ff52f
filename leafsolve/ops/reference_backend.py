"""A slow backend that executes ops with NumPy in float64, as the reference for generated kernels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from leafsolve.base.arrays import Array
from leafsolve.ops.backend import Backend, Program, write_quantized
from leafsolve.ops.expr import PRIMITIVES, Expr
from leafsolve.ops.graph import Host, Loop, Map, Op, eliminate_dead_code
from leafsolve.ops.index import LOOP_COUNTER_NAMES, Axis, Index, IndexTerm, LoopCounter
from leafsolve.ops.tensor import DType, Tensor

HASH_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))  # shift and multiplier: Chris Wellons's lowbias32


class ReferenceBackend(Backend):
    """Executes ops with NumPy in float64.

    Args:
        smooth: Compute the function that the backward pass differentiates, for finite differences: bfloat16 is not
            rounded, and each detached expression keeps its first value until `detached_values` is cleared.
    """

    def __init__(self, smooth: bool = False) -> None:
        self.smooth = smooth
        self.detached_values: dict[tuple[Map, Expr], Array] = {}
        self._buffers: WeakKeyDictionary[Tensor, Array] = WeakKeyDictionary()

    @property
    def name(self) -> str:
        return "NumPy, float64"

    def require_memory(self, sizes: Sequence[int]) -> None:
        """Accept any `sizes`: host memory has no declared limit."""

    def compile(self, *phases: Sequence[Op]) -> list[Program]:
        return [partial(self._run_ops, ops) for ops in eliminate_dead_code(phases)]

    def write(self, tensor: Tensor, array: ArrayLike, copy: bool = True) -> None:
        if tensor.quantized:
            write_quantized(self.write, tensor, array)
            return
        self.get_array(tensor)[...] = self.round_to_dtype(np.asarray(array), tensor.dtype)

    def read_async(self, tensor: Tensor) -> Callable[[], Array]:
        return self.get_array(tensor).copy().view

    def round_to_dtype(self, values: Array, dtype: DType) -> Array:
        """Round `values` as a store to a tensor of `dtype` does. float32 is not rounded."""
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy_dtype)
            return np.asarray(np.trunc(np.nan_to_num(values.astype(float)).clip(limits.min, limits.max)))
        if dtype is not DType.FLOAT32 and not self.smooth:
            return values.astype(np.float32).astype(dtype.numpy_dtype).astype(float)
        return values

    def get_array(self, tensor: Tensor) -> Array:
        """Return a writable view of `tensor`, allocating its buffer on first use. A quantized one is a copy."""
        if tensor.quantized:
            values, scales = map(self.get_array, tensor.quantized)
            return np.asarray((values.T * scales).T, np.float32).astype(float)
        root = tensor.root
        if root not in self._buffers:
            self._buffers[root] = np.full(root.shape, root.initial_value, float).reshape(-1)
        return self._buffers[root][tensor.offset : tensor.offset + tensor.size].reshape(tensor.shape)

    def evaluate_ops(self, ops: Sequence[Op], results: Sequence[Tensor]) -> list[Array]:
        """Run `ops` once, and return the values of `results`. Each other buffer is freed after its last use."""
        last_uses = {tensor.root: op for op in ops for tensor in (*op.inputs, *op.outputs)}
        for op in ops:
            self._run_ops([op], seed=0, draw=0)
            for tensor in {tensor.root for tensor in op.inputs}.difference(results):
                if last_uses[tensor] is op:
                    self._buffers.pop(tensor, None)
        return list(map(self.read, results))

    def _run_ops(self, ops: Sequence[Op], /, **scalars: Any) -> None:
        for op in ops:
            if isinstance(op, Host):
                self.run_host_op(op)
            elif isinstance(op, Loop):
                for counters in op.iteration_space.list_iterations():
                    self._run_ops(op.body, **scalars, **counters)
            else:
                with np.errstate(all="ignore"):
                    _MapInterpreter(op, self, scalars).run_op()


class _MapInterpreter:
    """Evaluates a `Map` at all points at once, with one array dimension for each loop or reduction axis."""

    def __init__(self, op: Map, backend: ReferenceBackend, scalars: Mapping[str, Any]) -> None:
        self.op = op
        self.backend = backend
        self.scalars = scalars
        self.axes = list(dict.fromkeys([*op.axes, *(axis for node in op.reductions for axis in node.data)]))
        self.grid = dict(zip(self.axes, np.indices([axis.size for axis in self.axes], sparse=True), strict=True))
        self.zero = np.zeros([1] * len(self.axes), int)  # adding it gives a value the full rank
        self.values: dict[Expr, Array] = {}

    def run_op(self) -> None:
        for node in self.op.nodes:
            self.values[node] = self.evaluate_node(node) + self.zero
        loop_grid = [self.grid[axis] for axis in self.op.axes]
        for target, value in zip(self.op.targets, self.op.values, strict=True):
            tensor = target.data.tensor
            offsets, in_bounds, results, *_ = np.broadcast_arrays(
                *self.compute_offsets(target), self.values[value], *loop_grid
            )
            buffer = self.backend.get_array(tensor).reshape(-1)
            if self.op.ordered_axes:
                np.add.at(buffer, offsets[in_bounds], results[in_bounds])
            else:
                buffer[offsets[in_bounds]] = self.backend.round_to_dtype(results[in_bounds], tensor.dtype)

    def evaluate_term(self, term: IndexTerm) -> Any:
        if isinstance(term, LoopCounter):
            return self.scalars[LOOP_COUNTER_NAMES[term.level]]
        return self.grid[term] if isinstance(term, Axis) else self.values[term.value].astype(int)

    def evaluate_index(self, index: Index) -> Array:
        total = self.zero + index.offset
        for term, coefficient in index.terms.items():
            total = total + coefficient * self.evaluate_term(term)
        return total

    def compute_offsets(self, access: Expr) -> tuple[Array, Array]:
        """Return the row-major offsets of a load or a target, and the mask of those that are in bounds."""
        offsets = self.zero
        in_bounds = self.zero == 0
        for index, size in zip(map(self.evaluate_index, access.indices), access.data.tensor.shape, strict=True):
            offsets = offsets * size + index
            in_bounds = in_bounds & (index >= 0) & (index < size)
        return offsets, in_bounds

    def evaluate_node(self, node: Expr) -> Any:
        args = [self.values[arg] for arg in node.args]
        match node.op:
            case "constant":
                return node.data
            case "scalar":
                return float(node.data(self.scalars))
            case "detach" if self.backend.smooth:
                return self.backend.detached_values.setdefault((self.op, node), args[0])
            case "index":
                return self.evaluate_index(node.indices[0]).astype(float)
            case "load":
                offsets, in_bounds = self.compute_offsets(node)
                elements = self.backend.get_array(node.data.tensor).take(offsets, mode="clip")
                return np.where(in_bounds, elements, node.data.fill)
            case "random":
                bits = self.evaluate_index(node.indices[0]).astype(np.uint32)
                for key in args:
                    bits = bits + key.astype(np.uint32)
                    for shift, multiplier in HASH_ROUNDS:
                        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
                return (bits >> 8) / 2**24
            case "sum" | "max" | "min" | "dot":
                return self.evaluate_reduction(node, args)
        return PRIMITIVES[node.op](*args)

    def evaluate_reduction(self, node: Expr, args: list[Array]) -> Any:
        reduced_dims = tuple(map(self.axes.index, node.data))
        terms = np.broadcast_arrays(args[0], *(self.grid[axis] for axis in node.data))[0]
        if node.op == "dot":
            all_dims = list(range(len(self.axes)))
            output_dims = [dim for dim in all_dims if dim not in reduced_dims]
            result = np.einsum(terms, all_dims, args[1], all_dims, output_dims, optimize=True)
            return np.expand_dims(result, reduced_dims)
        if len(args) > 1:  # a sum with a limit
            terms = np.where(self.grid[node.data[0]] < args[1], terms, 0)
        return getattr(np, node.op)(terms, axis=reduced_dims, keepdims=True)
