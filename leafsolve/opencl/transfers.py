"""Device memory, and transfers to and from it."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any, NoReturn

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike

from leafsolve.base.arrays import Array
from leafsolve.base.errors import DeviceError, DeviceMemoryError
from leafsolve.base.stored_arrays import QuantizedArray, as_stored_array, copy_row_blocks
from leafsolve.compiler.buffer_assignment import get_buffer_bytes
from leafsolve.compiler.gpu.persistent import GRID_STATE_WORDS, TIMEOUT_WORD
from leafsolve.compiler.layout import ceil_div, create_logical_view, get_extent, get_strides
from leafsolve.opencl.errors import ErrorTranslator
from leafsolve.opencl.fork_guard import is_forked, require_not_forked
from leafsolve.ops import Tensor
from leafsolve.ops.backend import write_quantized

HUGE_PAGE_BYTES = 2**21
FILL_BYTES = 2**22  # written from the host; the rest of a buffer is filled by copies on the device
MIN_MAPPED_SIZE = 2**18  # elements; a smaller write is staged, so that it does not wait for the queue
MAX_PENDING_TRANSFERS = 8  # waiting for older ones keeps the host from running far ahead
_ZEROS = np.zeros(FILL_BYTES, np.uint8)


def _finish_queue(queue: cl.CommandQueue, *in_use: object) -> None:
    """Wait for `queue`. As a finalizer, this keeps the objects `in_use` alive until then."""
    if not is_forked():
        queue.finish()


class _UploadPipeline:
    """Uploads one tensor's batches on a second queue, through pinned host memory and a staging buffer."""

    def __init__(self, queue: cl.CommandQueue, upload_queue: cl.CommandQueue, size: int) -> None:
        self.queue, self.upload_queue = queue, upload_queue
        self.staging_buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size)
        self.consumed = cl.enqueue_marker(queue)
        pinned_buffers = (cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, size) for _ in range(2))
        self.pinned: deque[Any] = deque(  # each mapped array, with the event of its last use
            cl.enqueue_map_buffer(upload_queue, buffer, cl.map_flags.WRITE, 0, (size,), np.dtype(np.uint8))
            for buffer in pinned_buffers
        )
        weakref.finalize(self, _finish_queue, upload_queue, *(array for array, _ in self.pinned))
        queue.flush()

    def upload(self, memory: Array, target: cl.Buffer, offset: int) -> None:
        array, last_use = self.pinned.popleft()
        last_use.wait()
        array[:] = memory.view(np.uint8)
        staged = cl.enqueue_copy(
            self.upload_queue, self.staging_buffer, array, wait_for=[self.consumed], is_blocking=False
        )
        self.upload_queue.flush()
        self.pinned.append((array, staged))
        self.consumed = cl.enqueue_copy(
            self.queue, target, self.staging_buffer, byte_count=array.nbytes, dst_offset=offset, wait_for=[staged]
        )
        self.queue.flush()


@dataclass
class WriteCounter:
    """The number of writes to a persistent buffer, by the host or by a program."""

    count: int = 0


class DeviceStorage:
    """The buffers of tensors on one device. With `overlap`, batches are uploaded while kernels run."""

    def __init__(self, queue: cl.CommandQueue, overlap: bool) -> None:
        require_not_forked()
        self.queue = queue
        self.error_translator = ErrorTranslator(queue.device)
        self.buffers: weakref.WeakKeyDictionary[Tensor, cl.Buffer] = weakref.WeakKeyDictionary()
        self._upload_queue = cl.CommandQueue(queue.context, queue.device) if overlap else None
        self._pipelines: weakref.WeakKeyDictionary[Tensor, _UploadPipeline] = weakref.WeakKeyDictionary()
        self._write_counters: weakref.WeakKeyDictionary[Tensor, WriteCounter] = weakref.WeakKeyDictionary()
        self._slab_counter = count()
        self._pending: deque[cl.Event] = deque()
        self._grid_state: cl.Buffer | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("what is on a device cannot be pickled or deep-copied: use Model.save and leafsolve.load")

    @property
    def allocated_bytes(self) -> int:
        return sum(buffer.size for buffer in set(self.buffers.values()))

    def require_memory(self, sizes: Sequence[int]) -> None:
        device = self.queue.device
        for required, limit, scope in (
            (self.allocated_bytes + sum(sizes), device.global_mem_size, "in all"),
            (max(sizes, default=0), device.max_mem_alloc_size, "in one buffer"),
        ):
            if required > limit:
                raise DeviceMemoryError(required, limit, scope, device.name.strip())

    def allocate_buffers(self, sizes: Sequence[int]) -> list[cl.Buffer]:
        """Return zero-filled buffers of `sizes` bytes."""
        context, device = self.queue.context, self.queue.device
        try:
            if device.type & cl.device_type.CPU and sum(sizes) > HUGE_PAGE_BYTES // 4:
                arrays = self._allocate_huge_pages(sizes)
                buffers = [cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=array) for array in arrays]
            else:
                buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, size) for size in sizes]
            for buffer in buffers:
                self.fill_buffer(buffer, buffer.size)
        except (cl.Error, MemoryError) as error:
            mebibytes = sum(sizes) / 2**20
            raise DeviceError(f"{device.name.strip()} could not allocate {mebibytes:,.0f} MiB: {error}") from error
        return buffers

    def fill_buffer(self, buffer: cl.Buffer, size: int, byte: int = 0) -> None:
        """Set the first `size` bytes of `buffer` by doubling copies, since some drivers fail in clEnqueueFillBuffer."""
        filled = min(size, FILL_BYTES)
        self.write_buffer(buffer, np.full(filled, byte, np.uint8) if byte else _ZEROS[:filled])
        while filled < size:
            cl.enqueue_copy(self.queue, buffer, buffer, byte_count=min(filled, size - filled), dst_offset=filled)
            filled *= 2

    def _allocate_huge_pages(self, sizes: Sequence[int]) -> list[Array]:
        """Return slices of one large array, for which NumPy requests huge pages. Kernels then have fewer TLB misses."""
        alignment = self.queue.device.mem_base_addr_align // 8
        starts = list(accumulate((ceil_div(size, alignment) * alignment for size in sizes), initial=0))
        stagger = next(self._slab_counter) % 32 * 17 * alignment  # or an update's flat tensors would share cache sets
        slab = np.empty(stagger + starts[-1] + 2 * HUGE_PAGE_BYTES, np.uint8)
        weakref.finalize(slab, _finish_queue, self.queue)  # enqueued kernels may still use it
        aligned = slab[-slab.ctypes.data % HUGE_PAGE_BYTES + stagger :]
        return [aligned[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def get_buffer(self, tensor: Tensor) -> cl.Buffer:
        """Return the buffer of the root of `tensor`, which is allocated and initialized on first use."""
        require_not_forked()
        root = tensor.root
        if root not in self.buffers:
            self.allocate_tensors([root])
        return self.buffers[root]

    def allocate_tensors(self, roots: Sequence[Tensor]) -> None:
        assert not any(root.quantized for root in roots), "only its values and its scales have buffers"
        self.buffers.update(zip(roots, self.allocate_buffers(list(map(get_buffer_bytes, roots))), strict=True))
        for root in roots:
            if np.any(root.initial_value):
                self.write(root, root.initial_value)

    def get_write_counter(self, tensor: Tensor) -> WriteCounter:
        """Return the counter of the root of `tensor`."""
        root = tensor.root
        return self._write_counters.get(root) or self._write_counters.setdefault(root, WriteCounter())

    def get_grid_state(self) -> cl.Buffer:
        """Return the counters of persistent kernels. From then on, each read checks their timeout flag."""
        if self._grid_state is None:
            (self._grid_state,) = self.allocate_buffers([4 * GRID_STATE_WORDS])
        return self._grid_state

    def check_grid_timeout(self) -> None:
        """Raise `DeviceError` if a persistent kernel has timed out. `read_async` does this by itself."""
        if self._grid_state is not None:
            self.read_buffer_async(self._grid_state, np.empty(1, np.uint32))()

    def clear_grid_timeout(self) -> None:
        if self._grid_state is not None:
            self.fill_buffer(self._grid_state, self._grid_state.size)

    def write(self, tensor: Tensor, array: ArrayLike, copy: bool = True) -> None:
        if tensor.quantized:
            write_quantized(self.write, tensor, array)
            return
        self.get_write_counter(tensor).count += 1
        is_cpu = self.queue.device.type & cl.device_type.CPU
        if copy and tensor.size >= MIN_MAPPED_SIZE and (is_cpu or tensor.is_constant):
            source = as_stored_array(array)
            with self._map_rows(tensor, slice(None), cl.map_flags.WRITE) as view:
                copy_row_blocks(source if source.shape == tensor.shape else np.broadcast_to(source, tensor.shape), view)
            return
        if copy or tensor.row_axis is not None or list(tensor.order) != sorted(tensor.order):
            memory = np.empty(get_extent(tensor), tensor.dtype.numpy_dtype)
            create_logical_view(tensor, memory)[...] = array
        else:
            memory = np.ascontiguousarray(array, tensor.dtype.numpy_dtype).reshape(tensor.size)
        buffer, offset = self.get_buffer(tensor), memory.itemsize * tensor.offset
        with self.error_translator:
            if copy or self._upload_queue is None:
                self.write_buffer(buffer, memory, offset)
                return
            if tensor not in self._pipelines:
                self._pipelines[tensor] = _UploadPipeline(self.queue, self._upload_queue, memory.nbytes)
            self._pipelines[tensor].upload(memory, buffer, offset)

    @contextmanager
    def _map_rows(self, tensor: Tensor, rows: slice, flags: cl.map_flags) -> Iterator[Array]:
        """Wait for the queue, and yield a view of the range `rows` of `tensor` in its buffer, with no staging copy."""
        start, stop, _ = rows.indices(tensor.shape[0])
        dtype, strides = tensor.dtype.numpy_dtype, get_strides(tensor)
        offset = dtype.itemsize * (tensor.offset + start * strides[0])
        extent = get_extent(tensor) - (tensor.shape[0] - (stop - start)) * strides[0]
        with self.error_translator:
            memory: Any = cl.enqueue_map_buffer(self.queue, self.get_buffer(tensor), flags, offset, (extent,), dtype)[0]
            with memory.base:  # unmaps it
                byte_strides = [dtype.itemsize * stride for stride in strides]
                yield np.ndarray((stop - start, *tensor.shape[1:]), dtype, memory.view(np.uint8), strides=byte_strides)

    def read_rows(self, tensor: Tensor, rows: slice) -> Array:
        self.check_grid_timeout()
        with self._map_rows(tensor, rows, cl.map_flags.READ) as view:
            return view.copy("K")

    def write_buffer(self, buffer: cl.Buffer, memory: Array, offset: int = 0) -> None:
        """Enqueue a write of `memory`, which must not be modified afterwards, at the byte `offset` of `buffer`."""
        self._track_transfer(cl.enqueue_copy(self.queue, buffer, memory, dst_offset=offset, is_blocking=False))

    def read_async(self, tensor: Tensor) -> Callable[[], Array]:
        if tensor.quantized:
            values, scales = map(self.read_async, tensor.quantized)
            return lambda: np.asarray(QuantizedArray(values(), scales()))
        memory = np.empty(get_extent(tensor), tensor.dtype.numpy_dtype)
        wait = self.read_buffer_async(self.get_buffer(tensor), memory, memory.itemsize * tensor.offset)
        return lambda: np.asarray(create_logical_view(tensor, wait()), np.float32, order="C")

    def read_buffer_async(self, buffer: cl.Buffer, memory: Array, offset: int = 0) -> Callable[[], Array]:
        """Enqueue a read from the byte `offset` of `buffer`. The returned function waits for it, and gives `memory`."""
        timeout_flag = np.zeros(1, np.uint32)
        reads = [(memory, buffer, offset)]
        if self._grid_state is not None:
            reads.append((timeout_flag, self._grid_state, 4 * TIMEOUT_WORD))
        with self.error_translator:
            for destination, source, start in reads:
                event = cl.enqueue_copy(self.queue, destination, source, src_offset=start, is_blocking=False)
                self._track_transfer(event)

        def wait() -> Array:
            with self.error_translator:
                event.wait()
            if timeout_flag[0]:
                raise DeviceError(
                    f"{self.queue.device.name.strip()} failed: a persistent kernel timed out or failed to synchronize, "
                    "so its results were discarded. Set launch_mode: separate, and resume"
                )
            return memory

        return wait

    def _track_transfer(self, event: cl.Event) -> None:
        self.queue.flush()
        self._pending.append(event)
        if len(self._pending) > MAX_PENDING_TRANSFERS:
            self._pending.popleft().wait()
