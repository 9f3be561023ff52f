"""Fuses a cheap elementwise op, such as a normalization and its activation, into the ops that read its output.

That output is then never stored. A matmul's operand becomes `prologue(load, expression)`, whose value is `expression`
where `load` is in bounds, and 0 elsewhere.
"""

from collections import defaultdict
from functools import partial

from leafsolve.compiler.fusion import MAX_FUSED_TENSORS, AccessSet
from leafsolve.compiler.gpu.matmul_analysis import find_matmul
from leafsolve.compiler.gpu.matmul_schedule import choose_schedule
from leafsolve.compiler.gpu.work_group import GpuProperties
from leafsolve.compiler.lowering import lower_op
from leafsolve.ops import DType, Expr, Map, Op, Phases, Tensor
from leafsolve.ops.expr import collect_nodes
from leafsolve.ops.index import get_index_keys
from leafsolve.ops.rewriting import reindex_expr, rewrite_exprs
from leafsolve.ops.tensor import covers_tensor, is_in_bounds

CHEAP_OPS = ("load", "constant", "add", "subtract", "multiply", "maximum", "minimum", "less", "less_equal", "where")
MAX_PROLOGUE_NODES = 12
MIN_REUSE = 64  # multiply-adds for each loaded element, which amortize recomputing the prologue at every load


def fuse_prologues(phases: Phases, gpu: GpuProperties) -> list[list[Op]]:
    """Return `phases` without the elementwise ops that can be fused into all of their readers."""
    ops = dict(enumerate(op for phase in phases for op in phase))
    accesses = _AccessIndex(phases)
    for index, op in list(ops.items()):
        if ops[index] is not op or not isinstance(op, Map) or (source := _find_source_load(op)) is None:
            continue
        readers = {reader: ops[reader] for reader in accesses.readers[op.outputs[0]]}
        feeds_reduction = any(isinstance(reader, Map) and reader.reductions for reader in readers.values())
        if feeds_reduction and accesses.can_recompute(op, index):
            fused = {
                key: fused_op
                for key, reader in readers.items()
                if (fused_op := _fuse_into_reader(reader, op, source, gpu))
            }
            if len(fused) == len(readers):
                ops |= fused
                del ops[index]
    return [[op for index, op in ops.items() if accesses.phases[index] == phase] for phase in range(len(phases))]


class _AccessIndex:
    """The indices of the ops that read and write each tensor, counted through all phases."""

    def __init__(self, phases: Phases) -> None:
        self.phases = [phase for phase, ops in enumerate(phases) for _ in ops]  # of each op
        self.readers = defaultdict[Tensor, list[int]](list)
        self.writers = defaultdict[Tensor, list[int]](list)
        for index, op in enumerate(op for ops in phases for op in ops):
            accesses = AccessSet.from_tensors(op.inputs, op.outputs)
            for tensor in accesses.reads:
                self.readers[tensor].append(index)
            for tensor in accesses.writes:
                self.writers[tensor].append(index)

    def can_recompute(self, op: Map, index: int) -> bool:
        """Return whether `op`, at `index`, alone writes its output, and its inputs are unchanged at the last read."""
        (output,) = op.outputs
        last_read = max(self.readers[output])

        def is_unchanged(tensor: Tensor) -> bool:
            if not tensor.persistent:
                return all(writer < index for writer in self.writers[tensor])
            is_same_phase = self.phases[last_read] == self.phases[index]  # the host may write it between phases
            return is_same_phase and not any(index < writer <= last_read for writer in self.writers[tensor])

        return self.writers[output] == [index] and all(map(is_unchanged, op.inputs))


def _find_source_load(op: Map) -> Expr | None:
    """Return the only multi-axis load of a cheap elementwise op, if it has the layout of the op's scratch output."""
    is_cheap = len(op.nodes) <= MAX_PROLOGUE_NODES and all(node.op in CHEAP_OPS for node in op.nodes)
    sources = [load for load in op.loads if len(load.axes) > 1]
    if not is_cheap or len(op.targets) > 1 or op.ordered_axes or len(sources) != 1:
        return None
    (target,), (source,) = op.targets, sources
    output, source_tensor = target.data.tensor, source.data.tensor
    if output.persistent or output.dtype is not DType.FLOAT32 or not covers_tensor(target):
        return None
    has_same_indices = get_index_keys(source.indices) == get_index_keys(target.indices)
    has_same_layout = (source_tensor.shape, source_tensor.order) == (output.shape, output.order)
    return source if has_same_indices and has_same_layout and all(map(is_in_bounds, op.loads)) else None


def _fuse_into_reader(reader: Op, prologue: Map, source: Expr, gpu: GpuProperties) -> Map | None:
    """Return `reader` computing `prologue` in place of loading its output, or None if that would be slower."""
    (target,), (value,) = prologue.targets, prologue.values
    if not isinstance(reader, Map) or len({*reader.inputs, *reader.outputs, *prologue.inputs}) > MAX_FUSED_TENSORS:
        return None
    load, *other_loads = (load for load in reader.loads if load.data.tensor is target.data.tensor)
    is_operand = reader.has_contraction and load in set(reader.reductions[0].args)
    if other_loads or not (_is_reused_operand(reader, load, gpu) if is_operand else _is_read_once(reader, load)):
        return None

    def inline_prologue(node: Expr) -> Expr:
        if node is not load:
            return node
        source_load, expression = (reindex_expr(expr, target.indices, *node.indices) for expr in (source, value))
        return Expr("prologue", [source_load, expression]) if is_operand else expression

    return reader.transform_exprs(partial(rewrite_exprs, rule=inline_prologue))


def _is_reused_operand(reader: Map, load: Expr, gpu: GpuProperties) -> bool:
    """Return whether only the matmul uses `load`, and often enough. Tensor cores would wait for a prologue."""
    if any(load in set(node.args) for node in reader.nodes if node.op != "dot"):
        return False
    lowered = lower_op(reader)
    matmul, schedule = find_matmul(lowered, gpu), choose_schedule(lowered, gpu, may_split=True)
    if matmul is None or schedule is None or matmul.shape.uses_tensor_cores:
        return False
    left = matmul.operands[0]
    is_left = left.op == "load" and left.data.tensor is load.data.tensor
    return schedule.tile.size[1 if is_left else 0] >= MIN_REUSE


def _is_read_once(reader: Map, load: Expr) -> bool:
    """Return whether `load` is in bounds, outside any contraction, and evaluated at most once for each element."""
    if reader.has_contraction and load in set(collect_nodes(reader.reductions[0].args)):
        return False
    read_count = reader.work_estimate if load.axes - set(reader.axes) else reader.point_count
    return is_in_bounds(load) and read_count <= load.data.tensor.size
