"""A product's activations as integers, laid out for an integer instruction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.intrinsics.cpu import low_bytes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import (
    Expr,
    bitcast,
    broadcast,
    cast,
    ceil_div,
    const,
    maximum,
    minimum,
)
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32, I32, U8, U32
from warptune_compiler.parts.cpu.instructions import IntegerInstruction
from warptune_compiler.parts.cpu.packing import extent
from warptune_compiler.parts.cpu.rounding import Activations
from warptune_compiler.parts.cpu.vectors import CACHE_LINE, ROUNDER, Vectors, WordVectors
from warptune_compiler.parts.cpu.weights import Strips

ROWS_TO_SHARE = 8  # from which threads share the rounding


class Segment(NamedTuple):
    """A part of a group that is short enough for its sums to be exact."""

    group: Expr
    number: Expr  # among those of a row
    start: Expr  # in the group
    length: Expr


class Outlier(NamedTuple):
    row: int  # in the tile
    offset: Expr  # of its words in a strip of weights
    codes: Expr


class IntegerActivations:
    """Making one writes the launch that rounds `a`. The last row is repeated to fill a tile.

    `vpmaddubsw` saturates if two neighbours add up to more than 128. For that instruction, the
    second of such a pair is an outlier: it becomes zero, and goes into its row's list instead.
    """

    def __init__(
        self, b: Builder, simd: Vectors, weights: Strips, instruction: IntegerInstruction, rows: int
    ) -> None:
        self._b, self._simd, self._weights, self._instruction = b, simd, weights, instruction
        self._source, self._tile_rows = Activations(b, simd, weights.source), rows
        self._m, self._size = weights.source.arguments["a"].shape[1], weights.group_size
        self._longest = min(instruction.longest_sum, self._size)
        tiles, segments = ceil_div(self._m, rows), weights.groups * cdiv(self._size, self._longest)
        pitch = round_up(weights.groups * self._size + simd.lanes, CACHE_LINE)
        self._codes = b.workspace("rounded_a", instruction.a, [tiles * rows, pitch])
        self._scales = b.workspace("a_scales", F32, [tiles * rows, weights.groups])
        total = F32 if weights.source.has_zeros else U32
        self._totals = b.workspace("a_totals", total, [tiles * rows, segments])
        if instruction.needs_small_pairs:
            self._outliers = b.workspace("outliers", U32, [tiles, pitch // 4, rows, 2])
            self._ends = b.workspace("outlier_ends", I32, [tiles, segments + 1])
        threads = simd.target.threads if self._m.high >= ROWS_TO_SHARE else 1
        with b.launch("round_activations", tiles, threads) as (tile, _):
            for i in b.loop("i", rows):
                self._round_row(b.let("row", tile * rows + i))
            if instruction.needs_small_pairs:
                self._move_outliers(tile)

    def each_segment(self, group: Expr) -> Iterator[Segment]:
        count = cdiv(self._size, self._longest)
        for start in self._b.loop("start", self._size, step=self._longest):
            length = extent(self._b, "length", const(self._size), start, self._longest)
            yield Segment(group, group * count + start // self._longest, start, length)

    def codes(self, row: Expr, k: Expr) -> Expr:
        """In every lane, as many codes from `k` on as a lane holds."""
        return broadcast(self._codes.at(row, k).load(U32), self._simd.lanes)

    def scale(self, row: Expr, group: Expr) -> Expr:
        return self._scales[row, group]

    def total(self, row: Expr, segment: Segment) -> Expr:
        """The segment's sum of codes, for weights that store their zero points."""
        return self._totals[row, segment.number]

    def first_sum(self, row: Expr, segment: Segment) -> Expr:
        """What a segment's sums start from. That takes away a fixed zero point."""
        if self._weights.source.has_zeros:
            return const(0, U32.x(self._simd.lanes))
        return broadcast(self._totals[row, segment.number], self._simd.lanes)

    def each_outlier(self, tile: Expr, segment: Segment) -> Iterator[Outlier]:
        """The rows take their outliers in step, so that their sums can stay in registers."""
        if not self._instruction.needs_small_pairs:
            return
        b = self._b
        start, end = (b.let("end", self._ends[tile, segment.number + i]) for i in (0, 1))
        for i in b.loop("outlier", end, start):
            for row in range(self._tile_rows):
                offset, codes = (self._outliers[tile, i, row, j] for j in (0, 1))
                codes = b.let("a", broadcast(codes, self._simd.lanes))
                yield Outlier(row, b.let("offset", cast(offset, I32)), codes)

    def _round_row(self, row: Expr) -> None:
        """The scales come first, so that no group's divisions wait for its maximum."""
        b, given = self._b, self._b.let("given", minimum(row, self._m - 1))
        for group in b.loop("group", self._weights.groups):
            b.store(self._scales.at(row, group), self._source.scale(given, group))
        for group in b.loop("group", self._weights.groups):
            for segment in self.each_segment(group):
                total = b.let("total", self._round_segment(row, given, segment))
                # A NaN is in the total, and not in the maximum or the integers.
                b.store(self._scales.at(row, group), self.scale(row, group) + (total - total))
                if not self._weights.source.has_zeros:
                    zero = self._weights.source.fixed_zero - self._instruction.code_offset
                    shifted = b.let("shifted", total + ROUNDER)
                    negated = bitcast(const(ROUNDER), U32) - bitcast(shifted, U32)
                    total = negated * zero & self._instruction.sum_mask
                b.store(self._totals.at(row, segment.number), total)

    def _round_segment(self, row: Expr, given: Expr, segment: Segment) -> Expr:
        """Returns its sum. A last vector may spill into the next group, written later."""
        b, simd, group = self._b, self._simd, segment.group
        scale = b.let("scale", self.scale(row, group))
        total = b.local("total", simd.type, fill=simd.zero)
        for i in b.loop("i", segment.start + segment.length, segment.start, simd.lanes):
            shifted = b.let("shifted", self._source.scaled(given, group, i, scale) + ROUNDER)
            b.store(total.at(), total[()] + (shifted - ROUNDER))
            codes = bitcast(shifted, U32.x(simd.lanes))
            if self._instruction.a == U8:
                codes = low_bytes(simd.target.isa, simd.lanes)(codes)
            to = self._codes.at(row, group * self._size + i)
            b.store(to, cast(codes, self._instruction.a.x(simd.lanes)))
        return simd.reduce(b, total[()])

    def _move_outliers(self, tile: Expr) -> None:
        """In each segment, zeros make the lists of a tile's rows equally long."""
        b, rows = self._b, self._tile_rows
        ends, last = b.local("ends", I32, [rows]), b.local("last", I32, fill=0)
        b.store(self._ends.at(tile, 0), 0)
        for group in b.loop("group", self._weights.groups):
            for segment in self.each_segment(group):
                start = b.let("first", last[()])
                for i in b.loop("i", rows):
                    b.store(ends.at(i), self._list_outliers(tile, i, segment, start))
                    b.store(last.at(), maximum(last[()], ends[i]))
                for i in b.loop("i", rows):
                    for spare in b.loop("spare", b.let("end", last[()]), b.let("own", ends[i])):
                        b.store(self._outliers.at(tile, spare, i, 0), 0)
                        b.store(self._outliers.at(tile, spare, i, 1), 0)
                b.store(self._ends.at(tile, segment.number + 1), last[()])

    def _list_outliers(self, tile: Expr, i: Expr, segment: Segment, start: Expr) -> Expr:
        """Returns the end of row i's list. Every word is written, so that there is no branch."""
        b, lanes, words = self._b, self._simd.lanes, segment.length // 4
        first = b.let("first", (segment.group * self._size + segment.start) // 4)
        moved = b.local("moved", U32, [round_up(self._longest // 4, lanes)])
        self._split(tile * self._tile_rows + i, first, words, moved)
        count = b.local("count", I32, fill=start)
        for j in b.loop("j", words, unroll=8):
            word, end = b.let("word", moved[j]), b.let("end", count[()])
            b.store(self._outliers.at(tile, end, i, 0), cast((first + j) * lanes, U32))
            b.store(self._outliers.at(tile, end, i, 1), word)
            b.store(count.at(), end + cast(word > 0, I32))
        return count[()]

    def _split(self, row: Expr, first: Expr, count: Expr, moved: Tensor) -> None:
        """Moves the outliers of `count` words of codes into `moved`."""
        b, simd = self._b, WordVectors(self._simd.target)
        for j, left in simd.each_vector(b, "j", count):
            place = self._codes.at(row, (first + j) * 4)
            words = b.let("words", bitcast(simd.load(place, left), U32.x(simd.lanes)))
            unsigned = b.let("unsigned_codes", words ^ 0x80808080)
            # Each half is 384 more than its pair's sum, so bit 8 is set from -128 to 127.
            sums = (unsigned & 0x00FF00FF) + (unsigned >> 8 & 0x00FF00FF) + 0x00800080
            large = b.let("large", sums & 0x01000100 ^ 0x01000100)
            outliers = b.let("outliers", words & (large << 8) - large)
            b.store(moved.at(j), outliers)
            simd.store(b, place, bitcast(words ^ outliers, simd.type), left)
