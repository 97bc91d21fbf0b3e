"""A product's second operand, as an object that packs its own panels for the micro-kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, ceil_div, const, maximum, minimum, wrap
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32, I32, U16, U32
from warptune_compiler.parts.cpu import packing
from warptune_compiler.parts.cpu.blocking import PackB
from warptune_compiler.parts.cpu.instructions import Instruction
from warptune_compiler.parts.cpu.microkernel import Microkernel
from warptune_compiler.parts.cpu.operands import Rows
from warptune_compiler.parts.cpu.packing import Place, Runs, each_run, extent
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.gating import Gating
from warptune_compiler.parts.int4 import Checkpoint
from warptune_compiler.parts.product import Dense, Product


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


def _fp8_as_floats(b: Builder, codes: Expr) -> Expr:
    """Decodes e4m3 by way of an integer, so that its subnormals do not become float32's."""
    codes = b.let("codes", codes)
    exponent = b.let("exponent", codes >> 3 & 15)
    magnitude = (
        as_floats((codes & 7 | minimum(exponent, 1) << 3) << maximum(exponent, 1)) * 2.0**-10
    )
    nan = ((codes & 127) + 1 >> 7) * 0x7FC00000
    return bitcast(bitcast(magnitude, codes.type) | codes >> 7 << 31 | nan, magnitude.type)


class Strips:
    """Quantized weights, in strips of a vector's columns, with a word of codes to a lane.

    Making them writes the launches that repack the checkpoint. The layout depends on no tile, so
    all of a record's buckets share one copy. One mask takes `steps` neighbours along k from a word.
    """

    packing_cycles = 3

    def __init__(self, b: Builder, simd: Vectors, source: Checkpoint, steps: int = 1) -> None:
        self._b, self._simd, self.source = b, simd, source.sort_rows(b)
        workload, gating = source.workload, Gating.of(source.workload)
        self.groups, self._n = workload.groups, gating.columns(workload.columns)
        self._bits, self._steps = source.quant.bits, steps
        self.codes_a_word = 32 // self._bits
        self.bytes_each = self._bits / 8 + 0.1  # with the scales
        self.group_size = round_up(min(workload.group_size, source.k), 8)
        self._strips_a_half = cdiv(self._n, simd.lanes)
        strips, words = gating.sums(self._strips_a_half), self.group_size // self.codes_a_word
        self.words = b.workspace("words", U32, [strips, self.groups, words, simd.lanes])
        factors = [strips, self.groups, 1 + source.has_zeros, simd.lanes]
        self.factors = b.workspace("factors", source.arguments["scales"].type, factors)
        self._repack()

    def strip(self, tile: Microkernel, column: Expr, vector: Expr | int) -> Expr:
        """The strip of one of a tile's vectors. Past the edge, the last one is used again."""
        half, offset = tile.gating.locate(wrap(vector), tile.vectors)
        within = minimum(column // self._simd.lanes + offset, self._strips_a_half - 1)
        return self._b.let("strip", within + half * self._strips_a_half)

    def scale(self, strip: Expr, group: Expr) -> Expr:
        return self._simd.load(self.factors.at(strip, group, 0, 0))

    def zero(self, strip: Expr, group: Expr) -> Expr:
        if not self.source.has_zeros:
            return const(float(self.source.fixed_zero), self._simd.type)
        return self._simd.load(self.factors.at(strip, group, 1, 0))

    def codes(self, words: Expr, k: int) -> Expr:
        """The codes of `steps` steps from this k in each word, spread evenly over its lane."""
        shift = k // self._steps * self._bits
        if self._steps == 2 and shift + self._bits == 16:  # a shift of each half needs no mask
            return bitcast(bitcast(words, U16.x(2 * words.type.lanes)) >> shift, words.type)
        mask = sum((1 << self._bits) - 1 << 32 // self._steps * j for j in range(self._steps))
        return (words >> shift) & mask

    def packings(self, instruction: Instruction, pack_once: bool) -> Sequence[str]:
        return [PackB.BY_BLOCK]

    def pack_panel(self, b: Builder, tile: Microkernel, to: Ref, at: Corner, depth: Expr) -> None:
        """Decodes to float32, in whole words. The panel's k must start a word."""
        (_, column, k), lanes, words = at, self._simd.lanes, self.group_size // self.codes_a_word
        decode = partial(_fp8_as_floats, b) if self.source.quant.format == "fp8" else as_floats
        stretch = k // self.codes_a_word, ceil_div(depth, self.codes_a_word)
        for group, low, high in each_run(b, *stretch, words):
            for j in b.loop("j", tile.vectors):
                strip = self.strip(tile, column, j)
                scale = b.let("scale", self.scale(strip, group))
                offset = b.let("offset", self.zero(strip, group) * scale)
                for i in b.loop("i", high, low):
                    word = b.let("word", self.words.at(strip, group, i, 0).load(U32.x(lanes)))
                    row = b.let("row", (group * words + i) * self.codes_a_word - k)
                    for step in range(self.codes_a_word):
                        weight = decode(self.codes(word, step)) * scale - offset
                        b.store(to.shifted((row + step) * tile.width + j * lanes), weight)

    def stored_panel(self, tile: Microkernel, at: Corner, depth: int) -> Runs:
        lanes, word = self._simd.lanes, at.k // self.codes_a_word
        strips = (at.column // lanes + start for start in tile.gating.starts(self._strips_a_half))
        firsts = [self.words.at(strip, 0, word, 0) for strip in strips]
        length, pitch = cdiv(depth, self.codes_a_word) * lanes, self.words.at(1, 0, 0, 0).index
        return Runs(firsts, length, tile.columns // lanes, pitch)

    def _repack(self) -> None:
        b, source, (strips, _, words, lanes) = self._b, self.source, self.words.shape
        with b.launch("repack", strips, self._simd.packing_threads, prepares=True) as (strip, _):
            half, first = strip // self._strips_a_half, strip % self._strips_a_half * lanes
            for group in b.loop("group", self.groups):
                for j in b.loop("j", lanes):
                    column = b.let("column", half * self._n + minimum(first + j, self._n - 1))
                    b.store(self.factors.at(strip, group, 0, j), source.scale(column, group))
                    if source.has_zeros:
                        zero = cast(source.zero_f32(column, group), self.factors.type)
                        b.store(self.factors.at(strip, group, 1, j), zero)
                    for i in b.loop("i", words):
                        word = self._spread(source.word(column, group * words + i))
                        b.store(self.words.at(strip, group, i, j), word)

    def _spread(self, word: Expr) -> Expr:
        """Moves a word's codes from the order of k to where `codes` finds them."""
        if self._steps == 1:
            return word
        word, bits, steps = self._b.let("word", word), self._bits, self._steps
        places = (k // steps * bits + k % steps * (32 // steps) for k in range(self.codes_a_word))
        mask = (1 << bits) - 1
        return reduce(or_, ((word >> k * bits & mask) << to for k, to in enumerate(places)))


CpuProduct = Product[Rows, DenseWeights | Strips]
