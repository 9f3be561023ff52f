"""The properties of a CPU that determine its kernels."""

from dataclasses import dataclass

from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.layout import ceil_div, next_power_of_two
from leafsolve.compiler.target import Target

LAUNCH_CYCLES = 120_000  # the approximate cost of waking the other cores, so smaller jobs run on one
ITEMS_PER_CORE = 4  # enough to balance the load over cores of unequal speed
MAX_IDLE_FRACTION = 0.11  # the fraction of the cores' time that load imbalance may waste


@dataclass(frozen=True, kw_only=True)
class CpuProperties(Target):
    lanes: int = 8  # floats in a vector register
    registers: int = 16
    cache_floats: int = 2**17  # the working set that stays in one core's cache
    matrix_instructions: bool = False  # whether it has AVX512-BF16, which multiplies pairs of bfloat16 in each lane
    int16_extension: str = ""  # the x86 extension that multiplies pairs of int16 faster than floats, if there is one

    def choose_item_count(self, cycles: float) -> int:
        """Return the number of work-items for a job of about `cycles`: if more than the cores, a multiple of them."""
        if self.cores == 1 or cycles < LAUNCH_CYCLES:
            return 1
        item_count = min(self.cores * ITEMS_PER_CORE, int(4 * cycles / LAUNCH_CYCLES))
        return item_count // self.cores * self.cores or item_count

    def choose_vector_width(self, size: int) -> int:
        """Return the smallest vector width that holds an axis of `size`, up to the width of a register."""
        return min(self.lanes, next_power_of_two(size)) if self.is_enabled(KernelFeature.VECTORS) else 1


def get_idle_fraction(job_count: int, core_count: int) -> float:
    """Return the fraction of the cores' time that is idle while they run `job_count` equal jobs."""
    return 1 - job_count / (ceil_div(job_count, core_count) * core_count)
