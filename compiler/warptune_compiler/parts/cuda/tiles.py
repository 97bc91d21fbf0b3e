"""Tiles in shared memory: how they are laid out, and how threads share them out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import Literal

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.allocator import Request
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, wrap
from warptune_compiler.ir.memory import Index, Ref, Ring, Tensor
from warptune_compiler.ir.types import Type

LARGEST_BOX = 256  # elements along any axis, in one TMA copy
MOST_UNROLLED = 16  # iterations of `spread`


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

    @property
    def bytes(self) -> int:
        return self.size * self.type.bytes

    def request(self, slots: int = 1) -> Request:
        return slots * round_up(self.bytes, self.align), self.align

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


class PlainLayout(Layout):
    """A layout that is neither swizzled nor padded, in panels that are one TMA box wide."""

    @property
    def width(self) -> int:
        return self.inner >> (cdiv(self.inner, LARGEST_BOX) - 1).bit_length()

    @property
    def align(self) -> int:
        return 128

    @property
    def size(self) -> int:
        return self.outer * self.inner

    def declare(self, b: Builder, name: str, ring: Ring | None = None) -> Tile:
        return _PlainTile(self, b.shared(name, self.type, [self.size], self.align, ring))


class _PlainTile(Tile):
    def at(self, outer: Index, inner: Index, lines_on: Index = 0) -> Ref:
        inner, width = wrap(inner), self.layout.width
        return self.panel(inner // width, wrap(outer) + lines_on).shifted(inner % width)


def spread(b: Builder, lines: int, per_line: int) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Shares a grid out among threads. Gives a line, a multiple of 8 to add to it, and a place."""
    thread, threads = b.group.thread, b.group.threads
    iterations = cdiv(lines * per_line, threads)
    for iteration in b.loop("iteration", iterations, unroll=min(iterations, MOST_UNROLLED)):
        index, more = thread + iteration * threads, const(0)
        line, place = index // per_line, index % per_line
        if threads % per_line == 0:
            line, place = thread // per_line, thread % per_line
            more = iteration * (threads // per_line)
        if not more.is_multiple_of(8):
            line, more = line + more, const(0)
        with b.when(index < lines * per_line):
            yield b.let("line", line), more, b.let("place", place)
