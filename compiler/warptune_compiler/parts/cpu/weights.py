"""A product's second operand, as an object that packs its own panels for the micro-kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, ceil_div, const, minimum, wrap
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32, I32, U32
from warptune_compiler.parts.cpu import packing
from warptune_compiler.parts.cpu.blocking import PackB
from warptune_compiler.parts.cpu.instructions import Instruction
from warptune_compiler.parts.cpu.microkernel import Microkernel
from warptune_compiler.parts.cpu.operands import Rows
from warptune_compiler.parts.cpu.packing import Place, Runs, each_run, extent
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.gating import Gating
from warptune_compiler.parts.int4 import MLC_ZERO, Checkpoint
from warptune_compiler.parts.product import Dense, Product

CODES_A_WORD = 8


class Corner(NamedTuple):
    """Where a panel starts in the weights."""

    batch: Expr
    column: Expr
    k: Expr


@dataclass(frozen=True)
class DenseWeights:
    source: Dense
    n: Expr

    @property
    def bytes_each(self) -> float:
        """The bytes of one weight, as it is stored."""
        return self.source.type.bytes

    @property
    def packing_cycles(self) -> float:
        """The cycles to pack one vector."""
        return 6 if self.source.k_major else 2.5

    def packings(self, instruction: Instruction, pack_once: bool) -> Sequence[str]:
        """The values of `pack_b` that it allows."""
        is_narrow, widens = self.source.type.bytes < 4, instruction.b_steps == 1
        if pack_once:
            return [PackB.COMPACT if is_narrow else PackB.WIDENED]
        allowed = {
            PackB.BY_BLOCK: True,
            PackB.WIDENED: widens,
            PackB.NONE: widens and not self.source.k_major,
            PackB.COMPACT: is_narrow,
        }
        return [value for value in allowed if allowed[value]]

    def pack_panel(self, b: Builder, tile: Microkernel, to: Ref, at: Corner, depth: Expr) -> None:
        """Writes a tile's weights as [depth, width], in the layout of the tile's instruction."""
        source, simd, steps = self.source, tile.simd, tile.steps
        columns, rows = extent(b, "width", self.n, at.column, tile.columns), depth // steps
        words = tile.instruction.panel_vectors(simd)
        for half in b.loop("half", source.gating.halves):
            packed = partial(_packed, to.shifted(half * tile.columns * steps), tile)
            stored = partial(self._stored, at, half, steps)
            if source.k_major:
                packing.transpose_block(b, words, packed, stored, rows, columns)
            elif steps > 1:
                packing.interleave_block(b, simd, packed, stored, source.pitch, (rows, columns))
            else:
                packing.copy_block(b, simd, packed, stored, rows, columns)
            if steps > 1:
                _pack_lone_row(b, packed, stored, depth, columns)
            # Stale bits could be denormal, and slow.
            filled = ceil_div(columns, simd.lanes) * simd.lanes
            for column in b.loop("column", tile.columns, filled, simd.lanes):
                for row in b.loop("row", ceil_div(depth, steps)):
                    words.store(b, packed(row, column), simd.zero)

    def stored_panel(self, tile: Microkernel, at: Corner, depth: int) -> Runs:
        """The memory that `pack_panel` reads."""
        length, count = (depth, tile.columns) if self.source.k_major else (tile.columns, depth)
        return Runs(self.source.starts(*at), length, count, self.source.pitch)

    def _stored(self, at: Corner, half: Expr, steps: int, row: Expr, column: Expr) -> Ref:
        return self.source.at(at.batch, at.column + column, at.k + row * steps, half)


def _packed(first: Ref, tile: Microkernel, row: Expr, column: Expr) -> Ref:
    return first.shifted((row * tile.width + column) * tile.steps)


def _pack_lone_row(b: Builder, to: Place, source: Place, depth: Expr, columns: Expr) -> None:
    """Pairs the last weights of an odd depth with zeros."""
    with b.when(depth % 2 > 0):
        for column in b.loop("column", columns):
            pair = to(depth // 2, column)
            b.store(pair, source(depth // 2, column).load())
            b.store(pair.shifted(1), cast(const(0.0, F32), pair.type))


def as_floats(codes: Expr) -> Expr:
    return cast(bitcast(codes, I32.x(codes.type.lanes)), F32.x(codes.type.lanes))


class Int4Strips:
    """4-bit weights, in strips of a vector's columns, with a word to a lane.

    Making them writes the launches that repack the checkpoint. The layout depends on no tile, so
    all of a record's buckets share one copy.
    """

    bytes_each = 0.6  # with the scales
    packing_cycles = 3

    def __init__(self, b: Builder, simd: Vectors, source: Checkpoint) -> None:
        self._b, self._simd, self.source = b, simd, source.sort_rows(b)
        workload, gating = source.workload, Gating.of(source.workload)
        self.groups, self._n = workload.groups, gating.columns(workload.columns)
        self.group_size = round_up(min(workload.group_size, source.k), CODES_A_WORD)
        self._strips_a_half = cdiv(self._n, simd.lanes)
        strips, words = gating.sums(self._strips_a_half), self.group_size // CODES_A_WORD
        self.words = b.workspace("words", U32, [strips, self.groups, words, simd.lanes])
        factors = [strips, self.groups, 1 + source.has_zeros, simd.lanes]
        self._factors = b.workspace("factors", source.arguments["scales"].type, factors)
        self._repack()

    def strip(self, tile: Microkernel, column: Expr, vector: Expr | int) -> Expr:
        """The strip of one of a tile's vectors. Past the edge, the last one is used again."""
        half, offset = tile.gating.locate(wrap(vector), tile.vectors)
        within = minimum(column // self._simd.lanes + offset, self._strips_a_half - 1)
        return self._b.let("strip", within + half * self._strips_a_half)

    def scale(self, strip: Expr, group: Expr) -> Expr:
        return self._simd.load(self._factors.at(strip, group, 0, 0))

    def zero(self, strip: Expr, group: Expr) -> Expr:
        if not self.source.has_zeros:
            return const(float(MLC_ZERO), self._simd.type)
        return self._simd.load(self._factors.at(strip, group, 1, 0))

    def packings(self, instruction: Instruction, pack_once: bool) -> Sequence[str]:
        return [PackB.BY_BLOCK]

    def pack_panel(self, b: Builder, tile: Microkernel, to: Ref, at: Corner, depth: Expr) -> None:
        """Decodes to float32, in whole words. The panel's k must start a word."""
        (_, column, k), lanes, words = at, self._simd.lanes, self.group_size // CODES_A_WORD
        stretch = k // CODES_A_WORD, ceil_div(depth, CODES_A_WORD)
        for group, low, high in each_run(b, *stretch, words):
            for j in b.loop("j", tile.vectors):
                strip = self.strip(tile, column, j)
                scale = b.let("scale", self.scale(strip, group))
                offset = b.let("offset", self.zero(strip, group) * scale)
                for i in b.loop("i", high, low):
                    word = b.let("word", self.words.at(strip, group, i, 0).load(U32.x(lanes)))
                    row = b.let("row", (group * words + i) * CODES_A_WORD - k)
                    for nibble in range(CODES_A_WORD):
                        weight = as_floats((word >> 4 * nibble) & 15) * scale - offset
                        b.store(to.shifted((row + nibble) * tile.width + j * lanes), weight)

    def stored_panel(self, tile: Microkernel, at: Corner, depth: int) -> Runs:
        lanes, word = self._simd.lanes, at.k // CODES_A_WORD
        strips = (at.column // lanes + start for start in tile.gating.starts(self._strips_a_half))
        firsts = [self.words.at(strip, 0, word, 0) for strip in strips]
        length, pitch = cdiv(depth, CODES_A_WORD) * lanes, self.words.at(1, 0, 0, 0).index
        return Runs(firsts, length, tile.columns // lanes, pitch)

    def _repack(self) -> None:
        b, source, (strips, _, words, lanes) = self._b, self.source, self.words.shape
        with b.launch("repack", strips, self._simd.packing_threads, prepares=True) as (strip, _):
            half, first = strip // self._strips_a_half, strip % self._strips_a_half * lanes
            for group in b.loop("group", self.groups):
                for j in b.loop("j", lanes):
                    column = b.let("column", half * self._n + minimum(first + j, self._n - 1))
                    b.store(self._factors.at(strip, group, 0, j), source.scale(column, group))
                    if source.has_zeros:
                        zero = cast(source.zero_f32(column, group), self._factors.type)
                        b.store(self._factors.at(strip, group, 1, j), zero)
                    for i in b.loop("i", words):
                        word = source.word(column, group * words + i)
                        b.store(self.words.at(strip, group, i, j), word)


CpuProduct = Product[Rows, DenseWeights | Int4Strips]
