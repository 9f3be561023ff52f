"""Timing, child processes and Markdown tables, for all benchmarks."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path


def time_calls(function, synchronize=lambda: None, budget_seconds=2.0, round_count=7):
    """Return the seconds per call of `function`: the median of rounds that end in `synchronize()`, after warm-up."""

    def time_round(call_count):
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        synchronize()
        return (time.perf_counter() - start) / call_count

    time_round(min(round_count, 2))
    call_count = max(int(budget_seconds / round_count / time_round(min(round_count, 3))), 1)
    return statistics.median(time_round(call_count) for _ in range(round_count))


def start_child(target, *arguments, env=None, rank_count=1):
    """Return a new process that calls the benchmark `target`, "module:function", and prints its result as JSON."""
    module, function = target.split(":")
    output = f"json.dumps({function}(*{arguments!r})) + '\\n'"  # one write, since all ranks print it
    code = f"import json; from benchmarks.{module} import {function}; print({output}, end='')"
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(rank_count)] if rank_count > 1 else []
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
    )


def read_result(process):
    """Wait for a process from `start_child`, and return its result."""
    output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return json.loads(output.splitlines()[-1])


def run_in_child(*arguments, **options):
    """Return the result of `start_child`. Each benchmark has its own process, since idle thread pools spin."""
    return read_result(start_child(*arguments, **options))


def time_child(*arguments, **options):
    """Return the wall-clock seconds of `run_in_child`, and its result."""
    start = time.perf_counter()
    result = run_in_child(*arguments, **options)
    return time.perf_counter() - start, result


def get_peak_memory_mib():
    """Return the peak resident memory from /proc, which, unlike getrusage, is not inherited from the parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def format_cell(value):
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"
    return str(value)


def print_row(*cells):
    print(f"| {' | '.join(map(format_cell, cells))} |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_machine(*packages):
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    device = run_in_child("harness:describe_device")
    print(f"{device}; {os.cpu_count()} cores; Python {platform.python_version()}, {versions}")


def describe_device(selector="cpu"):
    from leafsolve.opencl.devices import choose_device

    device = choose_device(selector)
    return f"{device.name.strip()}, {device.platform.name} {device.driver_version}"
