"""Rejects a layer that would mix the sequences that are packed into one sample."""

from leafsolve.base.errors import OptionError, is_built_in
from leafsolve.layers.custom import Elementwise
from leafsolve.layers.linear import Embedding
from leafsolve.layers.losses import Criterion
from leafsolve.net.node import Node


def require_packing_support(node: Node, length: int) -> None:
    """Raise `OptionError` unless `node` gives each sequence within `length` positions the result that it has alone."""
    layer = node.layer
    if isinstance(layer, Criterion) or (layer.supports_packing and _has_positions_last(node, length)):
        return
    hint = "use causal Attention or Transformer layers, and others that process each position independently"
    if not is_built_in(type(layer)):
        hint = "if it processes each position independently or reads tape.positions, set `supports_packing = True`"
    raise OptionError(f"{type(layer).__name__} would mix the conversations that are packed into one sequence: {hint}")


def _has_positions_last(node: Node, length: int) -> bool:
    """Return whether the first input of `node` has the positions as its last axis, and its weights do not."""
    shape = node.input_tensors[0].shape
    if isinstance(node.layer, Elementwise):  # its weights align with axis 1
        return all(len(parameter.shape) < len(shape) - 1 for parameter in node.parameters.values())
    return shape[-1] == length and (len(shape) > 2 or isinstance(node.layer, Embedding))
