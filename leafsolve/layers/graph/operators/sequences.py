"""Sequences of tensors, as Python lists. Their lengths and the positions in them are constants."""

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.operators.shapes import concatenate_arrays, get_integer, get_integers, split_array
from leafsolve.layers.graph.registry import Operand, register

register("SequenceConstruct")(lambda *inputs: list(inputs))
register("SequenceEmpty")(lambda *, dtype=None: [])  # the types of values come from type inference
register("SequenceLength")(lambda sequence, /: np.array(len(sequence)))
register("SequenceAt")(lambda sequence, position, /: sequence[get_integer(position, "position")])


@register("SequenceInsert")
def insert_tensor(sequence: list[Operand], x: Operand, position: Operand = None, /) -> list[Operand]:
    index = len(sequence) if position is None else get_integer(position, "position")
    if abs(index) > len(sequence):
        raise OptionError(f"position {index} is out of range for a sequence of length {len(sequence)}")
    return [*sequence[:index], x, *sequence[index:]]


@register("SequenceErase")
def erase_tensor(sequence: list[Operand], position: Operand = None, /) -> list[Operand]:
    remaining = list(sequence)
    del remaining[-1 if position is None else get_integer(position, "position")]
    return remaining


@register("SplitToSequence")
def split_to_sequence(x: Operand, split: Operand = None, /, *, axis: int = 0, keepdims: int = 1) -> list[Operand]:
    length = x.shape[axis]
    if split is None:
        return [part if keepdims else part.squeeze(axis) for part in split_array(x, [1] * length, axis)]
    if split.ndim:
        return split_array(x, get_integers(split, "split"), axis)
    size = get_integer(split, "split")
    return split_array(x, [min(size, length - start) for start in range(0, length, size)], axis)


@register("ConcatFromSequence")
def concatenate_sequence(sequence: list[Operand], /, *, axis: int, new_axis: int = 0) -> Operand:
    return concatenate_arrays([np.expand_dims(x, axis) if new_axis else x for x in sequence], axis)
