"""A product's operands on a GPU. Each knows how threads, and how TMA, read a tile of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from warptune.internal.plan import Im2col
from warptune_compiler.intrinsics.mma import TensorOp, op_for
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, minimum, select
from warptune_compiler.ir.memory import Ref, Tensor, TensorMap
from warptune_compiler.ir.types import Type, bits
from warptune_compiler.parts.cuda.runs import join_bits, widest
from warptune_compiler.parts.cuda.tiles import LARGEST_BOX, Layout, Tile
from warptune_compiler.parts.product import Dense, Patches, Product

_NARROWEST_PANEL = 32  # bytes
_MOST_STEP, _MOST_CORNER, _MOST_OFFSET = 8, 127, 255  # of im2col, in two dimensions

V = TypeVar("V", Dense, Patches)

Box = tuple[Ref, tuple[Expr, ...]]
"""Where one TMA copy lands in a tile, and its coordinates."""


class Window(NamedTuple):
    """Where a tile starts in an operand. From `rows` and from `k_end` on, it reads zeros."""

    batch: Expr
    row: Expr
    rows: Expr
    k: Expr
    k_end: Expr


@dataclass(frozen=True)
class Operand(ABC, Generic[V]):
    view: V

    im2col: ClassVar[bool] = False  # the mode of its tensor map

    @property
    def type(self) -> Type:
        return self.view.type

    @property
    def k_major(self) -> bool:
        return self.view.k_major

    @cached_property
    def run(self) -> int:
        """The elements that one access can read."""
        return widest(self.type, self.view.contiguous)

    @property
    def run_bytes(self) -> int:
        return self.run * self.type.bytes

    @property
    def is_aligned(self) -> bool:
        return self.run_bytes == 16

    @property
    @abstractmethod
    def has_tensor_map(self) -> bool:
        """Whether TMA can describe it."""

    @abstractmethod
    def tensor_map(self, b: Builder, name: str, layout: Layout, lines: int) -> TensorMap:
        """A map whose box is `lines` lines of one of the layout's panels."""

    @abstractmethod
    def boxes(self, b: Builder, tile: Tile, at: Window, line: Expr, lines: int) -> Iterator[Box]:
        """The copies that fill `lines` lines from `line` on, in each panel and each half."""

    @abstractmethod
    def panel_unit(self, rows: int, by_tma: bool) -> int:
        """No panel of a tile of this many rows may cross a multiple of this. 0 allows any."""

    def layout(self, rows: int, depth: int, swizzled: bool = True) -> Layout:
        """The layout of a tile that threads fill and read."""
        return Layout(self.type, *self._shape(rows, depth), swizzled)

    def hardware_layout(self, rows: int, depth: int, by_tma: bool) -> Layout:
        """The layout of a tile that wgmma reads, or that TMA fills."""
        unit = self.panel_unit(rows, by_tma)
        return Layout(self.type, *self._shape(rows, depth), True, by_hardware=True, unit=unit)

    def box_lines(self, layout: Layout, parts: int) -> int:
        """The lines of a panel that each of `parts` blocks brings, of each half."""
        return (self.view.gating.columns(layout.outer) if self.k_major else layout.outer) // parts

    def locate(self, at: Window, row: Expr, tile_rows: int, offset: Expr) -> tuple[Ref, Expr]:
        """A tile's element, and whether it is there to be read rather than zero."""
        source, inside = self.view.locate(at.batch, at.row + row, at.k, offset)
        return source, (at.row + row < at.rows) & (at.k + offset < at.k_end) & inside

    def _shape(self, rows: int, depth: int) -> tuple[int, int]:
        return (rows, depth) if self.k_major else (depth, rows)

    def _map(
        self, b: Builder, name: str, layout: Layout, box: tuple[int, ...], mode: Im2col | None
    ) -> TensorMap:
        tensor = self.view.tensor
        extents = tensor.shape[::-1]
        strides = [extents[0]]
        for extent in extents[1:-1]:
            strides.append(strides[-1] * extent)
        swizzle = layout.span if layout.swizzled else 0
        return TensorMap(
            tensor.type, b.fresh(name), tensor.buffer, extents, tuple(strides), box, swizzle, mode
        )


class Matrix(Operand[Dense]):
    """A tile of gated weights has its rows of the first half, and then the same of the second."""

    @property
    def has_tensor_map(self) -> bool:
        return self.is_aligned

    def tensor_map(self, b: Builder, name: str, layout: Layout, lines: int) -> TensorMap:
        lines = min(lines, LARGEST_BOX)
        box = (layout.width, 1, lines) if self.view.interleaved else (layout.width, lines, 1)
        return self._map(b, name, layout, box, None)

    def coordinates(self, batch: Expr, outer: Expr, inner: Expr) -> tuple[Expr, ...]:
        return (inner, batch, outer) if self.view.interleaved else (inner, outer, batch)

    def boxes(self, b: Builder, tile: Tile, at: Window, line: Expr, lines: int) -> Iterator[Box]:
        layout, gating = tile.layout, self.view.gating
        each = gating.columns(layout.outer if self.k_major else layout.inner)
        for start, skipped in zip(gating.starts(each), gating.starts(self.view.rows), strict=True):
            row = at.row + skipped
            outer, inner = (row, at.k) if self.k_major else (at.k, row)
            top, left = (start, 0) if self.k_major else (0, start)
            for column in range(0, layout.inner if self.k_major else each, layout.width):
                for more in range(0, lines, LARGEST_BOX):
                    to = tile.panel((left + column) // layout.width, line + (top + more))
                    yield to, self.coordinates(at.batch, outer + line + more, inner + column)

    def panel_unit(self, rows: int, by_tma: bool) -> int:
        """A panel holds one half of the weights."""
        return 0 if self.k_major else self.view.gating.columns(rows)

    def locate(self, at: Window, row: Expr, tile_rows: int, offset: Expr) -> tuple[Ref, Expr]:
        half, row = self.view.gating.locate(row, tile_rows)
        source = self.view.at(at.batch, at.row + row, at.k + offset, half)
        return source, (at.row + row < at.rows) & (at.k + offset < at.k_end)

    def viewing(self, view: Dense) -> Matrix:
        """An operand of the same kind, over another view."""
        return Matrix(view)

    def element(self, batch: Expr, row: Expr, k: Expr) -> tuple[Ref, Expr]:
        """An element of a matrix along k, and whether it is inside."""
        _, rows, length = self.view.tensor.shape
        return self.locate(Window(batch, row, rows, k, length), const(0), 1, const(0))

    def read(self, b: Builder, batch: Expr, row: Expr, k: Expr, count: int) -> Expr:
        """The bits of `count` elements along k, from a multiple of `count`; zeros past the ends."""
        run, parts = min(count, self.run), []
        for i in range(0, count, run):
            source, valid = self.element(batch, row, k + i)
            parts.append(b.let("run", select(valid, source.load(bits(run * self.type.bytes)), 0)))
        return join_bits(parts)


@dataclass(frozen=True)
class Permuted(Matrix):
    """A matrix along k whose elements are read one by one, in another order."""

    order: Tensor | None = None  # the element at each position; None until it has been sorted

    @cached_property
    def run(self) -> int:
        return 1

    def viewing(self, view: Dense) -> Matrix:
        return Permuted(view, self.order)

    def locate(self, at: Window, row: Expr, tile_rows: int, offset: Expr) -> tuple[Ref, Expr]:
        assert self.order is not None
        element = self.order[minimum(at.k + offset, self.order.shape[0] - 1)]
        source = self.view.at(at.batch, at.row + row, element)
        return source, super().locate(at, row, tile_rows, offset)[1]


class Image(Operand[Patches]):
    """TMA reads its patches in im2col mode, one filter tap at a time."""

    im2col = True

    @cached_property
    def has_tensor_map(self) -> bool:
        if not self.k_major or self.view.channels * self.type.bytes % _NARROWEST_PANEL:
            return False
        corners = self._corners
        return (
            max(self.view.conv.stride) <= _MOST_STEP
            and max(map(abs, corners.lower + corners.upper)) <= _MOST_CORNER
            and max(self._reach) <= _MOST_OFFSET
        )

    def tensor_map(self, b: Builder, name: str, layout: Layout, lines: int) -> TensorMap:
        return self._map(b, name, layout, (layout.width, lines), self._corners)

    def boxes(self, b: Builder, tile: Tile, at: Window, line: Expr, lines: int) -> Iterator[Box]:
        layout = tile.layout
        for panel in range(layout.inner // layout.width):
            coordinates = self._pixel(b, at.batch, at.row + line, at.k + panel * layout.width)
            yield tile.panel(panel, line), coordinates

    def panel_unit(self, rows: int, by_tma: bool) -> int:
        """One TMA copy fills a panel, from one filter tap."""
        return self.view.channels if by_tma else 0

    def _pixel(self, b: Builder, group: Expr, row: Expr, k: Expr) -> tuple[Expr, ...]:
        """Where the first tap of this row's patch lies, and the offsets of k's tap from there."""
        conv, channels = self.view.conv, self.view.channels
        image, y, x = self.view.origin(row)
        tap = b.let("tap", k // channels % (conv.kernel[0] * conv.kernel[1]))
        # Past the end of k, a channel that does not exist gives zeros.
        channel = select(k < conv.terms, group * channels + k % channels, conv.in_channels)
        down, across = tap // conv.kernel[1], tap % conv.kernel[1]
        return channel, x, y, image, across * conv.dilation[1], down * conv.dilation[0]

    @property
    def _reach(self) -> list[int]:
        """From a filter's first tap to its last, down and across."""
        conv = self.view.conv
        return [(taps - 1) * apart for taps, apart in zip(conv.kernel, conv.dilation, strict=True)]

    @property
    def _corners(self) -> Im2col:
        conv, (down, across) = self.view.conv, self._reach
        top, left, bottom, right = conv.pads
        return Im2col(
            lower=(-left, -top), upper=(right - across, bottom - down), steps=conv.stride[::-1]
        )


class GroupScales(NamedTuple):
    """The scales of two operands in 8 bits. A sum of codes is worth their product."""

    of_rows: Tensor  # [group, m]
    of_columns: Tensor  # [group, a column of the weights]
    group_size: int | None  # None if there is only one group


@dataclass(frozen=True)
class GpuProduct(Product[Operand[Any], Matrix]):
    op: TensorOp  # how tensor cores multiply it
    scales: GroupScales | None = None


_OPERANDS: dict[type, type[Operand[Any]]] = {Dense: Matrix, Patches: Image}


def on_gpu(p: Product[Any, Dense]) -> GpuProduct:
    a = _OPERANDS[type(p.a)](p.a)
    return GpuProduct(p.batch, p.m, p.n, p.k, a, Matrix(p.b), p.result, op_for(a.type))
