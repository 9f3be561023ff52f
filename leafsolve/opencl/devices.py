"""Finds an OpenCL device that works, and opens a backend on it."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import pyopencl as cl

from leafsolve.base.errors import DeviceError, OptionError
from leafsolve.opencl import pocl, runtime
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.device_speed import measure_step_seconds
from leafsolve.opencl.fork_guard import require_not_forked
from leafsolve.opencl.program_cache import probe_compiler
from leafsolve.opencl.targets import create_target
from leafsolve.ops.backend import LaunchMode, Recompute

DISCRETE_GPU, INTEGRATED_GPU, CPU, OTHER = range(4)  # priorities, best first


def get_install_hint() -> str:
    cpu_hint = "install PoCL or Intel's CPU Runtime for OpenCL"
    if sys.platform == "linux":
        cpu_hint = "run `leafsolve doctor --install`, which needs no root"
    return (
        f"To train on the CPU, {cpu_hint}. For a GPU, install its vendor's OpenCL driver. "
        "`leafsolve doctor` knows more."
    )


def list_devices() -> list[cl.Device]:
    """Return the devices of every platform that answers. A device's position in the list is its index."""
    require_not_forked()
    pocl.prepare_environment()
    runtime.register_runtime()
    try:
        platforms = cl.get_platforms()
    except cl.LogicError:  # the loader's way to report that there is none
        return []
    devices = []
    for platform in platforms:
        with suppress(cl.Error):
            devices += platform.get_devices()
    return devices


def get_device_type(device: cl.Device) -> str:
    return "cpu" if device.type & cl.device_type.CPU else "gpu" if device.type & cl.device_type.GPU else "other"


@cache
def _get_context(device: cl.Device) -> cl.Context:
    """Return the one context of `device`. Intel's runtime invalidates a context that only a queue references."""
    return cl.Context([device])


@cache
def _get_queue(device: cl.Device) -> cl.CommandQueue:
    return cl.CommandQueue(_get_context(device))


@cache
def find_device_error(device: cl.Device) -> str | None:
    """Return the reason why `device` cannot run kernels, or None if it can."""
    if pocl.PLATFORM in device.platform.name and get_device_type(device) == "cpu":
        # A build would print compiler errors in the first case, and abort the process in the second.
        if device.version.endswith("-generic") and "x86_64" in device.version:
            return "this PoCL is too old to know the processor"
        has_linker = pocl.get_version(device.driver_version) >= (7, 2)
        if sys.platform == "linux" and not (has_linker or shutil.which("ld")):
            return "PoCL needs a linker, and there is none"
    try:
        probe_compiler(_get_context(device), device)
    except (cl.Error, DeviceError) as error:
        return " ".join(str(error).split())
    return None


def _get_priority(device: cl.Device) -> int:
    if get_device_type(device) == "gpu":
        return INTEGRATED_GPU if device.host_unified_memory else DISCRETE_GPU
    return CPU if get_device_type(device) == "cpu" else OTHER


def _match_devices(devices: Sequence[cl.Device], query: str) -> list[cl.Device]:
    """Return the devices that the lower-case `query` selects, best first."""
    if query.isdecimal() and int(query) < len(devices):
        return [devices[int(query)]]
    if query in ("auto", "cpu", "gpu"):
        matches = [device for device in devices if query in ("auto", get_device_type(device))]
    elif query.isdecimal() and len(query) < 3:  # an index out of range, rather than a model number
        matches = []
    else:
        matches = [device for device in devices if query in f"{device.name} {device.platform.name}".lower()]
    return sorted(matches, key=_get_priority)


def _is_slower_than_cpu(gpu: cl.Device, devices: Sequence[cl.Device]) -> bool:
    cpu = next((device for device in devices if _get_priority(device) == CPU and not find_device_error(device)), None)
    if cpu is None:
        return False
    gpu_seconds, cpu_seconds = (measure_step_seconds(_create_backend(device)) for device in (gpu, cpu))
    return gpu_seconds >= cpu_seconds


def choose_device(requested: str | int = "auto", local_rank: int = 0) -> cl.Device:
    """Return the best working device that matches `requested`.

    Args:
        requested: auto, cpu, gpu, an index, or part of a name. auto takes a discrete GPU, or else the faster of an
            integrated GPU and the CPU.
        local_rank: The MPI rank on this host. Ranks take different ones among a platform's equivalent GPUs.
    """
    devices, query = list_devices(), str(requested).lower()
    matches = _match_devices(devices, query)
    for device in matches:
        priority = _get_priority(device)
        if priority < CPU:
            peers = [peer for peer in matches if (peer.platform, _get_priority(peer)) == (device.platform, priority)]
            device = peers[local_rank % len(peers)]
        if find_device_error(device):
            continue
        if not (query == "auto" and priority == INTEGRATED_GPU and _is_slower_than_cpu(device, matches)):
            return device
    raise DeviceError(_describe_missing_device(devices, requested))


def _describe_missing_device(devices: Sequence[cl.Device], requested: str | int) -> str:
    errors = [find_device_error(device) for device in devices]
    problem = "no working OpenCL device" + ("" if str(requested).lower() == "auto" else f" matches '{requested}'")
    listing = "".join(
        f"\n  {index}: {device.name.strip()} ({get_device_type(device)}): {error or 'works'}"
        for index, (device, error) in enumerate(zip(devices, errors, strict=True))
    )
    hint = "Choose one that works, or install a GPU's OpenCL driver." if None in errors else get_install_hint()
    return f"{problem}.{' Found:' if devices else ''}{listing}\n{hint}"


def _create_backend(device: cl.Device, kernels: str = "auto", launch_mode: LaunchMode = "auto") -> OpenCLBackend:
    return OpenCLBackend(_get_queue(device), create_target(device, kernels), launch_mode=launch_mode)


def open_backend(
    device: str | int = "auto",
    kernels: str = "auto",
    local_rank: int = 0,
    launch_mode: LaunchMode = "auto",
    recompute: Recompute = "auto",
) -> OpenCLBackend:
    """Return a backend on the device that `choose_device` picks. The arguments are those of a config."""
    if kernels.lower() not in ("auto", "cpu", "gpu"):
        raise ValueError(f"kernels should be auto, cpu or gpu, not '{kernels}'")
    backend = _create_backend(choose_device(device, local_rank), kernels.lower(), launch_mode)
    backend.recompute = recompute
    if launch_mode != "auto" and backend.target.name != "gpu":
        raise OptionError(
            f"launch_mode: {launch_mode} applies to the GPU kernels only, and the device is {backend.name}: "
            "set launch_mode: auto, or kernels: gpu"
        )
    return backend
