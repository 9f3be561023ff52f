"""A graph of ONNX operators as plain data, which a config and a model file hold."""

import base64
import math
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config import Options
from leafsolve.config.types import NonNegativeInt, PositiveInt

MAX_NODES = 100_000
MAX_RANK = 16
MAX_CONSTANT_SIZE = 2**26  # elements
MAX_TOTAL_CONSTANT_SIZE = 2**28  # elements, of the stored constants and again of those that one pass computes
MAX_LISTED_VALUES = 16  # a larger constant is compressed
MAX_BATCH_SIZE = 2**16
STOP_GRADIENT, STOP_GRADIENT_DOMAIN = "StopGradient", "leafsolve"  # the one operator that ONNX does not define

DTypeName = Literal["float32", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def require_size(shape: Iterable[Any], max_size: int = MAX_CONSTANT_SIZE) -> None:
    """Raise `OptionError` if an array of `shape` would have more than `max_size` elements."""
    sizes = tuple(map(int, shape))
    if math.prod(max(size, 1) for size in sizes) > max_size:
        raise OptionError(f"an array of shape {sizes} exceeds the limit of {max_size:,} elements")


class GraphConstant(Options):
    """An array, as a list of `values` or as `data`: its little-endian bytes, compressed with zlib, in Base64."""

    dtype: DTypeName
    shape: Annotated[list[NonNegativeInt], Field(max_length=MAX_RANK)]
    values: list[StrictBool | StrictInt | StrictFloat] | None = None
    data: str | None = None

    def validate_options(self) -> None:
        require_size(self.shape)

    @classmethod
    def from_array(cls, array: Array) -> Self:
        options: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape)}
        if array.size <= MAX_LISTED_VALUES and np.isfinite(array).all():
            return cls(**options, values=array.ravel().tolist())
        compressed = zlib.compress(array.astype(array.dtype.newbyteorder("<")).tobytes())
        return cls(**options, data=base64.b64encode(compressed).decode())

    @cached_property
    def array(self) -> Array:
        """The values, which are read-only."""
        dtype = np.dtype(self.dtype).newbyteorder("<")
        try:
            if self.data is None:
                return np.broadcast_to(np.array(self.values or [], dtype).reshape(self.shape), self.shape)
            max_length = math.prod(self.shape) * dtype.itemsize + 1
            buffer = zlib.decompressobj().decompress(base64.b64decode(self.data), max_length)
            return np.frombuffer(buffer, dtype).reshape(self.shape)
        except (ValueError, OverflowError, zlib.error) as error:
            raise OptionError(f"a constant does not hold {self.dtype} values of shape {self.shape}: {error}") from error


class GraphWeight(Options):
    """A parameter. The options are those of `Param`, and a `decayed` one has a `decay_mult` of 1.

    `init` is the value that it starts from without a file, unless it is decayed. With None, it needs the file.
    """

    shape: Annotated[list[PositiveInt], Field(max_length=MAX_RANK)]
    learnable: bool = True
    decayed: bool = False
    matrix: bool = False
    init: float | None = None
    order: list[NonNegativeInt] | None = None


class GraphInput(Options):
    """An input of a graph. `shape` includes ONNX's batch axis, and has None for a dynamic size."""

    name: str
    shape: Annotated[list[PositiveInt | None], Field(max_length=MAX_RANK)]


Attribute = StrictInt | Annotated[StrictFloat, Field(allow_inf_nan=True)] | StrictStr


class GraphNode(Options):
    """One use of the operator `op`, as defined since opset `version`. An omitted input or output has an empty name."""

    op: str
    version: PositiveInt
    name: str | None = None
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Attribute | list[Attribute] | GraphConstant] = {}  # noqa: RUF012

    @property
    def location(self) -> str:
        """The subject of its error messages."""
        return f"node {self.name or ', '.join(self.outputs)}"


class GraphDefinition(Options):
    """`nodes` in execution order, and the values that they start from.

    The graph takes `batch_size` samples along the first axis of each input, and treats them independently.
    `batch_axes` has their axis in each output, or None if the output of a single sample has no such axis. With a
    `batch_size` of None, the whole input is one sample. `dtypes` lists the values that are not floats.
    """

    inputs: list[GraphInput]
    outputs: list[str]
    batch_size: Annotated[PositiveInt, Field(le=MAX_BATCH_SIZE)] | None = None
    batch_axes: dict[str, NonNegativeInt | None] = {}  # noqa: RUF012
    nodes: list[GraphNode]
    weights: dict[str, GraphWeight] = {}  # noqa: RUF012
    constants: dict[str, GraphConstant] = {}  # noqa: RUF012
    dtypes: dict[str, DTypeName] = {}  # noqa: RUF012

    def validate_options(self) -> None:
        if len(self.nodes) > MAX_NODES:
            raise OptionError(f"a graph may have at most {MAX_NODES:,} nodes, not {len(self.nodes):,}", "nodes")
        attributes = [value for node in self.nodes for value in node.attributes.values()]
        constants = [x for x in (*self.constants.values(), *attributes) if isinstance(x, GraphConstant)]
        if sum(math.prod(constant.shape) for constant in constants) > MAX_TOTAL_CONSTANT_SIZE:
            raise OptionError(f"the constants exceed the limit of {MAX_TOTAL_CONSTANT_SIZE:,} elements", "constants")
        defined_names: set[str] = set()

        def define_values(names: Iterable[str]) -> None:
            for name in filter(None, names):
                if name in defined_names:
                    raise OptionError(f"the value '{name}' is defined twice")
                defined_names.add(name)

        define_values([*(source.name for source in self.inputs), *self.weights, *self.constants])
        for node in self.nodes:
            for name in set(node.inputs) - defined_names - {""}:
                raise OptionError(f"{node.location}: no earlier node produces its input '{name}'", "nodes")
            define_values(node.outputs)
        if not (self.inputs and self.outputs):
            raise OptionError("a graph needs at least one input and one output")
        for name in set(self.outputs) - defined_names:
            raise OptionError(f"no node produces the output '{name}'", "outputs")

    def get_dtype(self, name: str) -> np.dtype[Any]:
        """Return the element type of the value `name`."""
        return np.dtype(self.constants[name].dtype if name in self.constants else self.dtypes.get(name, "float32"))

    def list_computed_values(self) -> list[str]:
        """Return the names of the nodes' outputs."""
        return [name for node in self.nodes for name in node.outputs if name]

    def select_outputs(self, outputs: Sequence[str]) -> Self:
        """Return a copy with the values `outputs`, and only the nodes, weights and constants that they depend on."""
        nodes, live_names = find_live_nodes(self.nodes, outputs)
        defined_names = {*(source.name for source in self.inputs), *(name for node in nodes for name in node.outputs)}
        return self.model_copy(
            update={
                "outputs": list(outputs),
                "batch_axes": {name: axis for name, axis in self.batch_axes.items() if name in outputs},
                "nodes": nodes,
                "weights": {name: weight for name, weight in self.weights.items() if name in live_names},
                "constants": {name: constant for name, constant in self.constants.items() if name in live_names},
                "dtypes": {name: dtype for name, dtype in self.dtypes.items() if name in defined_names},
            }
        )


def find_live_nodes(nodes: Sequence[Any], outputs: Iterable[str]) -> tuple[list[Any], set[str]]:
    """Return the `nodes` that the values `outputs` depend on, and the names of those values and of all their inputs."""
    live_names = set(outputs)
    live_nodes = []
    for node in reversed(nodes):
        if not live_names.isdisjoint(node.outputs):
            live_nodes.append(node)
            live_names.update(filter(None, node.inputs))
    return live_nodes[::-1], live_names


def find_dependents(nodes: Sequence[GraphNode], names: Iterable[str]) -> set[str]:
    """Return `names`, and the values that depend on their elements."""
    dependents = set(names)
    for node in nodes:
        if node.op not in ("Shape", "Size") and not dependents.isdisjoint(node.inputs):
            dependents.update(filter(None, node.outputs))
    return dependents
