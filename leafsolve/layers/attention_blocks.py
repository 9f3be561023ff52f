"""Chooses the blocks of queries and keys that attention visits."""

import math
from typing import NamedTuple

from leafsolve.layers.tape import Tape
from leafsolve.ops import Index, Shape
from leafsolve.ops.graph import IterationSpace
from leafsolve.ops.index import LoopCounter

MAX_SINGLE_BLOCK_LENGTH = 128
TARGET_BLOCK_COUNT = 8  # more blocks skip more of a causal mask, but need more launches
MIN_BLOCK_SIZE = 64
MAX_BLOCK_SIZE = 256
BLOCK_ALIGNMENT = 16


class BlockPlan(NamedTuple):
    """A loop over pairs of blocks, and the indices at which those of an iteration start."""

    iteration_space: IterationSpace
    shape: Shape  # the numbers of queries and of keys in a block
    first_query: Index
    first_key: Index


def choose_block_size(length: int) -> int:
    """Return the number of positions in a block, for a sequence of `length` positions."""
    if length <= MAX_SINGLE_BLOCK_LENGTH:
        return length
    target_size = min(max(length / TARGET_BLOCK_COUNT, MIN_BLOCK_SIZE), MAX_BLOCK_SIZE)
    block_count = math.ceil(length / target_size)
    return math.ceil(length / block_count / BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT


def plan_blocks(tape: Tape, query_count: int, key_count: int, causal: bool, window: int | None) -> BlockPlan:
    """Return the pairs of blocks that a `causal` mask and a `window` do not exclude."""
    length = max(query_count, key_count)
    size = length if tape.is_exporting else choose_block_size(length)
    counts = [math.ceil(query_count / size), math.ceil(key_count / size)]
    starts_at_diagonal = causal and counts[0] == counts[1] and bool(window or tape.positions)
    if starts_at_diagonal and window:
        counts[1] = min(counts[1], math.ceil((window - 1) / size) + 1)
    packed_block_size = size if starts_at_diagonal and tape.positions else 0
    space = IterationSpace(counts, triangular=causal, packed_block_size=packed_block_size)

    outer, inner = (
        Index.of(LoopCounter(level, count) if count > 1 else 0) * size for level, count in enumerate(counts)
    )
    shape = min(query_count, size), min(key_count, size)
    return BlockPlan(space, shape, outer, outer - inner if starts_at_diagonal else inner)
