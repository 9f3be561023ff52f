"""The main module of a process that compiles programs into the cache. It imports little, so that it starts fast.

Its arguments are the indices of a platform and a device. It reads one part from each line of stdin, as JSON, and
writes a line whenever it is ready for the next. It exits at the end of stdin, and so with its parent.
"""

import json
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import pyopencl as cl

from leafsolve.opencl.program_cache import build_cached_program, preload_compiler

READY = "ready\n"
NO_KERNEL = 2**32  # a selector with which a dispatch kernel does nothing


def compile_part(queue: cl.CommandQueue, source: str, dispatch_kernels: Mapping[str, Sequence[int]]) -> None:
    """Build `source`, and launch its dispatch kernels, since PoCL generates a kernel's code at its first launch."""
    program = build_cached_program(queue.context, queue.device, source)
    for name, (buffer_count, offset_count, scalar_count) in dispatch_kernels.items():
        kernel = cl.Kernel(program, name)
        arguments = [None] * buffer_count + [np.uint64(NO_KERNEL)] * offset_count + [np.float32(0)] * scalar_count
        for index, argument in enumerate(arguments):
            kernel.set_arg(index, argument)
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,)).wait()


def serve_requests(platform_index: int, device_index: int) -> None:
    device = cl.get_platforms()[platform_index].get_devices()[device_index]
    queue = cl.CommandQueue(cl.Context([device]))
    preload_compiler(queue.context, device)
    print(end=READY, flush=True)
    for line in sys.stdin:
        compile_part(queue, *json.loads(line))
        print(end=READY, flush=True)


if __name__ == "__main__":
    serve_requests(*map(int, sys.argv[1:]))
