"""Decides which results stay expressions, so that a chain of elementwise operators is differentiated as one formula.

The backward pass of a spelled-out GELU or norm then keeps as few tensors as that of the layer.
"""

from collections import defaultdict

from leafsolve.layers.graph.definition import GraphDefinition
from leafsolve.ops import TracedArray
from leafsolve.ops.expr import collect_nodes

ELEMENTWISE_OPERATORS = frozenset({
    "Abs", "Add", "Clip", "Div", "Erf", "Exp", "HardSigmoid", "Log", "Mul", "Neg", "Pow", "Relu", "Sigmoid", "Softplus",
    "Sqrt", "Sub", "Tanh",
})  # fmt: skip
SUM_OPERATORS = frozenset({"ReduceMean", "ReduceSum"})
MAX_FORMULA_NODES = 40


def find_formula_terms(definition: GraphDefinition) -> set[str]:
    """Return the float results of elementwise operators that one elementwise operator or sum reads, and no other."""
    readers = defaultdict[str, list[str]](list)
    for node in definition.nodes:
        if node.op not in ("Shape", "Size"):
            for name in set(node.inputs):
                readers[name].append(node.op)
    return {
        name
        for node in definition.nodes
        for name in node.outputs
        if node.op in ELEMENTWISE_OPERATORS
        and len(readers[name]) == 1
        and readers[name][0] in ELEMENTWISE_OPERATORS | SUM_OPERATORS
        and definition.get_dtype(name).kind == "f"
    } - set(definition.outputs)


def should_store_term(term: TracedArray, result_size: int) -> bool:
    """Return whether `term` is too long to extend, or would be recomputed for a result of `result_size` elements."""
    return term.size < result_size or len(collect_nodes([term.value])) > MAX_FORMULA_NODES
