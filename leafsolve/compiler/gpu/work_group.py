"""The base of the GPU's kernel templates. Each is a function of a work-group's index and a thread's index in it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from leafsolve.compiler.block_builder import Scope
from leafsolve.compiler.codegen import FunctionBuilder
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.layout import get_address, get_extent, next_power_of_two
from leafsolve.compiler.target import Target
from leafsolve.ops import Expr, Map
from leafsolve.ops.index import Axis, count_points

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
DEFAULT_GROUP_SIZE = 128
GROUPS_PER_UNIT = 2  # two work-groups of 128 threads fit a compute unit whatever their register count
MAX_32_BIT_ELEMENTS = 2**30  # below this, byte offsets fit in 32 bits. GPUs are slow at 64-bit arithmetic
MAX_VECTOR_WIDTH = 4  # floats in the widest access


@dataclass(frozen=True, kw_only=True)
class GpuProperties(Target):
    """The properties of a GPU that determine its kernels. Its `cores` are compute units."""

    local_floats: int = 2**13
    registers: int = 128  # the 32-bit registers that a thread can use without spilling
    lanes: int = 128  # the float32 SIMD lanes of a compute unit
    tensor_cores: bool = False  # whether it has the instructions in `tensor_cores.py`
    unrolls_partially: bool = True  # whether loops may carry an unroll factor above 1
    merges_recurrent_kernels: bool = True  # whether a persistent kernel may contain a recurrent one
    tilings: tuple[tuple[str, int], ...] = ()  # the index of the candidate schedule for each tuned matmul, by key

    @property
    def group_size(self) -> int:
        """The work-group size of all functions except the largest matmuls, so that they can share a launch."""
        return min(DEFAULT_GROUP_SIZE, next_power_of_two(self.max_group_size + 1) // 2)

    def choose_vector_width(self, *sizes: int, max_width: int = MAX_VECTOR_WIDTH) -> int:
        """Return the largest vector width, up to `max_width`, that divides all `sizes`."""
        widths = (width for width in (8, 4, 2) if width <= max_width and not any(size % width for size in sizes))
        return next(widths, 1) if self.is_enabled(KernelFeature.VECTORS) else 1


def list_direct_loads(op: Map) -> list[Expr]:
    """Return the loads of floats whose addresses depend on no other load, which a template may issue early."""
    return [load for load in op.loads if not load.children and not load.data.tensor.dtype.is_integer]


class WorkGroupBuilder(FunctionBuilder):
    """Builds a function that work-groups of `group_size` threads run. The op's `bound_axes` index the groups."""

    arguments = ("int item", "int thread", "local float *shared")
    pointer_qualifier = ""  # NVIDIA's compiler moves accesses through `restrict` pointers across barriers

    def __init__(self, op: Map, group_size: int, vector: Axis | None = None, width: int = 1) -> None:
        super().__init__(op, vector if width > 1 else None, width)
        self.group_size = group_size
        if self._get_max_index() >= MAX_32_BIT_ELEMENTS:
            self.add_line("typedef long idx; typedef ulong uidx;")
        self.scopes[0].names = self.unravel_axes(op.bound_axes, "item")
        self.group_index = "0" if op.bound_axes else "(idx)item"

    def _get_max_index(self) -> int:
        """Return an upper bound on the magnitude of the function's loop counters and addresses."""
        op = self.op
        indices = (index for node in (*op.nodes, *op.targets) for index in node.indices)
        limits = (abs(limit) for index in indices for limit in index.get_bounds())
        return max(op.point_count, op.work_estimate // op.point_count, *map(get_extent, self.tensors), *limits)

    def unravel_axes(self, axes: Sequence[Axis], flat_index: str, width: int = 1) -> dict[Axis, str]:
        """Return the coordinate on each of `axes` for `flat_index`, which counts the last in vectors of `width`."""
        steps = {axis: width if axis is axes[-1] else 1 for axis in axes}
        coordinates = self.unravel_index(f"({flat_index})", [axis.size // step for axis, step in steps.items()])
        return {
            axis: coordinate if step == 1 else self.declare("idx", f"{coordinate} * {step}")
            for (axis, step), coordinate in zip(steps.items(), coordinates, strict=True)
        }

    @contextmanager
    def point_block(self, axes: Sequence[Axis], flat_index: str, width: int = 1, condition: str = "") -> Iterator[None]:
        """Open a block that runs if `condition` holds, and binds `axes` to the point at `flat_index`."""
        header = f"if ({condition})" if condition else ""
        vector = axes[-1] if width > 1 else None
        with self.block(header), self.bind_axes(self.unravel_axes(axes, flat_index, width), vector, width):
            yield

    @contextmanager
    def bind_axes(self, names: Mapping[Axis, str], vector: Axis | None = None, lanes: int = 1) -> Iterator[None]:
        """Bind axes to `names` without opening a C block, so that declared variables stay in scope afterwards."""
        self.scopes.append(Scope(names, vector, lanes))
        yield
        lines = self.scopes.pop().lines
        self.scopes[-1].lines += lines

    def unrolled_loop(self, count: int, step: int = 1) -> AbstractContextManager[str]:
        return self.loop(None, 0, count, step, unroll=True)

    def is_aligned(self, load: Expr, lanes: int) -> bool:
        """Check all terms of the address except the vectorized axis, which the templates keep a multiple of `lanes`."""
        address = get_address(load)
        strides = (stride for term, stride in address.terms.items() if term is not self.vector)
        return not any(offset % lanes for offset in (address.offset, load.data.tensor.offset, *strides))

    def finish_function(self, group_count: int, local_floats: int = 0, *features: KernelFeature) -> DeviceFunction:
        """Return the function, to be run by `group_count` work-groups for each point of the op's `bound_axes`."""
        instance_count = count_points(self.op.bound_axes)
        function = self.build_function(group_count * instance_count, self.op.work_estimate * instance_count, *features)
        flops = function.flops * instance_count
        return replace(function, group_size=self.group_size, local_floats=local_floats, flops=flops)
