"""Converts ONNX's nodes to plain data: infers element types, expands functions, and rejects what has no operator."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx.shape_inference import InferenceError, infer_node_outputs

from leafsolve.base.arrays import Array
from leafsolve.interop.building import EARLIER_ERROR, UnsupportedError, UnsupportedFeatures, reject_if
from leafsolve.layers.graph.definition import (
    MAX_NODES,
    STOP_GRADIENT,
    STOP_GRADIENT_DOMAIN,
    DTypeName,
    GraphConstant,
    GraphNode,
    find_live_nodes,
)
from leafsolve.layers.graph.registry import MAX_OPSET, bind_node, find_operator

DEFAULT_DOMAINS = ("", "ai.onnx")
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
MAX_FUNCTION_DEPTH = 32
SCHEMA_ERRORS = (InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


class _Connections(NamedTuple):
    node: Any
    inputs: list[str]
    outputs: list[str]


def get_dtype_name(element_type: int) -> str:
    """Return the type that represents ONNX's `element_type`. All floats are float32."""
    if element_type in FLOAT_TYPES:
        return "float32"
    type_names = {number: name.lower() for name, number in TensorProto.DataType.items()}
    name = type_names.get(element_type, str(element_type))
    reject_if(name not in get_args(DTypeName), f"the element type {name}")
    return name


def read_tensor(tensor: Any) -> Array:
    dtype = get_dtype_name(tensor.data_type)
    reject_if(tensor.data_location == TensorProto.EXTERNAL, "external data that is not loaded")
    try:
        return numpy_helper.to_array(tensor).astype(dtype, copy=False)
    except (ValueError, TypeError) as error:
        raise UnsupportedError(f"a corrupt tensor ({error})") from error


def _read_attribute(node: Any, attribute: Any) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return read_tensor(attribute.t)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
            reject_if(attribute.ref_attr_name, f"the reference to the attribute {attribute.ref_attr_name}")
            return helper.get_attribute_value(attribute)
    raise UnsupportedError(f"the attribute {attribute.name} of {node.op_type}")


def _get_opset(owner: Any, default: int = 1) -> int:
    """Return the version of the default domain that a model or a function imports."""
    return int(max((entry.version for entry in owner.opset_import if entry.domain in DEFAULT_DOMAINS), default=default))


def _list_live_nodes(nodes: Iterable[Any], outputs: Iterable[str]) -> list[Any]:
    connections = [_Connections(node, list(node.input), list(node.output)) for node in nodes]
    return [entry.node for entry in find_live_nodes(connections, outputs)[0]]


def _infer_output_types(schema: Any, node: Any, input_types: Mapping[str, Any], opset: int) -> Any:
    """Return the output types of `node` by name. If inference fails, as for some valid shapes, it omits the shapes."""
    opsets = [helper.make_opsetid("", opset)]
    with suppress(InferenceError):
        return infer_node_outputs(schema, node, dict(input_types), opset_imports=opsets)
    unshaped_types = {
        name: helper.make_tensor_type_proto(x.tensor_type.elem_type, None) if x.HasField("tensor_type") else x
        for name, x in input_types.items()
    }
    return infer_node_outputs(schema, node, unshaped_types, opset_imports=opsets)


class NodeReader:
    """Reads the graph of `model` into `nodes`, `arrays` and `dtypes`. `source` is its file, for messages."""

    def __init__(self, model: Any, source: Path | str) -> None:
        self.nodes: list[GraphNode] = []
        self.arrays: dict[str, Array] = {}  # the initializers, and the outputs of Constant nodes
        self.dtypes: dict[str, str] = {}
        self._source = source
        self._types: dict[str, Any] = {}
        self._functions = {(entry.domain, entry.name, entry.overload): entry for entry in model.functions}
        self._unsupported = UnsupportedFeatures()
        self._node_numbers = count(1)
        self._read_graph(model.graph, _get_opset(model))
        self._unsupported.raise_if_any(source)

    def _read_graph(self, graph: Any, opset: int) -> None:
        output_names = [value_info.name for value_info in graph.output]
        nodes = _list_live_nodes(graph.node, output_names)
        used_names = {*output_names, *(name for node in nodes for name in node.input)}
        for tensor in graph.sparse_initializer:
            self._unsupported.add(f"{self._source}: initializer {tensor.values.name}", "a sparse tensor")
        for value_info in graph.input:
            if value_info.name in used_names:
                with self._unsupported.collect_errors(f"{self._source}: input {value_info.name}"):
                    self._set_type(value_info.name, value_info.type)
        for tensor in graph.initializer:
            if tensor.name in used_names:
                with self._unsupported.collect_errors(f"{self._source}: initializer {tensor.name}"):
                    self._set_array(tensor.name, read_tensor(tensor), tensor.data_type)
        defined_names = {"", *(entry.name for entry in (*graph.input, *graph.initializer))}
        for node in nodes:
            with self._unsupported.collect_errors(f"{self._source}: node {node.name or ', '.join(node.output)}"):
                for name in set(node.input) - defined_names:
                    raise UnsupportedError(f"the input '{name}', which no earlier node produces")
                self._read_node(node, opset, 0)
            defined_names.update(node.output)
        for value_info in (*graph.input, *graph.output):
            if self._types.get(value_info.name, value_info.type).HasField("sequence_type"):
                self._unsupported.add(f"{self._source}: value {value_info.name}", "a sequence as an input or output")

    def _set_type(self, name: str, value_type: Any) -> None:
        item_type = value_type.sequence_type.elem_type if value_type.HasField("sequence_type") else value_type
        reject_if(not item_type.HasField("tensor_type"), f"a value of {item_type.WhichOneof('value') or 'no type'}")
        self.dtypes[name] = get_dtype_name(item_type.tensor_type.elem_type)
        self._types[name] = value_type

    def _set_array(self, name: str, array: Array, element_type: int) -> None:
        self.arrays[name] = array
        self._types[name] = helper.make_tensor_type_proto(element_type, array.shape)

    def _read_node(self, node: Any, opset: int, depth: int) -> None:
        reject_if(next(self._node_numbers) > MAX_NODES, f"more than {MAX_NODES:,} nodes")
        reject_if(depth > MAX_FUNCTION_DEPTH, f"functions nested more than {MAX_FUNCTION_DEPTH} deep")
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            attribute_names = {*function.attribute, *(attribute.name for attribute in function.attribute_proto)}
            for name in {attribute.name for attribute in node.attribute} - attribute_names:
                raise UnsupportedError(f"the attribute {name} of {node.op_type}")
            return self._expand_function(node, function, function.attribute_proto, opset, depth)
        if (node.domain, node.op_type) == (STOP_GRADIENT_DOMAIN, STOP_GRADIENT):
            return self._read_stop_gradient(node, opset, depth)

        reject_if(node.domain not in DEFAULT_DOMAINS, f"the operator {node.domain}.{node.op_type}")
        known_opset = onnx.defs.onnx_opset_version()
        reject_if(opset > known_opset, f"opset {opset}: the installed onnx package defines those up to {known_opset}")
        reject_if(not onnx.defs.has(node.op_type, opset), f"the operator {node.op_type}")
        schema: Any = onnx.defs.get_schema(node.op_type, opset)
        if node.op_type == "Constant":
            return self._read_constant(node)
        has_body = schema.has_function or schema.has_context_dependent_function
        if has_body and schema.since_version <= MAX_OPSET and not find_operator(node.op_type, schema.since_version):
            self._infer_types(node, schema, opset)
            defaults = [entry.default_value for entry in schema.attributes.values() if entry.default_value.name]
            return self._expand_function(node, self._get_function_body(node, schema), defaults, opset, depth)

        result = GraphNode(
            op=node.op_type, version=schema.since_version, name=node.name or None,
            inputs=list(node.input), outputs=list(node.output),
        )  # fmt: skip
        if find_operator(result.op, result.version):
            attributes = {attribute.name: _read_attribute(node, attribute) for attribute in node.attribute}
            result.attributes = {
                name: GraphConstant.from_array(x) if isinstance(x, np.ndarray) else x for name, x in attributes.items()
            }
        bind_node(result, [name or None for name in result.inputs], None)
        self._infer_types(node, schema, opset)
        self.nodes.append(result)

    def _read_stop_gradient(self, node: Any, opset: int, depth: int) -> None:
        """Read `node` with the schema of Identity."""
        identity = onnx.NodeProto(op_type="Identity", input=node.input, output=node.output, attribute=node.attribute)
        self._read_node(identity, opset, depth)
        self.nodes[-1].op = STOP_GRADIENT

    def _read_constant(self, node: Any) -> None:
        reject_if(len(node.attribute) != 1 or len(node.output) != 1, "a Constant without exactly one value")
        (attribute,) = node.attribute
        reject_if(not attribute.name.startswith("value") or "string" in attribute.name, f"a {attribute.name} Constant")
        array = np.asarray(_read_attribute(node, attribute), np.float32 if "float" in attribute.name else None)
        element_type = attribute.t.data_type or (TensorProto.FLOAT if "float" in attribute.name else TensorProto.INT64)
        self._set_array(node.output[0], array.astype(get_dtype_name(element_type), copy=False), element_type)

    def _infer_types(self, node: Any, schema: Any, opset: int) -> None:
        """Validate `node` against `schema`, and record the types of its outputs."""
        reject_if(any(name and name not in self._types for name in node.input), f"an input from {EARLIER_ERROR}")
        input_types = {name: self._types[name] for name in node.input if name}
        standard_node = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        standard_node.attribute.extend(node.attribute)
        try:
            types = _infer_output_types(schema, standard_node, input_types, opset)
        except SCHEMA_ERRORS as error:
            raise UnsupportedError(f"an invalid {node.op_type} ({' '.join(str(error).split())[:200]})") from error
        for name in filter(None, node.output):
            if name in types and types[name].WhichOneof("value"):
                self._set_type(name, types[name])
            else:  # early versions have no inference function, and keep the type of their first input
                self._set_type(
                    name, helper.make_tensor_type_proto(input_types[node.input[0]].tensor_type.elem_type, None)
                )

    def _get_function_body(self, node: Any, schema: Any) -> Any:
        if schema.has_function:
            return schema.function_body
        input_types = [self._types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        try:
            body = schema.get_context_dependent_function(node.SerializeToString(), input_types)
        except SCHEMA_ERRORS as error:
            raise UnsupportedError(f"{node.op_type} with these inputs and attributes ({error})") from error
        reject_if(not body, f"{node.op_type} with these inputs and attributes")
        return onnx.FunctionProto.FromString(body)

    def _expand_function(self, call: Any, function: Any, defaults: Iterable[Any], opset: int, depth: int) -> None:
        """Read the nodes of `function` in place of `call`. `defaults` are the attributes that `call` may omit."""
        reject_if(len(call.input) > len(function.input), f"input {len(call.input)} of {call.op_type}")
        reject_if(len(call.output) > len(function.output), f"output {len(call.output)} of {call.op_type}")
        names = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, call.input, strict=False))
        outputs = {inner: outer for inner, outer in zip(function.output, call.output, strict=False) if outer}
        names |= outputs
        prefix = next(iter(outputs.values()), call.op_type)
        attributes = {attribute.name: attribute for attribute in (*defaults, *call.attribute)}
        for template in _list_live_nodes(function.node, outputs):
            node = _instantiate_node(template, names, prefix, attributes)
            node.name = call.name
            self._read_node(node, _get_opset(function, opset), depth + 1)


def _instantiate_node(template: Any, names: Mapping[str, str], prefix: str, attributes: Mapping[str, Any]) -> Any:
    """Return a node of a function's body with the `names` and `attributes` of a call. Other values get `prefix`."""
    node = onnx.NodeProto(op_type=template.op_type, domain=template.domain, overload=template.overload)
    node.input.extend(names.get(name, f"{prefix}/{name}") for name in template.input)
    node.output.extend(names.get(name, f"{prefix}/{name}") for name in template.output)
    for attribute in template.attribute:
        if value := attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            node.attribute.append(value)
            node.attribute[-1].name = attribute.name
    return node
