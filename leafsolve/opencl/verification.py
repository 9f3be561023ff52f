"""Runs the self-test of each kernel feature on a driver before any work relies on it, and caches the results."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from leafsolve.base.cache import CacheEntry
from leafsolve.base.errors import DeviceError
from leafsolve.base.terminal import warn
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.gpu.persistent import merge_launches
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.serialized_plan import get_code_digest, get_serialized_plan
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.compiler.target import Target
from leafsolve.opencl.program_cache import get_driver_name
from leafsolve.opencl.runner import PlanRunner
from leafsolve.opencl.self_tests import build_grid_barrier_test, build_self_test
from leafsolve.ops import Backend, Op, ReferenceBackend, Tensor

TOLERANCE = 1e-3
PERSISTENT_TEST_LAUNCHES = 8
PERSISTENT_KERNELS = "persistent kernels"


def _get_cache_key(driver_name: str, target: Target) -> str:
    return f"{driver_name} {get_code_digest()} {target.name} {getattr(target, 'tensor_cores', None)}"


@cache
def _load_results(key: str) -> dict[str, bool]:
    """Return the mutable results of a driver's self-tests so far, by feature."""
    return dict(json.loads(CacheEntry("drivers", key).read() or "{}"))


def _save_results(key: str) -> None:
    CacheEntry("drivers", key).write(json.dumps(_load_results(key)).encode())


@cache
def _warn_once(driver_name: str, feature: str) -> None:
    warn(f"{driver_name} fails a test of {feature}, so slower kernels are used")


def _matches_reference(backend: Backend, ops: Sequence[Op], outputs: Sequence[Tensor]) -> bool:
    """Return whether the `outputs` on `backend`, which has run `ops`, agree with those in float64."""
    reference = ReferenceBackend()
    reference.compile(ops)[0]()
    pairs = ((backend.read(output), reference.read(output)) for output in outputs)
    return all(np.abs(actual - expected).max() <= TOLERANCE * np.abs(expected).max() for actual, expected in pairs)


def find_failing_features(
    driver_name: str, target: Target, features: Collection[str], create_backend: Callable[[Target], Backend]
) -> list[KernelFeature]:
    """Return those of `features` that a driver gets wrong. Raise `DeviceError` if even plain kernels fail."""
    key = _get_cache_key(driver_name, target)
    results = _load_results(key)

    def run_self_test(untested: list[KernelFeature]) -> bool:
        enabled = [feature for feature in KernelFeature if feature in untested or results.get(feature)]
        disabled = tuple(feature for feature in KernelFeature if feature not in enabled)
        backend = create_backend(replace(target, disabled_features=disabled))
        ops, outputs = build_self_test(enabled if KernelFeature.FUSION_GROUPS in untested else untested)
        backend.compile(ops)[0]()
        return _matches_reference(backend, ops, outputs)

    def passes_self_test(untested: list[KernelFeature]) -> bool:
        try:
            return run_self_test(untested)
        except DeviceError:
            return False

    untested = [feature for feature in KernelFeature if feature in features and feature not in results]
    if untested or not results:
        all_pass = passes_self_test(untested)
        if not (all_pass or run_self_test([])):  # an error in plain kernels, with its build log, reaches the user
            raise DeviceError(
                f"{driver_name} computes even plain kernels wrongly: update its driver, or choose another device. "
                "`leafsolve doctor` shows more"
            )
        results["plain"] = True
        for feature in untested:
            results[feature] = all_pass or passes_self_test([feature])
        _save_results(key)
    failing = [feature for feature in KernelFeature if feature in features and not results[feature]]
    for feature in failing:
        _warn_once(driver_name, feature)
    return failing


def passes_persistent_self_test(runner: PlanRunner) -> bool:
    """Return whether the work-groups of a persistent kernel see each other's writes after a grid barrier."""
    driver_name = get_driver_name(runner.queue.device)
    key = _get_cache_key(driver_name, runner.target)
    results = _load_results(key)
    if PERSISTENT_KERNELS not in results:
        try:
            results[PERSISTENT_KERNELS] = _run_persistent_self_test(runner)
        except DeviceError:
            runner.clear_grid_timeout()
            results[PERSISTENT_KERNELS] = False
        _save_results(key)
    if not results[PERSISTENT_KERNELS]:
        _warn_once(driver_name, PERSISTENT_KERNELS)
    return results[PERSISTENT_KERNELS]


def _run_persistent_self_test(runner: PlanRunner) -> bool:
    target = runner.target
    assert isinstance(target, GpuTarget)
    ops, outputs = build_grid_barrier_test(target.cores * target.group_size)
    symbols = SymbolTable([ops])
    plan = merge_launches(get_serialized_plan([ops], symbols, target, optimized=False), target, target.max_arguments)
    (program,) = runner.bind_plan(plan, symbols, runner.allocate_scratch(plan, symbols))
    for _ in range(PERSISTENT_TEST_LAUNCHES):  # the number of resident work-groups may differ among them
        program([{}])
        if not _matches_reference(runner, ops, outputs):
            return False
    return True
