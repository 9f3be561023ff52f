"""Reductions, scans and the softmax family."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from leafsolve.layers.graph.context import Context
from leafsolve.layers.graph.operators.arithmetic import (
    are_constant,
    divide_integers,
    guard_integers,
    has_integer_output,
)
from leafsolve.layers.graph.operators.shapes import get_integer, get_integers, slice_axes
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.ops import Expr, detach, where
from leafsolve.ops.array_functions import accumulate

Dims = tuple[int, ...]


def _get_limits(dtype: np.dtype) -> tuple[float, float]:
    """Return the lowest and the highest value of `dtype`."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)


def _compute_max(x: Operand, dims: Dims, keepdims: bool) -> Operand:
    return x.max(dims, keepdims=keepdims, **({} if x.size else {"initial": _get_limits(x.dtype)[0]}))


def _compute_min(x: Operand, dims: Dims, keepdims: bool) -> Operand:
    return x.min(dims, keepdims=keepdims, **({} if x.size else {"initial": _get_limits(x.dtype)[1]}))


def _compute_l2_norm(x: Operand, dims: Dims, keepdims: bool) -> Operand:
    total = (x * x).sum(dims, keepdims=keepdims)
    return np.where(total == 0, 0, np.sqrt(total))  # the gradient at 0 is 0, as in PyTorch


def _compute_log_sum_exp(x: Operand, dims: Dims, keepdims: bool) -> Operand:
    maxima = _compute_max(x.astype(float) if are_constant(x) else detach(x), dims, keepdims=True)
    shift = np.where(np.isfinite(maxima), maxima, 0)
    y = np.log(np.exp(x - shift).sum(dims, keepdims=True)) + shift
    return y if keepdims else y.squeeze(dims)


REDUCTIONS: dict[str, Callable[[Operand, Dims, bool], Operand]] = {
    "ReduceSum": lambda x, dims, keepdims: x.sum(dims, keepdims=keepdims),
    "ReduceMean": lambda x, dims, keepdims: x.sum(dims, keepdims=keepdims) / math.prod(x.shape[dim] for dim in dims),
    "ReduceProd": lambda x, dims, keepdims: np.prod(x, dims, keepdims=keepdims),
    "ReduceMax": _compute_max,
    "ReduceMin": _compute_min,
    "ReduceL1": lambda x, dims, keepdims: abs(x).sum(dims, keepdims=keepdims),
    "ReduceL2": _compute_l2_norm,
    "ReduceSumSquare": lambda x, dims, keepdims: (x * x).sum(dims, keepdims=keepdims),
    "ReduceLogSum": lambda x, dims, keepdims: np.log(x.sum(dims, keepdims=keepdims)),
    "ReduceLogSumExp": _compute_log_sum_exp,
}


def _register_reduction(name: str) -> None:
    @register(name)
    def reduce_array(
        x: Operand, /, axes: Operand = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0, context: Context
    ) -> Operand:
        dims = () if axes is None else tuple(get_integers(axes, "axes"))
        dims = dims if dims or noop_with_empty_axes else tuple(range(x.ndim))
        if name == "ReduceMean" and has_integer_output(context):
            total = guard_integers(x.sum(dims, keepdims=bool(keepdims)), context)
            return divide_integers(total, math.prod(x.shape[dim] for dim in dims))
        return guard_integers(REDUCTIONS[name](x, dims, bool(keepdims)), context)


def _register_index_reduction(name: str, find_index: Callable[..., Operand]) -> None:
    @register(name)
    def reduce_to_index(x: Operand, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Operand:
        if select_last_index:
            return x.shape[axis] - 1 - find_index(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return find_index(x, axis, keepdims=bool(keepdims))


def _register_scan(name: str, scan: Callable[..., Operand], identity: int) -> None:
    @register(name)
    def scan_array(x: Operand, axis: Operand, /, *, exclusive: int = 0, reverse: int = 0, context: Context) -> Operand:
        dim = normalize_axis_index(get_integer(axis, "axis"), x.ndim)
        y = scan(np.flip(x, dim) if reverse else x, dim)
        if exclusive:
            widths = [(int(other == dim), 0) for other in range(x.ndim)]
            y = slice_axes(np.pad(y, widths, constant_values=identity), {dim: slice(-1)})
        return guard_integers(np.flip(y, dim) if reverse else y, context)


def _add_logarithms(a: Operand, b: Operand) -> Expr:
    """Like `np.logaddexp`, also for two equal infinities."""
    return where((a == b) & np.isinf(a), a, np.logaddexp(a, b))


@register("LogCumSumExp")
def accumulate_logarithms(x: Operand, /, *, axis: int = 0, context: Context) -> Operand:
    return accumulate(context.to_array(x), axis, _add_logarithms, -math.inf) if x.size else x


def _subtract_maximum(x: Operand, axis: int) -> Operand:
    """Shift the logits `x` so that none overflows. The maximum cancels out, so it gets no gradient."""
    return x - _compute_max(x if are_constant(x) else detach(x), (axis,), keepdims=True)


def compute_softmax(x: Operand, axis: int) -> Operand:
    exponentials = np.exp(_subtract_maximum(x, axis)).copy()
    return exponentials * (1 / exponentials.sum(axis, keepdims=True))


def _compute_log_softmax(x: Operand, axis: int) -> Operand:
    shifted = _subtract_maximum(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)).copy()


def _compute_hardmax(x: Operand, axis: int) -> Operand:
    positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return np.argmax(x, axis, keepdims=True) == positions


def _register_normalization(name: str, normalize: Callable[[Operand, int], Operand]) -> None:
    register(name, since=13)(lambda x, /, *, axis=-1: normalize(x, axis))

    @register(name)
    def normalize_trailing_axes(x: Operand, /, *, axis: int = 1) -> Operand:
        """Before opset 13, all axes from `axis` on are normalized together."""
        leading_shape = x.shape[: normalize_axis_index(axis, x.ndim)]
        return normalize(x.reshape(*leading_shape, -1), -1).reshape(x.shape)


for _name in REDUCTIONS:
    _register_reduction(_name)
_register_index_reduction("ArgMax", np.argmax)
_register_index_reduction("ArgMin", np.argmin)
_register_scan("CumSum", np.cumsum, identity=0)
_register_scan("CumProd", np.cumprod, identity=1)
_register_normalization("Softmax", compute_softmax)
_register_normalization("LogSoftmax", _compute_log_softmax)
_register_normalization("Hardmax", _compute_hardmax)
