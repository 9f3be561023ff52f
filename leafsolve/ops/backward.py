"""Reverse-mode differentiation of an `AutodiffGraph`. Each op's gradient is derived, unless a custom one is set."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import compress, groupby

from leafsolve.base.errors import OptionError
from leafsolve.base.garbage_collection import suspend_garbage_collection
from leafsolve.ops.autodiff_graph import AutodiffGraph, CustomGradient
from leafsolve.ops.derivatives import differentiate, find_differentiable_loads
from leafsolve.ops.expr import REDUCTIONS, Expr, collect_nodes, get_reduction_term, to_expr, where
from leafsolve.ops.graph import Map, Op
from leafsolve.ops.index import Axis, Index, axes, collect_axes, count_points, get_index_keys
from leafsolve.ops.recurrence import Recurrence, RecurrentState, build_loop
from leafsolve.ops.reductions import get_term_index, split_masked_dot
from leafsolve.ops.rewriting import reindex_expr, substitute_nodes
from leafsolve.ops.tensor import DType, Tensor, are_disjoint, covers_tensor
from leafsolve.ops.transposition import MAX_EXACT_INTEGER, GradientContribution, InverseAccess, invert_access

MAX_GRADIENT_TERMS = 8  # that one op sums

GradientTerm = Callable[..., Expr]  # a summand of a tensor's gradient, as a function of the tensor's indices


class MissingGradientError(OptionError):
    """A required gradient can be neither derived nor taken from a custom backward pass."""


class BackwardPass:
    """Emits the ops that compute the gradients of `variables` onto `graph`.

    Args:
        graph: The recorded forward pass.
        seeds: The gradients of the tensors where the backward pass starts.
        variables: The tensors to differentiate with respect to.
        layer_context: Takes an op label, and returns the context in which that layer's ops are differentiated.
        optional: The variables that a custom backward pass may omit.
    """

    def __init__(
        self,
        graph: AutodiffGraph,
        seeds: Mapping[Tensor, GradientTerm],
        variables: Collection[Tensor],
        layer_context: Callable[[str], AbstractContextManager[None]],
        optional: Collection[Tensor] = (),
    ) -> None:
        self.graph = graph
        graph.is_recording = False
        self.dependent_tensors = graph.find_dependents(variables)
        self._required_tensors = (
            graph.find_dependents(set(variables).difference(optional)) if optional else self.dependent_tensors
        )
        self._terms = {tensor: [term] for tensor, term in seeds.items() if self._requires_gradient(tensor)}
        self._lazy_tensors: dict[Tensor, None] = {}  # those with a gradient term that no op stores yet
        self._op_index = len(graph.forward_ops)  # of the forward op being differentiated
        self._open_recurrences: dict[Recurrence, tuple[int, list[Tensor]]] = {}  # first op index, carried gradients

        # A tensor's gradient is consumed at its last writer, or at the last writer of its custom gradient's outputs.
        self._consumed_at = {tensor: op_indices[-1] for tensor, op_indices in graph.writers.items()}
        self._custom_gradients_at: dict[int, list[CustomGradient]] = {}
        for custom_gradient in dict.fromkeys(graph.custom_gradients.values()):
            op_index = max(graph.writers[output][-1] for output in custom_gradient.outputs)
            self._consumed_at |= dict.fromkeys(custom_gradient.outputs, op_index)
            self._custom_gradients_at.setdefault(op_index, []).append(custom_gradient)

        self._emit_layers(layer_context)

    def get_gradient(self, tensor: Tensor) -> Tensor | None:
        """Return the sum of the gradient terms of `tensor` so far, emitting an op if necessary, or None."""
        self._lazy_tensors.pop(tensor, None)
        if tensor not in self._terms:
            return None
        indices = axes(tensor.shape)
        total = sum((term(*indices) for term in self._terms[tensor]), to_expr(0))
        is_identity_load = total.op == "load" and get_index_keys(total.indices) == get_index_keys(indices)
        gradient = total.data.tensor if is_identity_load else None
        if gradient is None or (gradient.shape, gradient.first_axis) != (tensor.shape, tensor.first_axis):
            gradient = tensor.create_like(dtype=DType.FLOAT32)
            self.graph.store(indices, (gradient[indices], total))
        self._terms[tensor] = [gradient.at]
        return gradient

    @suspend_garbage_collection()
    def _emit_layers(self, layer_context: Callable[[str], AbstractContextManager[None]]) -> None:
        """Differentiate the forward ops in reverse order, one layer at a time."""
        forward_ops = self.graph.forward_ops
        recurrence_ends = {op.last_op_index: op for op in forward_ops if isinstance(op, Recurrence)}
        for label, op_indices in groupby(reversed(range(len(forward_ops))), lambda index: forward_ops[index].label):
            self.graph.label = f"{label} backward"
            with layer_context(label):
                for op_index in op_indices:
                    if op_index in recurrence_ends:
                        self._open_recurrence(recurrence_ends[op_index])
                    self._op_index = op_index
                    for custom_gradient in self._custom_gradients_at.get(op_index, ()):
                        self._apply_custom_gradient(custom_gradient)
                    self._differentiate_op(forward_ops[op_index])
            while self._lazy_tensors:  # store them now, so that the ops have this layer's label
                self.get_gradient(next(iter(self._lazy_tensors)))

    def _requires_gradient(self, tensor: Tensor) -> bool:
        return tensor in self.dependent_tensors and not tensor.dtype.is_integer

    def _emit_zeros(self, tensor: Tensor) -> Tensor:
        zeros = tensor.create_like(dtype=DType.FLOAT32)
        self.graph.fill(zeros, lambda *indices: 0)
        return zeros

    def _add_term(self, tensor: Tensor, term: GradientTerm) -> None:
        if not tensor.persistent and self._consumed_at.get(tensor, -1) >= self._op_index:
            raise MissingGradientError(
                f"a gradient reaches a tensor of shape {tensor.shape} too late: the tensor is modified in place, "
                "computed after the output of the backward_of that yields it, or read before the other outputs of its "
                "backward_of are computed"
            )
        self._terms.setdefault(tensor, []).append(term)
        if len(self._terms[tensor]) == MAX_GRADIENT_TERMS:
            self.get_gradient(tensor)

    def _open_recurrence(self, recurrence: Recurrence) -> None:
        """Give each new state a gradient term from the next position, which `_close_recurrence` computes."""
        self._op_index = recurrence.last_op_index + 1
        if any(self._requires_gradient(state.previous) for state in recurrence.states):
            carried_gradients = [state.previous.create_like() for state in recurrence.states]
            self._open_recurrences[recurrence] = len(self.graph.ops), carried_gradients
            for state, gradient in zip(recurrence.states, carried_gradients, strict=True):
                self._add_term(state.new, gradient.at)

    def _close_recurrence(self, recurrence: Recurrence) -> None:
        """Convert the ops emitted since `_open_recurrence` into a loop in the opposite direction."""
        graph = self.graph
        first_op_index, carried_gradients = self._open_recurrences.pop(recurrence)
        gradients = [self.get_gradient(state) or self._emit_zeros(state) for state in recurrence.outputs]
        states = list(map(RecurrentState, carried_gradients, gradients))
        graph.ops[first_op_index:] = build_loop(graph.ops[first_op_index:], states, not recurrence.reverse, graph.label)
        for state, gradient in zip(recurrence.states, gradients, strict=True):
            if state.initial and self._requires_gradient(state.initial):
                start = gradient.shape[-1] - 1 if recurrence.reverse else 0
                self._add_term(state.initial, partial(_load_position, gradient, start))

    def _differentiate_op(self, op: Op | Recurrence) -> None:
        if isinstance(op, Recurrence):
            if op in self._open_recurrences:
                self._close_recurrence(op)
            return
        is_derived = [tensor in self._terms and tensor not in self.graph.custom_gradients for tensor in op.outputs]
        if isinstance(op, Map):
            self._differentiate_stores(op, compress(zip(op.targets, op.values, strict=True), is_derived))
        elif any(is_derived) and not self._required_tensors.isdisjoint(op.inputs):
            raise MissingGradientError(
                "must propagate gradients, but calls the host with no backward_of for the result"
            )

    def _apply_custom_gradient(self, custom_gradient: CustomGradient) -> None:
        outputs, function = custom_gradient
        if self._terms.keys().isdisjoint(outputs):
            return
        pairs = function(*(self.get_gradient(output) or self._emit_zeros(output) for output in outputs))
        if not isinstance(pairs, Iterable):
            raise OptionError("its backward pass must yield pairs of a tensor and its gradient: `yield x, dx`")
        yielded_tensors = set()
        for tensor, gradient in pairs:
            yielded_tensors.add(tensor)
            if gradient is None:
                continue
            if gradient.shape != tensor.shape:
                raise OptionError(f"its backward pass yields a gradient of shape {gradient.shape}, not {tensor.shape}")
            if self._requires_gradient(tensor):
                self._add_term(tensor, gradient.at)
        if omitted := next(self._find_omitted_inputs(outputs, yielded_tensors), None):
            raise MissingGradientError(
                f"its backward pass omits an input or weight of shape {omitted.shape}: yield its gradient, "
                "or None if it has none; or remove backward_of to use the derived pass"
            )

    def _find_omitted_inputs(self, outputs: Sequence[Tensor], yielded_tensors: set[Tensor]) -> Iterator[Tensor]:
        """Yield the layer's inputs and weights that reach `outputs` by a path that avoids `yielded_tensors`."""
        graph = self.graph
        layer_label = graph.forward_ops[self._op_index].label
        stack = list(outputs)
        visited = yielded_tensors.union(outputs)
        while stack:
            tensor = stack.pop()
            writers = [graph.forward_ops[op_index] for op_index in graph.writers.get(tensor, ())]
            if not writers or writers[0].label != layer_label:
                yield tensor
            for op in writers:
                for source in _get_differentiable_inputs(op):
                    if source not in visited and source in self._required_tensors and self._requires_gradient(source):
                        visited.add(source)
                        stack.append(source)

    def _differentiate_stores(self, op: Map, stores: Iterable[tuple[Expr, Expr]]) -> None:
        """Apply the chain rule to each load in `stores`, summing over the loop points that read the same element."""
        # Sums with the same loop and reduction axes go into one op, and so share one pass over memory.
        sum_groups: dict[tuple[tuple[Axis, ...], tuple[Axis, ...]], list[tuple[Expr, Expr]]] = {}
        stored_gradients: list[tuple[Tensor, Tensor]] = []
        for target, masked_value in stores:
            mask, value = split_masked_dot(masked_value)
            self._require_unmodified_inputs(op, [mask])
            all_axes = (*op.axes, *(value.data if value.op in REDUCTIONS else ()))
            loads = [load for load in find_differentiable_loads(value) if self._requires_gradient(load.data.tensor)]
            for load in sorted(loads, key=lambda load: not load.data.tensor.persistent):  # weights first
                tensor = load.data.tensor
                contribution = self._build_contribution(op, target, value, load)
                broadcast_indices = [Index.of(axis) for axis in all_axes if axis not in load.axes]
                inverse = invert_access(load)
                total = self._sum_masked_points(op, contribution, mask, broadcast_indices, inverse or InverseAccess())
                if inverse is None:
                    stored_gradients.append((tensor, self._emit_scatter_add(load, all_axes, total)))
                    continue
                if split_masked_dot(total)[1].op not in REDUCTIONS and covers_tensor(tensor.at(*inverse.indices)):
                    self._lazy_tensors[tensor] = None
                    self._add_term(tensor, partial(reindex_expr, total, inverse.indices))
                    continue
                gradient = tensor.create_like(dtype=DType.FLOAT32)
                stored_gradients.append((tensor, gradient))
                store = (gradient.at(*inverse.indices), total)
                if total.op == "sum":
                    sum_groups.setdefault((collect_axes(inverse.indices), total.data), []).append(store)
                else:
                    self.graph.store(inverse.indices, store)
        for (loop_axes, _), grouped_stores in sum_groups.items():
            self.graph.store(map(Index.of, loop_axes), *grouped_stores)
        for tensor, gradient in stored_gradients:
            self._add_term(tensor, gradient.at)

    def _sum_masked_points(
        self, op: Map, contribution: GradientContribution, mask: Expr, indices: Sequence[Index], inverse: InverseAccess
    ) -> Expr:
        """Return the sum of `contribution` over the points where `mask` holds. A contraction remains one."""
        if mask is to_expr(1):
            return contribution.sum_over_points(indices, inverse)
        if mask.axes.issubset(collect_axes(inverse.indices)):
            total = contribution.sum_over_points(indices, inverse)
            if total.op != "sum":
                return where(mask, total, 0)
        upstream = contribution.upstream
        masked_upstream = upstream.data.tensor.create_like().at(*upstream.indices)
        self.graph.store(map(Index.of, op.axes), (masked_upstream, where(mask, upstream, 0)))
        return replace(contribution, upstream=masked_upstream).sum_over_points(indices, inverse)

    def _build_contribution(self, op: Map, target: Expr, value: Expr, load: Expr) -> GradientContribution:
        """Return the gradient of `target` with the derivative of `value`, or of one reduction term, for `load`."""
        output = target.data.tensor
        self._require_not_overwritten(target)
        derivative = differentiate(get_reduction_term(value) if value.op in REDUCTIONS else value, load)
        if value.op in ("max", "min"):
            if count_points(value.data) > MAX_EXACT_INTEGER:
                raise MissingGradientError(
                    f"takes a {value.op} of over {MAX_EXACT_INTEGER:,} terms: split it into two reductions"
                )
            derivative = where(self.graph.extremum_indices[target] == get_term_index(value), derivative, 0)
        elif value.op == "sum" and value.args[1:]:
            derivative = where(get_term_index(value) < value.args[1], derivative, 0)
        elif value.op not in ("load", *REDUCTIONS) and output.dtype is DType.FLOAT32 and not op.ordered_axes:
            (derivative,) = substitute_nodes([derivative], {value: target})  # loading is cheaper than recomputing
        self._require_unmodified_inputs(op, [derivative, *load.children, *target.children])
        upstream = self.get_gradient(output)
        assert upstream
        return GradientContribution(upstream.at(*target.indices), derivative, is_contraction=value.op == "dot")

    def _require_not_overwritten(self, target: Expr) -> None:
        """Raise `MissingGradientError` if a later op may store to an element of `target`."""
        output = target.data.tensor
        later_ops = [self.graph.forward_ops[index] for index in self.graph.writers[output] if index > self._op_index]
        for op in later_ops:
            if not isinstance(op, Map) or not all(
                are_disjoint(target, other) for other in op.targets if other.data.tensor is output
            ):
                raise MissingGradientError(
                    f"overwrites a tensor of shape {output.shape}, so no gradient can be derived: store to a new tensor"
                )

    def _require_unmodified_inputs(self, op: Map, exprs: Sequence[Expr]) -> None:
        """Raise `MissingGradientError` if `exprs` load an input of `op` that `op` or a later op modifies."""
        loaded_tensors = {node.data.tensor for node in collect_nodes(exprs) if node.op == "load"}
        for tensor in loaded_tensors.intersection(op.inputs):
            if self.graph.writers.get(tensor, [-1])[-1] >= self._op_index:
                raise MissingGradientError(
                    f"modifies a tensor of shape {tensor.shape} after reading it, so no gradient can be derived: "
                    "copy it first"
                )

    def _emit_scatter_add(self, load: Expr, all_axes: Sequence[Axis], value: Expr) -> Tensor:
        """Return zeros with `value` added where `load` reads. Points that may collide run in a deterministic order."""
        gradient = self._emit_zeros(load.data.tensor)
        parallel_axes = collect_axes(index for index in load.indices if len(index.terms) == 1)
        loop_axes = [axis for axis in all_axes if axis in load.axes]
        ordered_indices = [Index.of(axis) for axis in loop_axes if axis not in parallel_axes]
        self.graph.store(map(Index.of, loop_axes), (gradient.at(*load.indices), value), ordered=ordered_indices)
        return gradient


def _load_position(sequence: Tensor, position: int, *indices: Index) -> Expr:
    return sequence.at(*indices, position)


def _get_differentiable_inputs(op: Op | Recurrence) -> Sequence[Tensor]:
    if isinstance(op, Map):
        return [load.data.tensor for value in op.values for load in find_differentiable_loads(value)]
    return op.inputs
