"""Takes sums through the epilogue and stores them, in either layout of the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warptune_compiler.intrinsics.cpu import prefetch_l2
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, broadcast, cast, const, maximum, minimum
from warptune_compiler.ir.memory import Index, Tensor
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.parts.cpu.blocking import Tile
from warptune_compiler.parts.cpu.microkernel import Accumulators, Microkernel
from warptune_compiler.parts.cpu.packing import Place, each_run
from warptune_compiler.parts.cpu.vectors import CACHE_LINE, ROUNDER, Vectors
from warptune_compiler.parts.epilogue import (
    ColumnInput,
    ElementInput,
    Input,
    evaluate,
    is_short,
    nodes,
)
from warptune_compiler.parts.product import Result

_PLANE_LOOKAHEAD = 2 * CACHE_LINE


@dataclass(frozen=True)
class Output:
    """One matrix of a result. `sums` has those of one column, as `Gating.by_column` gives them."""

    b: Builder
    simd: Vectors
    result: Result
    batch: Index = 0

    def write(self, sums: Sequence[Expr], row: Expr, column: Expr, left: Expr | None) -> None:
        """A vector of elements that lie side by side, of which only `left` may exist."""

        def read(input: Input) -> Expr:
            if self.result.runs_along_pixels and isinstance(input, ColumnInput):
                return broadcast(self._element(input, row, column), self.simd.lanes)
            return self.simd.load(self.result.input_at(input, self.batch, row, column), left)

        value = self._finish(sums, read)
        self.simd.store(self.b, self.result.at(self.batch, row, column), value, left)

    def write_element(self, sums: Sequence[Expr], row: Expr, column: Expr) -> None:
        value = self._finish(sums, lambda input: self._element(input, row, column))
        self.b.store(self.result.at(self.batch, row, column), cast(value, self.result.type))

    def write_tile(self, acc: Accumulators, tile: Tile) -> None:
        """A finished tile, of a result whose columns lie side by side."""
        result, kernel = self.result, tile.kernel
        is_direct = const(is_short(result.epilogue))
        if not tile.has_all_rows:
            is_direct &= tile.row + kernel.rows <= result.rows
        if not tile.has_all_columns:
            is_direct &= tile.column + (kernel.columns - self.simd.lanes) < result.columns
        for holds in self.b.either(is_direct):
            (self._write_from_registers if holds else self._write_spilled)(acc, tile)

    def write_vectors(self, sums: Tensor, kernel: Microkernel, row: Expr, column: Expr) -> None:
        """A tile whose sums are an array of [row, vector]."""
        self._write_rows(lambda i, j: sums.at(i, j // self.simd.lanes), kernel, row, column)

    def write_planes(self, sums: Place, row: Expr, column: Expr, rows: Expr, columns: Expr) -> None:
        """A rectangle of an `nchw` result, from sums in whole vectors of columns."""
        b, simd, lanes = self.b, self.simd, self.simd.lanes
        pixels = self.result.tensor.shape[2].high
        planes = b.local("planes", simd.type, [lanes])
        for image, low, high in each_run(b, row, rows, pixels):
            for j in b.loop("j", columns, step=lanes):
                for pixel in b.loop("pixel", high, low, lanes):
                    first = b.let("first", image * pixels + pixel)
                    places = (sums(minimum(first - row + i, rows - 1), j) for i in range(lanes))
                    lines = [b.let("line", simd.load(place)) for place in places]
                    for i, line in enumerate(simd.transpose(b, lines)):
                        b.store(planes.at(i), line)
                    for n in b.loop("i", minimum(columns - j, lanes)):
                        self.prefetch(first, column + j + n, lanes, _PLANE_LOOKAHEAD)
                        self.write([planes[n]], first, column + j + n, high - pixel)

    def prefetch(self, row: Expr, column: Expr, count: int, ahead: int = 0) -> None:
        """Starts to fetch `count` elements and their residual, from `ahead` bytes on."""
        result = self.result
        places = [result.at(self.batch, row, column)]
        for node in nodes(result.epilogue):
            if isinstance(node, ElementInput):
                places.append(result.input_at(node, self.batch, row, column))
        for place in places:
            for line in range(ahead, ahead + count * result.type.bytes, CACHE_LINE):
                self.b.do(prefetch_l2(place, line))

    def _write_from_registers(self, acc: Accumulators, tile: Tile) -> None:
        """Only the last vector of a row may be cut short."""
        kernel, simd = tile.kernel, self.simd
        for i in range(kernel.rows):
            vectors = kernel.gating.by_column([acc[i, j][()] for j in range(kernel.vectors)])
            for j, sums in enumerate(vectors):
                column = tile.column + j * simd.lanes
                is_full = tile.has_all_columns or j < len(vectors) - 1
                left = None if is_full else simd.left(self.result.columns, column)
                self.write(sums, tile.row + i, column, left)

    def _write_spilled(self, acc: Accumulators, tile: Tile) -> None:
        """For a tile at an edge, or an epilogue too long to repeat for each register."""
        spilled = self.b.local("spilled", F32, [tile.kernel.rows, tile.kernel.width])
        for (i, j), total in acc.items():
            self.b.store(spilled.at(i, j * self.simd.lanes), total[()])
        self._write_rows(spilled.at, tile.kernel, tile.row, tile.column)

    def _write_rows(self, sums: Place, kernel: Microkernel, row: Expr, column: Expr) -> None:
        """A tile whose sums are in memory, less what lies outside the result."""
        b, simd, result = self.b, self.simd, self.result
        starts = result.gating.starts(kernel.columns)
        columns = minimum(result.columns - column, kernel.columns)
        for i in b.loop("i", minimum(result.rows - row, kernel.rows)):
            for j in b.loop("j", columns, step=simd.lanes):
                values = [simd.load(sums(i, j + start)) for start in starts]
                self.write(values, row + i, column + j, simd.left(result.columns, column + j))

    def _element(self, input: Input, row: Expr, column: Expr) -> Expr:
        return cast(self.result.input_at(input, self.batch, row, column).load(), F32)

    def _finish(self, sums: Sequence[Expr], read: Callable[[Input], Expr]) -> Expr:
        runs, epilogue = [[each] for each in sums], self.result.epilogue
        (value,) = evaluate(self.b, epilogue, runs, lambda input: [read(input)], _logistic)
        return value


def _logistic(b: Builder, x: Expr, power: Expr) -> Expr:
    return x / (_exp2(b, power) + 1.0)


def _exp2(b: Builder, x: Expr) -> Expr:
    """Taylor's series around the nearest integer: within 2e-7.

    It overflows to infinity, so that even the largest float divided by it gives zero.
    """
    x = b.let("power", minimum(maximum(x, -126.0), 128.0))
    rounded = b.let("rounded", x + ROUNDER)
    fraction = b.let("fraction", x - (rounded - ROUNDER))
    terms = [math.log(2) ** degree / math.factorial(degree) for degree in range(7)]
    series = fraction * terms.pop() + terms.pop()
    while terms:
        series = series * fraction + terms.pop()
    return series * bitcast((bitcast(rounded, U32.x(x.type.lanes)) + 127) << 23, x.type)
