"""The passes of a causal net that share a cache of keys, values and recurrent states."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import POSITIONS_NAME, Array
from leafsolve.layers.tape import Tape
from leafsolve.net.net import Net
from leafsolve.ops import DType, Tensor, runtime_scalar, to_expr
from leafsolve.ops.backend import Program

MAX_CHUNK_LENGTH = 128
MAX_CHUNK_LOGITS = 2**21  # of one attention head, which limits the memory of a chunk pass
MIN_CHUNKED_TOKENS = 8  # fewer are read one at a time, which is faster than a padded chunk


class _Pass(NamedTuple):
    program: Program
    tokens: Tensor


class CachedPasses:
    """Runs `net` on consecutive tokens, with a cache of `capacity` positions.

    A chunk pass only fills the cache, so the ops that lead only to its logits are dead code. A step pass reads one
    token, and stores its logits. Each is compiled on first use.
    """

    def __init__(self, net: Net, capacity: int, is_positional: bool) -> None:
        self.net = net
        self.capacity = capacity
        self.is_positional = is_positional  # if not, positions beyond `capacity` are valid too
        max_length = min(MAX_CHUNK_LENGTH, math.ceil(MAX_CHUNK_LOGITS / capacity))
        self.chunk_length = capacity // math.ceil(capacity / max_length)
        self._caches: dict[str, Tensor] = {}
        self._logits = Tensor.row_major((net.graph.output_shape[1],), persistent=True)

    @cached_property
    def _step_pass(self) -> _Pass:
        return self._compile_pass(1)

    @cached_property
    def _chunk_pass(self) -> _Pass:
        return self._compile_pass(self.chunk_length)

    def _compile_pass(self, length: int) -> _Pass:
        graph = self.net.graph
        tape = Tape(training=False, context_length=self.capacity, caches=self._caches)
        tokens = Tensor.row_major((1, length), dtype=DType.INT32, persistent=True)
        if length > 1:
            tape.position_mask = tape.map(tokens.shape, lambda _, t: to_expr(t) <= runtime_scalar("last_index"))
        inputs = {
            name: tape.map(tokens.shape, tokens.at, dtype=DType.INT32, row_axis=0)  # labels reach only dead code
            for name in graph.input_shapes
            if name != POSITIONS_NAME
        }
        output = graph.emit_pass(tape, inputs, is_truncated=True).output.tensor
        if length == 1:
            tape.fill(self._logits, lambda token: output[0, token, 0])
        (program,) = self.net.backend.compile(tape.take_ops())
        return _Pass(program, tokens)

    def compute_logits(self, tokens: Sequence[int], position: int) -> Array:
        """Add `tokens` to the `position` tokens in the cache, and return the logits of the next token."""
        start = 0
        while start < len(tokens):
            count = min(len(tokens) - 1 - start, self.chunk_length)
            fits_in_cache = position + start + self.chunk_length <= self.capacity or not self.is_positional
            is_chunk = count >= MIN_CHUNKED_TOKENS and fits_in_cache
            chunk = tokens[start : start + (count if is_chunk else 1)]
            self._run_pass(self._chunk_pass if is_chunk else self._step_pass, chunk, position + start)
            start += len(chunk)
        return self.net.backend.read(self._logits)

    def _run_pass(self, compiled: _Pass, tokens: Sequence[int], position: int) -> None:
        padded = np.zeros(compiled.tokens.shape, np.int32)
        padded[0, : len(tokens)] = tokens
        self.net.backend.write(compiled.tokens, padded, copy=False)
        compiled.program(seed=0, draw=0, position=min(position, self.capacity), last_index=len(tokens) - 1)
