"""OpenCL in forked processes, and in processes with restricted cores."""

import os
import subprocess
import sys

from tests.helpers import ROOT


def test_use_after_a_fork_fails_immediately():
    script = """
import os, leafsolve
from tests.helpers import MLP, make_samples
net = leafsolve.Net(MLP, {"data": (5, 7), "label": (5,)})
net.predict(make_samples()["data"])
if not os.fork():
    net.predict(make_samples()["data"])
os.wait()"""
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert "DeviceError: OpenCL cannot be used after a fork" in process.stderr


def test_single_pmix_task_needs_no_mpi_and_respects_its_cpu_affinity():
    script = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
sys.modules["mpi4py"] = None
from leafsolve.base.ranks import get_process_group
from leafsolve.opencl.devices import choose_device
print(get_process_group().size, choose_device("cpu").max_compute_units)"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PMIX_RANK": "0"}, text=True)
    assert output.split() == ["1", "1"]
