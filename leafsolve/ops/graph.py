"""The three op types that a training step consists of, and a builder for lists of ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.ops.expr import REDUCTIONS, Expr, Value, collect_nodes, to_expr
from leafsolve.ops.index import LOOP_COUNTER_NAMES, Axis, Index, axes, collect_axes, count_points, infer_shape
from leafsolve.ops.tensor import Tensor, get_channels_last_order, get_stride
from leafsolve.ops.window import ConvolutionInfo


class SlicePrefetch(NamedTuple):
    """A hint to prefetch the slice of `tensor` that is `slice_offset` after the current one."""

    tensor: Tensor
    slice_size: int  # in elements
    slice_offset: int


@dataclass(frozen=True, eq=False)
class Map:
    """At every point of `axes`, computes all `values`, then stores each at its target unless that is out of bounds.

    Values may contain reductions and one contraction. No two points store to the same element, except along
    `ordered_axes`, which are iterated sequentially while each value is added to its target.
    """

    axes: tuple[Axis, ...]
    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    label: str = ""
    ordered_axes: tuple[Axis, ...] = ()
    convolution: ConvolutionInfo | None = None
    bound_axes: tuple[Axis, ...] = ()  # bound by loops that the backend generates around the op
    prefetches: tuple[SlicePrefetch, ...] = ()  # for later ops inside those loops
    allows_rounding: bool = False  # whether a backend may round its contraction's operands, to a relative error of 1e-3

    @cached_property
    def nodes(self) -> list[Expr]:
        indirect_values = [value for target in self.targets for value in target.children]
        return collect_nodes([*self.values, *indirect_values])

    @cached_property
    def loads(self) -> list[Expr]:
        return [node for node in self.nodes if node.op == "load"]

    @cached_property
    def reductions(self) -> list[Expr]:
        return [node for node in self.nodes if node.op in REDUCTIONS]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(load.data.tensor for load in self.loads))

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(target.data.tensor for target in self.targets)

    @property
    def point_count(self) -> int:
        return count_points(self.axes)

    @property
    def work_estimate(self) -> int:
        """The number of points times the length of the longest reduction."""
        return self.point_count * max((count_points(node.data) for node in self.reductions), default=1)

    @property
    def has_contraction(self) -> bool:
        return any(node.op == "dot" for node in self.reductions)

    @property
    def mixes_samples(self) -> bool:
        """Whether an output depends on other samples of the batch than its own."""
        batch_loads = [load for load in self.loads if load.data.tensor.row_axis is not None]
        sample_keys = {
            None if (dim := access.data.tensor.row_axis) is None else access.indices[dim].key
            for access in (*batch_loads, *self.targets)
        }
        return bool(batch_loads) and len(sample_keys) > 1

    @property
    def flops(self) -> int:
        """The floating-point operations of its contraction, or 0."""
        if convolution := self.convolution:
            return 2 * convolution.output.size * math.prod(convolution.weight.shape[1:])
        return 2 * self.work_estimate if self.has_contraction else 0

    def transform_exprs(self, transform: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Map:
        """Return a copy whose targets and values are the result of one call of `transform` on all of them."""
        exprs = tuple(transform(self.targets + self.values))
        target_count = len(self.targets)
        return replace(self, targets=exprs[:target_count], values=exprs[target_count:])


@dataclass(frozen=True, eq=False)
class Host:
    """Calls `function` on the host with `inputs` as NumPy arrays. It returns one array for each of `outputs`."""

    function: Callable[..., Sequence[Array]]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    label: str = ""

    work_estimate = flops = 0
    mixes_samples = False


class IterationSpace(NamedTuple):
    """The values of a loop's counters, in ascending or `reverse` order.

    With `packed_block_size`, the outer counter selects a block of queries, and the inner one counts blocks of keys back
    from it. Those before the queries' sequences have no effect, so a backend may skip them if the program is called
    with `positions`: an array (N, L) of each query's index within its sequence.
    """

    sizes: Sequence[int]
    reverse: bool = False
    triangular: bool = False  # whether the inner counter stops at the value of the outer one
    packed_block_size: int = 0

    def list_iterations(self) -> list[dict[str, int]]:
        """Return the counter values of each iteration by name, in execution order."""
        iterations = [
            dict(zip(LOOP_COUNTER_NAMES, counters, strict=False))
            for counters in np.ndindex(*self.sizes)
            if not self.triangular or counters[-1] <= counters[0]
        ]
        return iterations[::-1] if self.reverse else iterations

    def select_iterations(self, iterations: list[dict[str, int]], values: Mapping[str, Any]) -> list[dict[str, int]]:
        """Return the `iterations` that may have an effect in a call with the run-time `values`."""
        size = self.packed_block_size
        if not size or "positions" not in values:
            return iterations
        limits = np.ceil(values["positions"][:, ::size].max(axis=0) / size).tolist()
        outer, inner = LOOP_COUNTER_NAMES
        return [counters for counters in iterations if counters[inner] <= limits[counters[outer]]]


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` for each iteration of `iteration_space`. Indices in the body may contain `LoopCounter` terms.

    Loop-carried tensors must be initialized before the loop.
    """

    body: tuple[Map, ...]
    iteration_space: IterationSpace
    label: str = ""

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for op in self.body for tensor in op.inputs))

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for op in self.body for tensor in op.outputs))

    @property
    def work_estimate(self) -> int:
        return len(self.iteration_space.list_iterations()) * sum(op.work_estimate for op in self.body)

    @property
    def flops(self) -> int:
        return len(self.iteration_space.list_iterations()) * sum(op.flops for op in self.body)

    @property
    def mixes_samples(self) -> bool:
        return any(op.mixes_samples for op in self.body)

    def replace_body(self, ops: Iterable[Op]) -> Loop:
        """Return a copy whose body is the `Map` ops among `ops`."""
        return replace(self, body=tuple(op for op in ops if isinstance(op, Map)))


Op = Map | Host | Loop
Phases = Sequence[Sequence[Op]]  # lists of ops that run in this order, each as a separate program


def flatten_loops(ops: Iterable[Op]) -> list[Map | Host]:
    """Return `ops` with each loop replaced by its body."""
    return [inner_op for op in ops for inner_op in (op.body if isinstance(op, Loop) else [op])]


def allow_rounding(ops: Iterable[Op]) -> list[Op]:
    """Return `ops` with `allows_rounding` set on every contraction, including those in loops."""

    def mark_op(op: Op) -> Op:
        if isinstance(op, Loop):
            return op.replace_body(allow_rounding(op.body))
        return replace(op, allows_rounding=True) if isinstance(op, Map) and op.has_contraction else op

    return list(map(mark_op, ops))


class Graph:
    """Collects ops in execution order. New ops get the current `label`."""

    def __init__(self, label: str = "") -> None:
        self.ops: list[Op] = []
        self.label = label

    def add_op(self, op: Op) -> None:
        self.ops.append(op)

    def take_ops(self) -> list[Op]:
        """Remove and return the ops collected so far."""
        ops, self.ops = self.ops, []
        return ops

    def store(
        self,
        indices: Iterable[Index],
        *stores: tuple[Expr, Value],
        ordered: Iterable[Index] = (),
        convolution: ConvolutionInfo | None = None,
    ) -> None:
        """Add a `Map` op.

        Args:
            indices: The indices whose axes the op loops over.
            *stores: Pairs of a tensor element and the value to store in it.
            ordered: The indices along which values are accumulated sequentially.
            convolution: The convolution that the op is a pass of, if any.
        """
        targets = tuple(target for target, _ in stores)
        values = tuple(to_expr(value) for _, value in stores)
        op = Map(collect_axes(indices), targets, values, self.label, collect_axes(ordered), convolution)
        if any(not node.axes <= set(op.axes) for node in (*targets, *values)):
            raise ValueError("a value uses an index that is neither looped over nor reduced")
        self.add_op(op)

    def tensors(self, indices: Sequence[Index], *values: Value, **attributes: Any) -> list[Tensor]:
        """Like `tensor`, for several `values` that one op computes."""
        exprs = list(map(to_expr, values))
        template = infer_output_tensor(indices, exprs)
        outputs = [template.create_like(**attributes) for _ in exprs]
        self.store(indices, *((output.at(*indices), value) for output, value in zip(outputs, exprs, strict=True)))
        return outputs

    def tensor(self, indices: Sequence[Index], value: Value, **attributes: Any) -> Tensor:
        """Return a new tensor whose element at `indices` is `value`.

        Args:
            indices: An index for each axis of the result, from `axis` or `axes`.
            value: An expression of `indices`.
            **attributes: Attributes of `Tensor`. By default the layout is inferred from the tensors that `value` reads.
        """
        return self.tensors(indices, value, **attributes)[0]

    def map(self, shape: Sequence[int], formula: Callable[..., Value], **attributes: Any) -> Tensor:
        """Return a new tensor of `shape` whose elements are `formula(*indices)`. `attributes` are as in `tensor`."""
        indices = axes(shape)
        return self.tensor(indices, formula(*indices), **attributes)

    def fill(self, tensor: Tensor, formula: Callable[..., Value]) -> None:
        """Set the elements of `tensor` to `formula(*indices)`."""
        indices = axes(tensor.shape)
        self.store(indices, (tensor[indices], formula(*indices)))

    def call_host(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[Tensor], outputs: list[Tensor]
    ) -> list[Tensor]:
        """Add a `Host` op that computes `outputs` from `inputs` with `function`, and return `outputs`."""
        self.add_op(Host(function, tuple(inputs), tuple(outputs), self.label))
        return outputs


def infer_output_tensor(indices: Sequence[Index], values: Sequence[Expr]) -> Tensor:
    """Create a tensor for storing `values` at `indices`, with the batch axis and memory order of what they read."""
    nodes = collect_nodes(values)
    loads = [node for node in nodes if node.op == "load"]
    batch_loads = [load for load in loads if load.data.tensor.row_axis is not None]
    sample_keys = {load.indices[load.data.tensor.row_axis].key for load in batch_loads}
    row_axis = next((dim for dim, index in enumerate(indices) if index.key in sample_keys), None)

    output_axes = set(collect_axes(indices))
    templates = [load for load in batch_loads + loads if output_axes <= set(collect_axes(load.indices))]
    if any(node.op == "dot" for node in nodes):  # axes that only the other operand has become innermost
        templates += batch_loads
    order = get_channels_last_order(len(indices))
    if templates:
        strides = {
            dim: min(get_stride(templates[0], axis) for axis in indices[dim].axes)
            for dim in order
            if indices[dim].terms
        }
        outermost_first = iter(sorted(strides, key=lambda dim: -strides[dim]))
        order = tuple(next(outermost_first) if dim in strides else dim for dim in order)
    return Tensor(infer_shape(indices), order=order, row_axis=row_axis)


def eliminate_dead_code(phases: Phases) -> list[list[Op]]:
    """Return `phases` without the stores and ops on which no persistent tensor depends."""
    live_tensors: set[Tensor] = set()
    return [eliminate_dead_ops(ops, live_tensors) for ops in reversed(phases)][::-1]


def eliminate_dead_ops(ops: Sequence[Op], live_tensors: set[Tensor]) -> list[Op]:
    """Return the ops that write a persistent tensor or one in `live_tensors`, and add their inputs to that set."""
    live_ops: list[Op] = []
    for op in reversed(ops):
        is_live = [tensor.persistent or tensor.root in live_tensors for tensor in op.outputs]
        if not any(is_live):
            continue
        if isinstance(op, Loop):
            previous_count = -1
            while previous_count < len(live_tensors):  # loop-carried dependencies: iterate to a fixed point
                previous_count = len(live_tensors)
                body = eliminate_dead_ops(op.body, live_tensors)
            op = op.replace_body(body)
        elif isinstance(op, Map) and not all(is_live):
            op = replace(op, targets=tuple(compress(op.targets, is_live)), values=tuple(compress(op.values, is_live)))
        live_tensors.update(tensor.root for tensor in op.inputs)
        live_ops.append(op)
    return live_ops[::-1]
