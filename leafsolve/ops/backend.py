"""The interface through which layers, solvers and nets use a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from leafsolve.base.arrays import Array
from leafsolve.base.stored_arrays import as_stored_array, quantize_rows
from leafsolve.ops.graph import Host, Op
from leafsolve.ops.tensor import Tensor

MAX_SERIES_LENGTH = 16
LaunchMode = Literal["auto", "tuned", "separate", "persistent"]  # of GPU programs
Recompute = Literal["auto"] | bool  # whether plans recompute activations, or auto for where memory needs it


class Program(Protocol):
    def __call__(self, **values: Any) -> None:
        """Enqueue the compiled ops, with `values` for their run-time scalars."""


class Compiler(Protocol):
    def __call__(self, *phases: Sequence[Op]) -> list[Program]:
        """Return a program for each list of ops."""


SeriesProgram = Callable[[Sequence[Mapping[str, Any]]], None]  # enqueues its ops once for each mapping of scalars


def make_series_program(program: Program) -> SeriesProgram:
    """Return a series program that calls `program` in a loop."""

    def run_series(series: Sequence[Mapping[str, Any]]) -> None:
        for values in series:
            program(**values)

    return run_series


def write_quantized(write: Callable[[Tensor, ArrayLike], None], tensor: Tensor, array: ArrayLike) -> None:
    """Write `array` to the `quantized` storage of `tensor`, by calling `write` for its values and for its scales."""
    assert tensor.quantized
    stored = as_stored_array(array)
    quantized = quantize_rows(stored if stored.shape == tensor.shape else np.broadcast_to(stored, tensor.shape))
    write(tensor.quantized.values, quantized.values)
    write(tensor.quantized.scales, quantized.scales)


class Backend(Protocol):
    """Stores persistent tensors, and executes ops on them in order."""

    @property
    def name(self) -> str: ...

    @property
    def max_dataset_bytes(self) -> int:
        """The size of the largest dataset that should be kept in device memory."""
        return 0

    @property
    def prefers_update_fusion(self) -> bool:
        """Whether a large weight is updated faster in the epilogue of the matmul that computes its gradient."""
        return False

    def require_memory(self, sizes: Sequence[int]) -> None:
        """Raise `DeviceMemoryError` unless additional buffers of `sizes` bytes fit on the device."""

    def allocate_tensors(self, roots: Sequence[Tensor]) -> None:
        """Allocate the new tensors `roots` together, which wastes less memory than allocating each on first use."""
        return None

    def declare_training_run(self, results: Sequence[Tensor], step_count: int) -> None:
        """Declare that programs which write `results` are training steps, and will run about `step_count` times.

        A backend may verify `results` on the first step, and spend part of the run's time on tuning.
        """
        return None

    def compile(self, *phases: Sequence[Op]) -> list[Program]:
        """Return a program for each list of ops. A later program may read the scratch tensors of an earlier one.

        The total memory requirement is checked before anything is allocated.
        """

    def create_sharing_compiler(self) -> Compiler:
        """Return a function like `compile`, whose calls may share scratch memory. The largest should come first.

        A program then overwrites the scratch tensors of the programs from all other calls.
        """
        return self.compile

    def compile_series(self, ops: Sequence[Op]) -> SeriesProgram:
        """Compile `ops` for repeated execution, with up to `MAX_SERIES_LENGTH` mappings of scalars in each call."""
        return make_series_program(*self.compile(ops))

    def write(self, tensor: Tensor, array: ArrayLike, copy: bool = True) -> None:
        """Enqueue a write of `array`. Without `copy`, it must have the size of `tensor` and never be modified."""

    def read_async(self, tensor: Tensor) -> Callable[[], Array]:
        """Enqueue a read of `tensor`, and return a function that waits for it. The result is always floating-point."""

    def read(self, tensor: Tensor) -> Array:
        """Read `tensor`, blocking until the enqueued ops have finished."""
        return self.read_async(tensor)()

    def read_rows(self, tensor: Tensor, rows: slice) -> Array:
        """Read the range `rows` of the first axis of `tensor`, in its own dtype and in any layout."""
        return self.read(tensor)[rows].astype(tensor.dtype.numpy_dtype)

    def run_host_op(self, op: Host) -> None:
        """Read the inputs of `op`, call its function, and write the results."""
        pending_reads = [self.read_async(tensor) for tensor in op.inputs]
        results = op.function(*(wait() for wait in pending_reads))
        for tensor, result in zip(op.outputs, results, strict=True):
            self.write(tensor, result)
