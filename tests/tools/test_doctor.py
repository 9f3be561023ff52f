import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from leafsolve.tools.doctor import diagnosis
from tests.helpers import run_cli


@pytest.mark.thorough
def test_a_working_device_passes():
    assert "agree with float64" in run_cli("doctor").stdout


def test_no_platform_gets_its_hint(monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", "none")
    output = run_cli("doctor", status=1).stdout
    assert "no working OpenCL device" in output and "To train on the CPU" in output


@pytest.mark.parametrize(
    ("child", "message"),
    [
        ("""print('{"name": "layer TanH", "error": NaN}')""", "layer TanH is wrong on this device"),
        ("import os; os.abort()", "The driver crashed after 0 tests"),
    ],
)
def test_wrong_results_and_crashes_are_reported(monkeypatch, child, message):
    code = """print('{"device": "faulty", "test_count": 1}', flush=True)\n""" + child
    popen, output = subprocess.Popen, []
    monkeypatch.setattr(diagnosis, "find_library", lambda name: None)
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: popen([sys.executable, "-c", code], **options))
    assert not diagnosis.diagnose_device("auto", "auto", output.append)
    assert message in "\n".join(output)


def test_hints_for_a_container_and_a_new_processor(monkeypatch):
    monkeypatch.setattr(diagnosis, "find_library", lambda name: "libnvidia-opencl.so.1")
    monkeypatch.setattr(diagnosis, "VENDORS_DIRECTORY", Path("vendors"))
    output = "\n".join(diagnosis.list_hints("error: unknown target CPU 'generic'", []))
    assert all(hint in output for hint in ("> vendors/nvidia.icd", "doctor --install"))


def test_a_working_nvidia_driver_needs_no_registration(monkeypatch):
    monkeypatch.setattr(diagnosis, "find_library", lambda name: "libnvidia-opencl.so.1")
    monkeypatch.setattr(diagnosis, "VENDORS_DIRECTORY", Path("vendors"))
    assert list(diagnosis.list_hints("", ["NVIDIA CUDA"])) == []


OCLGRIND_CHECK = Path(__file__).with_name("oclgrind_check.py")


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs oclgrind")
@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.thorough
def test_oclgrind_finds_no_race_or_stray_access(kernels, monkeypatch):
    monkeypatch.setenv("PYOPENCL_NO_CACHE", "1")
    options = ["--build-options", "-cl-opt-disable -DINLINE="]  # it misruns some of what LLVM's optimizer makes
    command = ["oclgrind", "--data-races", *options, "--log", "report", sys.executable, OCLGRIND_CHECK, kernels]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert Path("report").read_text() == ""
    assert float(process.stdout) < 1e-3
