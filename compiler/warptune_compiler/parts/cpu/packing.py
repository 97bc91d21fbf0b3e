"""Copies blocks of operands into buffers that the micro-kernel reads in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from warptune.internal.integers import cdiv
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, const, maximum, minimum, select
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.ir.types import U32
from warptune_compiler.parts.cpu.vectors import CACHE_LINE, Vectors

Place = Callable[[Expr, Expr], Ref]
"""From a row and a column to an element."""


@dataclass(frozen=True)
class Runs:
    """Memory: from each of `firsts`, `count` runs of `length` elements, which are `pitch` apart."""

    firsts: Sequence[Ref]
    length: int
    count: int = 1
    pitch: Index = 0

    @property
    def lines(self) -> int:
        return len(self.firsts) * self.count * self._lines_a_run

    def line(self, index: Expr) -> Ref:
        """One of its cache lines."""
        first, run = self.firsts[0], index // self._lines_a_run
        offset = index * (CACHE_LINE // first.type.bytes)
        if self.lines == self._lines_a_run:
            return first.shifted(offset)
        for i, other in enumerate(self.firsts[1:], 1):
            first = Ref(
                first.type, first.buffer, select(run < i * self.count, first.index, other.index)
            )
        within = index % self._lines_a_run * (CACHE_LINE // first.type.bytes)
        return first.shifted(run % self.count * self.pitch + within)

    @property
    def _lines_a_run(self) -> int:
        return cdiv(self.length * self.firsts[0].type.bytes, CACHE_LINE)


def odd_lines(elements: int) -> int:
    """A pitch of an odd number of cache lines, which keeps rows out of each other's sets."""
    return (cdiv(elements, 16) | 1) * 16


def extent(b: Builder, name: str, total: Expr, start: Expr, step: int) -> Expr:
    """The size of the block at `start`, where `total` is split into blocks of `step`."""
    return const(step) if total.is_multiple_of(step) else b.let(name, minimum(total - start, step))


def copy_block(
    b: Builder, simd: Vectors, to: Place, source: Place, rows: Expr, columns: Expr
) -> None:
    """Both are contiguous along columns. `to` is filled up to a whole vector."""
    for row in b.loop("row", rows):
        for column in b.loop("column", columns, step=simd.lanes):
            value = simd.load(source(row, column), simd.left(columns, column))
            simd.store(b, to(row, column), value)


def interleave_block(
    b: Builder, simd: Vectors, to: Place, source: Place, pitch: Expr, shape: tuple[Expr, Expr]
) -> None:
    """Like `copy_block`, but a lane gets two bfloat16: the source's, and the one `pitch` on."""
    (rows, columns), words = shape, U32.x(simd.lanes)
    for row in b.loop("row", rows):
        for column in b.loop("column", columns, step=simd.lanes):
            first, left = source(row, column), simd.left(columns, column)
            low, high = (
                bitcast(simd.load(at, left), words) for at in (first, first.shifted(pitch))
            )
            b.store(to(row, column), (low >> 16) | high)


def transpose_block(
    b: Builder, simd: Vectors, to: Place, source: Place, rows: Expr, columns: Expr
) -> None:
    """`source` is contiguous along rows. `to` is filled up to whole vectors on both sides."""
    whole = columns.is_multiple_of(simd.lanes)
    for column in b.loop("column", columns, step=simd.lanes):
        for row in b.loop("row", rows, step=simd.lanes):
            at = [
                column + i if whole else minimum(column + i, columns - 1) for i in range(simd.lanes)
            ]
            lines = [b.let("line", simd.load(source(row, c), simd.left(rows, row))) for c in at]
            for i, line in enumerate(simd.transpose(b, lines)):
                simd.store(b, to(row + i, column), line)


def each_run(
    b: Builder, start: Expr, depth: Expr, length: int
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loops over the runs of `length` that a stretch of k meets: the run, and its part of it."""
    end, whole = start + depth, start.is_multiple_of(length) and depth.is_multiple_of(length)
    for run in b.loop("run", (end - 1) // length + 1, start // length):
        low = const(0) if whole else b.let("low", maximum(start - run * length, 0))
        high = const(length) if whole else b.let("high", minimum(end - run * length, length))
        yield run, low, high
