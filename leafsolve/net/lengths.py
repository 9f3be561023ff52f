"""Follows the lengths of padded sequences through a net, and hides their padding from the layers that would read it."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from leafsolve.base.arrays import get_lengths_name
from leafsolve.base.errors import OptionError, format_suggestion
from leafsolve.layers.base import Padded, PaddingError, Positionwise
from leafsolve.layers.linear import get_sequence_length
from leafsolve.layers.losses import Criterion
from leafsolve.layers.normalization import BatchNorm
from leafsolve.layers.shapes import Permute
from leafsolve.net.node import NamedTensor, Node
from leafsolve.net.topology import Topology
from leafsolve.ops import DType, Expr, Tensor, Value, axis, clip, maximum, minimum, to_expr

SEQUENCE_RANKS = (2, 3)  # (N, L) and (N, C, L)


class LengthTracker:
    """Records in `topology` the lengths of each tensor, and emits the ops that compute them and that fill padding."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._tape = topology.tape
        self._lengths = topology.lengths
        for name, tensor in topology.inputs.values():
            if lengths := topology.inputs.get(get_lengths_name(name)):
                self._lengths[tensor] = lengths

    def bind_lengths(self, node: Node) -> dict[str, Tensor]:
        """Return the `lengths` argument of `emit`: the array that the layer names, or else that of its last input."""
        layer, inputs = node.layer, self._topology.inputs
        if not (isinstance(layer, Padded) and _takes_lengths(node)):
            return {}
        if layer.lengths and layer.lengths not in inputs:
            suggestion = format_suggestion(layer.lengths, inputs)
            raise OptionError(f"no data array is named '{layer.lengths}' {suggestion}", "lengths")
        sequence = node.input_tensors[-1]
        node.lengths = inputs[layer.lengths] if layer.lengths else self._lengths.get(sequence)
        if node.lengths:
            get_sequence_length(sequence.shape)  # validates the rank
            return {"lengths": self._load_lengths(node.lengths, sequence)}
        if node.masks_padding and (layer_name := self._topology.lost_lengths.get(sequence)):
            raise PaddingError.create(
                f"its input is padded, but layer {layer_name} moves the positions, so the lengths are unknown",
                "name an array of them with lengths (or in a plug-in, define get_output_length)",
            )
        return {}

    def fill_inputs(self, node: Node) -> list[Tensor]:
        """Return the inputs of `node`, with their padding replaced by the value that its layer needs."""
        values = self._get_padding_values(node)
        return [
            x if value is None else self._fill_padding(x, self._lengths[x], value)
            for x, value in zip(node.input_tensors, values, strict=True)
        ]

    def track_outputs(self, node: Node) -> None:
        """Record the lengths of the outputs of `node`. Those with infinite padding are replaced, to avoid NaN."""
        if isinstance(node.layer, Criterion):
            self._track_criterion(node)
            return
        has_infinite_padding = any(math.isinf(value or 0) for value in self._get_padding_values(node))
        for suffix, y in node.outputs.items():
            if not (node.masks_padding and self._derive_lengths(node, y)):
                self.inherit_lengths(node, y)
            if has_infinite_padding and y in self._lengths:
                node.outputs[suffix] = filled = self._fill_padding(y, self._lengths[y], 0.0)
                self._lengths[filled] = self._lengths[y]

    def inherit_lengths(self, node: Node, y: Tensor, sources: Sequence[Tensor] = ()) -> None:
        """Give `y` the lengths of those `sources` that have as many positions: by default, of the inputs of `node`."""
        layer = node.layer
        sources = sources or (node.input_tensors[:1] if isinstance(layer, Padded) else node.input_tensors)
        source_lengths = {x: self._lengths[x] for x in sources if x in self._lengths}
        if node.masks_padding and (lengths := self._get_propagated_lengths(node)):
            source_lengths = {sources[0]: lengths}
        is_sequence = len(y.shape) == 3 or (len(y.shape) == 2 and isinstance(layer, Positionwise))
        candidates = [lengths for x, lengths in source_lengths.items() if is_sequence and x.shape[-1] == y.shape[-1]]
        if y in self._lengths:
            return
        if candidates and not isinstance(layer, Permute):
            self._lengths[y] = self._combine_lengths(candidates, y) if node.masks_padding else candidates[0]
        elif node.masks_padding and math.prod(y.shape[2:]) > 1:
            lost = self._topology.lost_lengths
            if layer_name := node.name if source_lengths else next((lost[x] for x in sources if x in lost), None):
                lost[y] = layer_name

    def fill_operands(self, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        """Return the `operands` of the sum of the Residual `node`, with zeros for padding if they need that."""
        if not (node.masks_padding and self._mixes_arrays(operands)):
            return list(operands)
        return [self._fill_padding(x, self._lengths[x], 0.0) if x in self._lengths else x for x in operands]

    def _get_propagated_lengths(self, node: Node) -> NamedTensor | None:
        """Return the lengths of `node` if its input is padded data. Others apply only to the layer that names them."""
        x = node.input_tensors[0]
        is_padded = x in self._lengths or x in self._topology.lost_lengths
        return node.lengths if is_padded and len(node.inputs) == 1 else None

    def _mixes_arrays(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether `tensors` have lengths from several arrays, so that one has padding where another has none."""
        return len({self._lengths[x].name for x in tensors if x in self._lengths}) > 1

    def _get_padding_values(self, node: Node) -> list[float | None]:
        def get_value(x: Tensor) -> float | None:
            is_padded = x in self._lengths and len(x.shape) in SEQUENCE_RANKS
            if not (is_padded and node.masks_padding) or _takes_lengths(node):
                return None
            value = node.layer.get_padding_value(x.shape)
            return 0.0 if value is None and self._mixes_arrays(node.input_tensors) else value

        return list(map(get_value, node.input_tensors))

    def _track_criterion(self, node: Node) -> None:
        """Set the lengths of a criterion that has a value at each position, to exclude the others from its mean."""
        x, values = node.input_tensors[0], node.output
        if node.masks_padding and x in self._lengths and values.shape[1:][-1:] == x.shape[-1:]:
            node.lengths = self._lengths[x]
            self._load_lengths(node.lengths, x)

    def _derive_lengths(self, node: Node, y: Tensor) -> bool:
        """Record the lengths of `y` from its layer's `get_output_length`, and return whether that defines them."""
        x = node.input_tensors[0]
        lengths = self._get_propagated_lengths(node) or self._lengths.get(x)
        if not (lengths and len(x.shape) in SEQUENCE_RANKS and len(y.shape) in SEQUENCE_RANKS and y.shape[-1] > 1):
            return False
        placeholder = lengths.tensor.at(*[0] * len(lengths.tensor.shape))
        result = node.layer.get_output_length(placeholder, x.shape)
        if result is None:
            return False

        def compute_length(length: Expr) -> Value:
            output_length = node.layer.get_output_length(length, x.shape)
            assert output_length is not None
            return clip(to_expr(output_length), 1, y.shape[-1])

        is_unchanged = result is placeholder and x.shape[-1] == y.shape[-1]
        self._lengths[y] = lengths if is_unchanged else self._emit_lengths(compute_length, [lengths], x)
        return True

    def _combine_lengths(self, candidates: Sequence[NamedTensor], sequence: Tensor) -> NamedTensor:
        """Return the shortest of the lengths derived from one array, and the longest of those of several arrays."""
        distinct = list(dict.fromkeys(candidates))
        if len(distinct) == 1:
            return distinct[0]
        combine = minimum if len({lengths.name for lengths in distinct}) == 1 else maximum
        return self._emit_lengths(lambda *lengths: reduce(combine, lengths), distinct, sequence)

    def _emit_lengths(
        self, formula: Callable[..., Value], sources: Sequence[NamedTensor], sequence: Tensor
    ) -> NamedTensor:
        n = axis(sequence.shape[0])
        value = formula(*(self._load_lengths(source, sequence)[n] for source in sources))
        lengths = self._tape.tensor([n], value, dtype=DType.INT32, row_axis=0)
        self._topology.dependencies[lengths] = [source.tensor for source in sources]
        self._topology.length_formulas[lengths] = formula
        return NamedTensor(" and ".join(sorted({source.name for source in sources})), lengths)

    def _load_lengths(self, lengths: NamedTensor, sequence: Tensor) -> Tensor:
        name, tensor = lengths
        if tensor.size != sequence.shape[0]:
            raise OptionError(f"{name} should have one length for each sample, not shape {tensor.shape}", "lengths")
        return self._tape.expect_lengths(tensor, sequence.shape[-1])

    def _fill_padding(self, x: Tensor, lengths: NamedTensor, value: float) -> Tensor:
        filled = self._tape.fill_padding(x, self._load_lengths(lengths, x), value)
        self._topology.dependencies[filled] = [x, lengths.tensor]
        self._topology.padding_values[filled] = value
        return filled


def _takes_lengths(node: Node) -> bool:
    """Return whether the layer of `node` excludes padding itself."""
    layer = node.layer
    if isinstance(layer, BatchNorm) and not layer.lengths:  # it takes other inputs than sequences too
        return node.masks_padding and len(node.input_tensors[0].shape) == 3
    return isinstance(layer, Padded) and layer.uses_lengths
