"""A user's own arrays, copied to and from their subtensors of a flat tensor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from leafsolve.base.arrays import Array
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.targets import create_target
from leafsolve.ops import Tensor


def is_device_array(array: object) -> bool:
    return isinstance(array, cl.array.Array)


class HostArrays:
    """NumPy arrays. The tensor is mapped, which is one transfer on a GPU and none on a CPU."""

    def __init__(self, backend: OpenCLBackend) -> None:
        self.backend = backend

    def accepts(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and array.dtype.kind == "f"

    @contextmanager
    def _map_tensors(self, tensors: Sequence[Tensor], flags: cl.map_flags) -> Iterator[list[Array]]:
        """Map each buffer that holds one of `tensors`, and yield a view of each tensor."""
        queue = self.backend.queue
        mapped: dict[Tensor, Any] = {}
        try:
            for root in dict.fromkeys(tensor.root for tensor in tensors):
                buffer = self.backend.get_buffer(root)
                mapped[root], _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, (root.size,), np.dtype(np.float32))
            yield [mapped[tensor.root][tensor.offset : tensor.offset + tensor.size] for tensor in tensors]
        finally:
            for array in mapped.values():
                array.base.release(queue)

    def upload(self, arrays: Sequence[Array], tensors: Sequence[Tensor]) -> None:
        with self._map_tensors(tensors, cl.map_flags.WRITE) as views:
            for array, view in zip(arrays, views, strict=True):
                view.reshape(array.shape)[...] = array

    def download(self, arrays: Sequence[Array], tensors: Sequence[Tensor]) -> None:
        self.backend.check_grid_timeout()
        with self._map_tensors(tensors, cl.map_flags.READ) as views:
            for array, view in zip(arrays, views, strict=True):
                array[...] = view.reshape(array.shape)

    zeros_like = staticmethod(np.zeros_like)


class DeviceArrays:
    """pyopencl arrays, which never leave the device."""

    def __init__(self, example: Any) -> None:
        queue = cl.CommandQueue(example.context, example.queue and example.queue.device)
        self.backend = OpenCLBackend(queue, create_target(queue.device, "auto"))

    def accepts(self, array: Any) -> bool:
        is_in_context = is_device_array(array) and array.context == self.backend.queue.context
        return is_in_context and array.dtype == np.float32 and array.flags.c_contiguous

    def upload(self, arrays: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        self._finish_user_queues(arrays)
        for array, tensor in zip(arrays, tensors, strict=True):
            self._copy_bytes(
                self.backend.get_buffer(tensor), 4 * tensor.offset, array.base_data, array.offset, array.nbytes
            )

    def download(self, arrays: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        self.backend.check_grid_timeout()
        self._finish_user_queues(arrays)
        for array, tensor in zip(arrays, tensors, strict=True):
            self._copy_bytes(
                array.base_data, array.offset, self.backend.get_buffer(tensor), 4 * tensor.offset, array.nbytes
            )
        self.backend.queue.finish()

    def _finish_user_queues(self, arrays: Sequence[Any]) -> None:
        for queue in {array.queue for array in arrays} - {None}:
            queue.finish()

    def _copy_bytes(self, target: Any, target_offset: int, source: Any, source_offset: int, size: int) -> None:
        cl.enqueue_copy(
            self.backend.queue, target, source, byte_count=size, src_offset=source_offset, dst_offset=target_offset
        )

    def zeros_like(self, array: Any) -> Any:
        zeros = cl.array.empty_like(array)
        self.backend.fill_buffer(zeros.base_data, zeros.nbytes)
        return zeros
