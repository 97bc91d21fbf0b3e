"""Tiles in shared memory: how they are laid out, and how threads fill them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import Literal

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.allocator import Request
from warptune_compiler.intrinsics.async_copy import SIZES, copy_async
from warptune_compiler.intrinsics.eviction import Eviction, prefetch_line
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, select, wrap
from warptune_compiler.ir.memory import Index, Ref, Ring, Tensor
from warptune_compiler.ir.types import Type, bits
from warptune_compiler.parts.product import Dense, Operand
from warptune_compiler.templates.cuda.cost import LINE_BYTES
from warptune_compiler.templates.cuda.epilogue import widest

_MOST_UNROLLED = 16


@dataclass(frozen=True)
class Layout:
    """`outer` lines of `inner` contiguous elements, with no bank conflicts across 8 lines.

    Swizzled, it is what TMA writes and wgmma reads: panels of at most 128 bytes a line, with each
    16 bytes moved by the line's number. Otherwise each line is padded by 16 bytes.
    """

    type: Type
    outer: int
    inner: int
    swizzled: bool
    by_hardware: bool = False  # which swizzles whole addresses, and so needs more alignment
    unit: int = 0  # of a line's elements: no panel crosses a multiple of it

    @staticmethod
    def of(
        operand: Operand, rows: int, depth: int, swizzled: bool, by_hardware: bool = False
    ) -> Layout:
        shape = (rows, depth) if operand.k_major else (depth, rows)
        return Layout(operand.type, *shape, swizzled, by_hardware)

    @property
    def span(self) -> Literal[32, 64, 128]:
        """Bytes in a panel's line."""
        size = gcd(self.inner, self.unit) * self.type.bytes
        return 128 if size % 128 == 0 else 64 if size % 64 == 0 else 32

    @property
    def width(self) -> int:
        """Elements in a panel's line."""
        return self.span // self.type.bytes

    @property
    def align(self) -> int:
        return 8 * self.span if self.by_hardware else 16

    @property
    def size(self) -> int:
        padding = 0 if self.swizzled else 16 // self.type.bytes
        return self.outer * (self.inner + padding)

    def request(self, slots: int = 1) -> Request:
        return slots * round_up(self.size * self.type.bytes, self.align), self.align

    def declare(self, b: Builder, name: str, ring: Ring | None = None) -> Tile:
        return Tile(self, b.shared(name, self.type, [self.size], self.align, ring))


@dataclass(frozen=True)
class Tile:
    layout: Layout
    storage: Tensor

    def at(self, outer: Index, inner: Index, lines_on: Index = 0) -> Ref:
        """`lines_on` adds a multiple of 8 to `outer`, in a way that compiles to an offset."""
        layout, outer, inner = self.layout, wrap(outer), wrap(inner)
        if not layout.swizzled:
            return self.storage.at((outer + lines_on) * (layout.size // layout.outer) + inner)
        width, chunk = layout.width, 16 // layout.type.bytes
        moved = inner % width // chunk ^ outer // (128 // layout.span) % (layout.span // 16)
        within = outer * width + moved * chunk + inner % chunk
        return self.storage.at(within + (inner // width * layout.outer + lines_on) * width)

    def panel(self, index: Index, line: Index = 0) -> Ref:
        """The start of a panel, or of a line in it that is a multiple of 8."""
        return self.storage.at((wrap(index) * self.layout.outer + line) * self.layout.width)


@dataclass(frozen=True)
class Window:
    """The part of an operand that a block reads: rows from `row`, until `rows` and `k_end`."""

    operand: Operand
    batch: Expr
    row: Expr
    rows: Expr
    k_end: Expr

    def locate(self, row: Expr, tile_rows: int, k: Expr, offset: Expr) -> tuple[Ref, Expr]:
        """A tile's element at `k + offset`, and whether it is there to be read rather than zero.

        A tile of gated weights has its rows of the first half, and then the same of the second.
        """
        operand, skipped = self.operand, const(0)
        if isinstance(operand, Dense) and operand.halves > 1:
            each = tile_rows // operand.halves
            row, skipped = row % each, row // each * operand.rows
        source, inside = operand.locate(self.batch, self.row + row + skipped, k, offset)
        return source, (self.row + row < self.rows) & (k + offset < self.k_end) & inside


def spread(
    b: Builder, thread: Expr, threads: int, lines: int, per_line: int
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Shares a grid out among threads. Gives a line, a multiple of 8 to add to it, and a place."""
    iterations = cdiv(lines * per_line, threads)
    for iteration in b.loop("iteration", iterations, unroll=min(iterations, _MOST_UNROLLED)):
        index, more = thread + iteration * threads, const(0)
        line, place = index // per_line, index % per_line
        if threads % per_line == 0:
            line, place, more = (
                thread // per_line,
                thread % per_line,
                iteration * (threads // per_line),
            )
        if not more.is_multiple_of(8):
            line, more = line + more, const(0)
        with b.when(index < lines * per_line):
            yield b.let("line", line), more, b.let("place", place)


def fill_branches(layout: Layout, operand: Operand, threads: int) -> bool:
    """Whether `fill` guards plain loads, or has too many iterations to unroll them all."""
    run = widest(operand.type, operand.contiguous)
    rolled = layout.outer * layout.inner > _MOST_UNROLLED * threads * run
    return rolled or run * operand.type.bytes not in SIZES


def fill(
    b: Builder,
    tile: Tile,
    window: Window,
    k: Expr,
    thread: Expr,
    threads: int,
    evict: Eviction = "normal",
) -> None:
    """Copy the slice from `k` on, with zeros outside: by cp.async if the tile is in a ring."""
    layout, operand = tile.layout, window.operand
    run = widest(operand.type, operand.contiguous)
    size, rows = run * operand.type.bytes, layout.outer if operand.k_major else layout.inner
    for line, more, place in spread(b, thread, threads, layout.outer, layout.inner // run):
        row, offset = (line + more, place * run) if operand.k_major else (place * run, line + more)
        source, valid = window.locate(row, rows, k, offset)
        to = tile.at(line, place * run, more)
        if size in SIZES and tile.storage.buffer.ring is not None:
            b.do(copy_async(size, evict)(to, source, valid))
        else:
            b.store(to, select(valid, source.load(bits(size)), 0))


def prefetch(b: Builder, window: Window, rows: int, k: Expr, depth: int) -> None:
    """Asks L2 for a tile of `rows` rows, from `k` to `k + depth`."""
    operand, step = window.operand, LINE_BYTES // window.operand.type.bytes
    outer, inner = (rows, depth) if operand.k_major else (depth, rows)
    across = cdiv(inner, step)
    for index in b.loop("index", outer * across, b.group.thread, b.group.threads, unroll=1):
        line, place = index // across, index % across * step
        row, offset = (line, place) if operand.k_major else (place, line)
        source, valid = window.locate(row, rows, k, offset)
        with b.when(valid):
            b.do(prefetch_line(source))
