"""Finds the output head of a graph, which fine-tuning replaces."""

from leafsolve.layers.graph.definition import GraphDefinition, find_dependents

HEAD_OPERATORS = ("Conv", "Gemm", "MatMul")
# The operators that may follow a head's weight matrix.
TAIL_OPERATORS = frozenset({
    "Add", "AveragePool", "Cast", "Flatten", "GlobalAveragePool", "Identity", "LogSoftmax", "ReduceMean", "Relu",
    "Reshape", "Sigmoid", "Softmax", "Squeeze",
})  # fmt: skip


def find_features(definition: GraphDefinition) -> tuple[str, bool]:
    """Return the value that feeds the head of the first output, or that output, and whether a convolution reads it."""
    variables = find_dependents(definition.nodes, (source.name for source in definition.inputs))
    producers = {name: node for node in definition.nodes for name in node.outputs if name in variables}
    name = definition.outputs[0]
    while name in producers:
        node = producers[name]
        operands = [operand for operand in node.inputs if operand in variables]
        if len(operands) > 1 or node.op not in (*HEAD_OPERATORS, *TAIL_OPERATORS):
            break
        (name,) = operands
        if node.op in HEAD_OPERATORS and name in producers:
            while producers[name].op == "Dropout" and producers[name].inputs[0] in producers:
                name = producers[name].inputs[0]
            return name, node.op == "Conv"
    return definition.outputs[0], False
