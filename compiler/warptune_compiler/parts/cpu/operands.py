"""A product's first operand, as an object that gives the micro-kernel its rows or packs them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.cpu import address_of, address_of_zeros
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, const, minimum, select
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cpu.blocking import Block, Tile
from warptune_compiler.parts.cpu.instructions import Instruction
from warptune_compiler.parts.cpu.microkernel import Row
from warptune_compiler.parts.cpu.packing import Place, copy_block, each_run, transpose_block
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.int4 import Checkpoint
from warptune_compiler.parts.product import Dense, Patches, is_inside

RowRun = tuple[Expr, Expr, list[Row]]
"""Steps of k that lie in order in memory: the first's place in its block, a count, and the rows."""

_LINES_A_BLOCK = 8
_LONG_TAP = 32  # channels, from which testing each tap costs less than a padded copy
_ADDRESS_REGISTERS = 8  # that the micro-kernel has left for its rows


@dataclass(frozen=True)
class Matrix:
    source: Dense
    instruction: Instruction
    run_length = None  # the steps of k in each of `runs`, if that is fixed
    distinct_elements = math.inf  # in the whole batch, if rows share some

    @property
    def can_read_in_place(self) -> bool:
        fills_lanes = self.source.k_major or self.instruction.a_steps == 1
        return fills_lanes and self.source.type == self.instruction.a

    @property
    def pitch(self) -> Index | None:
        """The elements from one row to the next, if a row is contiguous."""
        return self.source.pitch if self.source.k_major else None

    def in_place(self, b: Builder, simd: Vectors) -> Self:
        """The same rows, after any launch that `runs` needs."""
        return self

    def runs(self, b: Builder, tile: Tile) -> Iterator[RowRun]:
        """Loops over the tile's rows where they lie, for its block's stretch of k."""
        a, at, steps = self.source, tile.block, self.instruction.a_steps
        pitch, step = (a.pitch, const(1)) if a.k_major else (const(1), a.pitch)
        corner = a.at(at.batch, tile.row, at.k)
        firsts = [corner.shifted(pitch * i) for i in range(tile.kernel.rows)]
        full = at.depth // steps * steps
        # An odd k's last step comes first: after the loop, it makes GCC spill the sums.
        if not at.depth.is_multiple_of(steps):
            with b.when(full < at.depth):
                yield full, const(1), [Row(each.shifted(full), lone=True) for each in firsts]
        yield const(0), full, [Row(first, step) for first in firsts]

    def pack(self, b: Builder, simd: Vectors, to: Place, at: Block) -> None:
        """Copies the block's rows. It may write a vector past the end of each."""
        a, move = self.source, copy_block if self.source.k_major else transpose_block
        move(b, simd, to, lambda row, k: a.at(at.batch, at.m + row, at.k + k), at.rows, at.depth)

    def packing_cycles(self, lanes: int) -> float:
        """The cycles to pack one element."""
        return (3 if self.source.k_major else 6) / lanes

    def preparing_cycles(self, lanes: int) -> float:
        """The cycles of `in_place`."""
        return 0

    def finding_cycles(self, rows: int, k: int, k_blocks: int) -> float:
        """The cycles that a tile of this many rows spends on the addresses in `runs`."""
        return 0

    def is_apart_by(self, size: int) -> bool:
        """Whether all rows are a multiple of this many bytes apart."""
        a = self.source
        return a.k_major and (a.pitch * a.type.bytes).is_multiple_of(size)


@dataclass(frozen=True)
class PermutedMatrix(Matrix):
    """A matrix whose k is reordered as it is packed, to meet weights that were sorted by group."""

    weights: Checkpoint

    @property
    def can_read_in_place(self) -> bool:
        return False

    def pack(self, b: Builder, simd: Vectors, to: Place, at: Block) -> None:
        for row in b.loop("row", at.rows):
            for k in b.loop("k", at.depth, unroll=4):
                value = self.source.at(at.batch, at.m + row, self.weights.row(at.k + k)).load()
                b.store(to(row, k), cast(value, F32))

    def packing_cycles(self, lanes: int) -> float:
        return 1.5


@dataclass(frozen=True)
class Image:
    """An `nhwc` image, with a row for each output pixel's patch. Its members are `Matrix`'s."""

    source: Patches
    instruction: Instruction

    @property
    def can_read_in_place(self) -> bool:
        """Whether no lane would start in one pixel and end in another."""
        return self.source.channels % self.instruction.a_steps == 0

    @property
    def pitch(self) -> Index:
        return self.source.conv.stride[1] * self.source.conv.in_channels

    @property
    def run_length(self) -> int:
        """A line of taps if they lie side by side in the image, or else one tap."""
        is_line = self.source.taps_touch and not self._tests_taps
        return self.source.channels * (self.source.conv.kernel[1] if is_line else 1)

    @property
    def _needs_copy(self) -> bool:
        """Whether `in_place` makes a padded copy, in float32."""
        patches, instruction = self.source, self.instruction
        has_short_taps = any(patches.conv.pads) and patches.channels < _LONG_TAP
        return patches.type != instruction.a or (has_short_taps and instruction.a_steps == 1)

    @property
    def _tests_taps(self) -> bool:
        """Whether a tap that falls in the padding reads a row of zeros instead."""
        return any(self.source.conv.pads) and not self._needs_copy

    def in_place(self, b: Builder, simd: Vectors) -> Self:
        return replace(self, source=_padded(b, simd, self.source)) if self._needs_copy else self

    def runs(self, b: Builder, tile: Tile) -> Iterator[RowRun]:
        image, conv, at = self.source.tensor, self.source.conv, tile.block
        length, channels = self.run_length, self.source.channels
        corners = [self._corner(b, tile.row + i) for i in range(tile.kernel.rows)]
        for run, low, high in each_run(b, at.k, at.depth, length):
            tap = run * (length // channels)
            down = b.let("down", tap // conv.kernel[1] * conv.dilation[0])
            right = b.let("right", tap % conv.kernel[1] * conv.dilation[1])
            offset = b.let("offset", image.at(0, down, right, at.batch * channels + low).index)
            rows = [self._row(b, ref.shifted(offset), y + down, x + right) for ref, y, x in corners]
            yield run * length + low - at.k, high - low, rows

    def _corner(self, b: Builder, pixel: Expr) -> tuple[Ref, Expr, Expr]:
        """Where the patch of an output pixel starts, with its y and x. It may be in the padding."""
        conv = self.source.conv
        line = b.let("line", pixel // conv.out_width)
        y = b.let("y", line % conv.out_height * conv.stride[0] - conv.padding[0])
        x = b.let("x", pixel % conv.out_width * conv.stride[1] - conv.padding[1])
        ref = self.source.tensor.at(line // conv.out_height, y, x, 0)
        return Ref(ref.type, ref.buffer, b.let("corner", ref.index)), y, x

    def _row(self, b: Builder, first: Ref, y: Expr, x: Expr) -> Row:
        if not self._tests_taps:
            return Row(first)
        zeros = address_of_zeros(self.source.channels)()
        address = select(is_inside(self.source.conv, y, x), address_of(first), zeros)
        return Row(first, address=b.let("tap", address))

    def pack(self, b: Builder, simd: Vectors, to: Place, at: Block) -> None:
        gather = _gather_lines if self._gathered_taps(simd.lanes) > 1 else _gather_taps
        for row in b.loop("row", at.rows):
            start = at.batch, b.let("pixel", at.m + row), at.k
            gather(b, simd, to(row, const(0)), self.source, start, at.depth)

    def _gathered_taps(self, lanes: int) -> int:
        """How many taps are copied at once: a line, if they are short and lie side by side."""
        is_line = self.source.taps_touch and self.source.channels < lanes
        return self.source.conv.kernel[1] if is_line else 1

    def packing_cycles(self, lanes: int) -> float:
        return 8 / (self._gathered_taps(lanes) * self.source.channels) + 3 / lanes

    def preparing_cycles(self, lanes: int) -> float:
        return self.source.tensor.buffer.size.high * 6 / lanes if self._needs_copy else 0

    def finding_cycles(self, rows: int, k: int, k_blocks: int) -> float:
        runs = k / self.run_length * (10 + rows * (3 if self._tests_taps else 1))
        return runs + k_blocks * 6 * rows + k * max(rows - _ADDRESS_REGISTERS, 0) / 2

    def is_apart_by(self, size: int) -> bool:
        return False

    @property
    def distinct_elements(self) -> float:
        return self.source.tensor.buffer.size.high


Rows = Matrix | Image


def _padded(b: Builder, simd: Vectors, patches: Patches) -> Patches:
    """The same patches, of a larger image that needs no padding. A launch makes it."""
    image, conv, (top, left, bottom, right) = patches.tensor, patches.conv, patches.conv.pads
    height, width = top + conv.height + bottom, left + conv.width + right
    channels = conv.in_channels
    padded = b.workspace("padded", F32, [image.shape[0], height, width, channels])
    count = cdiv(height, _LINES_A_BLOCK)
    with b.launch("pad", image.shape[0] * count, simd.target.threads) as (block, _):
        item, first = b.let("item", block // count), block % count * _LINES_A_BLOCK
        for y in b.loop("y", minimum(first + _LINES_A_BLOCK, height), first):
            for inside in b.either((y >= top) & (y < top + conv.height)):
                _fill(b, simd, padded.at(item, y, 0, 0), (left if inside else width) * channels)
                if inside:
                    line = image.at(item, y - top, 0, 0)
                    _fill(b, simd, padded.at(item, y, left, 0), conv.width * channels, line)
                    _fill(b, simd, padded.at(item, y, left + conv.width, 0), right * channels)
    larger = conv.model_copy(update={"height": height, "width": width, "padding": (0, 0)})
    return Patches(larger, padded)


def _fill(b: Builder, simd: Vectors, to: Ref, count: int, source: Ref | None = None) -> None:
    """Copies `count` elements, or with no source writes zeros."""
    for i, left in simd.each_vector(b, "i", const(count)):
        value = simd.zero if source is None else simd.load(source.shifted(i), left)
        simd.store(b, to.shifted(i), value, left)


def _gather_lines(
    b: Builder, simd: Vectors, to: Ref, patches: Patches, at: tuple[Expr, Expr, Expr], depth: Expr
) -> None:
    """Copies `depth` elements of a patch, `at` a group, row and k, a line of taps at a time."""
    (group, row, start), taps = at, patches.conv.kernel[1]
    length = taps * patches.channels
    for line, low, high in each_run(b, start, depth, length):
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
    for tap, low, high in each_run(b, start, depth, channels):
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
