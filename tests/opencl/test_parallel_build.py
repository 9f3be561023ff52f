"""Worker processes fill the driver's cache, and never outlive a build."""

import time

import pytest

from leafsolve.base.errors import DeviceError
from leafsolve.compiler.parts import Part
from leafsolve.opencl import build_worker, parallel_build, pocl
from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.program_cache import is_pocl_cpu


@pytest.fixture
def workers(monkeypatch):
    """The workers that have been started, on a machine with two cores."""
    started, create_worker = [], parallel_build._Worker
    monkeypatch.setattr(parallel_build, "count_own_cores", lambda: 2)
    monkeypatch.setattr(parallel_build, "BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(parallel_build, "_Worker", lambda device: started.append(create_worker(device)) or started[-1])
    return started


def create_parts(name, count=3):
    """Return parts that no cache holds."""
    template = "kernel void {0}(global long *x, ulong selector) {{ if (!selector) *x = {1}; }}"
    return [Part(template.format(name, time.time_ns() + index), {name: (1, 1, 0)}) for index in range(count)]


def test_worker_generates_the_code_that_this_process_loads(workers, monkeypatch, tmp_path):
    backend, name = open_backend("cpu"), f"run{time.time_ns()}"
    if not is_pocl_cpu(backend.queue.device):
        pytest.skip("the test reads PoCL's cache")
    (tmp_path / "json.py").write_text("raise SystemExit")  # a worker imports nothing from the working directory
    monkeypatch.setattr("sys.path", [entry for entry in parallel_build.sys.path if entry])

    def list_binaries():
        return list(pocl.prepare_environment().glob(f"*/*/{name}/*/{name}.*"))

    def wait_for_worker(*arguments):
        deadline = time.monotonic() + 60
        while len(list_binaries()) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)

    parts, compile_part = create_parts(name), build_worker.compile_part
    monkeypatch.setattr(build_worker, "compile_part", wait_for_worker)
    backend.builder.fill_cache(parts)
    assert len(list_binaries()) == 2
    for part in parts:
        compile_part(backend.queue, *part)
    assert len(list_binaries()) == 3
    backend.builder.fill_cache(parts)
    assert [worker.process.poll() is None for worker in workers] == [False]


@pytest.mark.parametrize("executable", ["/bin/false", "/missing/python", ""])
def test_parts_are_compiled_in_process_if_no_worker_runs(workers, monkeypatch, executable):
    compiled, parts = [], create_parts("run")
    monkeypatch.setattr("sys.executable", executable)
    monkeypatch.setattr(build_worker, "compile_part", lambda queue, *part: compiled.append(part))
    open_backend("cpu").builder.fill_cache(parts)
    assert compiled == parts


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, DeviceError])
def test_workers_are_stopped_by_an_error(workers, monkeypatch, error_type):
    def raise_error(*arguments):
        raise error_type("stop")

    monkeypatch.setattr(build_worker, "compile_part", raise_error)
    with pytest.raises(error_type):
        open_backend("cpu").builder.fill_cache(create_parts("run"))
    assert [worker.process.poll() is None for worker in workers] == [False]
