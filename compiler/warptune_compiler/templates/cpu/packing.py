"""Copies pieces of operands into buffers that the micro-kernel reads in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from warptune.internal.integers import cdiv
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, const, maximum, minimum, select
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.parts.product import Patches
from warptune_compiler.templates.cpu.vectors import CACHE_LINE, Vectors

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


def matrix_from(first: Ref, pitch: int) -> Place:
    """The row-major matrix that starts there."""
    return lambda row, column: first.shifted(row * pitch + column)


def odd_lines(elements: int) -> int:
    """A pitch of an odd number of cache lines, which keeps rows out of each other's sets."""
    return (cdiv(elements, 16) | 1) * 16


def extent(b: Builder, name: str, total: Expr, start: Expr, step: int) -> Expr:
    """The size of the piece at `start`, where `total` is cut into pieces of `step`."""
    return const(step) if total.is_multiple_of(step) else b.let(name, minimum(total - start, step))


def copy_block(
    b: Builder, simd: Vectors, to: Place, source: Place, rows: Expr, columns: Expr
) -> None:
    """Both are contiguous along columns. `to` is filled up to a whole vector."""
    for row in b.loop("row", rows):
        for column in b.loop("column", columns, step=simd.lanes):
            simd.store(
                b, to(row, column), simd.load(source(row, column), simd.left(columns, column))
            )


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


def cut_into_runs(
    b: Builder, start: Expr, depth: Expr, length: int
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loops over the runs of `length` that a stretch of k meets: the run, and its part of it."""
    end, whole = start + depth, start.is_multiple_of(length) and depth.is_multiple_of(length)
    for run in b.loop("run", (end - 1) // length + 1, start // length):
        low = const(0) if whole else b.let("low", maximum(start - run * length, 0))
        high = const(length) if whole else b.let("high", minimum(end - run * length, length))
        yield run, low, high


def gathered_length(patches: Patches, lanes: int) -> int:
    """What is copied at once: a tap, or a line of taps that are short and lie side by side."""
    is_line = patches.taps_touch and patches.channels < lanes
    return patches.channels * (patches.conv.kernel[1] if is_line else 1)


def gather_patch(
    b: Builder, simd: Vectors, to: Ref, patches: Patches, at: tuple[Expr, Expr, Expr], depth: Expr
) -> None:
    """`depth` elements of a patch, `at` a group, row and k. It may write a vector past the end."""
    (group, row, start), length = at, gathered_length(patches, simd.lanes)
    taps = length // patches.channels
    if taps == 1:
        _gather_taps(b, simd, to, patches, at, depth)
        return
    for line, low, high in cut_into_runs(b, start, depth, length):
        (ref, starts_inside), (_, ends_inside) = (
            patches.tap(row, line * taps + tap, const(0)) for tap in (0, taps - 1)
        )
        first = to.shifted(line * length - start)
        for holds in b.either(starts_inside & ends_inside):
            if not holds:
                corner = group, row, line * length + low
                _gather_taps(b, simd, first.shifted(low), patches, corner, high - low)
                continue
            for i in b.loop("i", high, low, simd.lanes):
                simd.store(b, first.shifted(i), simd.load(ref.shifted(i), simd.left(high, i)))


def _gather_taps(
    b: Builder, simd: Vectors, to: Ref, patches: Patches, at: tuple[Expr, Expr, Expr], depth: Expr
) -> None:
    (group, row, start), channels = at, patches.channels
    for tap, low, high in cut_into_runs(b, start, depth, channels):
        ref, inside = patches.tap(row, tap, group * channels)
        first = to.shifted(tap * channels - start)
        for holds in b.either(inside):
            for c in b.loop("c", high, low, simd.lanes if channels >= simd.lanes else 1):
                if channels < simd.lanes:
                    value = ref.shifted(c).load() if holds else const(0.0, F32)
                    b.store(first.shifted(c), cast(value, to.type))
                else:
                    value = simd.load(ref.shifted(c), simd.left(high, c))
                    simd.store(b, first.shifted(c), value if holds else simd.zero)
