"""Products of traced arrays, with NumPy's signatures. Each pair of operands is one contraction op."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from string import ascii_letters
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from leafsolve.ops.index import Shape, axis
from leafsolve.ops.reductions import dot_over, sum_over

if TYPE_CHECKING:
    from leafsolve.ops.arrays import TracedArray

ELLIPSIS_LABELS = "αβγδεζηθ"  # for the axes that "..." expands to, last first

Labels = Sequence[Hashable]  # one for each axis of an array


def einsum(equation: str, *operands: TracedArray) -> TracedArray:
    """Like `np.einsum`, but `->` is required and axes of size 1 do not broadcast. Operands pair from the left."""
    terms, output_term = _parse_equation(equation, [operand.shape for operand in operands])
    result = operands[0]
    result_term = terms[0]
    if len(operands) == 1:
        return _contract_axes([result], [result_term], output_term)
    for index in range(1, len(operands) - 1):
        later_labels = output_term + "".join(terms[index + 1 :])
        product_term = "".join(label for label in dict.fromkeys(result_term + terms[index]) if label in later_labels)
        result = _contract_axes([result, operands[index]], [result_term, terms[index]], product_term)
        result_term = product_term
    return _contract_axes([result, operands[-1]], [result_term, terms[-1]], output_term)


def tensordot(a: TracedArray, b: TracedArray, axes: Any = 2) -> TracedArray:
    """Like `np.tensordot`."""
    a_axes, b_axes = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    a_dims = normalize_axis_tuple(a_axes, a.ndim)
    b_dims = normalize_axis_tuple(b_axes, b.ndim)
    if [a.shape[dim] for dim in a_dims] != [b.shape[dim] for dim in b_dims]:
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied along axes {a_dims} and {b_dims}")
    a_labels = list(range(a.ndim))
    b_labels = [a_dims[b_dims.index(dim)] if dim in b_dims else a.ndim + dim for dim in range(b.ndim)]
    output_labels = [label for label in a_labels + b_labels if label not in a_dims]
    return _contract_axes([a, b], [a_labels, b_labels], output_labels)


def matmul(a: TracedArray, b: TracedArray) -> TracedArray:
    """Like `np.matmul`: the axes before the last two are batch axes, and broadcast."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied: expected (..., m, k) and (..., k, n)")
    row_labels = ["row"] if a.ndim > 1 else []
    column_labels = ["column"] if b.ndim > 1 else []
    a_labels = [*_label_batch_axes(a.shape[:-2]), *row_labels, "inner"]
    b_labels = [*_label_batch_axes(b.shape[:-2]), "inner", *column_labels]
    batch_labels = _label_batch_axes(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return _contract_axes([a, b], [a_labels, b_labels], [*batch_labels, *row_labels, *column_labels])


def _label_batch_axes(shape: Shape) -> list[Hashable]:
    """Label each axis by its distance from the end and its size, so that a broadcast axis has a separate label."""
    return [(len(shape) - dim, size) for dim, size in enumerate(shape)]


def _contract_axes(operands: Sequence[TracedArray], labels: Sequence[Labels], output_labels: Labels) -> TracedArray:
    """Sum the product of one or two `operands` over the axes whose `labels` are not among `output_labels`."""
    indices = {
        label: axis(size)
        for operand, operand_labels in zip(operands, labels, strict=True)
        for label, size in zip(operand_labels, operand.shape, strict=True)
    }
    loads = [
        operand.load_at(*(indices[label] for label in operand_labels))
        for operand, operand_labels in zip(operands, labels, strict=True)
    ]
    summed_indices = [index for label, index in indices.items() if label not in output_labels]
    value = dot_over(summed_indices, *loads) if len(loads) == 2 else sum_over(summed_indices, loads[0])
    return operands[0].builder.compute_array([indices[label] for label in output_labels], value)


def _parse_equation(equation: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the output, with ellipses expanded, after validating `shapes`."""
    inputs, arrow, output_term = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or len(terms) != len(shapes) or set(inputs + output_term) - {*ascii_letters, ".", ","}:
        raise ValueError(f"einsum: expected an equation like 'nc,oc->no' with {len(shapes)} terms, got '{equation}'")

    ellipsis_ranks = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    terms = [_expand_ellipsis(term, rank) for term, rank in zip(terms, ellipsis_ranks, strict=True)]
    output_term = _expand_ellipsis(output_term, max(ellipsis_ranks))

    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        has_equal_sizes = all(sizes.setdefault(label, size) == size for label, size in zip(term, shape, strict=False))
        if len(term) != len(shape) or not has_equal_sizes:
            raise ValueError(f"einsum: '{equation}' does not match the shapes {list(shapes)}")
    if len(set(output_term) & sizes.keys()) < len(output_term):
        raise ValueError(f"einsum: '{equation}' must name each axis of its result once, and in an operand too")
    return terms, output_term


def _expand_ellipsis(term: str, rank: int) -> str:
    return term.replace("...", ELLIPSIS_LABELS[:rank][::-1])
