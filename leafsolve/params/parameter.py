"""A parameter: its declaration by a layer, its options in a config, and its tensors."""

from __future__ import annotations

import copy
import math
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.base.stored_arrays import QuantizedArray
from leafsolve.config import Options
from leafsolve.config.types import CaseInsensitive, NonNegativeFloat
from leafsolve.ops import DType, Shape, Tensor
from leafsolve.params.initializers import Initializer

if TYPE_CHECKING:
    from leafsolve.params.store import ParameterStore

BLOCK_SIZE = 64  # parameters are aligned to blocks in a flat tensor, so each block has one set of multipliers

StorageType = Annotated[Literal["auto", "float32", "bfloat16", "float16", "int8"], CaseInsensitive]


@dataclass(frozen=True, eq=False)
class Param:
    """A layer's declaration of one parameter.

    Args:
        shape: The shape that the layer's methods receive.
        init: An initializer, its config, or values to broadcast.
        decay_mult: The default multiplier of the solver's `weight_decay`.
        learnable: False for state that no solver updates, such as a running mean.
        matrix: Whether it maps inputs to outputs, with either of them along axis 0.
        order: The memory order of its axes, outermost first. By default, axes 1 and then 0 are innermost.
        saved_shape: Its shape in files and in the Python API, if that differs from `shape`.
    """

    shape: Shape
    init: Initializer | str | dict[str, Any] | ArrayLike = 0.0
    decay_mult: float = 0.0
    learnable: bool = True
    matrix: bool = False
    order: Shape = ()
    saved_shape: Shape | None = None


class ParamOptions(Options):
    """The options of one parameter, under a layer's `params`."""

    lr_mult: NonNegativeFloat = 1.0
    decay_mult: NonNegativeFloat | None = None
    init: Initializer | None = None
    dtype: StorageType | None = None
    share: str | None = None  # the full name of the layer that owns the parameter

    def validate_options(self) -> None:
        if self.share and (self.lr_mult, self.decay_mult, self.init, self.dtype) != (1, None, None, None):
            raise OptionError(f"the other options of a shared parameter belong on its owner, {self.share}", "share")

    def merge(self, outer: ParamOptions) -> ParamOptions:
        """Return these options overridden by those that `outer` sets, with the product of the two `lr_mult`."""
        changes = {name: value for name, value in vars(outer).items() if value is not None}
        return self.model_copy(update=changes | {"lr_mult": self.lr_mult * outer.lr_mult})


def get_storage_dtype(value: Any) -> DType:
    """Return the dtype that keeps the array-like `value` as it is: its own if that is narrow, and otherwise float32."""
    if isinstance(value, QuantizedArray):
        return DType.INT8
    name = getattr(getattr(value, "dtype", None), "name", None)
    return DType(name) if name in (DType.BFLOAT16, DType.FLOAT16) else DType.FLOAT32


class Parameter:
    """One named tensor of a net: trained, frozen, or state such as a running mean."""

    data: Tensor
    gradient: Tensor  # only a trained parameter has one
    store: ParameterStore  # set when the parameter is allocated on a device

    def __init__(
        self, name: str, param: Param, options: ParamOptions, lr_mult: float, decay_mult: float,
        matrix_dtype: str = "auto",
    ) -> None:  # fmt: skip
        """`lr_mult` and `decay_mult` are the layer's, and multiply those in `options`.

        `matrix_dtype` applies to a frozen parameter of two or more axes, unless `options` has a dtype.
        """
        self.name = name
        self.param = param
        self.shape = tuple(param.saved_shape or param.shape)
        self.lr_mult = lr_mult * options.lr_mult
        self.decay_mult = decay_mult * (param.decay_mult if options.decay_mult is None else options.decay_mult)
        default_init = Initializer.from_config(param.init) if isinstance(param.init, str | dict) else param.init
        self.init = options.init or default_init
        requested_dtype = options.dtype or (matrix_dtype if self.is_frozen_matrix else "auto")
        self._has_auto_dtype = requested_dtype == "auto"
        self.dtype = DType.FLOAT32 if self._has_auto_dtype else DType(requested_dtype)
        if self.dtype is not DType.FLOAT32 and not self.is_frozen:
            hint = "set its lr_mult to 0" if param.learnable else "it is not learnable, so remove its dtype"
            raise OptionError(f"dtype {self.dtype} needs a frozen parameter, and {name} is not one: {hint}", "params")
        if self.dtype is DType.INT8 and not (self.shape and self.shape[:1] == tuple(param.shape[:1])):
            raise OptionError(f"dtype int8 needs the same first axis in the shape and saved_shape of {name}", "params")
        self._create_tensors()

    def adopt_dtype(self, value: Any) -> None:
        """Resolve the dtype `auto` of a frozen matrix to that of its initial `value`, before it is allocated."""
        if self._has_auto_dtype and self.is_frozen_matrix:
            self.dtype = get_storage_dtype(value)
            self._create_tensors()

    def freeze(self) -> None:
        """Exclude it from training, before it is allocated."""
        self.lr_mult = 0.0
        self._create_tensors()

    def _create_tensors(self) -> None:
        shape = self.param.shape
        order = self.param.order or (*range(2, len(shape)), *reversed(range(min(len(shape), 2))))
        if self.dtype is not DType.FLOAT32 and len(shape) == 2:
            order = self.param.order or (0, 1)  # as in files, and as decoding reads it
        dtype = DType.FLOAT32 if self.dtype is DType.INT8 else self.dtype
        self.data = Tensor(shape, dtype=dtype, order=order, row_axis=None, first_axis=1, persistent=True)
        self.data.is_constant = self.is_frozen
        if self.dtype is DType.INT8:
            self.data.quantize()
        if self.is_trained:
            self.gradient = self.data.create_like(persistent=True)

    @property
    def is_matrix(self) -> bool:
        return self.param.matrix

    @property
    def is_trained(self) -> bool:
        return self.param.learnable and self.lr_mult > 0

    @property
    def is_frozen(self) -> bool:
        return self.param.learnable and self.lr_mult == 0

    @property
    def is_frozen_matrix(self) -> bool:
        return self.is_frozen and len(self.param.shape) > 1

    @property
    def storage_tensors(self) -> tuple[Tensor, ...]:
        """The tensors that hold its values: `data`, or for int8, the values and the scales."""
        return self.data.quantized or (self.data,)

    @property
    def nbytes(self) -> int:
        return sum(tensor.size * tensor.dtype.numpy_dtype.itemsize for tensor in self.storage_tensors)

    @property
    def block_count(self) -> int:
        return math.ceil(self.data.size / BLOCK_SIZE)

    def copy_unbound(self) -> Parameter:
        """Return a copy with new tensors, for another store to allocate."""
        result = copy.copy(self)
        result._create_tensors()
        return result

    def sample_initial_value(self, seed: int) -> Array:
        """Return the initial value. It depends only on `seed` and the name, not on the other layers."""
        if not isinstance(self.init, Initializer):
            return np.full(self.shape, self.init, np.float32)
        generator = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        return self.init.sample(self.shape, generator)

    def get_subtensor(self, flat: Tensor, offset: int | None = None) -> Tensor:
        """Return the view of `flat` for this parameter, at `offset` or else at its offset in the store.

        An existing view is reused, so that the compiler sees the aliasing.
        """
        if offset is None:
            offset = self.data.offset
        for subtensor in flat.subtensors:
            if (subtensor.offset, subtensor.shape) == (offset, self.data.shape):
                return subtensor
        return self.data.create_like().set_base(flat, offset)
