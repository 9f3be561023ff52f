"""Installs conda-forge's PoCL in the cache directory, as a CPU runtime that needs no root."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from leafsolve.base.cache import get_cache_directory
from leafsolve.base.errors import DeviceError
from leafsolve.base.terminal import Terminal

CHANNEL, POCL, LINKER = "conda-forge", "pocl-cpu >=7.1", "binutils"
VENDORS_DIRECTORY = Path("/etc/OpenCL/vendors")  # where drivers are registered


def get_runtime_directory() -> Path:
    return get_cache_directory().absolute() / "runtime"


def get_loader_overrides() -> list[str]:
    """Return the names of the ICD loader's environment variables that are set."""
    return [name for name in ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES") if name in os.environ]


def register_runtime() -> None:
    """Register the runtime, if it is installed and the user has not chosen drivers. Call it before OpenCL starts.

    It replaces the system's PoCL, whose libraries have the same names. Its vendors directory links to the system's
    other drivers, since pyopencl's loader crashes when it has both a directory and OCL_ICD_FILENAMES.
    """
    if not (get_runtime_directory() / "installed").exists() or get_loader_overrides():
        return
    vendors = get_runtime_directory() / VENDORS_DIRECTORY.relative_to("/")
    for driver in (
        *VENDORS_DIRECTORY.glob("*.icd"),
        *Path(sys.prefix, VENDORS_DIRECTORY.relative_to("/")).glob("*.icd"),
    ):
        with suppress(OSError):  # the link may exist already
            if b"libpocl" not in driver.read_bytes():
                (vendors / driver.name).symlink_to(driver)
    os.environ["OCL_ICD_VENDORS"] = str(vendors)
    if not shutil.which("ld"):
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(get_runtime_directory() / "bin")])


def install_runtime() -> None:
    """Install PoCL, and a linker if the system has none. A marker file is written once all of it is there."""
    if sys.platform != "linux":
        raise DeviceError("--install is for Linux: docs/devices.md says what this system needs")
    import asyncio

    import rattler
    from filelock import FileLock

    async def install_packages(download_directory: Path) -> None:
        packages = (
            [POCL] if shutil.which("ld") and not (get_runtime_directory() / "bin" / "ld").exists() else [POCL, LINKER]
        )
        gateway = rattler.Gateway(download_directory / "index")
        records = await rattler.solve([CHANNEL], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(
            records, get_runtime_directory(), download_directory, show_progress=Terminal(stderr=True).is_terminal
        )

    with FileLock(get_runtime_directory().with_suffix(".lock")):
        download_directory = get_runtime_directory().with_suffix(".downloads")
        try:
            asyncio.run(install_packages(download_directory))
        except Exception as error:  # rattler's errors have no class in common
            raise DeviceError(f"could not install PoCL from {CHANNEL}: {error}") from error
        (get_runtime_directory() / "installed").touch()
        shutil.rmtree(download_directory)
