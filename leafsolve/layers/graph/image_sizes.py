"""Decides whether a graph that declares a fixed image size is valid at other sizes.

An exporter folds what it computes from a fixed size into constants, such as the divisor of a mean, the bounds of a crop
or the window of an adaptive pooling. So only nodes that have no such constant are accepted.
"""

import math
from collections.abc import Sequence

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.layers.graph.definition import GraphDefinition, GraphNode, find_dependents

SIZE_INDEPENDENT_OPERATORS = frozenset({
    "Abs", "ArgMax", "BatchNormalization", "Cast", "Celu", "Clip", "Concat", "Conv", "DepthToSpace", "Dropout", "Elu",
    "Erf", "Exp", "Flatten", "Gelu", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "HardSigmoid",
    "HardSwish", "Identity", "InstanceNormalization", "LRN", "LayerNormalization", "LeakyRelu", "Log", "LogSoftmax",
    "MatMul", "Max", "Min", "Mish", "Neg", "PRelu", "Pad", "Pow", "Reciprocal", "ReduceMax", "ReduceMean", "ReduceMin",
    "Relu", "Selu", "Sigmoid", "Softmax", "Softplus", "Softsign", "SpaceToDepth", "Sqrt", "Squeeze", "Sum", "Swish",
    "StopGradient", "Tanh", "Transpose", "Unsqueeze", "Upsample",
})  # fmt: skip
MAX_LOCAL_WINDOW = 3  # a larger window without padding may be that of an adaptive pooling


def find_size_specific_node(definition: GraphDefinition, fixed_sizes: Sequence[int]) -> GraphNode | None:
    """Return the first node that may hold a constant derived from `fixed_sizes`, the declared height and width."""
    variables = find_dependents(definition.nodes, (source.name for source in definition.inputs))
    flattened_names = {node.inputs[0] for node in definition.nodes if node.op == "Gemm"}
    for node in definition.nodes:
        is_flattening = node.op == "Reshape" and node.outputs[0] in flattened_names
        if not (is_flattening or variables.isdisjoint(node.outputs)):
            constants = {
                index: definition.constants[name].array
                for index, name in enumerate(node.inputs)
                if name in definition.constants
            }
            if not _is_size_independent(node, constants, fixed_sizes):
                return node
    return None


def _is_size_independent(node: GraphNode, constants: dict[int, Array], fixed_sizes: Sequence[int]) -> bool:
    """Return whether `node`, whose constant inputs are `constants` by index, has the same meaning at every size."""
    attributes = node.model_dump(include={"attributes"})["attributes"]
    match node.op:
        case "Add" | "Div" | "Mul" | "Sub":
            return not any(_is_function_of_sizes(x, fixed_sizes) for x in constants.values())
        case "AveragePool" | "MaxPool":
            return max(attributes["kernel_shape"]) <= MAX_LOCAL_WINDOW or any(attributes.get("pads", ()))
        case "ConvTranspose":
            return "output_shape" not in attributes
        case "Reshape":  # to features, with or without trailing axes of size 1
            return 1 in constants and bool((constants[1][2:] == 1).all())
        case "Resize":
            return 3 not in constants or not constants[3].size  # its input `sizes`
        case "Split":
            return bool(attributes.get("axis") == 1)
    return node.op in SIZE_INDEPENDENT_OPERATORS


def _is_function_of_sizes(constant: Array, sizes: Sequence[int]) -> bool:
    """Return whether the scalar `constant` is one of `sizes` or their product, or the reciprocal of one of those."""
    candidates = np.array([*sizes, math.prod(sizes)], float)
    return constant.size == 1 and bool(np.isclose(constant.item(), [candidates, 1 / candidates], atol=0).any())
