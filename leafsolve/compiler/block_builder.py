"""Builds the nested blocks, loops and variables of an OpenCL C function."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count

from leafsolve.compiler.syntax import (
    get_vector_type,
)
from leafsolve.ops import Expr
from leafsolve.ops.index import Axis

LoopRange = tuple[str | int, str | int]  # start and stop


@dataclass
class Scope:
    """A C block: the axes that it binds, and the values already computed in it."""

    names: Mapping[Axis, str]
    vector: Axis | None = None  # the axis that is vectorized in this block
    lanes: int = 1
    checked_bounds: Collection[Hashable] = ()  # the keys of the bounds that hold in this block
    blocks_hoisting: bool = False  # whether values must stay inside this block
    lines: list[str] = field(default_factory=list)
    values: dict[Expr, str] = field(default_factory=dict)


class BlockBuilder:
    """Collects lines of C in a stack of scopes.

    Args:
        names: The variables of the axes that the outermost scope binds.
        vector: The axis to vectorize, if any.
        width: The lanes of a full vector.
    """

    def __init__(self, names: Mapping[Axis, str], vector: Axis | None, width: int) -> None:
        self.vector = vector
        self.width = width
        self.scopes = [Scope(names)]
        self.unroll_loops = False
        self._name_counter = count()

    def create_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._name_counter)}"

    def add_line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def declare(self, c_type: str, value: str) -> str:
        """Declare a variable that is initialized to `value`, and return its name."""
        name = self.create_name("i" if c_type == "idx" else "v")
        self.add_line(f"{c_type} {name} = {value};")
        return name

    @contextmanager
    def block(self, header: str, scope: Scope | None = None) -> Iterator[None]:
        """Enclose the lines emitted in this context in braces, after `header`."""
        self.scopes.append(scope or Scope({}))
        yield
        body = self.scopes.pop().lines
        self.scopes[-1].lines += [f"{header} {{".lstrip(), *(f"  {line}" for line in body), "}"]

    @contextmanager
    def loop(
        self, axis: Axis | None, start: str | int, stop: str | int, step: int = 1, unroll: bool | int = False
    ) -> Iterator[str]:
        """Open a loop that binds `axis`, and yield its counter. `unroll` is an unroll factor, or True for all."""
        counter = self.create_name("i")
        header = f"for (idx {counter} = {start}; {counter} < {stop}; {counter} += {step})"
        if unroll or self.unroll_loops:
            pragma = "unroll" if isinstance(unroll, bool) else f"unroll {unroll}"
            header = f'_Pragma("{pragma}") {header}'
        with self.block(header, Scope({axis: counter} if axis else {})):
            yield counter

    def declare_part_range(self, part: str, total: int, part_count: int) -> tuple[str, str]:
        """Return the start and stop of `part`, when range(`total`) is split into `part_count` parts."""
        start, stop = (self.declare("idx", f"({part} + {offset}) * {total} / {part_count}") for offset in (0, 1))
        return start, stop

    def loop_over_part(self, part: str, total: int, part_count: int) -> AbstractContextManager[str]:
        """Open a loop over the range `part`, when range(`total`) is split into `part_count` ranges."""
        part = part if part_count > 1 else "0"
        return self.loop(None, *self.declare_part_range(part, total, part_count))

    def emit_loop_nest(self, ranges: Mapping[Axis, LoopRange], emit_body: Callable[[], None]) -> None:
        """Emit a loop for each of `ranges` around `emit_body`, with the vectorized axis innermost."""
        with ExitStack() as nest:
            for axis, (start, stop) in ranges.items():
                if axis is not self.vector:
                    nest.enter_context(self.loop(axis, start, stop))
            if self.vector is not None and self.vector in ranges:
                self._emit_vector_loop(self.vector, *ranges[self.vector], emit_body)
            else:
                emit_body()

    def _emit_vector_loop(self, axis: Axis, start: str | int, stop: str | int, emit_body: Callable[[], None]) -> None:
        """Emit a loop over the full vectors of `axis`, and a block for the remaining lanes."""
        tail_lanes = axis.size % self.width
        tail_start = axis.size - tail_lanes
        if tail_start:
            with self.loop(axis, start, f"MIN({stop}, {tail_start})" if tail_lanes else stop, self.width):
                self.scopes[-1].vector = axis
                self.scopes[-1].lanes = self.width
                emit_body()
        if tail_lanes:
            with self.block(f"if ({stop} > {tail_start})", Scope({axis: str(tail_start)}, axis, tail_lanes)):
                emit_body()

    def unravel_index(self, flat_index: str, shape: Sequence[int]) -> list[str]:
        """Return the coordinates of `flat_index` in a row-major array of `shape`."""
        return [
            self.declare("idx", f"(uidx){flat_index} / {math.prod(shape[i + 1 :])} % {size}") if size > 1 else "0"
            for i, size in enumerate(shape)
        ]

    def transpose_vectors(self, rows: Sequence[str]) -> Sequence[str]:
        """Return the columns of a square matrix, by deinterleaving even and odd lanes log2(width) times."""
        vector_type = get_vector_type(len(rows))
        rows = [self.declare(vector_type, row) for row in rows]
        for _ in range(len(rows).bit_length() - 1):
            pairs = list(zip(rows[::2], rows[1::2], strict=True))
            shuffles = (f"({vector_type})({a}.{parity}, {b}.{parity})" for parity in ("even", "odd") for a, b in pairs)
            rows = [self.declare(vector_type, shuffle) for shuffle in shuffles]
        return rows

    def get_lane_count(self, axes: frozenset[Axis]) -> int:
        """Return the lanes of a value that depends on `axes`."""
        return next((scope.lanes for scope in reversed(self.scopes) if scope.vector in axes), 1)
