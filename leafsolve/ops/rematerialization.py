"""Repeats elementwise ops in the backward pass, so that their results need no memory until then.

An op qualifies if the backward pass keeps its inputs anyway, as for the output of a norm or of an activation. That
costs no contraction, unlike `compiler/recomputation.py`, which cannot separate an epilogue from its matmul.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from leafsolve.ops.expr import Expr
from leafsolve.ops.graph import Host, Loop, Map, Op, Phases, eliminate_dead_code
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.tensor import Tensor
from leafsolve.ops.window import ConvolutionInfo


def rematerialize_activations(phases: Phases) -> list[list[Op]]:
    """Return `phases`, a forward and a backward pass, with the second one computing its cheap inputs again.

    Both must run with the same scalars, and no persistent input may change between them.
    """
    forward_ops, backward_ops = eliminate_dead_code(phases)
    producers = _find_repeatable_ops(forward_ops, backward_ops)
    copies: dict[Tensor, Tensor] = {}
    result: list[Op] = []

    def restore_inputs(op: Op, label: str) -> None:
        for x in op.inputs:
            if x in producers and x not in copies:
                restore_inputs(producers[x], label)
                copies[x] = x.create_like()
                result.append(replace(_replace_tensors(producers[x], copies), label=label))

    for label, group in groupby(backward_ops, lambda op: op.label):
        layer_ops = list(group)
        for op in layer_ops:  # before the layer's own ops, which stay adjacent for fusion
            restore_inputs(op, label)
        result += [_replace_tensors(op, copies) for op in layer_ops]
    return [forward_ops, result]


def _find_repeatable_ops(forward_ops: Sequence[Op], backward_ops: Sequence[Op]) -> dict[Tensor, Map]:
    """Return the producer of each input of `backward_ops` that is an elementwise function of their other inputs."""
    ops = [*forward_ops, *backward_ops]
    saved_tensors = {x for op in backward_ops for x in op.inputs}
    writer_counts = Counter(y.root for op in ops for y in set(op.outputs))
    last_writes = {y.root: index for index, op in enumerate(ops) for y in op.outputs}

    def is_repeatable(op: Map, index: int) -> bool:
        y, activations = op.outputs[0], {x for x in op.inputs if not x.persistent}
        is_elementwise = len(op.outputs) == 1 and not (op.reductions or op.ordered_axes)
        is_private = writer_counts[y] == 1 and not (y.persistent or y.subtensors)
        has_final_inputs = all(last_writes.get(x.root, -1) < index for x in op.inputs)
        are_saved = bool(activations) and saved_tensors >= {y, *activations}
        return is_elementwise and is_private and has_final_inputs and are_saved

    maps = ((index, op) for index, op in enumerate(forward_ops) if isinstance(op, Map))
    return {op.outputs[0]: op for index, op in maps if is_repeatable(op, index)}


def _replace_tensors(op: Op, copies: Mapping[Tensor, Tensor]) -> Op:
    """Return `op` with each tensor in `copies` replaced by its copy."""

    def replace_access(node: Expr) -> Expr:
        if node.op != "load" or node.data.tensor not in copies:
            return node
        return copies[node.data.tensor].at(*node.indices, fill=node.data.fill)

    if copies.keys().isdisjoint(op.inputs + op.outputs):
        return op
    if isinstance(op, Host):
        return replace(op, inputs=tuple(copies.get(x, x) for x in op.inputs))
    if isinstance(op, Loop):
        return op.replace_body(_replace_tensors(inner_op, copies) for inner_op in op.body)
    if info := op.convolution:
        op = replace(op, convolution=ConvolutionInfo(info.windows, *(copies.get(x, x) for x in info[1:])))
    return op.transform_exprs(partial(rewrite_exprs, rule=replace_access))
