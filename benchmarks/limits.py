"""The CPU's peak arithmetic rate and memory bandwidth, measured by kernels that are independent of leafsolve's."""

import numpy as np
import pyopencl as cl

from benchmarks.harness import time_calls
from leafsolve.opencl.devices import open_backend

HUGE_PAGE_BYTES = 2**21


def time_kernel(body, float_count):
    """Run the OpenCL C `body` once per core on a buffer `x`. Return (seconds, vector width, core count)."""
    queue = open_backend("cpu").queue
    lane_count = queue.device.native_vector_width_float
    core_count = queue.device.max_compute_units
    source = f"""
        typedef float{lane_count} vec;
        __attribute__((noinline, min_vector_width(512))) void work(global vec *x, long id, long cores) {{ {body} }}
        kernel void run(global vec *x) {{ work(x, get_global_id(0), {core_count}); }}
    """
    kernel = cl.Kernel(cl.Program(queue.context, source).build("-w"), "run")
    memory = np.zeros(float_count + 2**20, np.float32)
    aligned_memory = memory[-memory.ctypes.data % HUGE_PAGE_BYTES // 4 :]
    buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=aligned_memory)
    seconds = time_calls(lambda: kernel(queue, (core_count,), (1,), buffer), queue.finish, budget_seconds=1)
    return seconds, lane_count, core_count


def measure_peak_flops(chain_count=12, iteration_count=10**6):
    """Return the FLOP/s of `chain_count` independent chains of multiply-adds."""
    loads = "".join(f"vec v{index} = x[{index}];" for index in range(chain_count + 1))
    updates = "".join(f"v{index} += v{index} * v{chain_count};" for index in range(chain_count))
    total = " + ".join(f"v{index}" for index in range(chain_count))
    body = f"{loads} for (long i = 0; i < {iteration_count}; i++) {{ {updates} }} x[{chain_count + 1} + id] = {total};"
    seconds, lane_count, core_count = time_kernel(body, 4096)
    return 2 * chain_count * iteration_count * lane_count * core_count / seconds


def time_streaming(float_count, updated_array_count):
    """Return the seconds to read one array of `float_count`, and to read and write `updated_array_count` more."""
    length = f"({float_count} * 4 / sizeof(vec) + 17)"
    updates = "".join(f"x[{index + 1} * {length} + i] += x[i];" for index in range(updated_array_count))
    loop = f"for (long i = id * {length} / cores; i < (id + 1) * {length} / cores; i++) {{ {updates} }}"
    seconds, _, _ = time_kernel(loop, (float_count + 512) * (updated_array_count + 1))
    return seconds
