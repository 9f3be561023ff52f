"""Runs the self-test in a child process, since a faulty driver can crash the process that uses it."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from ctypes.util import find_library
from typing import Any

from leafsolve.base.terminal import track_progress
from leafsolve.opencl.runtime import VENDORS_DIRECTORY, get_loader_overrides
from leafsolve.tools.doctor import self_test

MAX_OUTPUT_CHARACTERS = 2000


def diagnose_device(device: str, kernels: str, log: Callable[[str], None]) -> bool:
    """Return whether `device` computes every layer and solver correctly, and `log` the results and hints."""
    command = [sys.executable, "-m", self_test.__name__, device, kernels]
    with tempfile.TemporaryFile("w+", errors="replace") as stderr:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as child:
            records = (json.loads(line) for line in child.stdout or () if line.startswith("{"))
            header: dict[str, Any] = next(records, {})
            if header:
                log(f"Testing {header['device']}")
            results = list(track_progress(records, "Comparing with float64", header.get("test_count", 0)))
        stderr.seek(0)
        error_output = stderr.read().strip() if child.returncode else ""
    failures = [result for result in results if not result["error"] <= self_test.TOLERANCE]
    for failure in failures:
        log(f"{failure['name']} is wrong on this device, by {failure['error']:.1e}")
    if child.returncode:
        crash_notice = f"The driver crashed after {len(results)} tests.\n" if child.returncode < 0 else ""
        log(crash_notice + error_output[-MAX_OUTPUT_CHARACTERS:])
    elif not failures:
        max_error = max(result["error"] for result in results)
        log(f"All {len(results)} tests of layers and solvers agree with float64, to {max_error:.0e}.")
    if failures or (child.returncode and header):
        log("Update the driver, or choose another of `leafsolve devices` with --device.")
    for hint in list_hints(error_output, header.get("platforms", ())):
        log(hint)
    return not (failures or child.returncode)


def list_hints(error_output: str, platform_names: Sequence[str]) -> Iterator[str]:
    """Yield the commands that fix common faults, given a failed test's output and the platforms that were found."""
    is_registered = any("NVIDIA" in name for name in platform_names) or any(
        "nvidia" in path.read_text(errors="replace") for path in VENDORS_DIRECTORY.glob("*.icd")
    )
    if sys.platform == "linux" and not is_registered and find_library("nvidia-opencl"):
        yield (
            "NVIDIA's driver is installed but not registered, as is common in containers. As root, run:\n"
            f"  mkdir -p {VENDORS_DIRECTORY} && echo libnvidia-opencl.so.1 > {VENDORS_DIRECTORY}/nvidia.icd"
        )
    if not error_output:
        return
    for name in get_loader_overrides():
        yield f"{name} is set, which can hide other drivers:\n  unset {name}"
    if re.search(r"cannot find -l|[Ll]inking .* failed|unknown target CPU", error_output):
        yield "This PoCL cannot compile or link for this machine. For one that can:\n  leafsolve doctor --install"
