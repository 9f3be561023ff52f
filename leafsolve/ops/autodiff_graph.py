"""A graph that records the forward pass in a form that can be differentiated."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from leafsolve.ops.expr import REDUCTIONS, Expr, Value, collect_nodes, to_expr, where
from leafsolve.ops.graph import Op, infer_output_tensor
from leafsolve.ops.index import Index, Shape, collect_axes
from leafsolve.ops.recurrence import Recurrence, RecurrentState, build_loop
from leafsolve.ops.reductions import get_term_index, min_over, split_masked_dot
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.tensor import Tensor, get_channels_last_order
from leafsolve.ops.tensor_ops import TensorOps

GradientFunction = Callable[..., Iterable[tuple[Tensor, Tensor | None]]]


class CustomGradient(NamedTuple):
    """A hand-written backward pass. `function` takes the gradient of each of `outputs`."""

    outputs: tuple[Tensor, ...]
    function: GradientFunction


class AutodiffGraph(TensorOps):
    """Splits each stored expression into `forward_ops` that are either elementwise or one level of reductions.

    A contraction keeps its mask, as in `where(mask, dot, 0)`, so that its gradient can skip the same points.
    The compiler fuses those ops again, and removes the intermediate tensors that the backward pass does not read.
    """

    def __init__(self) -> None:
        super().__init__()
        self.forward_ops: list[Op | Recurrence] = []
        self.is_recording = True  # until the backward pass starts
        self.writers: dict[Tensor, list[int]] = {}  # indices into `forward_ops`
        self.custom_gradients: dict[Tensor, CustomGradient] = {}
        self.extremum_indices: dict[Expr, Expr] = {}  # the first argmax or argmin, by the target of a max or min

    def add_op(self, op: Op) -> None:
        super().add_op(op)
        if self.is_recording:
            self._record_op(op)

    def _record_op(self, op: Op | Recurrence) -> None:
        for tensor in dict.fromkeys(op.outputs):
            self.writers.setdefault(tensor, []).append(len(self.forward_ops))
        self.forward_ops.append(op)

    def recur(
        self, step: Callable[..., Sequence[Tensor]], *initial: Tensor | Shape, length: int, reverse: bool = False
    ) -> list[Tensor]:
        """Carry states along a sequence, and return each state at all positions, with the positions as its last axis.

        Args:
            step: Takes the states before every position, and returns the states after it. It may read a value that
                depends on a state only at the current position.
            *initial: Each state before the first position: a tensor, or a shape for zeros.
            length: The number of positions.
            reverse: Whether to start from the last position.
        """
        initial_tensors = [state if isinstance(state, Tensor) else None for state in initial]
        shapes = [state.shape if isinstance(state, Tensor) else state for state in initial]
        previous_states = [
            Tensor((*shape, length), order=(len(shape), *get_channels_last_order(len(shape)))) for shape in shapes
        ]
        first_op_index = len(self.ops)
        first_forward_index = len(self.forward_ops)
        recurrence = Recurrence([RecurrentState(state, state) for state in previous_states], reverse, self.label)
        self._record_op(recurrence)

        new_states = step(*previous_states)
        expected_shapes = [state.shape for state in previous_states]
        if isinstance(new_states, Tensor) or [state.shape for state in new_states] != expected_shapes:
            raise ValueError(f"recur: step must return a list of tensors of shapes {expected_shapes}")

        step_inputs = [tensor for op in self.forward_ops[first_forward_index:] for tensor in op.inputs]
        recurrence.states = list(map(RecurrentState, previous_states, new_states, initial_tensors))
        recurrence.inputs = (*step_inputs, *new_states, *filter(None, initial_tensors))
        recurrence.last_op_index = len(self.forward_ops) - 1
        self.ops[first_op_index:] = build_loop(self.ops[first_op_index:], recurrence.states, reverse, self.label)
        return list(new_states)

    def store(self, indices: Iterable[Index], *stores: tuple[Expr, Value], **options: Any) -> None:
        if not self.is_recording:
            return super().store(indices, *stores, **options)
        loop_indices = [Index.of(axis) for axis in collect_axes(indices)]
        values = self._hoist_inner_reductions(loop_indices, [to_expr(value) for _, value in stores])
        value_stores = [(target, value) for (target, _), value in zip(stores, values, strict=True)]
        index_stores = []
        for target, value in value_stores:
            if value.op in ("max", "min"):  # in the same op, so that the terms round exactly as they do for `value`
                candidate = where(value.args[0] == value, get_term_index(value), math.inf)
                self.extremum_indices[target] = infer_output_tensor(loop_indices, [value]).at(*loop_indices)
                index_stores.append((self.extremum_indices[target], min_over(map(Index.of, value.data), candidate)))
        super().store(loop_indices, *value_stores, *index_stores, **options)

    def _hoist_inner_reductions(self, loop_indices: Sequence[Index], values: Sequence[Expr]) -> list[Expr]:
        """Return `values` with loads for their nested reductions and reused `dot` operands, which get separate ops."""
        reduced_axes = [axis for node in collect_nodes(values) if node.op in REDUCTIONS for axis in node.data]
        if not reduced_axes:
            return list(values)
        all_axes = collect_axes([*loop_indices, *map(Index.of, reduced_axes)])

        @cache
        def materialize_node(node: Expr) -> Expr:
            indices = [Index.of(axis) for axis in all_axes if axis in node.axes]
            return self.tensor(indices, node).at(*indices)

        def hoist_reduction(node: Expr) -> Expr:
            return materialize_node(node) if node.op in REDUCTIONS else node

        def split_value(masked_value: Expr) -> Expr:
            mask, value = split_masked_dot(masked_value)
            if value.op not in REDUCTIONS or value.axes != set(collect_axes(loop_indices)):
                return rewrite_exprs([masked_value], hoist_reduction)[0]
            mask, *args = rewrite_exprs([mask, *value.args], hoist_reduction)
            if value.op == "dot":
                dot_axes = value.axes.union(value.data)
                args = [materialize_node(arg) if arg.op != "load" and arg.axes < dot_axes else arg for arg in args]
            return where(mask, Expr(value.op, args, data=value.data), 0)

        return list(map(split_value, values))

    def backward_of(self, *outputs: Tensor) -> Callable[[GradientFunction], None]:
        """Return a decorator that registers a hand-written backward pass for `outputs`, replacing the derived one.

        The decorated function takes the gradient of each of `outputs`. It yields (tensor, gradient) for every tensor
        that they depend on, with None for a deliberately absent gradient. Unused gradients are never computed.
        """
        for output in outputs:
            if output not in self.writers or self.forward_ops[self.writers[output][0]].label != self.label:
                raise ValueError("backward_of takes tensors that this layer computed: copy an input with tape.map")
            if output.dtype.is_integer:
                raise ValueError("integers have no gradient: cast them to float32, and pass the result to backward_of")

        def register_function(function: GradientFunction) -> None:
            self.custom_gradients.update(dict.fromkeys(outputs, CustomGradient(outputs, function)))

        return register_function

    def find_dependents(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """Return `tensors` and all that depend on them. Persistent state, such as a running mean, is constant."""
        dependents = set(tensors)
        for op in self.forward_ops:
            if not dependents.isdisjoint(op.inputs):
                dependents.update(tensor for tensor in op.outputs if not tensor.persistent)
        return dependents
