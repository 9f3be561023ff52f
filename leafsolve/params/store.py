"""Device storage for a net's parameters and gradients, and host access to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from leafsolve.base.arrays import Array
from leafsolve.base.errors import DeviceMemoryError, InputError
from leafsolve.base.stored_arrays import (
    LazyArray,
    QuantizedArray,
    StoredArray,
    as_stored_array,
    release_pages,
    reshape_stored,
    round_to_float16,
)
from leafsolve.ops import Backend, DType, Shape, Tensor
from leafsolve.params.parameter import BLOCK_SIZE, Parameter


class DeviceArray:
    """A parameter, gradient or history tensor on a device, read and written as float32 in the saved layout."""

    def __init__(self, parameter: Parameter, tensor: Tensor) -> None:
        self.name = parameter.name
        self.shape = parameter.shape
        self._parameter = parameter
        self._store = parameter.store
        self._tensor = tensor

    def relabel(self, name: str, shape: Shape) -> DeviceArray:
        """Set the name and the saved shape, and return this array."""
        self.name = name
        self.shape = shape
        return self

    def numpy(self) -> Array:
        """Copy the values to the host."""
        return self._store.backend.read(self._tensor).reshape(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def assign(self, array: ArrayLike) -> None:
        """Overwrite the values with `array`, which must have the shape `self.shape`."""
        if np.shape(array) != self.shape:
            raise InputError(f"{self.name} has shape {self.shape}, not {np.shape(array)}")
        self._write(array)

    def _write(self, array: ArrayLike) -> None:
        if self._parameter.is_frozen:
            self._store.before_frozen_assignment()
        values = reshape_stored(as_stored_array(array), self._tensor.shape)
        is_float16 = self._tensor.dtype is DType.FLOAT16
        self._store.backend.write(self._tensor, round_to_float16(values, self.name) if is_float16 else values)
        if isinstance(values, np.ndarray):
            release_pages(values)

    def __repr__(self) -> str:
        return f"DeviceArray({self.name}, shape={self.shape})"


class _Gradient(DeviceArray):
    """The gradient of a trained parameter. Once discarded it reads as zeros, except in `expose_previous_gradients`."""

    def numpy(self) -> Array:
        store = self._store
        if store.are_gradients_discarded and store.exposes_previous_gradients:
            return super().numpy() / max(store.previous_passes, 1)
        store.complete_gradients()
        store.materialize_gradients()
        return super().numpy()

    def _write(self, array: ArrayLike) -> None:
        self._store.complete_gradients()
        self._store.materialize_gradients()
        super()._write(array)
        self._store.has_assigned_gradients = True


class _FrozenGradient(DeviceArray):
    """The gradient of a frozen parameter. It has no storage: it reads as zeros, and assigned values are dropped."""

    def numpy(self) -> Array:
        return np.zeros(self.shape, np.float32)

    def _write(self, array: ArrayLike) -> None:
        self._store.has_assigned_gradients = True


def require_parameter_memory(parameters: Sequence[Parameter], backend: Backend) -> None:
    """Raise `DeviceMemoryError` unless a store of `parameters` fits, naming the buffer that is too large."""
    frozen = [parameter for parameter in parameters if parameter.is_frozen]
    flat_bytes = 4 * BLOCK_SIZE * sum(parameter.block_count for parameter in parameters if not parameter.is_frozen)
    sizes = [flat_bytes, flat_bytes, *(parameter.nbytes for parameter in frozen)]
    try:
        backend.require_memory(sizes)
    except DeviceMemoryError as error:
        subject, hint = "its weights", "freeze them with lora or lr_mult: 0, and store them with dtype: int8"
        if error.required_bytes == flat_bytes:
            subject, hint = "its trained weights", "freeze some with lora or lr_mult: 0"
        elif largest := next((parameter for parameter in frozen if parameter.nbytes == error.required_bytes), None):
            subject, hint = largest.name, "store it in a narrower dtype, such as int8"
        scope, hint = f"{error.scope} for {subject}", f"{hint}, or use a smaller net or another device"
        raise DeviceMemoryError(error.required_bytes, error.limit_bytes, scope, error.device, hint) from None


class ParameterStore:
    """Allocates `parameters` on `backend`, and tracks the state of their gradients.

    The `packed` parameters (the trained ones, then state such as running means) are views of the flat tensor `data`,
    and `gradients` has the same layout, so an update is one launch. Each `frozen` parameter has a buffer of its own,
    in its own dtype, and no gradient.
    """

    def __init__(self, parameters: Iterable[Parameter], backend: Backend) -> None:
        self.backend = backend
        self.parameters = list(parameters)
        self.trained = [parameter for parameter in self.parameters if parameter.is_trained]
        self.frozen = [parameter for parameter in self.parameters if parameter.is_frozen]
        self.statistics = [parameter for parameter in self.parameters if not parameter.param.learnable]
        self.packed = self.trained + self.statistics
        self.before_frozen_assignment: Callable[[], None] = lambda: None

        self.block_count = sum(parameter.block_count for parameter in self.packed)
        self.data = self.create_flat_tensor()
        self.gradients = self.create_flat_tensor()
        require_parameter_memory(self.parameters, backend)
        backend.allocate_tensors([tensor for parameter in self.frozen for tensor in parameter.storage_tensors])
        self._assign_offsets()
        trained_size = sum(parameter.block_count for parameter in self.trained) * BLOCK_SIZE
        self.trained_gradients = Tensor.row_major([trained_size]).set_base(self.gradients, 0)  # for host transfers

        self.passes = 0  # the number of backward passes summed in the gradients
        self.previous_passes = 0  # the number that the last update used
        self.replays: list[Callable[[], float]] = []  # each repeats one pass, and returns its loss
        self.before_replay: Callable[[], None] = lambda: None
        self.complete_gradients: Callable[[], None] = lambda: None  # called before they are read or used
        self.has_evaluated_weights = False  # whether a solver evaluates other weights than it trains
        self.calibrate_statistics: Callable[[], AbstractContextManager[None]] = nullcontext  # for the current weights
        self.are_gradients_discarded = False  # if so they are logically zero, and the next pass overwrites them
        self.has_assigned_gradients = False
        self.exposes_previous_gradients = False
        self._update_depth = 0

    def _assign_offsets(self) -> None:
        for parameter in self.parameters:
            parameter.store = self
        offset = 0
        for parameter in self.packed:
            parameter.data.set_base(self.data, offset)
            if parameter.is_trained:
                parameter.gradient.set_base(self.gradients, offset)
            offset += parameter.block_count * BLOCK_SIZE

    def create_flat_tensor(self, copies: int = 1) -> Tensor:
        """Return a new persistent tensor with the layout of `data`, repeated `copies` times."""
        return Tensor.row_major((copies * max(self.block_count, 1), BLOCK_SIZE), persistent=True)

    def get_arrays(self) -> dict[str, DeviceArray]:
        """Return every parameter by its saved name."""
        return {parameter.name: DeviceArray(parameter, parameter.data) for parameter in self.parameters}

    def get_stored_arrays(self) -> dict[str, StoredArray]:
        """Return every parameter by its saved name, in its own dtype. Each access reads its rows from the device."""
        return {parameter.name: self._get_stored_array(parameter) for parameter in self.parameters}

    def _get_stored_array(self, parameter: Parameter) -> StoredArray:
        if not parameter.data.shape:
            return DeviceArray(parameter, parameter.data).numpy()
        arrays = [
            LazyArray(tensor.shape, tensor.dtype.numpy_dtype, partial(self.backend.read_rows, tensor))
            for tensor in parameter.storage_tensors
        ]
        return reshape_stored(QuantizedArray(*arrays) if parameter.data.quantized else arrays[0], parameter.shape)

    def get_gradient(self, parameter: Parameter) -> DeviceArray:
        """Return the gradient of the learnable `parameter`."""
        if parameter.is_frozen:
            return _FrozenGradient(parameter, parameter.data)
        return _Gradient(parameter, parameter.gradient)

    def begin_pass(self) -> bool:
        """Count a backward pass, and return whether it must add to the gradients rather than overwrite them."""
        accumulates = not self.are_gradients_discarded
        self.are_gradients_discarded = False
        self.passes += 1
        return accumulates

    def discard_gradients(self) -> None:
        """Mark the gradients as zero, without writing to the device."""
        self.previous_passes = self.passes or self.previous_passes
        self.passes = 0
        self.are_gradients_discarded = True
        self.has_assigned_gradients = False

    def materialize_gradients(self) -> None:
        """Write the zeros of discarded gradients to the device."""
        if self.are_gradients_discarded:
            self.backend.write(self.gradients, 0.0)
            self.are_gradients_discarded = False

    def require_gradients(self) -> None:
        """Complete the gradients for an update to use, or raise `InputError` if there are none."""
        if not (self.passes or self.has_assigned_gradients or self._update_depth):
            raise InputError("there are no gradients: call net.forward(...) and net.backward() before each update")
        self.complete_gradients()

    @contextmanager
    def preserve_statistics(self) -> Iterator[None]:
        """Restore the running statistics after the block, from a copy on the host, so that blocks may be nested."""
        reads = {parameter.data: self.backend.read_async(parameter.data) for parameter in self.statistics}
        try:
            yield
        finally:
            for tensor, read in reads.items():
                self.backend.write(tensor, read())

    @contextmanager
    def expose_previous_gradients(self) -> Iterator[None]:
        """Within the block, discarded gradients read as the mean gradient of the last update."""
        self.exposes_previous_gradients = True
        try:
            yield
        finally:
            self.exposes_previous_gradients = False

    @contextmanager
    def update_scope(self) -> Iterator[None]:
        """Enclose a plug-in solver's update, which may call other solvers, and discard the gradients after it."""
        self.require_gradients()
        self._update_depth += 1
        try:
            yield
        finally:
            self._update_depth -= 1
        self.discard_gradients()

    def get_replays(self) -> list[Callable[[], float]]:
        """Return the replays of the current update's passes, even if an inner solver has discarded the gradients."""
        if self._update_depth and not self.passes:
            return self.replays[: self.previous_passes]
        return self.replays[: self.passes]
