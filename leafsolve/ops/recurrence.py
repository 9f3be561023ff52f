"""Converts whole-sequence ops, some of whose results are read at the next position, into a `Loop`.

Only the ops on a dependency cycle go into the loop. Ops that do not depend on the state run before it, and ops that
the state does not depend on run after it, each for all positions at once. The backward pass is a recurrence too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from leafsolve.base.errors import OptionError
from leafsolve.ops.graph import Graph, IterationSpace, Loop, Map, Op
from leafsolve.ops.index import Index, LoopCounter, axes
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.tensor import Tensor


class RecurrentState(NamedTuple):
    """At each position, `previous` equals `new` at the preceding one. At the first it equals `initial`, or zero."""

    previous: Tensor
    new: Tensor
    initial: Tensor | None = None


@dataclass(eq=False)
class Recurrence:
    """Marks the start of a recurrence among the recorded ops, where it acts as the writer of the previous states."""

    states: list[RecurrentState]
    reverse: bool
    label: str
    inputs: tuple[Tensor, ...] = ()  # of all its ops
    last_op_index: int = 0

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(state.previous for state in self.states)


def build_loop(ops: Sequence[Op], states: Sequence[RecurrentState], reverse: bool, label: str) -> list[Op]:
    """Schedule `ops` before, inside and after a loop that carries `states` along their last axis."""
    length = states[0].previous.shape[-1]
    initializers = Graph(label)
    shifts = Graph(label)
    for previous, new, initial in states:
        *indices, t = axes(previous.shape)
        first_element = previous.at(*indices, length - 1 if reverse else 0)
        next_element = previous.at(*indices, t - 1 if reverse else t + 1)
        initializers.store(indices, (first_element, initial.at(*indices) if initial else 0))
        shifts.store([*indices, t], (next_element, new.at(*indices, t)))
    if length == 1:
        return [*initializers.ops, *ops]

    ops = [*ops, *shifts.ops]
    consumers = _find_state_consumers(ops, states).union(shifts.ops)
    cyclic_ops = consumers & _find_state_producers(ops, states)
    body = _restrict_to_position([op for op in ops if op in cyclic_ops], states, shifts.ops)
    return [
        *(op for op in ops if op not in consumers),
        *initializers.ops,
        Loop(tuple(body), IterationSpace((length,), reverse), label),
        *(op for op in ops if op in consumers and op not in cyclic_ops),
    ]


def _find_state_consumers(ops: Sequence[Op], states: Sequence[RecurrentState]) -> set[Op]:
    """Return the ops that depend on a previous state, or write a tensor that does."""
    dependent_tensors = {state.previous for state in states}
    consumers = set()
    for op in ops:
        if not dependent_tensors.isdisjoint(op.inputs + op.outputs):
            consumers.add(op)
            dependent_tensors.update(op.outputs)
    return consumers


def _find_state_producers(ops: Sequence[Op], states: Sequence[RecurrentState]) -> set[Op]:
    """Return the ops that a previous state depends on."""
    required_tensors = {state.previous for state in states}
    producers = set()
    for op in reversed(ops):
        if not required_tensors.isdisjoint(op.outputs):
            producers.add(op)
            required_tensors.update(op.inputs)
    return producers


def _restrict_to_position(ops: Sequence[Op], states: Sequence[RecurrentState], shifts: Sequence[Op]) -> Iterator[Map]:
    """Yield each op with its time axis, which is inferred from the tensors it reads, replaced by the loop counter."""
    length = states[0].previous.shape[-1]
    time_dims = {state.previous: len(state.previous.shape) - 1 for state in states}
    for op in ops:
        if not isinstance(op, Map):
            raise OptionError("a recurrence cannot call the host")
        if op in shifts:
            time_axis = op.axes[-1]
        else:
            accesses = [access for access in (*op.loads, *op.targets) if access.data.tensor in time_dims]
            time_index, *other_indices = (access.indices[time_dims[access.data.tensor]] for access in accesses)
            is_loop_axis = time_index.is_full_range(length) and time_index.axes <= set(op.axes)
            is_consistent = all(index.key == time_index.key for index in other_indices)
            output_dims = [
                [dim for dim, index in enumerate(target.indices) if index.key == time_index.key]
                for target in op.targets
            ]
            if not (is_loop_axis and is_consistent and all(output_dims)):
                raise OptionError("in a recurrence, a value that depends on the state may be read only at its position")
            time_dims |= {output: dims[0] for output, dims in zip(op.outputs, output_dims, strict=True)}
            (time_axis,) = time_index.axes
        step_op = op.transform_exprs(partial(rewrite_exprs, axis_map={time_axis: Index.of(LoopCounter(0, length))}))
        yield replace(step_op, axes=tuple(axis for axis in op.axes if axis is not time_axis), convolution=None)
