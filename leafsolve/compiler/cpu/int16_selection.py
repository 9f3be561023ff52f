"""Rewrites the matmuls that allow rounding to block-scaled int16, where an estimate shows a gain.

A quantized operand is reused until its source changes. One that a fusion group or a loop only reads, such as a weight,
is quantized once before it, and `hoisting.py` moves the quantization of a frozen weight out of the step.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from leafsolve.compiler.cpu.fusion_groups import FusionGroup
from leafsolve.compiler.cpu.int16_matmul import Int16Matmul, Int16Tiling
from leafsolve.compiler.cpu.properties import LAUNCH_CYCLES, CpuProperties
from leafsolve.compiler.cpu.quantization import Quantization, StripLayout
from leafsolve.compiler.cpu.tiling import choose_tiling
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.function_cache import cache_by_structure
from leafsolve.compiler.fusion import AccessSet
from leafsolve.compiler.layout import get_address, get_bounds, lower_load
from leafsolve.compiler.lowering import lower_op
from leafsolve.compiler.reductions import find_affine_dot
from leafsolve.ops import Expr, Index, Loop, Map, Op, Tensor
from leafsolve.ops.index import count_points
from leafsolve.ops.rewriting import substitute_nodes

MAX_CYCLE_RATIO = 0.95  # of int16 to float32: a smaller gain is within the error of the estimates
MIN_WORK = 2**17  # multiplications in one call
TILE_SHAPES = {16: ((2, 4), (4, 2), (2, 3), (8, 1)), 32: ((4, 4), (8, 2), (4, 3), (8, 1))}  # by register count

Step = Op | FusionGroup


def select_int16_matmuls(steps: Sequence[Step], cpu: CpuProperties) -> list[Step]:
    """Return the `steps` of one phase, with quantizations and int16 matmuls in place of float32 matmuls."""
    features = KernelFeature.VECTORS, KernelFeature.INT16_MATMULS
    if not (cpu.int16_extension and all(map(cpu.is_enabled, features))):
        return list(steps)
    phase = _Rewriter(cpu)
    for step in steps:
        phase.add_step(step)
    return phase.steps


@dataclass
class _Rewriter:
    """Collects the steps of a phase, or those of a body that runs `call_count` times among the steps of `parent`."""

    cpu: CpuProperties
    parent: _Rewriter | None = None
    call_count: int = 1
    body_writes: frozenset[Tensor] = frozenset()
    steps: list[Step] = field(default_factory=list)
    quantized: dict[Hashable, Quantization] = field(default_factory=dict)  # the valid ones, by the key of their layout

    def add_step(self, step: Step) -> None:
        if isinstance(step, FusionGroup):
            outputs = tuple(tensor for op in step.ops for tensor in op.outputs)
            iteration_count = len(step.iteration_space.list_iterations()) if step.iteration_space else 1
            ops = self._rewrite_body(step.ops, outputs, step.slice_count * iteration_count)
            hoisted = {op.outputs[0] for op in self.quantized.values()}
            step = replace(step, ops=ops, shared_tensors=step.shared_tensors | hoisted)
        else:
            outputs = step.outputs
            if isinstance(step, Loop):
                iteration_count = len(step.iteration_space.list_iterations())
                step = step.replace_body(self._rewrite_body(step.body, outputs, iteration_count))
            elif isinstance(step, Map) and step.allows_rounding and step.work_estimate >= MIN_WORK:
                step = self._rewrite_matmul(step) or step
        self.steps.append(step)
        writes = AccessSet.from_tensors((), outputs).writes
        self.quantized = {key: op for key, op in self.quantized.items() if not _reads_any(op.layout, writes)}

    def _rewrite_body(self, ops: Sequence[Map], outputs: Iterable[Tensor], call_count: int) -> list[Map]:
        body = _Rewriter(self.cpu, self, call_count, AccessSet.from_tensors((), outputs).writes)
        for op in ops:
            body.add_step(op)
        return [op for op in body.steps if isinstance(op, Map)]

    def _find_owner(self, layout: StripLayout, op: Map) -> _Rewriter:
        """Return `parent` if the operand of `layout` is the same in each call of the body, and otherwise `self`."""
        is_variable = get_address(layout.operand).loop_counters or not layout.operand.axes.isdisjoint(op.bound_axes)
        return self if self.parent is None or is_variable or _reads_any(layout, self.body_writes) else self.parent

    def _estimate_cycles(self, tiling: Int16Tiling, op: Map) -> float:
        """Estimate the cycles of one call of `op`, with its share of the quantizations that it adds."""
        cycles = tiling.estimate_cycles(op) + (0 if op.bound_axes else LAUNCH_CYCLES / 2)
        for layout in (tiling.a, tiling.b):
            owner = self._find_owner(layout, op)
            if not (layout.key in owner.quantized or layout.operand.data.tensor.is_constant):
                cycles += layout.estimate_cycles() * owner.call_count / self.call_count
        return cycles

    def _rewrite_matmul(self, op: Map) -> Int16Matmul | None:
        """Add the quantizations of `op` and return its lowered int16 form, or return None if float32 is as fast."""
        max_cycles = _estimate_max_cycles(self.cpu, op)
        if not max_cycles:
            return None
        op = lower_op(op)
        tiling = min(_generate_tilings(op, self.cpu), key=lambda tiling: self._estimate_cycles(tiling, op))
        if self._estimate_cycles(tiling, op) > max_cycles:
            return None
        dot = op.reductions[0]
        a = self._find_owner(tiling.a, op)._quantize_operand(tiling.a, op)
        b = tiling.b.operand
        if not tiling.quantizes_panels:
            b = self._find_owner(tiling.b, op)._quantize_operand(tiling.b, op)
        rows = [Index.of(layout.row_axis).as_expr() for layout in (tiling.a, tiling.b)]
        int16_dot = Expr("dot", [a, b, *rows], data=dot.data)
        op = op.transform_exprs(lambda roots: substitute_nodes(roots, {dot: int16_dot}))
        return Int16Matmul(op.axes, op.targets, op.values, op.label, bound_axes=op.bound_axes, tiling=tiling)

    def _quantize_operand(self, layout: StripLayout, op: Map) -> Expr:
        """Return the start of the strips of `layout`, after adding their quantization unless it is still valid."""
        previous = self.quantized.get(layout.key)
        tensor = previous.outputs[0] if previous else Tensor.row_major(layout.shape)
        start = lower_load(tensor.at(*map(Index.of, layout.outer_axes), 0))
        if not previous:
            axes, bound_axes = (*layout.outer_axes, layout.row_axis), op.bound_axes if self.parent else ()
            quantization = Quantization(
                axes, (start,), (layout.operand,), op.label, bound_axes=bound_axes, layout=layout
            )
            self.quantized[layout.key] = quantization
            self.steps.append(quantization)
        return start


def _reads_any(layout: StripLayout, tensors: frozenset[Tensor]) -> bool:
    tensor = layout.operand.data.tensor
    return tensor in tensors or not tensors.isdisjoint(tensor.subtensors)


@cache_by_structure
def _estimate_max_cycles(cpu: CpuProperties, op: Map) -> float:
    """Return the cycles within which int16 is faster than float32 for `op`, or 0 if no tiling can be."""
    op = lower_op(op)
    min_cycles = min((tiling.estimate_cycles(op) for tiling in _generate_tilings(op, cpu)), default=0)
    float32_tiling = choose_tiling(op, cpu) if min_cycles else None
    max_cycles = MAX_CYCLE_RATIO * float32_tiling.estimate_cycles(op) if float32_tiling else 0
    return max_cycles if min_cycles <= max_cycles else 0


def _generate_tilings(op: Map, cpu: CpuProperties) -> Iterator[Int16Tiling]:
    """Yield the candidate tilings of a lowered op. The rows of `b` are along the contiguous axis of the output."""
    dot = find_affine_dot(op)
    if dot is None or any(map(get_bounds, dot.args)):
        return
    for a, b in (dot.args, dot.args[::-1]):
        a_layouts, b_layouts = _generate_layouts(op, a, b, cpu), _generate_layouts(op, b, a, cpu)
        for a_layout, b_layout, (height, vector_count) in product(a_layouts, b_layouts, TILE_SHAPES[cpu.registers]):
            is_output_contiguous = get_address(op.targets[0]).get_coefficient(b_layout.row_axis) == 1
            if is_output_contiguous and vector_count <= b_layout.strip_count:
                yield Int16Tiling(a_layout, b_layout, height, vector_count)


def _generate_layouts(op: Map, operand: Expr, other: Expr, cpu: CpuProperties) -> Iterator[StripLayout]:
    """Yield the layouts in which `operand` can be read as vectors. Overlapping windows have none."""
    free_axes, reduction_axes = [axis for axis in op.axes if axis in operand.axes], op.reductions[0].data
    if count_points([*free_axes, *reduction_axes]) > operand.data.tensor.size:
        return
    for row_axis in (axis for axis in free_axes if axis not in other.axes):
        outer_axes = tuple(axis for axis in free_axes if axis is not row_axis)
        layout = StripLayout(operand, outer_axes, row_axis, reduction_axes, cpu.lanes)
        if 1 in (layout.get_stride(row_axis), layout.get_stride(reduction_axes[-1])):
            yield layout
