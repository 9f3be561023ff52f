"""Parameters: how layers declare and initialize them, and their trainable and frozen storage on a device."""

from leafsolve.params.initializers import (
    MSRA,
    Bilinear,
    Constant,
    Gaussian,
    Initializer,
    PositiveUnitball,
    Uniform,
    Xavier,
)
from leafsolve.params.parameter import BLOCK_SIZE, Param, Parameter, ParamOptions
from leafsolve.params.store import DeviceArray, ParameterStore

__all__ = [
    "BLOCK_SIZE", "MSRA", "Bilinear", "Constant", "DeviceArray", "Gaussian", "Initializer", "Param", "ParamOptions",
    "Parameter", "ParameterStore", "PositiveUnitball", "Uniform", "Xavier",
]  # fmt: skip
