"""Decides which of a file's arrays are trained weights, which are other parameters, and which are constants.

ONNX does not say so, and exporters store masks, tables and statistics as initializers too.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.layers.graph.definition import GraphNode, GraphWeight, find_dependents

MAX_INLINE_SIZE = 2**12  # a larger array of floats is a tensor of the model file, unless it is a mask
MAX_MASKING_VALUE = -1e4  # an additive mask has zeros, and values that are at most this
# The names that PyTorch and tf2onnx give to the results of constant folding.
GENERATED_NAME = re.compile(
    r"(onnx::|/|val_|const_|_to_copy|_tensor_constant|scalar_tensor).*|[a-z_]+_\d+|\d+|unsqueeze"
)
BUFFER_NAME = re.compile(r"(.*[._/])?(mask|mean|std|var|variance|inv_freq|cos|sin|pe)(_cached)?(_\d+|:0)?")


class Role(IntEnum):
    """The use of an array. Of several uses, the highest counts."""

    OPERAND = 1  # of arithmetic: a weight or a constant, depending on its values and name
    VECTOR = 2  # a bias or a scale
    TABLE = 3  # an embedding
    MATRIX = 4  # of a matmul, a convolution or a recurrence
    STATISTIC = 5


NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")
INPUT_ROLES: dict[str, Sequence[Role | None]] = {
    **dict.fromkeys(["Conv", "ConvTranspose"], (None, Role.MATRIX, Role.VECTOR)),
    **dict.fromkeys(["MatMul", "Einsum"], (Role.MATRIX, Role.MATRIX, Role.MATRIX)),
    **dict.fromkeys(["GRU", "RNN"], (None, Role.MATRIX, Role.MATRIX, Role.VECTOR, None, Role.OPERAND)),
    **dict.fromkeys(NORMS, (None, Role.VECTOR, Role.VECTOR)),
    **dict.fromkeys(["Add", "Sub", "Mul", "Sum"], (Role.OPERAND, Role.OPERAND)),
    "BatchNormalization": (None, Role.VECTOR, Role.VECTOR, Role.STATISTIC, Role.STATISTIC),
    "Gather": (Role.TABLE,),
    "Gemm": (Role.MATRIX, Role.MATRIX, Role.VECTOR),
    "LSTM": (None, Role.MATRIX, Role.MATRIX, Role.VECTOR, None, Role.OPERAND, Role.OPERAND, Role.VECTOR),
    "PRelu": (None, Role.VECTOR),
}
# The operators that pass their first input on to its real use. Concat passes on all inputs.
FORWARDING_OPERATORS = frozenset({
    "Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "GatherND", "Identity", "Pad", "Reshape", "Resize",
    "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip
# The operators whose result is a shape or a fixed table, if their inputs are constant.
UNTRAINED_OPERATORS = frozenset({"ConstantOfShape", "Cos", "Range", "Shape", "Sin", "Size"})


class Use(NamedTuple):
    """An array, or a function of it, is input `index_in_node` of `node`."""

    role: Role
    node: GraphNode
    index_in_node: int


def find_weights(
    nodes: Sequence[GraphNode], input_names: Collection[str], arrays: Mapping[str, Array],
    initializer_names: Collection[str], trained_names: Collection[str] | None,
) -> dict[str, GraphWeight]:  # fmt: skip
    """Return the parameters among `arrays`. Exactly `trained_names` are trained, if they are given."""
    uses = _find_uses(nodes, find_dependents(nodes, input_names))
    matrix_names = [name for name in arrays if name in uses and uses[name].role in (Role.MATRIX, Role.TABLE)]
    hidden_names = find_dependents(nodes, matrix_names)

    def is_trained(name: str, array: Array, use: Use | None) -> bool:
        if trained_names is not None:
            return name in trained_names
        is_hidden = bool(use and hidden_names.intersection(use.node.outputs))
        return bool(use and _infer_is_trained(name, array, use, name in initializer_names, is_hidden))

    weights = {}
    for name, array in arrays.items():
        if array.dtype.kind != "f" or not array.size:
            continue
        use = uses.get(name)
        if use and use.role is Role.STATISTIC:
            weights[name] = GraphWeight(shape=list(array.shape), learnable=False, init=_choose_initial_value(use))
        elif is_trained(name, array, use):
            weights[name] = _declare_weight(name, array, use)
        elif array.size > MAX_INLINE_SIZE and not _is_mask(array):
            weights[name] = GraphWeight(shape=list(array.shape), learnable=False, order=list(range(array.ndim)))
    return weights


def _find_uses(nodes: Sequence[GraphNode], variables: Collection[str]) -> dict[str, Use]:
    """Return the use of each value that has the highest role. `variables` are the values that depend on an input."""
    uses: dict[str, Use] = {}
    for node in reversed(nodes):
        is_variable = any(name in variables for name in node.outputs)
        later_uses = [] if is_variable else [uses[name] for name in node.outputs if name in uses]
        for index, name in enumerate(node.inputs):
            candidates = [*_list_uses(node, index, is_variable, later_uses), *filter(None, [uses.get(name)])]
            if name and candidates:
                uses[name] = max(candidates, key=lambda use: use.role)
    return uses


def _list_uses(node: GraphNode, index: int, is_variable: bool, later_uses: list[Use]) -> list[Use]:
    """Return the uses of input `index` of `node`. If its result is not variable, that has the `later_uses`."""
    roles = INPUT_ROLES.get(node.op, ())
    role = Role.OPERAND if node.op == "Concat" else roles[index] if index < len(roles) else None
    if is_variable or (later_uses and role is Role.MATRIX):
        return [Use(role, node, index)] if role else []
    if node.op in FORWARDING_OPERATORS:
        return later_uses if index == 0 or node.op == "Concat" else []
    return [] if node.op in UNTRAINED_OPERATORS else [use._replace(role=Role.OPERAND) for use in later_uses]


def _infer_is_trained(name: str, array: Array, use: Use, is_initializer: bool, is_hidden: bool) -> bool:
    """Infer whether `array` is a weight. `is_hidden` is whether its node comes after a weight matrix."""
    long_axis_count = sum(size > 1 for size in array.shape)
    is_generated = bool(GENERATED_NAME.fullmatch(name))
    if not array.ndim or not np.isfinite(array).all():
        return False
    if use.role is Role.VECTOR:  # PyTorch writes GroupNorm as an InstanceNormalization with ones and zeros
        return is_initializer and not (is_generated and use.node.op == "InstanceNormalization" and not np.ptp(array))
    if _is_mask(array) or _is_sinusoidal(array) or BUFFER_NAME.fullmatch(name):
        return False
    if use.role is not Role.OPERAND:
        return is_initializer or long_axis_count > 1
    if array.size == 1:
        return is_initializer and name.endswith("bias")
    is_channel_vector = is_hidden and long_axis_count == 1 and array.shape[-1] == 1 and name in use.node.inputs
    return is_initializer and (is_channel_vector or not is_generated)


def _is_mask(array: Array) -> bool:
    """Return whether `array` is an additive mask, or has both zeros and ones and nothing else."""
    is_zero = array == 0
    is_additive = bool((is_zero | (array <= MAX_MASKING_VALUE)).all() and not is_zero.all())
    return is_additive or bool((is_zero | (array == 1)).all() and is_zero.any() and not is_zero.all())


def _is_sinusoidal(array: Array) -> bool:
    """Return whether `array` is a table of positions, each with the sines and cosines of some angles."""
    width = array.shape[-1]
    return array.size > width > 1 and np.allclose(np.linalg.vecdot(array, array), width / 2, rtol=1e-4)


def _declare_weight(name: str, array: Array, use: Use | None) -> GraphWeight:
    """Matrices and embeddings are decayed, and have the memory order that the corresponding layer has."""
    weight = GraphWeight(
        shape=list(array.shape), init=_choose_initial_value(use), order=list(range(array.ndim)) or None
    )
    if use and array.ndim > 1 and use.role in (Role.MATRIX, Role.TABLE):
        op = use.node.op
        weight.decayed = True
        weight.matrix = use.role is Role.MATRIX and op not in ("GRU", "LSTM", "RNN")
        is_transposed = bool(use.node.attributes.get("transB")) != (name not in use.node.inputs)
        if op in ("Conv", "ConvTranspose") or (op in ("Gemm", "MatMul") and is_transposed):
            weight.order = None
    return weight


def _choose_initial_value(use: Use | None) -> float:
    """Return 1 for a factor or a variance, and otherwise 0."""
    is_norm_factor = use and use.node.op in (*NORMS, "BatchNormalization") and use.index_in_node in (1, 4)
    return float(bool(is_norm_factor or (use and use.node.op == "Mul")))
