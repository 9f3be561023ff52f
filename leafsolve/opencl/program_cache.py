"""Builds OpenCL programs, and caches their binaries for drivers that have no cache of their own."""

import time
import warnings
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import pyopencl as cl

from leafsolve.base.cache import CacheEntry
from leafsolve.base.errors import DeviceError
from leafsolve.opencl import pocl
from leafsolve.opencl.pocl_builtins import SKIP_HEADER_OPTION, declare_builtins

BUILD_OPTIONS = ["-w", "-cl-denorms-are-zero"]  # denormals in decaying history would slow CPUs down
INTEL_VENDOR_ID = 0x8086
# It uses `static`, as all generated code does, and which OpenCL C 1.1 rejects.
PROBE_SOURCE = "static float one(void) { return 1.0f; } kernel void probe(global float *x) { x[0] = one(); }"


def get_driver_name(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.platform.name} {device.driver_version})"


def _get_build_options(device: cl.Device, source: str) -> list[str]:
    """Intel's GPUs have a memory fence of device scope only in OpenCL C 2.0 and later."""
    is_intel_gpu = device.vendor_id == INTEL_VENDOR_ID and device.type & cl.device_type.GPU
    return [*BUILD_OPTIONS, "-cl-std=CL3.0"] if is_intel_gpu and "memory_scope_device" in source else BUILD_OPTIONS


def is_pocl_cpu(device: cl.Device) -> bool:
    return device.platform.name == pocl.PLATFORM and bool(device.type & cl.device_type.CPU)


def can_skip_header(device: cl.Device) -> bool:
    """Return whether `device` builds programs with the declarations of `pocl_builtins` in place of its header."""
    return is_pocl_cpu(device) and pocl.get_version(device.driver_version) >= (7,)


def _get_cache_key(device: cl.Device, source: str) -> str:
    return f"{get_driver_name(device)} {device.platform.version} {_get_build_options(device, source)} {source}"


def get_build_marker(device: cl.Device, source: str) -> CacheEntry:
    """Return the entry that records that `source` has been compiled. If it is wrong, that only costs time."""
    return CacheEntry("compiled", f"{pocl.prepare_environment()} {_get_cache_key(device, source)}")


def _build_program(context: cl.Context, device: cl.Device, options: list[str], *content: Any) -> cl.Program:
    program = cl.Program(context, *content)
    program.build(options, [device])
    return program


def _build_with_pocl(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    """Build `source` without PoCL's header of built-in functions if possible, and otherwise with it."""
    if can_skip_header(device) and (declarations := declare_builtins(source)) is not None:
        with suppress(cl.Error):
            return _build_program(context, device, [*BUILD_OPTIONS, SKIP_HEADER_OPTION], declarations + source)
    return _build_program(context, device, BUILD_OPTIONS, source)


def probe_compiler(context: cl.Context, device: cl.Device) -> None:
    """Raise `cl.Error` or `DeviceError` unless `device` compiles a small program."""
    if can_skip_header(device):  # linking would load PoCL's library now, instead of during planning
        with pocl.repair_cache(PROBE_SOURCE), warnings.catch_warnings(action="ignore"):
            cl.Program(context, PROBE_SOURCE).compile([SKIP_HEADER_OPTION], [device])
    else:
        build_cached_program(context, device, PROBE_SOURCE)


@cache
def preload_compiler(context: cl.Context, device: cl.Device) -> None:
    """Make PoCL load its library of built-in functions, as it does for the first program that it has not cached."""
    if device.platform.name == pocl.PLATFORM:
        with suppress(cl.Error):
            _build_with_pocl(context, device, f"kernel void preload(global long *x) {{ *x = {time.time_ns()}; }}")


@lru_cache(maxsize=256)
def build_cached_program(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    """Return `source` built for `device`. PoCL and NVIDIA's driver cache binaries themselves."""
    options, key = _get_build_options(device, source), _get_cache_key(device, source)
    build_program = partial(_build_program, context, device, options)
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            if device.platform.name == pocl.PLATFORM:
                with pocl.repair_cache(key):
                    return _build_with_pocl(context, device, source)
            entry = CacheEntry("programs", key)
            if binary := entry.read():
                with suppress(cl.Error):
                    return build_program([device], [binary])
            program = build_program(source)
            if "NVIDIA" not in device.platform.name:
                entry.write(bytes(program.binaries[program.devices.index(device)]))
            return program
    except cl.Error as error:
        raise DeviceError(f"{device.name.strip()} could not compile a kernel: {error}") from error
