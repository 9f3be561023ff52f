"""Eliminates copies where the layout allows, by replacing the tensor on one side with a view of the other.

A slice, a permutation or a split axis is read from its source. A part of a concatenation, or a tensor whose axes are
merged, is written directly to the destination. A value that depends on indices alone, such as noise, is inlined.
"""

from collections import defaultdict
from functools import partial

from leafsolve.compiler.lowering import collapse_loops
from leafsolve.ops import DType, Expr, Index, Map, Op, Phases, Tensor
from leafsolve.ops.index import get_index_keys
from leafsolve.ops.rewriting import reindex_expr, rewrite_exprs
from leafsolve.ops.tensor import are_disjoint, covers_tensor, have_same_inner_axis


def eliminate_copies(phases: Phases) -> list[list[Op]]:
    """Return `phases` without the copies that views can replace."""
    eliminator = _CopyEliminator(phases)
    for op_index in list(eliminator.ops):
        op = eliminator.ops[op_index] = _merge_axes(eliminator.ops[op_index])
        if isinstance(op, Map) and len(op.targets) == 1 and not (op.reductions or op.ordered_axes):
            (target,), (value,) = op.targets, op.values
            if not op.loads:
                eliminator.inline_value(op_index, target, value)
            elif _is_copy(target, value) and not eliminator.forward_source(op_index, target, value):
                eliminator.forward_destination(op_index, target, value)
    result: list[list[Op]] = [[] for _ in phases]
    for op_index, op in eliminator.ops.items():
        result[eliminator.phase_indices[op_index]].append(_merge_axes(op))
    return result


def _merge_axes(op: Op) -> Op:
    """Merge the axes that a pair of reshapes split and join again, so that `op` can be a view or an epilogue."""
    if not isinstance(op, Map) or op.reductions or op.ordered_axes:
        return op
    return collapse_loops(op) if any(len(index.terms) > 1 for index in op.targets[0].indices) else op


def _is_copy(target: Expr, value: Expr) -> bool:
    """Return whether `target = value` copies elements one to one, with the same innermost axis on both sides."""
    if value.op != "load" or value.axes != target.axes or not have_same_inner_axis(target, value):
        return False
    source, destination = value.data.tensor, target.data.tensor
    is_in_bounds = all(map(Index.is_within, value.indices + target.indices, source.shape + destination.shape))
    return is_in_bounds and source.dtype is destination.dtype and source.root is not destination.root


class _CopyEliminator:
    """The remaining ops, by index. The public methods try to remove the op `target = value` at `op_index`."""

    def __init__(self, phases: Phases) -> None:
        self.ops = dict(enumerate(op for ops in phases for op in ops))
        self.phase_indices = [phase_index for phase_index, ops in enumerate(phases) for _ in ops]
        self._users: defaultdict[Tensor, set[int]] = defaultdict(set)  # op indices, by root tensor
        self._writers: defaultdict[Tensor, set[int]] = defaultdict(set)  # the subset of those that write it
        for op_index, op in self.ops.items():
            for tensor in op.inputs + op.outputs:
                self._users[tensor.root].add(op_index)
            for tensor in op.outputs:
                self._writers[tensor.root].add(op_index)

    def inline_value(self, op_index: int, target: Expr, value: Expr) -> None:
        """Compute `value` in its readers, unless one of them would compute an element more than once."""
        tensor = target.data.tensor
        if tensor.dtype is DType.FLOAT32 and self._is_only_write(target, op_index):
            readers = self._get_other_users(target, op_index).values()
            if all(isinstance(op, Map) and op.work_estimate <= tensor.size for op in readers):
                self._replace_accesses(op_index, target, value)

    def forward_source(self, op_index: int, target: Expr, value: Expr) -> bool:
        """Make readers use the source, unless it may change before the last read. Return whether that succeeded."""
        if not self._is_only_write(target, op_index):
            return False
        last_read = max(self._get_other_users(target, op_index), default=op_index)
        if any(op_index < index <= last_read for index in self._get_other_writers(value, op_index)):
            return False
        if value.data.tensor.persistent and self.phase_indices[last_read] != self.phase_indices[op_index]:
            return False  # a persistent tensor may change between phases
        return self._replace_accesses(op_index, target, value)

    def forward_destination(self, op_index: int, target: Expr, value: Expr) -> None:
        """Make the source's writers use the destination, unless one runs later or another op writes that region."""
        destination = target.data.tensor
        if destination.persistent or destination.base or destination.subtensors or not covers_tensor(value):
            return
        is_exclusive = all(
            isinstance(op, Map)
            and all(are_disjoint(target, other) for other in op.targets if other.data.tensor is destination)
            for op in self._get_other_writers(target, op_index).values()
        )
        if is_exclusive and all(index < op_index for index in self._get_other_writers(value, op_index)):
            self._replace_accesses(op_index, value, target)

    def _get_other_users(self, access: Expr, op_index: int) -> dict[int, Op]:
        """Return the ops that use the tensor of `access`, except the op at `op_index`."""
        indices = self._users[access.data.tensor.root]
        return {index: self.ops[index] for index in indices if index in self.ops and index != op_index}

    def _get_other_writers(self, access: Expr, op_index: int) -> dict[int, Op]:
        indices = self._writers[access.data.tensor.root]
        return {index: self.ops[index] for index in indices if index in self.ops and index != op_index}

    def _is_only_write(self, target: Expr, op_index: int) -> bool:
        """Return whether `target` covers a scratch tensor that no other op writes."""
        is_scratch = not target.data.tensor.persistent
        return is_scratch and covers_tensor(target) and not self._get_other_writers(target, op_index)

    def _replace_accesses(self, op_index: int, old: Expr, new: Expr) -> bool:
        """Delete the op at `op_index` and replace the element `old` by `new` everywhere, or return False."""
        tensor = old.data.tensor
        if tensor.persistent or tensor.base or tensor.subtensors:
            return False
        users = self._get_other_users(old, op_index)
        maps = {index: op for index, op in users.items() if isinstance(op, Map)}
        accesses = [access for op in maps.values() for access in (*op.loads, *op.targets)]
        if len(maps) < len(users) or not _preserves_bounds(old, new, accesses):
            return False

        def replace_access(node: Expr) -> Expr:
            if node.op != "load" or node.data.tensor is not tensor:
                return node
            value = reindex_expr(new, old.indices, *node.indices)
            return new.data.tensor.at(*value.indices, fill=node.data.fill) if new.op == "load" else value

        del self.ops[op_index]
        for index, op in maps.items():
            self.ops[index] = op.transform_exprs(partial(rewrite_exprs, rule=replace_access))
        if new.op == "load":
            self._users[new.data.tensor.root].update(maps)
            self._writers[new.data.tensor.root].update(self._writers.pop(tensor, ()))
        return True


def _preserves_bounds(old: Expr, new: Expr, accesses: list[Expr]) -> bool:
    """Return whether each of `accesses` that is outside the tensor of `old` would be outside that of `new` too."""
    tensor = old.data.tensor
    new_bounds = set(zip(get_index_keys(new.indices), new.data.tensor.shape, strict=True)) if new.op == "load" else ()
    return all(
        (size > 1 and (old_index.key, size) in new_bounds) or index.is_within(size)
        for access in accesses
        if access.data.tensor is tensor
        for index, old_index, size in zip(access.indices, old.indices, tensor.shape, strict=True)
    )
