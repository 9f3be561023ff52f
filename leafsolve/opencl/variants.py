"""The variants of one GPU program, which differ in their tilings and launches and share their scratch buffers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from leafsolve.base.cache import CacheEntry
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.gpu.persistent import merge_launches
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.serialized_plan import SerializedPlan, get_code_digest
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.opencl.program_cache import get_driver_name
from leafsolve.opencl.runner import PlanRunner
from leafsolve.opencl.targets import get_max_arguments
from leafsolve.ops import Op
from leafsolve.ops.backend import SeriesProgram

Features = tuple[KernelFeature, ...]
Tilings = tuple[tuple[str, int], ...]


class Variant(NamedTuple):
    """What tuning decides about a program."""

    tilings: Tilings = ()
    is_persistent: bool = False


class ProgramVariants:
    """Plans and binds `ops`, which hold no host op. Each variant is planned once and bound once."""

    def __init__(
        self,
        runner: PlanRunner,
        ops: Sequence[Op],
        symbols: SymbolTable,
        target: GpuTarget,
        get_target_plan: Callable[[GpuTarget], SerializedPlan],
    ) -> None:
        self.runner, self.ops, self.symbols, self.target = runner, ops, symbols, target
        self._get_target_plan = get_target_plan
        self._plans: dict[Variant, SerializedPlan] = {}
        self._programs: dict[Variant, SeriesProgram] = {}
        self.scratch = runner.allocate_buffers(self.get_plan(Variant())["scratch_sizes"])

    def disable_features(self, features: Features) -> "ProgramVariants":
        """Return the variants of the same ops without `features`. Unless there are none, they have new buffers."""
        if not features:
            return self
        target = self.target.disable_features(features)
        return ProgramVariants(self.runner, self.ops, self.symbols, target, self._get_target_plan)

    def get_cache_entry(self, namespace: str) -> CacheEntry:
        """Return the entry of this program, target and driver in `namespace`."""
        driver_name = get_driver_name(self.runner.queue.device)
        return CacheEntry(namespace, f"{driver_name} {get_code_digest()} {self.symbols.fingerprint} {self.target}")

    def get_plan(self, variant: Variant) -> SerializedPlan:
        if variant not in self._plans:
            if variant.is_persistent:
                plan = self.get_plan(Variant(variant.tilings))
                self._plans[variant] = merge_launches(plan, self.target, get_max_arguments(self.runner.queue.device))
            else:
                self._plans[variant] = self._get_target_plan(replace(self.target, tilings=variant.tilings))
        return self._plans[variant]

    def get_program(self, variant: Variant) -> SeriesProgram:
        if variant not in self._programs:
            (self._programs[variant],) = self.runner.bind_plan(self.get_plan(variant), self.symbols, self.scratch)
        return self._programs[variant]
