"""The ops of a net's passes, for any batch size."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from leafsolve.base.arrays import LABEL_MASK_NAME, SAMPLE_WEIGHT_NAME, Array, ChannelScaling, scale_values
from leafsolve.base.ranks import Shard
from leafsolve.layers.losses import Criterion, Loss, reshape_target
from leafsolve.layers.tape import Tape
from leafsolve.net.graph import NetGraph
from leafsolve.net.node import Node
from leafsolve.net.precision import apply_precision
from leafsolve.net.topology import Topology
from leafsolve.ops import (
    Backend,
    DType,
    Expr,
    Graph,
    Index,
    Map,
    Op,
    Shape,
    Tensor,
    Value,
    axes,
    maximum,
    runtime_scalar,
    sum_over,
    to_expr,
    where,
)
from leafsolve.ops.backward import BackwardPass, GradientTerm
from leafsolve.ops.tensor import get_channels_last_order
from leafsolve.params import Parameter

Gather = Callable[..., Expr]  # returns an element of a batch, from the array's name and dtype, the slot and the indices
Truncation = tuple[tuple[str, int], ...]  # the names of sequence arrays, each with the length that a pass reads


class CriterionTerms(NamedTuple):
    """A loss or metric for each sample. Its mean is the sum of `totals` divided by the sum of `counts`."""

    values: Tensor
    totals: Tensor
    counts: Tensor
    loss_weight: float | None  # None for a metric
    lengths: Tensor | None  # of each sample, if `values` has padded positions


class BaseTrace:
    """The ops of some layers of `graph` on `tape`. A subclass emits them, and sets `topology`."""

    topology: Topology

    def __init__(self, graph: NetGraph, tape: Tape) -> None:
        self.precision = graph.precision
        self.tape = tape

    def emit_backward(
        self, seeds: Mapping[Tensor, GradientTerm], variables: Collection[Tensor], optional: Collection[Tensor] = ()
    ) -> BackwardPass:
        """Emit the gradients of `variables` from the gradients `seeds`. Those of the `optional` ones may be missing."""

        def get_error_context(label: str) -> AbstractContextManager[None]:
            nodes = self.topology.nodes
            return nodes[label].error_context() if label in nodes else nullcontext()

        return BackwardPass(self.tape, seeds, variables, get_error_context, optional)

    def finish_phases(self, forward_ops: list[Op], backward_pass: BackwardPass) -> list[list[Op]]:
        """Return `forward_ops` and the ops emitted since, converted to the net's precision."""
        return apply_precision(self.precision, [forward_ops, self.tape.take_ops()], self.topology, backward_pass)


class Trace(BaseTrace):
    """The ops of one forward pass of `graph`.

    Args:
        graph: The net.
        training: Whether this is a training pass.
        batch_size: Replaces the graph's batch size.
        slot_count: The number of batches that `input_buffers` hold. The run-time scalar `slot` selects one.
        shard: This rank's part of each batch, in a data-parallel job.
        pixel_scaling: The scaling of each array that is uploaded as bytes and scaled on the device.
        gather: Reads the inputs instead of `input_buffers`.
        truncation: Shortens sequence inputs.
        full_trace: The untruncated trace, whose input buffers and random samples a truncated one shares.
        is_calibrating: As in `Tape`.
    """

    def __init__(
        self, graph: NetGraph, training: bool, batch_size: int | None = None, slot_count: int = 1,
        shard: Shard | None = None, pixel_scaling: Mapping[str, ChannelScaling] = {}, gather: Gather | None = None,
        truncation: Truncation = (), full_trace: "Trace | None" = None, is_calibrating: bool = False,
    ) -> None:  # fmt: skip
        noise_shapes = full_trace.tape.noise_shapes if full_trace else {}
        super().__init__(graph, Tape(training, shard, noise_shapes=noise_shapes, is_calibrating=is_calibrating))
        self.slot = runtime_scalar("slot") if slot_count > 1 else 0
        self._gather = gather
        self._truncation = dict(truncation)
        self.batch_size = batch_size or graph.batch_size
        leading_shape = slot_count, self.batch_size
        self.input_buffers: dict[str, Tensor] = (
            full_trace.input_buffers if full_trace else _create_input_buffers(graph, leading_shape, pixel_scaling)
        )
        self.inputs = {name: self._load_input(name, pixel_scaling.get(name)) for name in self.input_buffers}
        self.topology = graph.emit_pass(self.tape, self.inputs, is_truncated=bool(truncation))
        self.nodes = self.topology.nodes
        self.criteria = {name: self._emit_terms(*criterion) for name, criterion in self.topology.criteria.items()}

    def _load_input(self, name: str, scaling: ChannelScaling | None) -> Tensor:
        """Emit the copy of the current slot of the input `name` into the layout that layers read."""
        self.tape.label = name
        buffer = self.input_buffers[name]
        indices = axes((*buffer.shape[1:-1], self._truncation.get(name, buffer.shape[-1])))
        value = self._gather(name, buffer.dtype, self.slot, *indices) if self._gather else buffer[self.slot, *indices]
        if buffer.dtype is DType.INT32:  # row-major, like the positions that it labels
            return self.tape.tensor(indices, value, dtype=DType.INT32, row_axis=0)
        if scaling:
            mean, factor = (Tensor.constant(values)[indices[1] if values[1:] else 0] for values in scaling)
            value = scale_values(value, mean, factor)
        return self.tape.tensor(indices, value, order=get_channels_last_order(len(indices)), row_axis=0)

    def upload_batches(self, backend: Backend, batches: Mapping[str, Array]) -> None:
        """Fill every slot from `batches`, which are concatenated in arrays that must not change afterwards."""
        for name, array in batches.items():
            buffer = self.input_buffers[name]
            backend.write(buffer, array.reshape(buffer.shape), copy=False)

    def _emit_label_mask(self, node: Node, shape: Shape) -> Tensor | None:
        """Return 0 for each term of the criterion `node` that depends on a missing label, and 1 for the others.

        Unless it has a term for each element of `label` itself, a sample counts only if it has all its labels.
        """
        mask, label = self.inputs.get(LABEL_MASK_NAME), self.inputs.get("label")
        if not (mask and label in self.topology.find_dependencies(node.input_tensors)):
            return None
        if label in node.input_tensors and math.prod(shape) == node.input_tensors[0].size >= mask.size:
            return reshape_target(self.tape, mask, shape)
        element = axes(mask.shape[1:])
        missing_counts = self.tape.map(shape[:1], lambda n: sum_over(element, 1 - mask[n, *element]))
        return self.tape.map(shape, lambda n, *_: where(missing_counts[n] > 0, 0.0, 1.0))

    def _emit_terms(self, node: Node, layer: Criterion) -> CriterionTerms:
        tape = self.tape
        tape.label = node.name
        values = node.output if layer is node.layer else layer.emit(tape, *node.input_tensors)
        element = axes(values.shape[1:])
        element_weights = layer.emit_element_weights(tape, *node.input_tensors)
        lengths = None
        if node.lengths and values.shape[1:][-1:] == node.input_tensors[0].shape[-1:]:  # exclude padded positions
            lengths = tape.reshape(node.lengths.tensor, values.shape[:1])
            element_weights = tape.fill_padding(element_weights or tape.map(values.shape, lambda *_: 1), lengths)
            values = tape.fill_padding(values, lengths)
        if mask := self._emit_label_mask(node, values.shape):
            values = tape.elementwise(operator.mul, values, mask)
            element_weights = tape.elementwise(operator.mul, element_weights, mask) if element_weights else mask
        sample_weights = self.inputs.get(SAMPLE_WEIGHT_NAME)
        if sample_weights:
            values = _scale_samples(tape, values, sample_weights)
        totals = tape.map(values.shape[:1], lambda n: sum_over(element, values[n, *element]))

        def count_elements(n: Index) -> Value:
            if isinstance(layer, Loss) and layer.reduction == "per_sample":
                return 1
            return sum_over(element, element_weights[n, *element]) if element_weights else values.size // totals.size

        counts = tape.map(totals.shape, count_elements)
        if sample_weights:
            counts = _scale_samples(tape, counts, sample_weights)
        loss_weight = layer.loss_weight if isinstance(layer, Loss) else None
        return CriterionTerms(values, totals, counts, loss_weight, lengths)

    def copy_to_persistent(self, tensor: Tensor) -> Tensor:
        """Emit a persistent copy of `tensor`, for the host to read."""
        copy = Tensor.row_major(tensor.shape, persistent=True)
        self.tape.fill(copy, tensor.at)
        return copy


def _scale_samples(tape: Tape, terms: Tensor, sample_weights: Tensor) -> Tensor:
    """Return `terms` times the weight of their sample. A weight of 0 also removes a term that is infinite."""
    weights = reshape_target(tape, sample_weights, terms.shape[:1])
    return tape.map(terms.shape, lambda n, *element: weights[n] * where(weights[n] == 0, 0, terms[n, *element]))


def _create_input_buffers(graph: NetGraph, leading_shape: Sequence[int], pixels: Collection[str]) -> dict[str, Tensor]:
    """Return a buffer for each input: uint8 for `pixels`, int32 for indices, and otherwise float32."""
    dtypes = {
        name: DType.INT32 for name, constraint in graph.index_constraints if abs(constraint.ignored_value or 0) < 2**31
    }
    dtypes |= dict.fromkeys(pixels, DType.UINT8)
    return {
        name: Tensor.row_major((*leading_shape, *shape[1:]), dtype=dtypes.get(name, DType.FLOAT32), persistent=True)
        for name, shape in graph.input_shapes.items()
    }


class TrainingTrace(Trace):
    """The forward and backward ops of one batch. The objective is stored in `losses[slot]`.

    The gradients of the parameters are accumulated if the run-time scalar `adds` is true, and otherwise overwritten.

    Args:
        full_trace: As in `Trace`. The losses and `denominator_sums` are shared too.
        input_gradients: The names of the inputs whose gradients are stored too.
        accumulates: Whether an update may use several passes. If the denominator of a loss then depends on the data,
            as with `ignore_label`, a pass with a positive run-time scalar `pooled_passes` divides by the mean
            denominator of that many batches, so that the mean of their gradients is that of one larger batch.

    The other arguments are those of `Trace`.
    """

    def __init__(
        self, graph: NetGraph, slot_count: int = 1, shard: Shard | None = None,
        pixel_scaling: Mapping[str, ChannelScaling] = {}, gather: Gather | None = None, truncation: Truncation = (),
        full_trace: "TrainingTrace | None" = None, input_gradients: Sequence[str] = (), accumulates: bool = False,
    ) -> None:  # fmt: skip
        batch_size = shard and len(shard.computed_range)
        super().__init__(graph, True, batch_size, slot_count, shard, pixel_scaling, gather, truncation, full_trace)
        self.losses: Tensor = full_trace.losses if full_trace else Tensor.row_major((slot_count,), persistent=True)
        self._loss_terms = {name: terms for name, terms in self.criteria.items() if terms.loss_weight is not None}
        self.denominator_sums: Tensor | None = full_trace.denominator_sums if full_trace else None  # by loss
        if accumulates and not full_trace and self._has_variable_denominator():
            self.denominator_sums = Tensor.row_major((len(self._loss_terms),), persistent=True)
        seeds = self._emit_objective()
        forward_ops = self.tape.take_ops()

        trained = [parameter for parameter in graph.parameters.values() if parameter.is_trained]
        variables = [parameter.data for parameter in trained] + [self.inputs[name] for name in input_gradients]
        self.backward_pass = self.emit_backward(seeds, variables)
        for parameter in trained:
            self._accumulate_gradient(parameter)
        self.input_gradients = {name: self._store_input_gradient(name) for name in input_gradients}
        self.forward_ops, self.backward_ops = self.finish_phases(forward_ops, self.backward_pass)
        self.ops = self.forward_ops + self.backward_ops

    def _has_variable_denominator(self) -> bool:
        maps = [op for op in self.tape.forward_ops if isinstance(op, Map)]
        noise = [y for op in maps if any(node.op == "random" for node in op.nodes) for y in op.outputs]
        variable_tensors = self.tape.find_dependents([*self.inputs.values(), *noise])
        return any(terms.counts in variable_tensors for terms in self._loss_terms.values())

    def build_counting_ops(self) -> list[Op]:
        """Return ops that only store this rank's denominators in `denominator_sums`, or add them if `adds` is true."""
        assert self.denominator_sums
        graph = Graph("denominators")
        for index, terms in enumerate(self._loss_terms.values()):
            sample = axes(terms.counts.shape)
            count = graph.tensor(axes([1]), sum_over(sample, terms.counts[sample]))
            total = self.denominator_sums[index]
            graph.store([], (total, where(runtime_scalar("adds"), total, 0) + count[0]))
        return [op for op in self.forward_ops if not any(y.persistent for y in op.outputs)] + graph.ops

    def _emit_objective(self) -> dict[Tensor, GradientTerm]:
        """Store the weighted sum of the losses, and return its gradient for the elements of each loss."""
        objective = to_expr(0)
        scales: dict[Tensor, Value] = {}
        for index, (name, terms) in enumerate(self._loss_terms.items()):
            self.tape.label = name
            scale, total = self._emit_mean_factors(terms, index)
            objective += scale[0] * total[0]
            scales[terms.values] = scales.get(terms.values, 0) + scale[0]
        self.tape.store([], (self.losses[self.slot], objective))
        return {values: lambda *indices, scale=scale: to_expr(scale) for values, scale in scales.items()}

    def _emit_mean_factors(self, terms: CriterionTerms, loss_index: int) -> tuple[Tensor, Tensor]:
        """Return a scale and a sum whose product is the weighted mean, which is 0 if every label is ignored."""
        tape = self.tape
        sample = axes(terms.totals.shape)
        sums = tape.tensors(axes([1]), sum_over(sample, terms.counts[sample]), sum_over(sample, terms.totals[sample]))
        count, total = tape.across_ranks(*sums)
        denominator = count[0]
        if self.denominator_sums:
            pass_count = runtime_scalar("pooled_passes")
            denominator = where(pass_count, self.denominator_sums[loss_index] / maximum(pass_count, 1), denominator)
        return tape.map((1,), lambda _: (terms.loss_weight or 0) / maximum(denominator, 1e-30)), total

    def _accumulate_gradient(self, parameter: Parameter) -> None:
        self.tape.label = f"{parameter.name.rpartition('.')[0]} backward"
        gradient = self.backward_pass.get_gradient(parameter.data)

        def compute_sum(*indices: Expr) -> Expr:
            previous = where(runtime_scalar("adds"), parameter.gradient.at(*indices), 0)
            return previous + (gradient.at(*indices) if gradient else 0)

        self.tape.fill(parameter.gradient, compute_sum)

    def _store_input_gradient(self, name: str) -> Tensor:
        self.tape.label = f"{name} backward"
        gradient = self.backward_pass.get_gradient(self.inputs[name])
        if gradient is None:  # the objective does not depend on this input
            return Tensor.row_major(self.inputs[name].shape, persistent=True)
        return self.copy_to_persistent(gradient)
