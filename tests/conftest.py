import gc
import os

import pytest

from leafsolve.layers import Initializer, Layer
from leafsolve.opencl import parallel_build, runtime
from leafsolve.opencl.runner import PlanRunner
from leafsolve.opencl.trials import NAN_BYTE
from leafsolve.solvers import ISolver, Policy
from leafsolve.tasks import Task

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ["HF_HUB_CACHE"] = "hub-cache"  # relative, so inside each test's directory
pytest.register_assert_rewrite("tests.helpers")
runtime.register_runtime()  # while the cache is still the user's


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection would walk PyTorch and the other references


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Give each test its own working directory, cache and plug-in registries."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEAFSOLVE_CACHE", str(tmp_path / "cache"))
    for base_class in (Layer, ISolver, Policy, Initializer, Task):
        monkeypatch.setattr(base_class, "_plugin_types", {})


@pytest.fixture(autouse=True)
def disable_build_workers(request, monkeypatch):
    """The test processes occupy the cores already, so only the tests of workers start any."""
    if not hasattr(request.module, "parallel_build"):
        monkeypatch.setattr(parallel_build, "MAX_WORKERS", 0)


@pytest.fixture(autouse=True)
def poison_scratch_memory(monkeypatch):
    """Fill scratch buffers with NaN, so that a kernel that depends on stale memory fails its test."""
    assign_scratch = PlanRunner.assign_scratch

    def assign_poisoned(runner, plan, symbols, scratch):
        assign_scratch(runner, plan, symbols, scratch)
        for buffer in scratch:
            runner.fill_buffer(buffer, buffer.size, NAN_BYTE)

    monkeypatch.setattr(PlanRunner, "assign_scratch", assign_poisoned)
