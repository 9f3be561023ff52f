"""A GPU program that tunes itself once its run is long enough to repay that."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from leafsolve.base.terminal import warn
from leafsolve.compiler.serialized_plan import GRID_STATE, list_launches
from leafsolve.opencl.program_cache import get_driver_name
from leafsolve.opencl.runner import Values
from leafsolve.opencl.trials import Trials, measure_seconds
from leafsolve.opencl.tuning import Tuner
from leafsolve.opencl.variants import ProgramVariants, Variant
from leafsolve.opencl.verification import passes_persistent_self_test
from leafsolve.ops.backend import LaunchMode

TUNING_FRACTION = 0.1  # of the expected run time, that tuning may take
FIRST_REVIEW_STEP = 32  # reviews of the budget follow each time that the step count has doubled
BUILD_SECONDS = 0.5  # to build an empty program
SOURCE_BYTES_PER_SECOND = 30_000  # that a GPU driver compiles
PERSISTENT_BUILDS = 2  # the build time of a persistent kernel, relative to that of separate kernels
TILING_BUILDS = 4 + PERSISTENT_BUILDS  # three candidates, their best combination, and its persistent kernel


class TunedProgram:
    """Runs one of `variants` for about `expected_step_count` steps. Decisions are cached by driver and program."""

    def __init__(self, variants: ProgramVariants, launch_mode: LaunchMode, expected_step_count: int = 0) -> None:
        self.variants, self.runner = variants, variants.runner
        self.launch_mode, self.expected_step_count = launch_mode, expected_step_count
        self._entry = variants.get_cache_entry("programs-tuned")
        self._decisions: dict[str, Any] = json.loads(self._entry.read() or "{}")
        self._step_count = 0
        self._next_review = {"auto": FIRST_REVIEW_STEP, "separate": None}.get(launch_mode, 0)
        self.runner.assign_scratch(variants.get_plan(Variant()), variants.symbols, variants.scratch)
        self._select_variant(self._get_cached_variant())

    def __call__(self, series: Sequence[Values]) -> None:
        if self._next_review is not None and self._step_count >= self._next_review:
            self._run_and_tune(series)
        else:
            self._program(series)
        self._step_count += len(series)

    def _get_cached_variant(self) -> Variant:
        if self.launch_mode == "separate":
            return Variant()
        if self.launch_mode == "persistent":
            return Variant(is_persistent=self._decisions.get("is_persistent_correct", False))
        tilings = tuple((key, index) for key, index in self._decisions.get("tilings", ()))
        return Variant(tilings, self._decisions.get("is_persistent", False))

    def _save_decisions(self, **decisions: Any) -> None:
        """Cache `decisions`, and select the variant that follows from them."""
        self._decisions |= decisions
        self._entry.write(json.dumps(self._decisions).encode())
        self._select_variant(self._get_cached_variant())

    def _select_variant(self, variant: Variant) -> None:
        self.variant = variant
        self._program = self.variants.get_program(variant)

    def _run_and_tune(self, series: Sequence[Values]) -> None:
        """Run `series`, and tune as far as the launch mode and the expected run time allow."""
        if self.launch_mode == "auto":
            seconds = measure_seconds(self.runner.queue, partial(self._program, series), rounds=1)
            remaining_steps = max(self.expected_step_count - self._step_count, self._step_count)
            budget_seconds = TUNING_FRACTION * remaining_steps * seconds / len(series)
            source = self.runner.format_source(self.variants.get_plan(Variant()))
            self._tune_variants(series[-1], budget_seconds / (BUILD_SECONDS + len(source) / SOURCE_BYTES_PER_SECOND))
            self._next_review = None if "tilings" in self._decisions else 2 * self._step_count
            return
        if self.launch_mode == "tuned":
            self._tune_variants(series[0], TILING_BUILDS)
        else:
            self._force_persistent(series[0])
        self._next_review = None
        self._program(series)

    def _tune_variants(self, values: Values, max_builds: float) -> None:
        """Make the decisions that are not cached and that `max_builds` builds of the program suffice for."""
        tunes_tilings = max_builds >= TILING_BUILDS and "tilings" not in self._decisions
        if not (tunes_tilings or (max_builds >= PERSISTENT_BUILDS and "is_persistent" not in self._decisions)):
            return
        with Trials(self.runner, self.variants.ops, values) as trials:
            tuner = Tuner(self.variants, trials)
            variant = Variant()
            if tunes_tilings:
                variant = tuner.choose_faster(Variant(tuner.find_fastest_tilings()), variant)
                self._decisions["tilings"] = variant.tilings
            if _is_gpu(self.runner.queue.device) and self._can_merge_launches(variant):
                variant = tuner.choose_faster(variant._replace(is_persistent=True), variant)
        self._save_decisions(is_persistent=variant.is_persistent)

    def _force_persistent(self, values: Values) -> None:
        if not self._can_merge_launches(Variant()):
            return
        if "is_persistent_correct" not in self._decisions:
            with Trials(self.runner, self.variants.ops, values) as trials:
                is_correct = Tuner(self.variants, trials).is_equivalent(Variant(is_persistent=True), Variant())
            self._save_decisions(is_persistent_correct=is_correct)
        if not self.variant.is_persistent:
            driver_name = get_driver_name(self.runner.queue.device)
            warn(f"{driver_name} failed to run this net as a persistent kernel, so separate launches are used")

    def _can_merge_launches(self, variant: Variant) -> bool:
        launches = list_launches(self.variants.get_plan(variant._replace(is_persistent=True)))
        is_merged = any(GRID_STATE in launch["buffers"] for launch in launches)
        return is_merged and passes_persistent_self_test(self.runner)


def _is_gpu(device: cl.Device) -> bool:
    """Only a GPU is tuned to persistent kernels: a CPU's threads may be preempted while others spin."""
    return bool(device.type & cl.device_type.GPU)
