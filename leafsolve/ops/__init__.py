"""The device-independent representation of a training step: traced expressions over tensors, grouped into ops."""

from leafsolve.ops.arrays import TracedArray
from leafsolve.ops.backend import Backend, Program
from leafsolve.ops.derivatives import differentiate
from leafsolve.ops.expr import (
    Expr,
    Value,
    clip,
    detach,
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    runtime_scalar,
    sign,
    sqrt,
    tanh,
    to_expr,
    where,
)
from leafsolve.ops.graph import Graph, Host, Loop, Map, Op, Phases, eliminate_dead_code
from leafsolve.ops.index import Index, Shape, axes, axis, ravel_index
from leafsolve.ops.reductions import dot_over, max_over, mean_over, min_over, sum_over
from leafsolve.ops.reference_backend import ReferenceBackend
from leafsolve.ops.tensor import DType, Tensor
from leafsolve.ops.window import Window, WindowIndices

__all__ = [
    "Backend", "DType", "Expr", "Graph", "Host", "Index", "Loop", "Map", "Op", "Phases", "Program", "ReferenceBackend",
    "Shape", "Tensor", "TracedArray", "Value", "Window", "WindowIndices", "axes", "axis", "clip", "detach",
    "differentiate", "dot_over", "eliminate_dead_code", "erf", "exp", "expm1", "log", "log1p", "max_over", "maximum",
    "mean_over", "min_over", "minimum", "ravel_index", "runtime_scalar", "sign", "sqrt", "sum_over", "tanh", "to_expr",
    "where",
]  # fmt: skip
