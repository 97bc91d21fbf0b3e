"""4-bit weights as the CPU keeps them: in strips of a vector's columns, with a word to a lane.

The layout depends on no tile, so all of a record's buckets share one copy.
"""

from __future__ import annotations

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, ceil_div, const, minimum
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import I32, U32
from warptune_compiler.parts.int4 import MLC_ZERO, Checkpoint
from warptune_compiler.templates.cpu.microkernel import Microkernel
from warptune_compiler.templates.cpu.packing import Runs, cut_into_runs
from warptune_compiler.templates.cpu.vectors import Vectors

CODES_A_WORD = 8


class Int4Strips:
    """Making one writes the launches that repack the checkpoint, which `bind` runs once."""

    def __init__(self, b: Builder, simd: Vectors, source: Checkpoint) -> None:
        self._b, self._simd, self.source = b, simd, source.sort_rows(b)
        workload, halves = source.workload, 2 if source.workload.gated else 1
        self.groups, self._n = workload.groups, workload.columns // halves
        self.group_size = round_up(min(workload.group_size, source.k), CODES_A_WORD)
        self._strips_a_half = cdiv(self._n, simd.lanes)
        strips, words = halves * self._strips_a_half, self.group_size // CODES_A_WORD
        self.words = b.workspace("words", U32, [strips, self.groups, words, simd.lanes])
        factors = [strips, self.groups, 1 + source.has_zeros, simd.lanes]
        self._factors = b.workspace("factors", source.arguments["scales"].type, factors)
        self._repack()

    def strip(self, tile: Microkernel, column: Expr, vector: Expr | int) -> Expr:
        """The strip of one of a tile's vectors. Past the edge, the last one is used again."""
        each = tile.vectors // tile.halves
        within = minimum(column // self._simd.lanes + vector % each, self._strips_a_half - 1)
        return self._b.let("strip", within + vector // each * self._strips_a_half)

    def scale(self, strip: Expr, group: Expr) -> Expr:
        return self._simd.load(self._factors.at(strip, group, 0, 0))

    def zero(self, strip: Expr, group: Expr) -> Expr:
        if not self.source.has_zeros:
            return const(float(MLC_ZERO), self._simd.type)
        return self._simd.load(self._factors.at(strip, group, 1, 0))

    def as_floats(self, codes: Expr) -> Expr:
        return cast(bitcast(codes, I32.x(self._simd.lanes)), self._simd.type)

    def decode(self, tile: Microkernel, to: Ref, column: Expr, k: Expr, depth: Expr) -> None:
        """Writes a panel of float32 weights, from a k that starts a word, in whole words."""
        b, lanes, words = self._b, self._simd.lanes, self.group_size // CODES_A_WORD
        stretch = k // CODES_A_WORD, ceil_div(depth, CODES_A_WORD)
        for group, low, high in cut_into_runs(b, *stretch, words):
            for j in b.loop("j", tile.vectors):
                strip = self.strip(tile, column, j)
                scale = b.let("scale", self.scale(strip, group))
                offset = b.let("offset", self.zero(strip, group) * scale)
                for i in b.loop("i", high, low):
                    word = b.let("word", self.words.at(strip, group, i, 0).load(U32.x(lanes)))
                    row = b.let("row", (group * words + i) * CODES_A_WORD - k)
                    for nibble in range(CODES_A_WORD):
                        weight = self.as_floats((word >> 4 * nibble) & 15) * scale - offset
                        b.store(to.shifted((row + nibble) * tile.width + j * lanes), weight)

    def stored_panel(self, tile: Microkernel, column: Expr, k: Expr, depth: int) -> Runs:
        """The words that `decode` reads."""
        lanes, word = self._simd.lanes, k // CODES_A_WORD
        strips = (column // lanes + half * self._strips_a_half for half in range(tile.halves))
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
