"""Applies the `precision` option to the ops of a training step.

bfloat16 is expressed in the ops themselves, so it rounds the same values on every device. `mixed` only marks the
contractions, and each backend decides whether rounding their operands is faster.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from leafsolve.layers.losses import Criterion
from leafsolve.net.topology import Topology
from leafsolve.ops import DType, Expr, Graph, Loop, Map, Op, Phases, Tensor
from leafsolve.ops.backward import BackwardPass
from leafsolve.ops.graph import allow_rounding, flatten_loops
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.window import ConvolutionInfo


def apply_precision(precision: str, phases: Phases, topology: Topology, backward: BackwardPass) -> list[list[Op]]:
    """Return `phases`, the ops of `topology` and its `backward` pass, in `precision`: float32, mixed or bfloat16."""
    if precision == "float32":
        return list(map(list, phases))
    if precision == "mixed":
        return list(map(allow_rounding, phases))
    _set_bfloat16_storage(_find_bfloat16_tensors(topology, backward), phases)
    caster = _OperandCaster()
    return list(map(caster.cast_phase, phases))


def _find_bfloat16_tensors(topology: Topology, backward: BackwardPass) -> list[Tensor]:
    """Return the layer outputs that depend on a parameter, and their gradients.

    The inputs and outputs of losses and metrics stay in float32, and so do tensors that are used as indices.
    """
    tape, nodes = topology.tape, topology.nodes.values()
    criteria = [node for node in nodes if isinstance(node.layer, Criterion)]
    float32_tensors = {tensor for node in criteria for tensor in (*node.input_tensors, node.output)}
    float32_tensors.update(tensor for tensor, _ in tape.index_constraints)
    dependents = tape.find_dependents(parameter.data for parameter in topology.parameters.values())
    outputs = dict.fromkeys(output for node in nodes for output in node.outputs.values())
    activations = [output for output in outputs if output in dependents and output not in float32_tensors]
    return [*activations, *filter(None, map(backward.get_gradient, activations))]


def _set_bfloat16_storage(tensors: Iterable[Tensor], phases: Phases) -> None:
    """Change `tensors` to bfloat16, except persistent ones and those in which a scatter accumulates."""
    scatters = [op for ops in phases for op in flatten_loops(ops) if isinstance(op, Map) and op.ordered_axes]
    accumulators = {output for op in scatters for output in op.outputs}
    for tensor in tensors:
        if tensor.dtype is DType.FLOAT32 and not tensor.persistent and tensor not in accumulators:
            tensor.dtype = DType.BFLOAT16


class _OperandCaster:
    """Makes contractions read bfloat16 copies of their other operands. A copy is reused until its source changes."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.copies: dict[Tensor, Tensor] = {}

    def cast_phase(self, ops: Iterable[Op]) -> list[Op]:
        for op in ops:
            self._add_op(op, self.graph)
        return self.graph.take_ops()

    def _add_op(self, op: Op, body: Graph, loop_outputs: Collection[Tensor] = ()) -> None:
        """Add `op` to `body`, after the copies that it needs. `loop_outputs` are those of the enclosing loop."""
        self.graph.label = op.label
        if isinstance(op, Loop):
            loop_body = Graph(op.label)
            for body_op in op.body:
                self._add_op(body_op, loop_body, op.outputs)
            op = op.replace_body(loop_body.ops)
        elif isinstance(op, Map) and op.has_contraction:
            op = self._cast_contraction(op, body, loop_outputs)
        body.add_op(op)
        for output in op.outputs:
            self.copies.pop(output, None)

    def _cast_contraction(self, op: Map, body: Graph, loop_outputs: Collection[Tensor]) -> Map:
        def cast_dot(node: Expr) -> Expr:
            if node.op != "dot":
                return node
            return Expr("dot", [self._cast_operand(arg, body, loop_outputs) for arg in node.args], data=node.data)

        op = op.transform_exprs(partial(rewrite_exprs, rule=cast_dot))
        if op.convolution is None:
            return op
        tensors = (tensor if tensor in op.outputs else self.copies.get(tensor, tensor) for tensor in op.convolution[1:])
        return replace(op, convolution=ConvolutionInfo(op.convolution.windows, *tensors))

    def _cast_operand(self, operand: Expr, body: Graph, loop_outputs: Collection[Tensor]) -> Expr:
        """A tensor that the enclosing loop writes is copied in its `body`, one iteration's part at a time."""
        if operand.op != "load":
            return Expr("bfloat16", [operand])
        tensor, fill = operand.data
        if tensor.dtype is DType.BFLOAT16 or tensor.quantized:  # a copy would triple an int8 weight's memory
            return operand
        if tensor in loop_outputs:
            element: Expr = tensor.create_like(dtype=DType.BFLOAT16).at(*operand.indices, fill=fill)
            body.store(operand.indices, (element, operand))
            return element
        if tensor not in self.copies:
            self.copies[tensor] = tensor.create_like(dtype=DType.BFLOAT16)
            self.graph.fill(self.copies[tensor], tensor.at)
        return self.copies[tensor].at(*operand.indices, fill=fill)
