"""Checks a net's own first step on a driver, since a compiler may get large kernels wrong and small ones right."""

import json
from collections.abc import Callable, Sequence

import numpy as np
import pyopencl as cl

from leafsolve.base.arrays import Array
from leafsolve.base.errors import DeviceError, DeviceMemoryError
from leafsolve.base.terminal import warn
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.opencl.program_cache import get_driver_name
from leafsolve.opencl.runner import Values
from leafsolve.opencl.trials import NAN_BYTE, Trials
from leafsolve.opencl.variants import Features, ProgramVariants, Variant
from leafsolve.ops import DType, Map, Op, Tensor
from leafsolve.ops.backend import SeriesProgram
from leafsolve.ops.graph import flatten_loops

PLAIN: Features = tuple(KernelFeature)
_FUSION = (KernelFeature.FUSION_GROUPS, KernelFeature.RECURRENT_KERNELS)
_VENDOR_INSTRUCTIONS = (KernelFeature.ASYNC_COPIES, KernelFeature.MATRIX_INSTRUCTIONS, KernelFeature.TF32_MATMULS)
FALLBACKS: tuple[Features, ...] = ((), _FUSION, _FUSION + _VENDOR_INSTRUCTIONS)  # features to disable, fastest first

MAX_PLAIN_FLOPS = 2**23  # for each lane: a larger matmul without tiles could trip a display's watchdog
# Relative L2 errors. Rounding flips ReLUs and maxima, which changes a deep net's gradients far more than its outputs.
FLOAT32_TOLERANCE = 0.05
ROUNDED_TOLERANCE = 0.5


class CheckedProgram:
    """Runs the program that `create_program` makes of `variants`, without the features that its first step gets wrong.

    `results` are the tensors that are compared with those of plain kernels. The decision is cached.
    """

    def __init__(
        self,
        variants: ProgramVariants,
        results: Sequence[Tensor],
        create_program: Callable[[ProgramVariants], SeriesProgram],
    ) -> None:
        self._variants, self._results, self._create_program = variants, results, create_program
        self._entry = variants.get_cache_entry("programs-checked")
        cached = self._entry.read()
        self._is_checked = cached is not None
        self._disable_features(tuple(map(KernelFeature, json.loads(cached or "[]"))))

    def __call__(self, series: Sequence[Values]) -> None:
        if not self._is_checked:
            with Trials(self._variants.runner, self._variants.ops, series[0]) as trials:
                disabled = find_safe_fallback(self._variants, trials, self._results)
            self._entry.write(json.dumps(disabled).encode())
            self._is_checked = True
            if disabled:
                self._disable_features(disabled)
        self._program(series)

    def _disable_features(self, features: Features) -> None:
        if features:
            driver_name = get_driver_name(self._variants.runner.queue.device)
            warn(f"{driver_name} computed this net's first step incorrectly, so slower kernels are used")
        self._variants = self._variants.disable_features(features)
        self._program = self._create_program(self._variants)


def find_safe_fallback(variants: ProgramVariants, trials: Trials, results: Sequence[Tensor]) -> Features:
    """Return the fewest features to disable so that the step ignores stale scratch memory and matches plain kernels."""
    tolerance = ROUNDED_TOLERANCE if _rounds_operands(variants.ops) else FLOAT32_TOLERANCE
    expected = _compute_plain_results(variants, trials, results)
    for disabled in FALLBACKS:
        try:
            program, scratch = _bind_without(variants, disabled)
            is_repeatable = trials.run(program, scratch, NAN_BYTE) == trials.run(program, scratch)
            actual = trials.read_results(results)
        except DeviceError:
            continue
        if is_repeatable and all(_is_close(*pair, tolerance) for pair in zip(actual, expected or actual, strict=True)):
            return disabled
    return PLAIN


def _bind_without(variants: ProgramVariants, features: Features) -> tuple[SeriesProgram, list[cl.Buffer]]:
    """Return the default variant without `features`, and its scratch buffers."""
    restricted = variants.disable_features(features)
    return restricted.get_program(Variant()), restricted.scratch


def _compute_plain_results(variants: ProgramVariants, trials: Trials, results: Sequence[Tensor]) -> list[Array] | None:
    """Return `results` as the plainest kernels compute them, or None if unfused kernels need too much memory."""
    largest_flops = max(op.flops for op in flatten_loops(variants.ops))
    is_small = largest_flops <= MAX_PLAIN_FLOPS * variants.target.cores * variants.target.lanes
    try:
        trials.run(*_bind_without(variants, PLAIN if is_small else FALLBACKS[-1]))
    except DeviceMemoryError:
        return None
    return trials.read_results(results)


def _rounds_operands(ops: Sequence[Op]) -> bool:
    """Return whether `ops` compute in bfloat16 or mixed precision."""
    maps = [op for op in flatten_loops(ops) if isinstance(op, Map)]
    return any(op.allows_rounding or DType.BFLOAT16 in (tensor.dtype for tensor in op.outputs) for op in maps)


def _is_close(actual: Array, expected: Array, tolerance: float) -> bool:
    if not np.isfinite(expected).all():  # the net diverges at once, which the trainer reports
        return True
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return bool(np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected) + 1e-6)
