"""Traces a graph by partial evaluation: a value is a NumPy constant, such as a shape or a mask, or a traced array."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.arrays import SampleArrayBuilder
from leafsolve.layers.graph.attention_fusion import AttentionFuser
from leafsolve.layers.graph.context import Context, expect_integers
from leafsolve.layers.graph.definition import MAX_TOTAL_CONSTANT_SIZE, GraphDefinition, GraphNode, require_size
from leafsolve.layers.graph.formulas import find_formula_terms, should_store_term
from leafsolve.layers.graph.registry import Operand, bind_node
from leafsolve.layers.tape import Tape
from leafsolve.ops import Tensor, TracedArray

MAX_EXACT_INTEGER = 2**24 - 1  # expressions compute in float32
MAX_TRACED_SIZE = 2**31 - 1  # elements
# The operators whose result holds every value of their first input, and no other.
REARRANGING_OPERATORS = frozenset({"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
BOUNDED_OPERATORS = frozenset({"Clip", "Max", "Min", "Slice"})  # a huge integer means "no bound" to them
OPERATOR_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)


def get_integer_range(dtype: np.dtype[Any]) -> range:
    """Return the values of the integer or boolean `dtype` that a traced array holds exactly."""
    if dtype.kind == "b":
        return range(2)
    limits = np.iinfo(dtype)
    return range(max(limits.min, -MAX_EXACT_INTEGER), min(limits.max, MAX_EXACT_INTEGER) + 1)


class Interpreter:
    """Emits one pass of `definition` onto `tape`. `values` holds the inputs, and then every value, by name."""

    def __init__(self, definition: GraphDefinition, tape: Tape, builder: SampleArrayBuilder) -> None:
        self.values: dict[str, Operand] = {name: constant.array for name, constant in definition.constants.items()}
        self._definition = definition
        self._tape = tape
        self._builder = builder
        self._attention_fuser = AttentionFuser(tape, builder)
        self._used_names = {*definition.outputs, *(name for node in definition.nodes for name in node.inputs if name)}
        self._formula_terms = find_formula_terms(definition)
        self._input_sources: dict[TracedArray, Tensor] = {}
        self._computed_size = 0  # of all constants

    def set_input(self, name: str, array: TracedArray, source: Tensor) -> None:
        """Define the input `name` as `array`, which reads the layer's input `source`."""
        self.values[name] = array
        self._input_sources[array] = source
        if (dtype := self._definition.get_dtype(name)).kind != "f":
            expect_integers(self._tape, source, get_integer_range(dtype))

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self._definition.weights.items():
            self.values[name] = self._builder.load_tensor(weights[name], tuple(weight.shape))

    def run_nodes(self) -> None:
        for node in self._definition.nodes:
            try:
                with np.errstate(all="ignore"):
                    self._run_node(node)
            except OPERATOR_ERRORS as error:
                shapes = ", ".join(
                    str(getattr(self.values[name], "shape", "(sequence)")) for name in node.inputs if name
                )
                raise OptionError(f"{node.location} ({node.op} of shapes {shapes}): {error}") from error

    def _run_node(self, node: GraphNode) -> None:
        self._store_terms(node)
        inputs = [self.values[name] if name else None for name in node.inputs]
        context = Context(self._definition, node, self._tape, self._builder, self._used_names, self._input_sources)
        _require_broadcast_size(inputs)
        result = bind_node(node, inputs, context)()
        if (
            isinstance(result, TracedArray)
            and np.issubdtype(context.output_dtypes[0], np.integer)
            and node.op not in BOUNDED_OPERATORS
        ):
            _require_exact_integers(inputs)
        outputs = dict(zip(node.outputs, result if isinstance(result, tuple) else [result], strict=False))
        for index, name in enumerate(node.outputs):
            if name in self._used_names:
                if outputs.get(name) is None:
                    raise OptionError(f"its output {index + 1} is not supported")
                value = self._convert_result(name, outputs[name], context.output_dtypes[index])
                self.values[name] = self._attention_fuser.fuse_node(node, inputs, value)

        is_index_cast = node.op == "Cast" and context.output_dtypes[0] in (np.int32, np.int64)
        if (node.op in REARRANGING_OPERATORS or is_index_cast) and isinstance(inputs[0], TracedArray):
            output = self.values.get(node.outputs[0])
            if isinstance(output, TracedArray) and (source := self._input_sources.get(inputs[0])):
                self._input_sources[output] = source

    def _store_terms(self, node: GraphNode) -> None:
        """Store the inputs of `node` that are still expressions, unless its formula should include them."""
        for name in node.inputs:
            if name in self._formula_terms and isinstance(term := self.values[name], TracedArray):
                result_size = max(self.values[other].size for other in node.inputs if other)
                if should_store_term(term, result_size):
                    self.values[name] = self._builder.materialize(term)

    def _convert_result(self, name: str, result: Operand, dtype: np.dtype[Any]) -> Operand:
        """Return `result` with the values of `dtype`, and stored if it is computed and not a term of a formula."""
        if isinstance(result, list):  # a sequence
            return result
        if not isinstance(result, TracedArray):
            constant = np.asarray(result).astype(dtype, copy=False)
            self._computed_size += constant.size
            if self._computed_size > MAX_TOTAL_CONSTANT_SIZE:
                raise OptionError(f"the computed constants exceed the limit of {MAX_TOTAL_CONSTANT_SIZE:,} elements")
            return constant
        require_size(result.shape, MAX_TRACED_SIZE)
        if dtype.kind in "iu" and dtype.itemsize <= 2 and result.value.args:  # arithmetic wraps around
            allowed = get_integer_range(dtype)
            result = (result - allowed.start) % len(allowed) + allowed.start
        return result if name in self._formula_terms else self._builder.materialize(result)


def _require_broadcast_size(inputs: Sequence[Operand | None]) -> None:
    """Reject constant `inputs` whose elementwise combination would be too large."""
    shapes = [x.shape for x in inputs if isinstance(x, np.ndarray)]
    shape: tuple[int, ...] = ()
    with suppress(ValueError):  # the operator is not elementwise
        shape = np.broadcast_shapes(*shapes)
    require_size(shape)


def _require_exact_integers(inputs: Sequence[Operand | None]) -> None:
    """Reject the integer constants among `inputs` that float32 would round."""
    for x in inputs:
        if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and (abs(x.astype(float)) > MAX_EXACT_INTEGER).any():
            raise OptionError(f"integers beyond ±{MAX_EXACT_INTEGER:,} cannot be combined with run-time values")
