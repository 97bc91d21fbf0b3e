"""Operands as TMA sees them: tensor maps, and the loads that fill a tile."""

from __future__ import annotations

from dataclasses import dataclass

from warptune.internal.plan import Im2col
from warptune.workloads import Conv2d
from warptune_compiler.intrinsics.eviction import Eviction
from warptune_compiler.intrinsics.tma import prefetch_map, tma_load
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, select
from warptune_compiler.ir.memory import Ref, Tensor, TensorMap
from warptune_compiler.parts.product import Dense, Operand, Patches
from warptune_compiler.templates.cuda.tiles import Layout, Tile

_NARROWEST_PANEL = 32  # bytes
_MOST_STEP, _MOST_CORNER, _MOST_OFFSET = 8, 127, 255  # of im2col, in two dimensions


def is_boxable(operand: Operand) -> bool:
    """Whether TMA can describe it."""
    if isinstance(operand, Dense):
        return operand.contiguous.is_multiple_of(16 // operand.type.bytes)
    if not operand.k_major or operand.channels * operand.type.bytes % _NARROWEST_PANEL:
        return False
    conv, corners = operand.conv, _corners(operand.conv)
    return (
        max(conv.stride) <= _MOST_STEP
        and max(map(abs, corners.lower + corners.upper)) <= _MOST_CORNER
        and max(_reach(conv)) <= _MOST_OFFSET
    )


def tensor_map(b: Builder, name: str, operand: Operand, lines: int, layout: Layout) -> TensorMap:
    """Its box is `lines` lines of one of the layout's panels."""
    if isinstance(operand, Patches):
        return _map(b, name, operand.image, (layout.width, lines), layout, _corners(operand.conv))
    box = (layout.width, 1, lines) if operand.interleaved else (layout.width, lines, 1)
    return _map(b, name, operand.tensor, box, layout)


def box_corner(matrix: Dense, batch: Expr, outer: Expr, inner: Expr) -> tuple[Expr, ...]:
    return (inner, batch, outer) if matrix.interleaved else (inner, outer, batch)


@dataclass(frozen=True)
class Multicast:
    """The blocks of a cluster that need the same tile. Each brings one part of it to all."""

    parts: int
    part: Expr
    mask: Expr | None = None  # of their ranks, unless they are the whole cluster


ALONE = Multicast(1, const(0))


class BoxLoader:
    """Fills one operand's tile. Make it in the thread that loads, which prefetches the map."""

    def __init__(
        self,
        b: Builder,
        name: str,
        operand: Operand,
        tile: Tile,
        multicast: Multicast = ALONE,
        evict: Eviction = "normal",
    ) -> None:
        self._b, self._operand, self._tile, self._multicast = b, operand, tile, multicast
        layout, im2col = tile.layout, isinstance(operand, Patches)
        self._lines = box_lines(operand, layout, multicast.parts)
        self._map = tensor_map(b, f"{name}_map", operand, self._lines, layout)
        self._instruction = tma_load(
            4 if im2col else 3,
            self._lines * layout.span,
            layout.align,
            multicast.parts,
            masked=multicast.mask is not None,
            im2col=im2col,
            evict=evict,
        )
        b.do(prefetch_map(self._map))

    def load(self, full: Ref, batch: Expr, row: Expr, k: Expr) -> None:
        operand, layout = self._operand, self._tile.layout
        panels, own = layout.inner // layout.width, self._multicast.part * self._lines
        if isinstance(operand, Patches):
            for panel in range(panels):
                at = self._pixel(operand, batch, row + own, k + panel * layout.width)
                self._issue(self._tile.panel(panel, own), full, at)
            return
        for half in range(operand.halves):
            first = row + operand.rows * half
            if operand.k_major:
                for panel in range(panels):
                    to = self._tile.panel(panel, own + half * layout.outer // operand.halves)
                    at = box_corner(operand, batch, first + own, k + panel * layout.width)
                    self._issue(to, full, at)
                continue
            for panel in range(panels // operand.halves):
                to = self._tile.panel(panel + half * panels // operand.halves, own)
                self._issue(
                    to, full, box_corner(operand, batch, k + own, first + panel * layout.width)
                )

    def _issue(self, to: Ref, full: Ref, coordinates: tuple[Expr, ...]) -> None:
        mask = self._multicast.mask
        arguments = coordinates if mask is None else (*coordinates, mask)
        self._b.do(self._instruction(to, self._map, full, *arguments))

    def _pixel(self, patches: Patches, group: Expr, row: Expr, k: Expr) -> tuple[Expr, ...]:
        """Where the first tap of this row's patch lies, and the offsets of k's tap from there."""
        conv, taps = patches.conv, patches.conv.kernel[0] * patches.conv.kernel[1]
        image, y, x = patches.origin(row)
        tap = self._b.let("tap", k // patches.channels % taps)
        # Past the end of k, a channel that does not exist gives zeros.
        channel = group * patches.channels + k % patches.channels
        channel = select(k < conv.terms, channel, conv.in_channels)
        down, across = tap // conv.kernel[1], tap % conv.kernel[1]
        return channel, x, y, image, across * conv.dilation[1], down * conv.dilation[0]


def box_lines(operand: Operand, layout: Layout, parts: int) -> int:
    """The lines of a panel that one load brings."""
    stacked = operand.halves if operand.k_major else 1
    return layout.outer // stacked // parts


def _map(
    b: Builder,
    name: str,
    tensor: Tensor,
    box: tuple[int, ...],
    layout: Layout,
    im2col: Im2col | None = None,
) -> TensorMap:
    extents = tensor.shape[::-1]
    strides = [extents[0]]
    for extent in extents[1:-1]:
        strides.append(strides[-1] * extent)
    return TensorMap(
        tensor.type, b.fresh(name), tensor.buffer, extents, tuple(strides), box, layout.span, im2col
    )


def _reach(conv: Conv2d) -> list[int]:
    """From a filter's first tap to its last, down and across."""
    return [(taps - 1) * apart for taps, apart in zip(conv.kernel, conv.dilation, strict=True)]


def _corners(conv: Conv2d) -> Im2col:
    (top, left, bottom, right), (down, across) = conv.pads, _reach(conv)
    return Im2col(
        lower=(-left, -top), upper=(right - across, bottom - down), steps=conv.stride[::-1]
    )
