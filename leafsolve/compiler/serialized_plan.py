"""A plan as JSON data. Planning a large net takes seconds, so serialized plans are cached on disk."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

from leafsolve.base.cache import CacheEntry
from leafsolve.base.garbage_collection import suspend_garbage_collection
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.launch import HostLoop, Kernel, Launch
from leafsolve.compiler.plan import Plan
from leafsolve.compiler.recomputation import ScheduledStep, assign_buffers, schedule_once, schedule_recomputation
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.compiler.target import Target
from leafsolve.ops import Phases

MIN_CACHED_SECONDS = 0.05
GRID_STATE = None  # among a launch's buffers: the counters of a persistent kernel's barriers


class SerializedLaunch(TypedDict):
    name: str
    item_count: int
    group_size: int  # the required work-group size, or 0
    buffers: list[int | None]  # a persistent tensor's symbol ID, ~index of a scratch buffer, or GRID_STATE
    offsets: list[int]
    scalars: list[Any]
    functions: list[tuple[str, float, int]]  # the label, estimated cycles and flops of each
    tilings: dict[str, int]  # the number of candidate tilings of each of its matmuls, by key
    is_recurrent: bool  # whether it runs the whole loop of a recurrent layer
    series_length: int  # the most steps in one launch if it reads its scalars from a table, or 0


SerializedLoop = tuple[Any, list[SerializedLaunch]]  # the fields of an `IterationSpace`, and the loop's body
SerializedStep = SerializedLaunch | SerializedLoop | int  # an integer is the symbol ID of a host op


class SerializedPlan(TypedDict):
    library: str  # the source of the device functions
    kernels: dict[str, Kernel]
    features: list[str]
    recomputes: bool  # whether it repeats launches to save memory
    scratch_sizes: list[int]  # in bytes
    scratch_slots: list[tuple[int, int]]  # the symbol ID of each scratch tensor, and the index of its buffer
    setup_inputs: list[int]  # the symbol IDs of constant tensors; if there are any, the first phase is the setup
    phases: list[list[SerializedStep]]


def flatten_steps(steps: Iterable[SerializedStep]) -> list[SerializedLaunch]:
    """Return the launches of `steps` in order. Those of a loop appear once."""
    device_steps = (step for step in steps if not isinstance(step, int))
    return [launch for step in device_steps for launch in ([step] if isinstance(step, dict) else step[1])]


def list_launches(plan: SerializedPlan) -> list[SerializedLaunch]:
    return [launch for steps in plan["phases"] for launch in flatten_steps(steps)]


def get_serialized_plan(
    phases: Phases, symbols: SymbolTable, target: Target, optimized: bool, on_miss: Callable[[], None] = lambda: None,
    max_scratch_bytes: float = math.inf,
) -> SerializedPlan:  # fmt: skip
    """Return the plan of `phases` for `target` from the cache, or else call `on_miss` and make it.

    If its scratch buffers exceed `max_scratch_bytes`, the plan recomputes activations.
    """

    @cache
    def create_plan() -> Plan:
        on_miss()
        return Plan(phases, target, optimized)

    def get_variant(recomputes: bool) -> SerializedPlan:
        entry = CacheEntry("plans", f"{get_code_digest()} {symbols.fingerprint} {target} {optimized} {recomputes}")
        if content := entry.read():
            cached: SerializedPlan = json.loads(content)
            return cached
        start = time.perf_counter()
        with suspend_garbage_collection():
            plan = _serialize_plan(create_plan(), symbols, recomputes)
        if recomputes or time.perf_counter() - start > MIN_CACHED_SECONDS:
            entry.write(json.dumps(plan).encode())
        return plan

    plan = get_variant(recomputes=False)
    return plan if sum(plan["scratch_sizes"]) <= max_scratch_bytes else get_variant(recomputes=True)


@cache
def get_code_digest() -> str:
    """Return a hash of all of leafsolve's source, for the keys of cache entries that depend on it."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _serialize_plan(plan: Plan, symbols: SymbolTable, recomputes: bool = False) -> SerializedPlan:
    library, kernels, names = plan.generate_kernels()
    kernel_names = dict(zip(plan.launches, names, strict=True))
    schedule = (
        schedule_recomputation(plan.phases, bool(plan.setup_inputs)) if recomputes else schedule_once(plan.phases)
    )
    assignment = assign_buffers(schedule)

    def serialize_launch(launch: Launch, scheduled: ScheduledStep) -> SerializedLaunch:
        roots = map(scheduled.get_buffer_owner, launch.roots)
        return {
            "name": kernel_names[launch],
            "item_count": launch.item_count,
            "group_size": launch.group_size,
            "buffers": [symbols.get_id(root) if root.persistent else ~assignment.slots[root] for root in roots],
            "offsets": [view.offset for view in launch.views],
            "scalars": [symbols.encode_scalar(scalar) for scalar in launch.scalars],
            "functions": [(function.label, function.cycles, function.flops) for function in launch.functions],
            "tilings": launch.tilings,
            "is_recurrent": KernelFeature.RECURRENT_KERNELS in launch.features,
            "series_length": 0,
        }

    def serialize_step(scheduled: ScheduledStep) -> SerializedStep:
        step = scheduled.step
        if isinstance(step, HostLoop):
            return step.iteration_space, [serialize_launch(launch, scheduled) for launch in step.launches]
        return serialize_launch(step, scheduled) if isinstance(step, Launch) else symbols.get_id(step)

    return {
        "library": library,
        "kernels": kernels,
        "features": sorted(plan.features),
        "recomputes": sum(map(len, schedule)) > sum(map(len, plan.phases)),
        "scratch_sizes": assignment.sizes,
        "scratch_slots": [(symbols.get_id(root), slot) for root, slot in assignment.slots.items() if root in symbols],
        "setup_inputs": list(map(symbols.get_id, plan.setup_inputs)),
        "phases": [[serialize_step(step) for step in steps] for steps in schedule],
    }
