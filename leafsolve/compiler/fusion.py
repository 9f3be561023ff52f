"""Dependency analysis and epilogue fusion: an elementwise op is fused into the op that produces its input."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from leafsolve.ops import DType, Expr, Index, Loop, Map, Op, Phases, Tensor, eliminate_dead_code
from leafsolve.ops.graph import flatten_loops
from leafsolve.ops.index import collect_axes, get_index_keys
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.tensor import covers_tensor, have_same_inner_axis

MAX_FUSED_TRANSPOSE_SIZE = 2**14  # a larger transpose is faster as a separate op, which transposes in registers
MAX_FUSED_TENSORS = 24  # bounds a fused op's argument count and the depth of its expressions
MAX_DELAY = 8  # the ops that a contraction may move past


@dataclass(frozen=True)
class AccessSet:
    """The tensors that some ops read and write. An access to a flat tensor includes its subtensors."""

    reads: frozenset[Tensor] = frozenset()
    writes: frozenset[Tensor] = frozenset()

    @staticmethod
    def from_tensors(inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> "AccessSet":
        return AccessSet(frozenset(_include_subtensors(inputs)), frozenset(_include_subtensors(outputs)))

    def __or__(self, other: "AccessSet") -> "AccessSet":
        return AccessSet(self.reads | other.reads, self.writes | other.writes)

    def get_conflicts(self, other: "AccessSet") -> set[Tensor]:
        """Return the tensors that one set writes and the other reads or writes."""
        return {*(self.writes & (other.reads | other.writes)), *(self.reads & other.writes)}

    def conflicts_with(self, other: "AccessSet") -> bool:
        """Return whether one set writes a tensor that the other reads or writes."""
        return not (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )


class DependencyTracker:
    """Records the accesses of numbered steps, to find the steps that a new one depends on."""

    def __init__(self) -> None:
        self._last_writes: dict[Tensor, int] = {}
        self._last_accesses: dict[Tensor, int] = {}

    def find_last_dependency(self, accesses: AccessSet) -> int:
        """Return the last step that conflicts with `accesses`, or -1."""
        writers = (self._last_writes.get(tensor, -1) for tensor in accesses.reads)
        users = (self._last_accesses.get(tensor, -1) for tensor in accesses.writes)
        return max((*writers, *users), default=-1)

    def record_step(self, accesses: AccessSet, step: int) -> None:
        self._last_writes.update(dict.fromkeys(accesses.writes, step))
        for tensor in accesses.reads | accesses.writes:
            self._last_accesses[tensor] = max(step, self._last_accesses.get(tensor, -1))


def fuse_epilogues(phases: Phases) -> list[list[Op]]:
    """Fuse the ops within each phase, and eliminate the stores that become dead."""
    phases = eliminate_dead_code(phases)
    writer_counts = Counter(tensor for ops in phases for op in flatten_loops(ops) for tensor in set(op.outputs))
    phases = [sorted(ops, key=lambda op: not _is_constant_vector(op, writer_counts)) for ops in phases]
    return eliminate_dead_code([_fuse_ops(_delay_long_contractions(ops), writer_counts) for ops in phases])


def _is_constant_vector(op: Op, writer_counts: Counter[Tensor]) -> bool:
    """Return whether `op` computes vectors from constant tensors alone, as for the scales of a BatchNorm.

    Such an op runs first, so that it does not keep its reader from being fused into an earlier op.
    """
    if not (isinstance(op, Map) and op.inputs):
        return False
    return all(x.is_constant and not writer_counts[x] + writer_counts[x.root] for x in op.inputs) and all(
        len(y.shape) == 1 and not (y.persistent or y.base) and writer_counts[y] == 1 for y in op.outputs
    )


def _delay_long_contractions(ops: Sequence[Op]) -> list[Op]:
    """Move a contraction after the much shorter one that is added to it, such as a low-rank adapter's.

    The sum then becomes the epilogue of the long one, whose multiplications overlap the epilogue's memory accesses.
    """
    result = list(ops)
    for index in reversed(range(len(result))):
        op = result[index]
        if isinstance(op, Map) and op.has_contraction:
            result.insert(index + _choose_delay(op, result[index + 1 : index + 2 + MAX_DELAY]), result.pop(index))
    return result


def _choose_delay(op: Map, later_ops: Sequence[Op]) -> int:
    """Return the number of `later_ops` before the first that depends on `op`, if that sums it with a short one."""
    accesses = AccessSet.from_tensors(op.inputs, op.outputs)
    short_products: set[Tensor] = set()
    for delay, other in enumerate(later_ops):
        if not isinstance(other, Map) or 4 * other.work_estimate > op.work_estimate:
            break
        if accesses.conflicts_with(AccessSet.from_tensors(other.inputs, other.outputs)):
            return 0 if other.reductions or short_products.isdisjoint(other.inputs) else delay
        short_products.update(other.outputs if other.has_contraction else ())
    return 0


def _fuse_ops(ops: Sequence[Op], writer_counts: Counter[Tensor]) -> list[Op]:
    """Fuse each op, if possible, into the last op that it depends on."""
    result: list[Op] = []
    tracker = DependencyTracker()
    for op in ops:
        if isinstance(op, Loop):
            op = _fuse_loop_body(op, writer_counts)
        accesses = AccessSet.from_tensors(op.inputs, op.outputs)
        index = tracker.find_last_dependency(accesses)
        if index >= 0 and (fused := _fuse_pair(result[index], op, writer_counts)):
            result[index] = fused
        else:
            index = len(result)
            result.append(op)
        tracker.record_step(accesses, index)
    return result


def _fuse_loop_body(loop: Loop, writer_counts: Counter[Tensor]) -> Loop:
    """Fuse the body of `loop`.

    A store for another iteration never aliases this iteration's loads, so its tensor is renamed during fusion.
    """
    loads = [load for op in loop.body for load in op.loads]
    renamed = {
        target: target.data.tensor.create_like().at(*target.indices)
        for op in loop.body
        for target in op.targets
        if target.data.tensor in loop.inputs
        and all(_differ_in_iteration(target, load) for load in loads if load.data.tensor is target.data.tensor)
    }
    originals = {new.data.tensor: old.data.tensor for old, new in renamed.items()}

    def restore_target(target: Expr) -> Expr:
        tensor: Tensor = originals.get(target.data.tensor, target.data.tensor)
        return tensor.at(*target.indices)

    body = [replace(op, targets=tuple(renamed.get(target, target) for target in op.targets)) for op in loop.body]
    fused = (op for op in _fuse_ops(body, writer_counts) if isinstance(op, Map))
    return loop.replace_body(replace(op, targets=tuple(map(restore_target, op.targets))) for op in fused)


def _differ_in_iteration(first: Expr, second: Expr) -> bool:
    """Return whether two accesses to a tensor index it by the same loop counters at different offsets."""
    pairs = zip(first.indices, second.indices, strict=True)
    return any(i.loop_counters and i.terms == j.terms and not i.axes and i.offset != j.offset for i, j in pairs)


def _include_subtensors(tensors: Iterable[Tensor]) -> set[Tensor]:
    return {part for tensor in tensors for part in (tensor, *tensor.subtensors)}


def _fuse_pair(producer: Op, consumer: Op, writer_counts: Counter[Tensor]) -> Map | None:
    """Return `producer` with `consumer` as its epilogue, or None if they cannot be fused."""
    if not (isinstance(producer, Map) and isinstance(consumer, Map)):
        return None
    if consumer.reductions or consumer.ordered_axes or producer.ordered_axes:
        return None
    if len({*producer.inputs, *producer.outputs, *consumer.inputs, *consumer.outputs}) > MAX_FUSED_TENSORS:
        return None
    if _include_subtensors(consumer.outputs) & _include_subtensors(producer.inputs + producer.outputs):
        return None
    produced = _include_subtensors(producer.outputs)
    loads = [load for load in consumer.loads if _include_subtensors([load.data.tensor]) & produced]
    if not all(_is_forwardable(load, consumer, writer_counts) for load in loads):
        return None
    if len({get_index_keys(load.indices) for load in loads}) != 1:
        return None
    if consumer.point_count > MAX_FUSED_TRANSPOSE_SIZE and not have_same_inner_axis(consumer.targets[0], loads[0]):
        return None
    return _append_epilogues(producer, consumer, loads)


def _append_epilogues(producer: Map, consumer: Map, loads: Sequence[Expr]) -> Map | None:
    """Append a copy of `consumer` for each element that a point of `producer` stores in the tensors of `loads`."""
    forwarded = {load.data.tensor for load in loads}
    stores: dict[Hashable, tuple[Sequence[Index], dict[Tensor, Expr]]] = {}
    for target, value in zip(producer.targets, producer.values, strict=True):
        if target.data.tensor in forwarded:
            _, values = stores.setdefault(get_index_keys(target.indices), (target.indices, {}))
            values[target.data.tensor] = value
    for store_indices, values in stores.values():
        if values.keys() != forwarded:
            return None
        epilogue = _create_epilogue(consumer, loads[0].indices, store_indices, values)
        if epilogue is None:
            return None
        targets = producer.targets + epilogue.targets
        producer = replace(producer, targets=targets, values=producer.values + epilogue.values)
    return producer if stores else None


def _create_epilogue(
    consumer: Map, load_indices: Sequence[Index], store_indices: Sequence[Index], values: Mapping[Tensor, Expr]
) -> Map | None:
    """Return `consumer` for the element at `store_indices`, with `values` for its loads at `load_indices`."""
    index_pairs = list(zip(load_indices, store_indices, strict=True))
    if any(stored.key != loaded.key for loaded, stored in index_pairs if not loaded.axes):
        return None  # the producer overruns a loop counter or an axis of size 1, which the consumer cannot detect
    axis_map = {axis: stored for loaded, stored in index_pairs for axis in collect_axes([loaded])}
    overruns = not all(index.is_within(axis.size) for axis, index in axis_map.items())
    if overruns and not all(_is_bijective(target, consumer) for target in consumer.targets):
        return None  # only the bounds of its targets would mask the consumer's out-of-range points

    def forward_store(node: Expr) -> Expr:
        if node.op != "load" or node.data.tensor not in values:
            return node
        value = values[node.data.tensor]
        return Expr("bfloat16", [value]) if node.data.tensor.dtype is DType.BFLOAT16 else value  # round as a store does

    return consumer.transform_exprs(lambda roots: rewrite_exprs(roots, forward_store, axis_map))


def _is_forwardable(load: Expr, op: Map, writer_counts: Counter[Tensor]) -> bool:
    """Return whether `load` reads all of a float32 or bfloat16 scratch tensor that has a single writer."""
    tensor = load.data.tensor
    is_float_scratch = not tensor.persistent and tensor.dtype in (DType.FLOAT32, DType.BFLOAT16)
    return is_float_scratch and writer_counts[tensor] == 1 and _is_bijective(load, op)


def _is_bijective(access: Expr, op: Map) -> bool:
    """Return whether `access` maps the points of `op` one to one onto the elements of its tensor."""
    return covers_tensor(access) and access.axes == set(op.axes)
