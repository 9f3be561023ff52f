"""Rewrites what Keras exports for GELU, GRU and SimpleRNN as standard operators without control flow."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from leafsolve.base.arrays import Array

MAX_UNROLLED_NODES = 2**15  # of one loop
# The operators with which a loop's condition is evaluated. From scalars, they give scalars.
CONDITION_OPERATORS = ("Add", "And", "Cast", "Constant", "Identity", "Less", "Not", "Sub")


def rewrite_graph(model: onnx.ModelProto) -> None:
    """Replace each `Erfc`, which ONNX does not define, and unroll each `Loop` that has a constant trip count."""
    graph = model.graph
    if not any(node.op_type in ("Erfc", "Loop") for node in graph.node):
        return
    rewriter = _Rewriter(model)
    nodes = [result for node in graph.node for result in rewriter.rewrite_node(node)]
    del graph.node[:]
    graph.node.extend(nodes)


class _Rewriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._scalars = _read_scalars(model.graph)  # the constants that are known so far

    def rewrite_node(self, node: Any) -> list[Any]:
        """Return the nodes that replace `node`. The importer rejects one that cannot be replaced."""
        if node.op_type == "Erfc" and not (node.domain or node.attribute) and len(node.input) == len(node.output) == 1:
            return self._expand_erfc(node.input[0], node.output[0])
        if node.op_type == "Loop" and not node.domain and [each.name for each in node.attribute] == ["body"]:
            return self._unroll_loop(node, node.attribute[0].g) or [node]
        self._fold_scalar(node)
        return [node]

    def _expand_erfc(self, x: str, y: str) -> list[Any]:
        one = self._add_constant(f"{y}/one", np.array(1, np.float32))
        return [helper.make_node("Erf", [x], [f"{y}/erf"]), helper.make_node("Sub", [one, f"{y}/erf"], [y])]

    def _unroll_loop(self, loop: Any, body: Any) -> list[Any] | None:
        """Return one copy of `body` per iteration, or None if the iteration count is not constant or too large."""
        if len(loop.input) < 2 or len(body.input) != len(loop.input) or len(body.output) != len(loop.output) + 1:
            return None
        trip_count = int(self._scalars.get(loop.input[0], 0))
        has_subgraphs = any(attribute.HasField("g") for node in body.node for attribute in node.attribute)
        if has_subgraphs or not 0 < trip_count * len(body.node) <= MAX_UNROLLED_NODES:
            return None
        prefix = f"{loop.output[0]}/"
        constants = {
            each.name: self._add_constant(prefix + each.name, numpy_helper.to_array(each)) for each in body.initializer
        }
        condition, *states = loop.input[1:]
        condition = condition or self._add_constant(f"{prefix}true", np.array(True))
        nodes, scan_outputs = [], []
        for index in range(trip_count):
            if not self._scalars.get(condition):
                return None
            counter = self._add_constant(f"{prefix}{index}", np.array(index, np.int64))
            arguments = dict(zip((each.name for each in body.input), (counter, condition, *states), strict=True))
            names = {name: f"{counter}/{name}" for node in body.node for name in node.output if name}
            names |= constants | arguments
            nodes += [result for node in body.node for result in self.rewrite_node(_rename_values(node, names))]
            condition, *results = (names.get(each.name, each.name) for each in body.output)
            states, scan_values = results[: len(states)], results[len(states) :]
            scan_outputs.append(scan_values)
        nodes += [helper.make_node("Identity", [x], [y]) for x, y in zip(states, loop.output, strict=False) if y]
        for output, values in zip(loop.output[len(states) :], zip(*scan_outputs, strict=True), strict=True):
            nodes += self._stack_values(values, output) if output else []
        return nodes

    def _stack_values(self, values: tuple[str, ...], output: str) -> Iterator[Any]:
        has_axes_input = self._opsets.get("", 1) >= 13
        inputs = [self._add_constant(f"{output}/axes", np.zeros(1, np.int64))] if has_axes_input else []
        attributes: dict[str, Any] = {} if has_axes_input else {"axes": [0]}
        parts = [f"{output}/part {index}" for index in range(len(values))]
        for value, part in zip(values, parts, strict=True):
            yield helper.make_node("Unsqueeze", [value, *inputs], [part], **attributes)
        yield helper.make_node("Concat", parts, [output], axis=0)

    def _add_constant(self, name: str, value: Array) -> str:
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        if value.ndim == 0:
            self._scalars[name] = value
        return name

    def _fold_scalar(self, node: Any) -> None:
        if node.domain or node.op_type not in CONDITION_OPERATORS or not self._scalars.keys() >= set(node.input):
            return
        try:
            (result,) = ReferenceEvaluator(node, opsets=self._opsets).run(
                None, {x: self._scalars[x] for x in node.input}
            )
        except Exception:  # the reference implementation can raise any type, and the importer reports an invalid node
            return
        if np.ndim(result) == 0:
            self._scalars[node.output[0]] = np.asarray(result)


def _read_scalars(graph: Any) -> dict[str, Array]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer if not tensor.dims}


def _rename_values(node: Any, names: Mapping[str, str]) -> Any:
    """Return a copy of `node` with its inputs and outputs renamed, except those that `names` lacks."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.ClearField("name")
    copy.input[:] = [names.get(name, name) for name in node.input]
    copy.output[:] = [names.get(name, name) for name in node.output]
    return copy
