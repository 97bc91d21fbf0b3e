"""Copies pieces of operands into float32 buffers that the micro-kernel reads in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, const, maximum, minimum
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32
from warptune_compiler.templates.cpu.vectors import Vectors
from warptune_compiler.templates.product import Patches

Place = Callable[[Expr, Expr], Ref]
"""From a row and a column to an element."""


def copy_block(
    b: Builder, simd: Vectors, to: Place, source: Place, rows: Expr, columns: Expr
) -> None:
    """Both are contiguous along columns. `to` is filled up to a whole vector."""
    for row in b.loop("row", rows):
        for column in b.loop("column", columns, step=simd.lanes):
            b.store(to(row, column), simd.load(source(row, column), simd.left(columns, column)))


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
                b.store(to(row + i, column), line)


def cut_into_runs(
    b: Builder, start: Expr, depth: Expr, length: int
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loops over the runs of `length` that a stretch of k meets: the run, and its part of it."""
    end, whole = start + depth, start.is_multiple_of(length) and depth.is_multiple_of(length)
    for run in b.loop("run", (end - 1) // length + 1, start // length):
        low = const(0) if whole else b.let("low", maximum(start - run * length, 0))
        high = const(length) if whole else b.let("high", minimum(end - run * length, length))
        yield run, low, high


def gather_patch(
    b: Builder, simd: Vectors, to: Ref, patches: Patches, row: Expr, start: Expr, depth: Expr
) -> None:
    """One row of an image's patches, from k = `start` on. It may write a vector past the end."""
    channels = patches.conv.in_channels
    for tap, low, high in cut_into_runs(b, start, depth, channels):
        ref, inside = patches.tap(row, tap, const(0))
        first = to.shifted(tap * channels - start)
        for holds in b.either(inside):
            for c in b.loop("c", high, low, simd.lanes if channels >= simd.lanes else 1):
                if channels < simd.lanes:
                    b.store(first.shifted(c), cast(ref.shifted(c).load(), F32) if holds else 0.0)
                else:
                    value = simd.load(ref.shifted(c), simd.left(high, c))
                    b.store(first.shifted(c), value if holds else simd.zero)
