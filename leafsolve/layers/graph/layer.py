"""The layer that runs a graph of ONNX operators."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, OptionError
from leafsolve.layers.base import Layer, PaddingError
from leafsolve.layers.graph.arrays import SampleArrayBuilder
from leafsolve.layers.graph.definition import GraphDefinition, GraphInput, GraphWeight
from leafsolve.layers.graph.image_sizes import find_size_specific_node
from leafsolve.layers.graph.interpreter import Interpreter
from leafsolve.layers.tape import Tape
from leafsolve.ops import DType, Shape, Tensor, TracedArray, axes, minimum
from leafsolve.ops.arrays import get_array_indices
from leafsolve.params import Initializer, Param, Xavier


class Graph(Layer):
    """The ONNX operators of `definition`, which `leafsolve import onnx` writes.

    Its weights have the names and shapes of the ONNX file, and `predict --layer` takes its values' names.
    """

    definition: GraphDefinition
    _inner_outputs: Mapping[str, Tensor] | None = None

    def get_inner_outputs(self) -> Mapping[str, Tensor]:
        return self._inner_outputs or {}

    def weights(self, *shapes: Shape) -> dict[str, Param]:
        return {name: _declare_param(name, weight) for name, weight in self.definition.weights.items()}

    def get_padding_value(self, shape: Shape) -> float | None:
        raise PaddingError.create(
            "its input is padded, and a graph takes no lengths", "pass samples of one length, with any mask as an input"
        )

    def truncate_at(self, value_name: str) -> "Graph":
        """Return a copy whose only output is the value `value_name`."""
        return self.model_copy(update={"definition": self.definition.select_outputs([value_name])})

    def emit(self, tape: Tape, /, *inputs: Tensor, **weights: Tensor) -> dict[str, Tensor]:
        definition = self.definition
        if len(inputs) != len(definition.inputs):
            names = ", ".join(source.name for source in definition.inputs)
            raise OptionError(f"the graph takes the inputs {names}, but has {len(inputs)}", "inputs")
        batch = _GroupedBatch(tape, inputs[0].shape[0], definition.batch_size)
        interpreter = Interpreter(definition, tape, batch.builder)
        for source, tensor in zip(definition.inputs, inputs, strict=True):
            _validate_input_shape(source, tensor.shape[1:], definition)
            interpreter.set_input(source.name, batch.load_input(tensor), tensor)
        interpreter.set_weights(weights)
        interpreter.run_nodes()

        outputs = {}
        for name in definition.outputs:
            value = batch.builder.to_array(interpreter.values[name])
            y = batch.store_value(name, value, definition.batch_axes.get(name, batch.infer_batch_axis(value)))
            is_exact = tape.training and definition.get_dtype(name).kind != "f"  # bfloat16 would round it
            outputs[name] = tape.cast(y, DType.INT32) if is_exact else y
        if not tape.training:  # the compiler removes the ops of those that nothing reads
            self._inner_outputs = batch.store_inner_values(definition, interpreter.values) | outputs
        return outputs


class _GroupedBatch:
    """A batch of `sample_count` samples, in groups of the `group_size` that a graph takes.

    With a `group_size` of None, the graph takes one sample, without a batch axis.
    """

    def __init__(self, tape: Tape, sample_count: int, group_size: int | None) -> None:
        self.builder = SampleArrayBuilder(tape, math.ceil(sample_count / (group_size or 1)))
        self._tape = tape
        self._sample_count = sample_count
        self._group_size = group_size

    def load_input(self, tensor: Tensor) -> TracedArray:
        """Return one group of `tensor`. The last sample fills an incomplete group."""
        builder, group_size = self.builder, self._group_size
        if group_size is None:
            shape = tensor.shape[1:]
            return TracedArray(builder, shape, tensor.at(builder.batch_index, *get_array_indices(shape)))
        if self._sample_count % group_size:
            n, *indices = axes((builder.batch_size * group_size, *tensor.shape[1:]))
            element = tensor.at(minimum(n, self._sample_count - 1), *indices)
            tensor = self._tape.tensor([n, *indices], element, row_axis=0, order=tensor.order)
        return builder.from_batch(tensor)

    def infer_batch_axis(self, array: TracedArray) -> int | None:
        """Return 0 if the first axis of the inner value `array` is taken to hold the samples of a group."""
        has_unique_size = self._group_size == 1 or array.shape.count(self._group_size or 0) == 1
        return 0 if array.shape[:1] == (self._group_size,) and has_unique_size else None

    def store_inner_values(self, definition: GraphDefinition, values: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return a tensor for each computed value that depends on the input, and can be divided into samples."""
        tensors = {}
        for name in definition.list_computed_values():
            if isinstance(array := values.get(name), TracedArray) and self.builder.is_batched(array.value):
                batch_axis = self.infer_batch_axis(array)
                if batch_axis is not None or self._group_size in (None, 1):
                    tensors[name] = self.store_value(name, array, batch_axis)
        return tensors

    def store_value(self, name: str, array: TracedArray, batch_axis: int | None) -> Tensor:
        """Return the tensor of the samples along `batch_axis` of `array`. Without that axis, `array` is one sample."""
        if self._group_size is None or (batch_axis is None and self._group_size == 1):
            return self.builder.to_batch(array[None])
        if batch_axis is None or array.shape[batch_axis : batch_axis + 1] != (self._group_size,):
            raise OptionError(f"the value {name} of shape {array.shape} has no batch axis of size {self._group_size}")
        tensor = self.builder.to_batch(array.moveaxis(batch_axis, 0) if batch_axis else array)
        if tensor.shape[0] == self._sample_count:
            return tensor
        return self._tape.map((self._sample_count, *tensor.shape[1:]), tensor.at, row_axis=0)


class _FromFile(Initializer, abstract=True):
    """The initializer of a table that is not trained, so that no other values can replace the file's."""

    name: str

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        raise InputError(f"the graph's constant {self.name} has no values: set train.weights to the imported model")


def _declare_param(name: str, weight: GraphWeight) -> Param:
    shape = tuple(weight.shape) or (1,)
    init = Xavier() if weight.decayed else _FromFile(name=name) if weight.init is None else weight.init
    return Param(shape, init, float(weight.decayed), weight.learnable, weight.matrix, tuple(weight.order or ()))


def _validate_input_shape(source: GraphInput, shape: Shape, definition: GraphDefinition) -> None:
    """Raise `OptionError` unless samples of `shape` fit `source`, or are images of a size that the graph allows."""
    expected: Sequence[int | None] = source.shape[1:] if definition.batch_size else source.shape
    matches = [size in (None, actual) for size, actual in zip(expected, shape, strict=False)]
    if len(shape) == len(expected) and all(matches):
        return
    sizes = ", ".join(str(size or "any") for size in expected)
    message = f"the graph's input {source.name} takes samples of shape ({sizes}), not {shape}"
    if not (definition.batch_size and len(shape) == len(expected) == 3 and (matches[0] or matches[2])):
        raise OptionError(message)
    image_sizes = list(filter(None, expected[1:] if matches[0] else expected[:2]))  # channels first or last
    if node := find_size_specific_node(definition, image_sizes):
        raise OptionError(
            f"{message}, and {node.location} ({node.op}) may hold only for that size: resize the input, or export the "
            "ONNX file with dynamic axes"
        )
