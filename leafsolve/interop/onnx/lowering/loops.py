"""Lowers a `Loop` op. A recurrence becomes an ONNX Loop over slices of its tensors, and any other loop is unrolled."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
from onnx import GraphProto, helper

from leafsolve.interop.onnx.graph import declare_value
from leafsolve.interop.onnx.lowering.maps import lower_map
from leafsolve.interop.onnx.lowering.tensors import StoredTensor, TensorTable, get_value_dtype
from leafsolve.ops import Expr, Index, Loop, Map, Tensor, axes
from leafsolve.ops.index import Item, LoopCounter, collect_axes
from leafsolve.ops.rewriting import rewrite_exprs


def lower_loop(tensors: TensorTable, loop: Loop, live_tensors: Collection[Tensor]) -> None:
    """Add the nodes of `loop`. Of the tensors that it writes, only `live_tensors` can be read afterwards."""
    if time_dims := _find_time_dims(loop):
        _RecurrenceLowering(tensors, loop, time_dims).lower_loop(live_tensors)
        return
    for iteration in loop.iteration_space.list_iterations():
        counters = [tensors.graph.add_constant(value, np.int64) for value in iteration.values()]
        for op in loop.body:
            lower_map(tensors, op, counters)


def _find_time_dims(loop: Loop) -> dict[Tensor, int] | None:
    """Return the dimension that the counter indexes in each tensor that `loop` writes, if it is a recurrence.

    A recurrence accesses those tensors at the current position, or stores a whole state at the next one.
    """
    (length, *inner_sizes), reverse, *_ = loop.iteration_space
    counter = Index.of(LoopCounter(0, length))
    next_position = counter - 1 if reverse else counter + 1
    time_dims: dict[Tensor, int] = {}
    for op in loop.body:
        for access in (*op.loads, *op.targets):
            if (tensor := access.data.tensor) not in loop.outputs:
                continue
            dim = next((dim for dim, index in enumerate(access.indices) if index.loop_counters), None)
            if inner_sizes or dim is None or time_dims.setdefault(tensor, dim) != dim or tensor.shape[dim] != length:
                return None
            is_whole_slice = sum(map(Index.is_full_range, access.indices, tensor.shape)) == len(tensor.shape) - 1
            is_state_update = access.indices[dim].key == next_position.key and access not in set(op.loads)
            if access.indices[dim].key != counter.key and not (is_state_update and is_whole_slice):
                return None
    return time_dims


def _remove_item(items: Sequence[Item], dim: int) -> tuple[Item, ...]:
    return (*items[:dim], *items[dim + 1 :])


class _RecurrenceLowering:
    """Replaces each tensor that `loop` writes by its slice at the current position, and a state also by the next."""

    def __init__(self, tensors: TensorTable, loop: Loop, time_dims: dict[Tensor, int]) -> None:
        self._tensors = tensors
        self._loop = loop
        self._time_dims = time_dims
        (self._length,), self._reverse, *_ = loop.iteration_space
        self._slices = {x: Tensor(_remove_item(x.shape, dim), dtype=x.dtype) for x, dim in time_dims.items()}
        self._next_states = {
            tensor: self._slices[tensor].create_like()
            for op in loop.body
            for tensor, target in zip(op.outputs, op.targets, strict=True)
            if target.indices[time_dims[tensor]].offset
        }

    def lower_loop(self, live_tensors: Collection[Tensor]) -> None:
        tensors, graph = self._tensors, self._tensors.graph
        initial_states = []
        for state in self._next_states:
            lower_map(tensors, self._build_slice_copy(state, Index.of(self._length - 1 if self._reverse else 0)))
            stored = tensors.get_stored(self._slices[state])
            initial_states.append(stored.transpose(graph, sorted(stored.order)))
        outputs = [tensor for tensor in self._time_dims if tensor in live_tensors]
        body, output_orders = self._build_body(outputs)
        trip_count, condition = graph.add_constant(self._length, np.int64), graph.add_constant(True, bool)
        results = [graph.add_node("Loop", trip_count, condition, *initial_states, body=body)]
        results += [graph.add_extra_output() for _ in body.output[2:]]
        for tensor, name, order in zip(outputs, results[len(initial_states) :], output_orders, strict=True):
            # ONNX's reference evaluator concatenates the slices instead of stacking them.
            name = graph.add_reshape(name, self._length, *(self._slices[tensor].shape[dim] for dim in order))
            if self._reverse:
                bounds = -1, np.iinfo(np.int64).min, 0, -1  # start, stop, axis and step
                name = graph.add_node("Slice", name, *map(graph.add_integers, bounds))
            time_dim = self._time_dims[tensor]
            tensors.set_stored(tensor, StoredTensor(name, [time_dim, *(dim + (dim >= time_dim) for dim in order)]))

    def _build_body(self, outputs: Sequence[Tensor]) -> tuple[GraphProto, list[Sequence[int]]]:
        """Return the body, and the dimension order in which it yields the slice of each of `outputs`."""
        graph = self._tensors.graph.create_subgraph()
        tensors = self._tensors.create_scope(graph)
        iteration, condition = graph.create_name(), graph.create_name()
        inputs = [declare_value(iteration, np.int64, []), declare_value(condition, bool, [])]
        counter = iteration
        if self._reverse:
            counter = graph.add_node("Sub", graph.add_constant(self._length - 1, np.int64), iteration)
        for state in self._next_states:
            inputs.append(declare_value(graph.create_name(), get_value_dtype(state)))
            tensors.set_value(self._slices[state], inputs[-1].name)
        for tensor in self._time_dims:
            if tensor not in self._next_states and tensors.is_written(tensor):  # in part, before the loop
                lower_map(tensors, self._build_slice_copy(tensor, Index.of(LoopCounter(0, self._length))), [counter])
        for op in self._loop.body:
            lower_map(tensors, op.transform_exprs(partial(rewrite_exprs, rule=self._access_slice)), [counter])

        results = [declare_value(graph.add_node("Identity", condition), bool, [])]
        states = list(map(tensors.get_stored, self._next_states.values()))
        slices = [tensors.get_stored(self._slices[tensor]) for tensor in outputs]
        names = [state.transpose(graph, sorted(state.order)) for state in states] + [x.name for x in slices]
        for tensor, name in zip([*self._next_states, *outputs], names, strict=True):
            results.append(declare_value(graph.add_node("Identity", name), get_value_dtype(tensor)))
        return helper.make_graph(graph.nodes, "step", inputs, results), [x.order for x in slices]

    def _build_slice_copy(self, tensor: Tensor, position: Index) -> Map:
        """Return an op that copies `tensor` at `position` to its slice."""
        dim, target = self._time_dims[tensor], self._slices[tensor]
        indices = axes(target.shape)
        return Map(
            collect_axes(indices), (target.at(*indices),), (tensor.at(*indices[:dim], position, *indices[dim:]),)
        )

    def _access_slice(self, node: Expr) -> Expr:
        if node.op != "load" or (tensor := node.data.tensor) not in self._time_dims:
            return node
        dim = self._time_dims[tensor]
        slices = self._next_states if node.indices[dim].offset else self._slices
        return slices[tensor].at(*_remove_item(node.indices, dim), fill=node.data.fill)
