"""Builds an ONNX graph. Its methods take and return the names of values."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import AttributeProto, helper, numpy_helper

from leafsolve.base.arrays import Array

BATCH_AXIS_NAME = "rows"
LENGTH_AXIS_NAME = "length"
OPSET_VERSIONS = {"": 17, "ai.onnx.ml": 2}  # by domain
IR_VERSION = 8

DeclaredShape = Sequence[int | str | None]  # a string names a dynamic size, and None is an unnamed one


class Constant(NamedTuple):
    """An initializer. `value` is not yet rounded to `dtype`."""

    value: Array
    dtype: np.dtype[Any]


def _get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare_value(name: str, dtype: DTypeLike, shape: DeclaredShape | None = None) -> Any:
    """Return the `ValueInfoProto` of an input or output. The dtype `object` means strings."""
    return helper.make_tensor_value_info(name, _get_element_type(dtype), shape)


def walk_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yield `nodes` and the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from walk_nodes(attribute.g.node)


class OnnxGraph:
    """The nodes, constants, inputs and outputs of a graph. The names of its values start with `prefix`."""

    def __init__(self, prefix: str = "leafsolve") -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, Constant] = {}
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.aliases: dict[str, str] = {}  # by the output of a node, the input that it equals
        self._foldable_values: set[str] = set()
        self._value_names = (f"{prefix}/{number}" for number in count())

    def create_subgraph(self) -> "OnnxGraph":
        """Return a graph for the body of a loop, which shares the constants and the namespace of this one."""
        subgraph = copy.copy(self)
        subgraph.nodes = []
        return subgraph

    def create_name(self) -> str:
        return next(self._value_names)

    def is_constant(self, name: str) -> bool:
        """Return whether the value `name` depends only on constants."""
        return name in self._foldable_values

    def add_input(self, name: str, sample_shape: DeclaredShape, dtype: DTypeLike = np.float32) -> str:
        """Declare an input with a dynamic batch axis. The dtype `object` means strings."""
        self.inputs.append(declare_value(name, dtype, [BATCH_AXIS_NAME, *sample_shape]))
        return name

    def add_output(self, name: str, value: str, sample_shape: DeclaredShape, dtype: DTypeLike) -> None:
        """Declare `value` as the output `name`, with underscores appended if an input has that name."""
        while any(name == graph_input.name for graph_input in self.inputs):
            name += "_"
        self.add_alias(name, value)
        self.outputs.append(declare_value(name, dtype, [BATCH_AXIS_NAME, *sample_shape]))

    def set_batch_size(self, batch_size: int) -> None:
        """Declare that the inputs and outputs have exactly `batch_size` samples."""
        for value in (*self.inputs, *self.outputs):
            value.type.tensor_type.shape.dim[0].dim_value = batch_size

    def add_alias(self, name: str, value: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def add_constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self.create_name()
        self.constants[name] = Constant(np.asarray(value), np.dtype(dtype))
        self._foldable_values.add(name)
        return name

    def add_integers(self, *values: int) -> str:
        """Add a constant int64 vector, such as a shape or a list of axes."""
        return self.add_constant(values, np.int64)

    def add_node(self, operator: str, *inputs: str, domain: str | None = None, **attributes: Any) -> str:
        output = self.create_name()
        self.nodes.append(helper.make_node(operator, inputs, [output], domain=domain, **attributes))
        if self._foldable_values.issuperset(inputs):
            self._foldable_values.add(output)
        return output

    def add_extra_output(self) -> str:
        """Give the last node another output."""
        output = self.create_name()
        self.nodes[-1].output.append(output)
        return output

    def add_cast(self, x: str, dtype: DTypeLike = np.float32) -> str:
        return self.add_node("Cast", x, to=_get_element_type(dtype))

    def add_slice(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.add_node("Slice", x, self.add_integers(start), self.add_integers(stop), self.add_integers(axis))

    def add_reshape(self, x: str, *shape: int) -> str:
        """Reshape `x`. In `shape`, 0 copies an input size and -1 is inferred."""
        return self.add_node("Reshape", x, self.add_integers(*shape))

    def add_transpose(self, x: str, permutation: Sequence[int]) -> str:
        is_identity = list(permutation) == sorted(permutation)
        return x if is_identity else self.add_node("Transpose", x, perm=permutation)

    def build_model(self) -> Any:
        """Return the `ModelProto`, without the nodes of `aliases` and without unused constants."""
        nodes = [node for node in self.nodes if node.output[0] not in self.aliases]
        used_domains = {node.domain for node in nodes}
        model = helper.make_model(
            helper.make_graph(nodes, "leafsolve", self.inputs, self.outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in OPSET_VERSIONS.items() if opset[0] in used_domains],
            ir_version=IR_VERSION,
            producer_name="leafsolve",
        )
        used_names = set()
        for node in walk_nodes(model.graph.node):
            node.input[:] = [self.aliases.get(name, name) for name in node.input]
            used_names.update(node.input)
        for name, (value, dtype) in self.constants.items():
            if name in used_names:
                model.graph.initializer.add().CopyFrom(numpy_helper.from_array(np.asarray(value, dtype), name))
        return model
