"""Chooses among variants of a GPU program by timing them. Every accepted variant computes the same bits."""

from collections import defaultdict
from functools import partial

from leafsolve.base.errors import DeviceError
from leafsolve.compiler.serialized_plan import SerializedLaunch, SerializedPlan, list_launches
from leafsolve.opencl.trials import NAN_BYTE, Trials, measure_seconds
from leafsolve.opencl.variants import ProgramVariants, Tilings, Variant
from leafsolve.ops.backend import MAX_SERIES_LENGTH

MIN_SPEEDUP = 1.02  # below this, a difference may be noise
LAUNCH_REPEATS = 8
MAX_TRIAL_SECONDS = 0.05
COMPARED_STEPS = 3


class Tuner:
    """Compares and times `variants` in `trials`."""

    def __init__(self, variants: ProgramVariants, trials: Trials) -> None:
        self.variants, self.trials, self.runner = variants, trials, trials.runner

    def is_equivalent(self, candidate: Variant, current: Variant) -> bool:
        """Return whether `candidate` builds, and computes the same bits as `current` over a few steps."""
        try:
            return self._hash_results(candidate) == self._hash_results(current)
        except DeviceError:
            return False

    def choose_faster(self, candidate: Variant, current: Variant) -> Variant:
        """Return `candidate` if it is equivalent to `current` and clearly faster, and otherwise `current`."""
        if candidate == current or not self.is_equivalent(candidate, current):
            return current
        return candidate if MIN_SPEEDUP * self._time_step(candidate) < self._time_step(current) else current

    def find_fastest_tilings(self) -> Tilings:
        """Time each candidate index for all matmuls at once, and return the index of the fastest for each matmul."""
        launches = list_launches(self.variants.get_plan(Variant()))
        counts = {key: count for launch in launches for key, count in launch["tilings"].items()}
        seconds: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # by key and index
        for index in range(max(counts.values(), default=0)):
            tilings = tuple((key, index) for key in sorted(counts) if 0 < index < counts[key])
            try:
                timings = self._time_matmul_launches(self.variants.get_plan(Variant(tilings)))
            except DeviceError:
                continue
            for launch, duration in timings:
                for key in (key for key in launch["tilings"] if index < counts[key]):
                    seconds[key][index] += duration * (MIN_SPEEDUP if index else 1)
        fastest = {key: min(totals, key=totals.__getitem__) for key, totals in sorted(seconds.items())}
        return tuple((key, index) for key, index in fastest.items() if index)

    def _hash_results(self, variant: Variant) -> int:
        return self.trials.run(self.variants.get_program(variant), self.variants.scratch, NAN_BYTE, COMPARED_STEPS)

    def _time_step(self, variant: Variant) -> float:
        program = self.variants.get_program(variant)
        queue, values = self.runner.queue, self.trials.values
        first_seconds = measure_seconds(queue, lambda: program([values]), rounds=2)
        step_count = min(max(int(MAX_TRIAL_SECONDS / first_seconds), 1), 4 * MAX_SERIES_LENGTH)
        return measure_seconds(queue, lambda: program([values] * step_count)) / step_count

    def _time_matmul_launches(self, plan: SerializedPlan) -> list[tuple[SerializedLaunch, float]]:
        """Time each launch that holds a matmul by itself. Those inside loops keep their default tilings."""
        launches = [step for step in plan["phases"][0] if isinstance(step, dict) and step["tilings"]]
        split_plan = plan | {"phases": [[step] for step in launches]}
        programs = self.runner.bind_plan(split_plan, self.variants.symbols, self.variants.scratch)
        series = [self.trials.values] * LAUNCH_REPEATS
        return [
            (launch, measure_seconds(self.runner.queue, partial(program, series)))
            for launch, program in zip(launches, programs, strict=True)
        ]
