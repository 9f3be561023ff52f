"""Optimizes the memory layout of the tensors that a loop's iterations use."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from leafsolve.ops import Expr, Graph, Index, Loop, Op, Phases, Tensor
from leafsolve.ops.rewriting import substitute_nodes
from leafsolve.ops.tensor import covers_tensor, get_stride


def optimize_loop_layouts(phases: Phases) -> list[list[Op]]:
    """Shrink each loop's temporaries to one iteration, and transpose its invariant matmul operands before it."""
    user_counts = Counter(tensor for ops in phases for op in ops for tensor in {*op.inputs, *op.outputs})
    return [
        [result for op in ops for result in (_optimize_loop(op, user_counts) if isinstance(op, Loop) else [op])]
        for ops in phases
    ]


def _optimize_loop(loop: Loop, user_counts: Counter[Tensor]) -> Iterator[Op]:
    """Yield the ops to run before `loop`, and then the rewritten loop."""
    preheader = Graph(loop.label)
    replacements = _shrink_temporaries(loop, user_counts) | _transpose_invariant_operands(loop, preheader)
    yield from preheader.ops
    substitute = partial(substitute_nodes, replacements=replacements)
    yield loop.replace_body(op.transform_exprs(substitute) for op in loop.body)


def _shrink_temporaries(loop: Loop, user_counts: Counter[Tensor]) -> dict[Expr, Expr]:
    """Map the accesses to each tensor that only `loop` uses to a tensor that holds one iteration."""
    shrunk = {}
    for op in loop.body:
        for tensor, target in zip(op.outputs, op.targets, strict=True):
            is_temporary = user_counts[tensor] == 1 and not tensor.persistent
            if is_temporary and any(index.loop_counters for index in target.indices):
                dimensions = zip(target.indices, tensor.shape, strict=True)
                shape = [1 if index.loop_counters else size for index, size in dimensions]
                shrunk[tensor] = tensor.create_like(shape=shape)
    replacements = {}
    for access in (access for op in loop.body for access in (*op.targets, *op.loads)):
        if access.data.tensor in shrunk:
            indices = (0 if index.loop_counters else index for index in access.indices)
            replacements[access] = shrunk[access.data.tensor].at(*indices, fill=access.data.fill)
    return replacements


def _transpose_invariant_operands(loop: Loop, preheader: Graph) -> dict[Expr, Expr]:
    """Map loop-invariant matmul operands to copies, added to `preheader`, that are contiguous along the columns."""
    replacements = {}
    for op in (op for op in loop.body if op.has_contraction and op.axes):
        column = Index.of(min(op.axes, key=partial(get_stride, op.targets[0])))
        for load in (arg for node in op.reductions for arg in node.args if arg.op == "load"):
            tensor = load.data.tensor
            is_invariant = tensor not in loop.outputs and not any(index.loop_counters for index in load.indices)
            innermost = next((i for i, index in enumerate(load.indices) if index.key == column.key), None)
            if is_invariant and covers_tensor(load) and innermost is not None and innermost != tensor.order[-1]:
                order = (*(dimension for dimension in tensor.order if dimension != innermost), innermost)
                transposed = preheader.map(tensor.shape, tensor.at, order=order, dtype=tensor.dtype)
                replacements[load] = transposed.at(*load.indices)
    return replacements
