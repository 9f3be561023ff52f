"""Detects plug-ins that sample random numbers during tracing, which would compile one sample into the kernel."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.ops import Op, Tensor


def require_deterministic_trace(trace: Callable[[], list[Op]], subject: str, hint: str) -> None:
    """Raise `InputError` unless `trace` returns equal ops twice and does not advance the global random generators.

    Args:
        trace: Traces the plug-in and returns its ops.
        subject: The location and name of the plug-in, for the error message.
        hint: The remedy, for the error message.
    """

    def fingerprint_trace() -> tuple[Any, ...]:
        symbols = SymbolTable([trace()])
        tensors = [symbol for symbol in symbols.objects if isinstance(symbol, Tensor)]
        constants = [np.asarray(tensor.initial_value).tobytes() for tensor in tensors]
        return symbols.fingerprint, constants, repr(np.random.get_state(legacy=False)), hash(random.getstate())

    # A mismatch must repeat, because another thread may have used a global generator.
    if fingerprint_trace() != fingerprint_trace() != fingerprint_trace():
        raise InputError(
            f"{subject}: is traced once, so np.random or another generator would produce one constant, which changes "
            f"after each load: {hint}"
        )
