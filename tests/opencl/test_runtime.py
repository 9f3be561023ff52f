import os
import sys
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from leafsolve import DeviceError
from leafsolve.opencl import runtime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="--install is for Linux")


@pytest.fixture
def rattler(monkeypatch):
    import rattler

    monkeypatch.setattr(os, "environ", {"LEAFSOLVE_CACHE": "cache", "PATH": "nowhere"})
    monkeypatch.setattr(rattler, "solve", AsyncMock())
    monkeypatch.setattr(rattler, "install", AsyncMock(side_effect=install_fake_pocl))
    return rattler


def install_fake_pocl(records, prefix, downloads, **options):
    for directory in (downloads, prefix / "etc/OpenCL/vendors"):
        directory.mkdir(parents=True, exist_ok=True)
    (prefix / "etc/OpenCL/vendors/pocl.icd").write_text("installed pocl")


def test_the_runtime_is_registered_with_its_linker_and_the_systems_gpus(rattler, monkeypatch):
    monkeypatch.setattr(sys, "prefix", os.path.abspath("env"))
    (system := Path("env/etc/OpenCL/vendors")).mkdir(parents=True)
    (system / "card.icd").write_text("libcard.so")
    (system / "old.icd").write_text("libpocl.so.2")
    runtime.install_runtime()
    runtime.register_runtime()
    assert runtime.LINKER in rattler.solve.call_args.args[1]
    assert os.environ["PATH"].endswith("cache/runtime/bin")
    drivers = {file.read_text() for file in Path(os.environ["OCL_ICD_VENDORS"]).iterdir()}
    assert drivers >= {"installed pocl", "libcard.so"} and "libpocl.so.2" not in drivers


def test_a_partial_installation_is_not_used(rattler):
    rattler.install.side_effect = lambda *args, **options: (install_fake_pocl(*args), 1 / 0)
    with pytest.raises(DeviceError, match="could not install PoCL from conda-forge"):
        runtime.install_runtime()
    runtime.register_runtime()
    assert not runtime.get_loader_overrides()
