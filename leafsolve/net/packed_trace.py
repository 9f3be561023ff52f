"""The ops of a pass over a packed row, in two parts: the body at every position, and the head at labelled ones.

The head is the criteria with the projection before them. It runs on one chunk of positions at a time, so the logits of
a whole row never exist. The parts exchange activations and their gradients through `RowBuffers`.
"""

from collections.abc import Iterable
from functools import partial

from leafsolve.base.arrays import POSITIONS_NAME
from leafsolve.base.errors import OptionError
from leafsolve.layers import Linear, SoftmaxCrossEntropy
from leafsolve.layers.containers import Container
from leafsolve.layers.losses import Criterion
from leafsolve.layers.tape import Tape
from leafsolve.net.builder import GraphBuilder
from leafsolve.net.graph import NetGraph
from leafsolve.net.node import NamedTensor, Node
from leafsolve.net.packing import MASK_NAME, ROW_ARRAY_NAMES, SELECTION_INDICES_NAME, SELECTION_NAME
from leafsolve.net.topology import Topology
from leafsolve.net.trace import BaseTrace
from leafsolve.ops import DType, Expr, Graph, Index, Op, Tensor, axes, runtime_scalar, sum_over, where
from leafsolve.ops.backward import BackwardPass, GradientTerm
from leafsolve.ops.rematerialization import rematerialize_activations
from leafsolve.params import Parameter

CROSS_ENTROPY_NAME = "plain cross-entropy"  # without smoothing and weights: the logarithm of the perplexity


class RowBuffers:
    """The persistent tensors of a row of up to `size` positions, which are their last axis."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.arrays = {
            name: Tensor.row_major((1, size), dtype=DType.INT32, persistent=True) for name in ROW_ARRAY_NAMES
        }
        self.values = dict(self.arrays)  # and each activation that the head reads, by name
        self.gradients: dict[str, Tensor] = {}  # of those activations, in the order of the selection

    def create_like(self, x: Tensor) -> Tensor:
        return Tensor((*x.shape[:-1], self.size), row_axis=None, persistent=True)


def _split_head(topology: Topology) -> tuple[list[Node], list[NamedTensor]]:
    """Return the nodes of the head in order, and the tensors that they read from the body or the data."""
    nodes: list[Node] = []
    searched_tensors: set[Tensor] = set()
    for node in reversed(topology.nodes.values()):
        is_projection = isinstance(node.layer, Linear) and "weight" in node.parameters
        is_positionwise = node.layer.reach == "own" and not isinstance(node.layer, Container)
        is_movable = is_positionwise and len(node.outputs) == 1 and (is_projection or not node.parameters)
        if isinstance(node.layer, Criterion) or (is_movable and node.output in searched_tensors):
            nodes.insert(0, node)
            searched_tensors.discard(node.output)
            searched_tensors.update(() if is_projection else node.input_tensors)
    sources: list[NamedTensor] = []
    known_tensors: set[Tensor] = set()
    for node in nodes:
        for source in node.inputs:
            if source.tensor not in known_tensors:
                sources.append(source)
                known_tensors.add(source.tensor)
        known_tensors.add(node.output)
    return nodes, sources


def _accumulate_gradients(tape: Tape, backward_pass: BackwardPass, parameters: Iterable[Parameter]) -> None:
    """Add to the gradient of each of `parameters` that `backward_pass` reaches. A tied one is in both parts."""
    for parameter in parameters:
        tape.label = f"{parameter.name.rpartition('.')[0]} backward"
        if gradient := backward_pass.get_gradient(parameter.data):
            indices = axes(gradient.shape)
            tape.store(indices, (parameter.gradient[indices], parameter.gradient[indices] + gradient[indices]))


class _PartTrace(BaseTrace):
    """The body or the head. `phases` are its forward ops, and in training its backward ops."""

    phases: list[list[Op]]

    def __init__(self, graph: NetGraph, buffers: RowBuffers, training: bool) -> None:
        super().__init__(graph, Tape(training))
        self._buffers = buffers
        self._trained = [parameter for parameter in graph.parameters.values() if parameter.is_trained]


class BodyTrace(_PartTrace):
    """The layers before the head, on a row of `length` positions. Its backward pass follows the head's."""

    def __init__(self, graph: NetGraph, buffers: RowBuffers, length: int, training: bool) -> None:
        super().__init__(graph, buffers, training)
        tape = self.tape
        inputs = {name: self._load_array(name, length) for name in ("data", "label", POSITIONS_NAME)}
        tape.position_mask = self._load_array(MASK_NAME, length)
        self.topology = graph.emit_pass(tape, inputs, is_truncated=True)
        for label in tape.all_reducing_labels:
            with self.topology.nodes[label].error_context():
                raise OptionError("uses statistics of the batch, which would depend on the packing: use a LayerNorm")
        self.head_nodes, self.head_sources = _split_head(self.topology)
        activations = {name: x for name, x in self.head_sources if name not in buffers.arrays}
        for name, x in activations.items():
            tape.label = name
            indices = axes(x.shape)
            tape.store(indices, (buffers.values.setdefault(name, buffers.create_like(x))[indices], x[indices]))
        self.phases = [tape.take_ops()]
        if training:
            self._emit_backward_phase(activations)

    def _load_array(self, name: str, length: int) -> Tensor:
        self.tape.label = name
        return self.tape.map((1, length), self._buffers.arrays[name].at, dtype=DType.INT32, row_axis=0)

    def _emit_backward_phase(self, activations: dict[str, Tensor]) -> None:
        buffers, variables = self._buffers, [parameter.data for parameter in self._trained]
        dependents = self.tape.find_dependents(variables)

        def load_gradient(gradient: Tensor, *indices: Index) -> Expr:
            return gradient.at(*indices[:-1], buffers.arrays[SELECTION_INDICES_NAME][0, indices[-1]])

        seeds: dict[Tensor, GradientTerm] = {
            x: partial(load_gradient, buffers.gradients.setdefault(name, buffers.create_like(x)))
            for name, x in activations.items()
            if x in dependents
        }
        backward_pass = self.emit_backward(seeds, variables)
        _accumulate_gradients(self.tape, backward_pass, self._trained)
        self.phases = rematerialize_activations(self.finish_phases(self.phases[0], backward_pass))


class HeadTrace(_PartTrace):
    """The head of `body`, on `chunk_size` positions of the selection from the run-time scalar `chunk_start`.

    Attributes:
        criterion_names: The net's criteria, and then CROSS_ENTROPY_NAME if the first loss is a cross-entropy.
        sums: For each of them, the total and the count of this chunk's terms.
        scales: The derivative of the objective with respect to each total, which the host writes.
    """

    def __init__(self, graph: NetGraph, buffers: RowBuffers, body: BodyTrace, chunk_size: int) -> None:
        super().__init__(graph, buffers, body.tape.training)
        self._chunk_size = chunk_size
        self._chunk_start = Index.of(runtime_scalar("chunk_start"))
        self._mask = self.tape.position_mask = self._gather_chunk(MASK_NAME)
        self._inputs = {name: self._gather_chunk(name) for name, _ in body.head_sources}
        replacements = {x: self._inputs[name] for name, x in body.head_sources}
        self.topology = GraphBuilder(self.tape, {}, graph.parameters).emit_again(body.head_nodes, replacements)

        criteria = dict(self.topology.criteria)
        if (losses := self.topology.losses) and isinstance(loss := losses[0].layer, SoftmaxCrossEntropy):
            is_plain = not loss.label_smoothing and loss.class_weights is None
            plain_loss = loss if is_plain else SoftmaxCrossEntropy(ignore_label=loss.ignore_label)
            criteria[CROSS_ENTROPY_NAME] = losses[0], plain_loss
        self.criterion_names = list(criteria)
        self.sums = Tensor.row_major((len(criteria), 2), persistent=True)
        self.scales = Tensor.row_major((len(criteria),), persistent=True)
        self._counts: list[Tensor] = []
        for index, (node, layer) in enumerate(criteria.values()):
            self._store_sums(index, node, layer)
        self.phases = [self.tape.take_ops()]
        if self.tape.training:
            self._emit_backward_phase()

    def _gather_chunk(self, name: str) -> Tensor:
        """Emit the chunk's positions of the buffer `name`, with zeros beyond the end of the selection."""
        self.tape.label = name
        buffer, selection = self._buffers.values[name], self._buffers.arrays[SELECTION_NAME]
        chunk = Tensor((*buffer.shape[:-1], self._chunk_size), dtype=buffer.dtype)
        self.tape.fill(chunk, lambda *indices: buffer.at(*indices[:-1], selection[0, self._chunk_start + indices[-1]]))
        return chunk

    def _mask_term(self, term: Expr, *indices: Index) -> Expr:
        return where(self._mask[0, indices[-1]], term, 0)

    def _store_sums(self, index: int, node: Node, layer: Criterion) -> None:
        tape = self.tape
        tape.label = node.name
        values = node.output if layer is node.layer else layer.emit(tape, *node.input_tensors)
        if values.shape[1:][-1:] != (self._chunk_size,):
            with node.error_context():
                raise OptionError("should give a term for each position, since its mean is over the labelled tokens")
        weights = layer.emit_element_weights(tape, *node.input_tensors) or tape.map(values.shape, lambda *_: 1)
        element = axes(values.shape)
        total, count = (
            tape.tensor(axes([1]), sum_over(element, self._mask_term(terms[element], *element)))
            for terms in (values, weights)
        )
        self._counts.append(count)
        tape.store([], (self.sums[index, 0], total[0]), (self.sums[index, 1], count[0]))

    def build_counting_ops(self) -> list[Op]:
        """Return ops that store only the counts in `sums`."""
        graph = Graph("denominators")
        for index, count in enumerate(self._counts):
            graph.store([], (self.sums[index, 1], count[0]))
        return [op for op in self.phases[0] if not any(y.persistent for y in op.outputs)] + graph.ops

    def _emit_backward_phase(self) -> None:
        tape, gradients = self.tape, self._buffers.gradients
        seeds: dict[Tensor, GradientTerm] = {
            node.output: partial(self._mask_term, self.scales[self.criterion_names.index(node.name)])
            for node in self.topology.losses
        }
        variables = [parameter.data for parameter in self._trained] + [self._inputs[name] for name in gradients]
        backward_pass = self.emit_backward(seeds, variables)
        _accumulate_gradients(tape, backward_pass, self._trained)
        for name, buffer in gradients.items():
            tape.label = f"{name} backward"
            if gradient := backward_pass.get_gradient(self._inputs[name]):
                *leading, position = indices = axes(gradient.shape)
                tape.store(indices, (buffer[*leading, self._chunk_start + position], gradient[indices]))
        self.phases = self.finish_phases(self.phases[0], backward_pass)
