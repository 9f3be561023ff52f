"""Runs a net on packed token sequences: its gradients for training, and its losses and metrics for evaluation."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from leafsolve.base.arrays import POSITIONS_NAME, Array
from leafsolve.base.ranks import ProcessGroup
from leafsolve.layers import PositionEmbedding
from leafsolve.net.graph import NetGraph
from leafsolve.net.inference import summarize_criteria
from leafsolve.net.packed_trace import CROSS_ENTROPY_NAME, BodyTrace, HeadTrace, RowBuffers
from leafsolve.net.packing import (
    ROW_ALIGNMENT,
    PackedSequences,
    Row,
    TokenSequence,
    build_rows,
    choose_row_lengths,
    pack_sequences,
)
from leafsolve.ops import Backend, Op, Program, eliminate_dead_code

CPU_ROW_LENGTH = 256
GPU_ROW_LENGTH = 1024
EVALUATION_GROUP_SIZE = 256  # the sequences that are packed together; the time of packing is quadratic in it
CHUNK_LOGITS_PER_TOKEN = 2**15  # a chunk has up to this many logits for each token of the device's preferred row
MIN_CHUNK_SIZE = 2 * ROW_ALIGNMENT  # a smaller chunk would spend its time on reading the projection's weight
MAX_LOG_PERPLEXITY = 700  # so that the perplexity is finite


class PassInterrupted(Exception):
    """The passes were abandoned on all ranks, since one of them was requested to stop."""


def _get_preferred_row_length(backend: Backend) -> int:
    """A device with memory of its own needs long rows to be occupied. On a CPU they would only cost memory."""
    return GPU_ROW_LENGTH if backend.max_dataset_bytes else CPU_ROW_LENGTH


def select_row_lengths(graph: NetGraph, backend: Backend, token_counts: Array, group_size: int) -> tuple[int, ...]:
    """Return the result of `choose_row_lengths` for `backend`, within the length of any learned position table."""
    tables = [node.parameters["weight"] for node in graph.nodes.values() if isinstance(node.layer, PositionEmbedding)]
    lengths = choose_row_lengths(token_counts, group_size, _get_preferred_row_length(backend))
    return tuple(min([length, *(table.shape[0] for table in tables)]) for length in lengths)


def _choose_chunk_size(graph: NetGraph, backend: Backend, row_length: int) -> int:
    class_count = math.prod(graph.output_shape[1:-1])
    affordable_size = max(CHUNK_LOGITS_PER_TOKEN * _get_preferred_row_length(backend) // class_count, MIN_CHUNK_SIZE)
    return min(1 << affordable_size.bit_length() - 1, row_length)


class PackedPasses:
    """The programs of `graph` for rows of `row_lengths`. Each is compiled on first use.

    Args:
        graph: The net, with allocated parameters.
        backend: Its device.
        row_lengths: In increasing order.
        ranks: The processes that share the sequences, all of which must make the same calls.
        training: Whether the layers run in training mode, and gradients can be computed.
        seed: The seed of random layers.

    Attributes:
        has_training_behavior: Whether the forward programs may compute something else than an evaluation pass.
    """

    def __init__(
        self, graph: NetGraph, backend: Backend, row_lengths: Sequence[int], ranks: ProcessGroup,
        training: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        self.row_lengths = row_lengths
        self.is_stop_requested: Callable[[], bool] = lambda: False  # polled before each row
        self._graph = graph
        self._backend = backend
        self._ranks = ranks
        self._seed = seed
        self.chunk_size = _choose_chunk_size(graph, backend, row_lengths[0])
        self._buffers = RowBuffers(math.ceil(row_lengths[-1] / self.chunk_size) * self.chunk_size)
        self._training = training
        body = self.trace_body(row_lengths[0])
        self.head = HeadTrace(graph, self._buffers, body, self.chunk_size)
        self.has_training_behavior = bool(body.tape.noise_shapes or self.head.tape.noise_shapes or graph.plugin_layers)
        self._pending_phases = {row_lengths[0]: body.phases}  # dropped once compiled, since ops take much memory
        self._compile_phases = backend.create_sharing_compiler()  # rows run one after another
        self._body_programs: dict[int, list[Program]] = {}

    def trace_body(self, length: int) -> BodyTrace:
        return BodyTrace(self._graph, self._buffers, length, self._training)

    def _compile_body(self, length: int) -> list[Program]:
        if length not in self._body_programs:
            phases = self._pending_phases.pop(length, None) or self.trace_body(length).phases
            self._body_programs[length] = self._compile_phases(*phases)
        return self._body_programs[length]

    @cached_property
    def _head_programs(self) -> list[Program]:
        return self._backend.compile(*self.head.phases)

    @cached_property
    def _counting_ops(self) -> list[Op]:
        return eliminate_dead_code([self.head.build_counting_ops()])[0]

    @cached_property
    def _counting_programs(self) -> list[Program]:
        return self._backend.compile(self._counting_ops)

    def compile_programs(self) -> None:
        """Compile all that training needs, so that a lack of memory is an error before the run starts."""
        for length in reversed(self.row_lengths):
            self._compile_body(length)
        _ = self._head_programs, self._counting_programs

    def _build_rows(self, packs: Sequence[PackedSequences], first_number: int) -> Iterable[Row]:
        return build_rows(packs, self._buffers.size, first_number, self._ranks.rank, self._ranks.size)

    def _run_row(self, row: Row, head_programs: Sequence[Program], body_phase_count: int) -> Array:
        """Run `head_programs` on each chunk, after the body's first phase and before its second. Returns the sums."""
        backend = self._backend
        scalars = {"seed": self._seed, "draw": row.number, "positions": row.arrays[POSITIONS_NAME][None, : row.length]}
        for name, array in row.arrays.items():
            backend.write(self._buffers.arrays[name], array[None], copy=False)
        body_programs = self._compile_body(row.length)[:body_phase_count]
        for program in body_programs[:1]:
            program(**scalars)
        reads = []
        for start in row.list_chunk_starts(self.chunk_size):
            for program in head_programs:
                program(seed=self._seed, draw=row.number * self._buffers.size + start, chunk_start=start)
            reads.append(backend.read_async(self.head.sums))
        for program in body_programs[1:]:
            program(**scalars)
        return sum((read() for read in reads), np.zeros(self.head.sums.shape))

    def _run_rows(self, rows: Iterable[Row], head_programs: Sequence[Program], body_phase_count: int) -> Array:
        """Return the total and the count of each criterion, over `rows` of all ranks."""
        sums, is_stopped = np.zeros(self.head.sums.shape), False
        for row in rows:
            if is_stopped := self.is_stop_requested():
                break
            sums += self._run_row(row, head_programs, body_phase_count)
        if self._ranks.all_reduce_max(is_stopped)[0]:
            raise PassInterrupted
        return self._ranks.all_reduce_sum(sums)

    def _replace_sample_counts(self, counts: Array, sequence_count: int) -> Array:
        """Return `counts`, with `sequence_count` for each loss that has `reduction: per_sample`."""
        names = [node.name for node in self._graph.losses if getattr(node.layer, "reduction", "") == "per_sample"]
        return np.where(np.isin(self.head.criterion_names, names), sequence_count, counts)

    def add_gradients(self, packs: Sequence[PackedSequences], first_number: int) -> float:
        """Add this rank's part of the gradient of the objective over all of `packs`, and return that objective.

        The rows are numbered from `first_number`.
        """
        rows = list(self._build_rows(packs, first_number))
        activations = {x for name, x in self._buffers.values.items() if name not in self._buffers.arrays}
        needs_body = any(not activations.isdisjoint(op.inputs) for op in self._counting_ops)
        counts = self._run_rows(rows, self._counting_programs, body_phase_count=int(needs_body))[:, 1]
        counts = self._replace_sample_counts(counts, sum(len(pack.sequences) for pack in packs))
        loss_weights = np.array([self._graph.criterion_weights.get(name) or 0 for name in self.head.criterion_names])
        scales = loss_weights / np.maximum(counts, 1e-30)
        self._backend.write(self.head.scales, scales)
        totals = self._run_rows(rows, self._head_programs, body_phase_count=2)[:, 0]
        return float(scales[scales > 0] @ totals[scales > 0])

    def evaluate(self, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        """Return what `Inference.evaluate` does, with the perplexity if the first loss is a cross-entropy."""
        sums, sequence_count = np.zeros(self.head.sums.shape), len(sequences)
        for start in range(0, sequence_count, EVALUATION_GROUP_SIZE):
            packs = pack_sequences(sequences[start : start + EVALUATION_GROUP_SIZE], self.row_lengths)
            rows = self._build_rows(packs, start)
            sums += self._run_rows(rows, self._head_programs[:1], body_phase_count=1)
        perplexity = {}
        if CROSS_ENTROPY_NAME in self.head.criterion_names:
            total, count = sums[-1]
            perplexity["perplexity"] = math.exp(min(total / max(count, 1), MAX_LOG_PERPLEXITY))
        sums[:, 1] = self._replace_sample_counts(sums[:, 1], sequence_count)
        return summarize_criteria(self._graph.criterion_weights, sums) | perplexity | {"samples": sequence_count}
