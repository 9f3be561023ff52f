"""Derives a compiler target from the properties of an OpenCL device."""

import platform
import sys
from functools import cache
from pathlib import Path

import pyopencl as cl

from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.target import Target
from leafsolve.opencl import pocl

MAX_ARGUMENTS = 128  # the number of pointers that every OpenCL device accepts
# OpenCL reports neither a thread's registers nor a compute unit's lanes. The keys are PCI vendor IDs.
# An AMD thread has 256 registers. The margin is for the loads that its compiler hoists.
GPU_REGISTERS_AND_LANES = {0x10DE: (255, 128), 0x1002: (180, 64), 0x8086: (128, 8)}  # NVIDIA, AMD, Intel
# By lane count, fastest first. Without VNNI, AVX-512's two ports multiply and add int16 no faster than floats.
INT16_EXTENSIONS = {8: ("avx_vnni", "avx2"), 16: ("avx512_vnni",)}


def create_target(device: cl.Device, kernels: str) -> Target:
    """Return the target of the kernel family `kernels` (auto, cpu or gpu) for `device`."""
    is_gpu = kernels == "gpu" or (kernels == "auto" and not device.type & cl.device_type.CPU)
    return _create_gpu_target(device) if is_gpu else _create_cpu_target(device)


def get_max_arguments(device: cl.Device) -> int:
    return int(device.max_parameter_size // 8)


def _create_gpu_target(device: cl.Device) -> GpuTarget:
    is_nvidia = "cl_nv_device_attribute_query" in device.extensions
    registers, lanes = GPU_REGISTERS_AND_LANES.get(device.vendor_id, (128, 128))
    return GpuTarget(
        cores=device.max_compute_units,
        max_arguments=min(get_max_arguments(device), MAX_ARGUMENTS),
        max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0], 256),
        registers=registers,
        lanes=lanes,
        local_floats=min(device.local_mem_size, 48 * 1024 if is_nvidia else 32 * 1024) // 4,
        tensor_cores=is_nvidia and device.compute_capability_major_nv >= 8,
        unrolls_partially=device.platform.name != pocl.PLATFORM,  # it prints a warning where it cannot, despite -w
        merges_recurrent_kernels=device.platform.name != pocl.PLATFORM,  # its compiler aborts the process on them
    )


def _create_cpu_target(device: cl.Device) -> CpuTarget:
    lanes = min(max(device.native_vector_width_float, 4), 16)
    cache_bytes = min(max(device.local_mem_size, 2**19), 2**20)  # PoCL reports the size of the L2 cache here
    pocl_flags = _read_cpu_flags() if device.platform.name == pocl.PLATFORM else ()  # it compiles inline assembly
    return CpuTarget(
        cores=device.max_compute_units,
        max_arguments=min(get_max_arguments(device), MAX_ARGUMENTS),
        lanes=lanes,
        registers=32 if lanes == 16 or platform.machine().lower() in ("aarch64", "arm64") else 16,
        cache_floats=cache_bytes // 4,
        matrix_instructions=lanes == 16 and "avx512_bf16" in _read_cpu_flags(),
        int16_extension=next((name for name in INT16_EXTENSIONS.get(lanes, ()) if name in pocl_flags), ""),
    )


@cache
def _read_cpu_flags() -> frozenset[str]:
    """Return words that include the processor's extensions. OpenCL does not report them, but Linux does."""
    return frozenset(Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else ())
