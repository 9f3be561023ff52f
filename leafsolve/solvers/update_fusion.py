"""Applies an elementwise update to a large weight in the epilogue of the matmul that computes its gradient.

A separate update is bound by memory bandwidth. In the epilogue, its loads and stores overlap the multiplications.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from leafsolve.ops import Expr, Index, Map, Op, Tensor, axis, runtime_scalar, where
from leafsolve.ops.index import collect_axes, get_index_keys
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.params import BLOCK_SIZE, Parameter, ParameterStore

MIN_FUSED_SIZE = 2**21  # elements of a weight; a smaller one is updated faster separately, from the L3 cache


def fuse_update(pass_ops: Sequence[Op], update_ops: Sequence[Op], store: ParameterStore) -> list[Op]:
    """Return the ops of a step that runs `pass_ops` and then `update_ops`, with large weights updated early.

    The gradients of those weights are stored only if the run-time scalar `stores_gradients` is true. It does not select
    another plan, since that could sum in another order.
    """
    update = update_ops[0]
    is_fusable = len(update_ops) == 1 and store.gradients not in update.outputs
    if not (is_fusable and isinstance(update, Map) and _is_elementwise(update)):
        return [*pass_ops, *update_ops]
    ops, remaining = list(pass_ops), []
    for parameter in store.trained:
        if parameter.data.size >= MIN_FUSED_SIZE and (fused_ops := _fuse_parameter(ops, update, parameter)):
            ops = fused_ops
        else:
            remaining.append(parameter)
    if len(remaining) == len(store.trained):
        return [*ops, update]
    return [*ops, _restrict_update(update, remaining)] if remaining else ops


def _is_elementwise(update: Map) -> bool:
    """Return whether `update` accesses only its own element of flat tensors, and constants of each parameter."""
    element_keys = get_index_keys([Index.of(axis) for axis in update.axes])
    if len(element_keys) != 2 or update.reductions or any(node.op in ("index", "random") for node in update.nodes):
        return False
    accesses = (*update.loads, *update.targets)
    return all(get_index_keys(access.indices) in (element_keys, element_keys[:1]) for access in accesses)


def _fuse_parameter(ops: Sequence[Op], update: Map, parameter: Parameter) -> list[Op] | None:
    """Return `ops` with `parameter` updated as its gradient is stored, after its last use; or None if impossible."""
    chain = _find_gradient_chain(ops, parameter)
    if not chain:
        return None
    last_use = max(index for index, op in enumerate(ops) if parameter.data in op.inputs or op is chain[-1])
    start = ops.index(chain[0])
    overtaking_ops = [op for op in ops[start : last_use + 1] if op not in chain]
    inputs = {tensor.root for op in chain for tensor in op.inputs if tensor is not parameter.gradient}
    outputs = {tensor for op in chain for tensor in op.outputs}
    for op in overtaking_ops:
        if outputs.intersection(op.inputs) or any(tensor.root in inputs for tensor in op.outputs):
            return None
    early_update = _replace_gradient_store(chain[-1], update, parameter)
    return [*ops[:start], *overtaking_ops, *chain[:-1], early_update, *ops[last_use + 1 :]]


def _find_gradient_chain(ops: Sequence[Op], parameter: Parameter) -> list[Map]:
    """Return the ops from a matmul to the store of the gradient of `parameter`, or [] if they are not a chain."""
    chain: list[Map] = []
    tensors = [parameter.gradient]
    while len(tensors) == 1:
        writers = [op for op in ops if tensors[0] in op.outputs]
        if len(writers) != 1 or not isinstance(writer := writers[0], Map) or writer.convolution:
            break
        chain.insert(0, writer)
        if writer.reductions or writer.ordered_axes:
            return chain if writer.has_contraction and len(chain) > 1 else []
        tensors = [tensor for tensor in writer.inputs if not tensor.persistent]
    return []


def _replace_gradient_store(gradient_store: Map, update: Map, parameter: Parameter) -> Map:
    """Return `gradient_store` with an optional store, after those that `update` makes for the same element."""
    (target,) = gradient_store.targets
    (pass_gradient,) = (load for load in gradient_store.loads if load is not target)
    gradient = _guard_access(target, "adds") + pass_gradient
    first_block = parameter.data.offset // BLOCK_SIZE

    def select_element(node: Expr) -> Expr:
        if node.op != "load":
            return node
        if len(node.indices) == 1:  # a literal would be folded in float64, and change the result's last bits
            return Tensor.constant([np.asarray(node.data.tensor.initial_value)[first_block]])[0]
        element = parameter.get_subtensor(node.data.tensor).at(*target.indices)
        return gradient if element is target else element

    update = update.transform_exprs(partial(rewrite_exprs, rule=select_element))
    targets = (*update.targets, _guard_access(target, "stores_gradients"))
    return replace(gradient_store, targets=targets, values=(*update.values, gradient))


def _guard_access(access: Expr, scalar_name: str) -> Expr:
    """Return `access`, moved out of bounds unless the run-time scalar is true. It then loads 0, and stores nothing."""
    tensor: Tensor = access.data.tensor
    offset = Index.of(where(runtime_scalar(scalar_name), 0, -2 * tensor.shape[0]))
    return tensor.at(access.indices[0] + offset, *access.indices[1:])


def _restrict_update(update: Map, parameters: Sequence[Parameter]) -> Map:
    """Return `update` for the blocks of `parameters` only."""
    blocks = np.concatenate(
        [parameter.data.offset // BLOCK_SIZE + np.arange(parameter.block_count) for parameter in parameters]
    )
    block_axis, lane_axis = update.axes
    position = axis(len(blocks))
    axis_map = {block_axis: Index.of(Tensor.constant(blocks)[position])}
    restricted = update.transform_exprs(partial(rewrite_exprs, axis_map=axis_map))
    return replace(restricted, axes=(*collect_axes([position]), lane_axis))
