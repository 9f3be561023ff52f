"""The GPU kernel template of a recurrent loop: a work-group takes one sample through all iterations.

Several threads share each dot product. Each keeps its part of as many matrices as fit in its registers.
"""

from collections.abc import Sequence
from dataclasses import replace

from leafsolve.compiler.block_builder import Scope
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.gpu.recurrence import RecurrentSchedule, move_to_axis, split_operands
from leafsolve.compiler.gpu.work_group import BARRIER, WorkGroupBuilder
from leafsolve.compiler.lowering import lower_op
from leafsolve.ops import Expr, runtime_scalar
from leafsolve.ops.expr import collect_nodes
from leafsolve.ops.index import LOOP_COUNTER_NAMES

COUNTER_NAME = LOOP_COUNTER_NAMES[0]


class _RecurrentBuilder(WorkGroupBuilder):
    """Builds the function of one loop. Thread i owns feature i, and alone accesses its state in global memory."""

    def __init__(self, schedule: RecurrentSchedule) -> None:
        self.schedule = schedule = replace(schedule, op=lower_op(schedule.op))
        super().__init__(schedule.op, schedule.group_size)
        self.feature = schedule.feature
        self.dots = schedule.dots
        self.is_owner = f"thread < {self.feature.size}"
        self.feature_index = self.declare("idx", f"(uidx)thread % {self.feature.size}")
        split_index = f"MIN((uidx)thread / {self.feature.size}, {schedule.split_count - 1})"
        self.first_term = self.declare("idx", f"{split_index} * {schedule.split_length}")
        self.vector_floats = schedule.split_count * schedule.split_length

    def emit_value(self, node: Expr, lanes: int = 1) -> str:
        return COUNTER_NAME if node is runtime_scalar(COUNTER_NAME) else super().emit_value(node, lanes)

    def build(self) -> DeviceFunction:
        schedule = self.schedule
        (length,) = schedule.iteration_space.sizes
        self._clear_vectors()
        cached = {dot: self._cache_matrix(dot) for dot in self.dots[: schedule.cached_count]}
        with self.loop(None, 0, length, unroll=1) as iteration:
            position = f"{length - 1} - {iteration}" if schedule.iteration_space.reverse else iteration
            self.add_line(f"idx {COUNTER_NAME} = {position};")
            with self.block("", Scope({self.feature: self.feature_index}, blocks_hoisting=True)):
                self._emit_iteration(cached)
        function = self.finish_function(1, schedule.local_floats, KernelFeature.RECURRENT_KERNELS)
        flops = 2 * len(self.dots) * self.feature.size**2 * function.item_count * length
        return replace(function, cycles=function.cycles * length * max(len(self.dots), 1), flops=flops)

    def _clear_vectors(self) -> None:
        """Zero the padding of the vectors in local memory."""
        with self.loop(None, "thread", len(self.dots) * self.vector_floats, self.group_size) as index:
            self.add_line(f"shared[{index}] = 0.0f;")
        self.add_line(BARRIER)

    def _emit_weight(self, dot: Expr, term: str) -> str:
        """Load the matrix element for this thread's `term`. A padding term reads the last one, times zero."""
        clamped = f"{self.first_term} + {term}"
        if self.vector_floats > self.feature.size:
            clamped = f"MIN({clamped}, {self.feature.size - 1})"
        with self.bind_axes({self.feature: self.feature_index, dot.data[0]: f"({clamped})"}):
            return self.emit_value(split_operands(dot, self.feature)[1])

    def _cache_matrix(self, dot: Expr) -> str:
        """Load this thread's part of the matrix of `dot` into a private array, and return the array's name."""
        name = self.create_name("weights")
        self.add_line(f"float {name}[{self.schedule.split_length}];")
        with self.unrolled_loop(self.schedule.split_length) as term:
            self.add_line(f"{name}[{term}] = {self._emit_weight(dot, term)};")
        return name

    def _emit_iteration(self, cached: dict[Expr, str]) -> None:
        """Issue all loads first, so that their latencies overlap. Then multiply, one level of nesting at a time."""
        scope = self.scopes[-1]
        bound_axes = {self.feature, *self.op.bound_axes}
        vectors = {
            dot: move_to_axis(split_operands(dot, self.feature)[0], dot.data[0], self.feature) for dot in self.dots
        }
        for node in collect_nodes([*vectors.values(), *self.op.values]):
            if node.op == "load" and node.axes <= bound_axes and not node.children:
                value = self.format_guarded_load(node, 1)
                scope.values[node] = self.declare("float", f"{self.is_owner} ? {value} : 0.0f")
        pending = self.dots
        while pending:
            ready = [dot for dot in pending if set(pending).isdisjoint(collect_nodes([vectors[dot]]))]
            self._multiply({dot: vectors[dot] for dot in ready}, cached)
            pending = [dot for dot in pending if dot not in scope.values]
        with self.block(f"if ({self.is_owner})", replace(scope, lines=[], values=dict(scope.values))):
            self.emit_stores()

    def _multiply(self, vectors: dict[Expr, Expr], cached: dict[Expr, str]) -> None:
        """Compute the dot products that are the keys of `vectors`, none of which depends on another."""
        indices = {dot: index for index, dot in enumerate(self.dots)}
        offsets: dict[Expr, int] = {}
        for dot, vector in vectors.items():
            if vector not in offsets:
                offsets[vector] = indices[dot] * self.vector_floats
                self.add_line(f"if ({self.is_owner}) shared[{offsets[vector]} + thread] = {self.emit_value(vector)};")
        self.add_line(BARRIER)
        sums = {dot: self.declare("float", "0.0f") for dot in vectors}
        for is_cached in (False, True):
            operands = [(dot, offsets[vector]) for dot, vector in vectors.items() if (dot in cached) == is_cached]
            if operands:
                self._accumulate(operands, sums, cached, unroll=is_cached or 4)
        first_sum = len(self.dots) * self.vector_floats
        starts = {dot: first_sum + indices[dot] * self.group_size for dot in vectors}
        for dot, start in starts.items():
            self.add_line(f"shared[{start} + thread] = {sums[dot]};")
        self.add_line(BARRIER)
        for dot, start in starts.items():
            splits = range(start, start + self.schedule.split_count * self.feature.size, self.feature.size)
            total = " + ".join(f"shared[{split} + {self.feature_index}]" for split in splits)
            self.scopes[-1].values[dot] = self.declare("float", total)

    def _accumulate(
        self, operands: Sequence[tuple[Expr, int]], sums: dict[Expr, str], cached: dict[Expr, str], unroll: int
    ) -> None:
        """Add this thread's terms to `sums`, for each pair of a dot product and the offset of its vector."""
        with self.loop(None, 0, self.schedule.split_length, 4, unroll) as term:
            for dot, offset in operands:
                elements = self.declare("float4", f"*(local float4 *)(shared + {offset} + {self.first_term} + {term})")
                for lane in range(4):
                    index = f"{term} + {lane}"
                    weight = f"{cached[dot]}[{index}]" if dot in cached else self._emit_weight(dot, index)
                    self.add_line(f"{sums[dot]} += {elements}.s{lane} * {weight};")


def generate_recurrence(schedule: RecurrentSchedule) -> DeviceFunction:
    """Return the device function that runs a whole loop for one sample."""
    return _RecurrentBuilder(schedule).build()
