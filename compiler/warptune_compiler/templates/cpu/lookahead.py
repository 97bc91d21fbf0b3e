"""What a tile prefetches into L2 while it multiplies, so that the work after it never waits.

That is its share of the next panel of weights, the next tile's rows, and its own result and
residual. The prefetches are spread over the loop, since a burst of them stalls the loop's loads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.cpu import prefetch_l2
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.templates.cpu.blocking import Blocking, Tile
from warptune_compiler.templates.cpu.microkernel import LINE_STEPS, Microkernel, Row
from warptune_compiler.templates.cpu.operands import Operands
from warptune_compiler.templates.cpu.output import Output
from warptune_compiler.templates.product import Patches

_MOST_STREAMS = 4


@dataclass(frozen=True)
class PanelPrefetch:
    """The tiles of `rows` rows fetch the panel at `first` between them, while they use another.

    It is read as a few streams at once, which keeps more of the hardware's prefetchers busy.
    """

    kernel: Microkernel
    first: Ref
    depth: int
    rows: int
    done: Expr  # the steps of k that earlier tiles have made

    @property
    def spacing(self) -> int:
        """The steps of k from one `fetch` to the next."""
        fitting = (steps for steps in (LINE_STEPS, 8, 4) if self._streams(steps) <= _MOST_STREAMS)
        return next(fitting, 2)

    def fetch(self, b: Builder, k: Expr) -> None:
        streams, lines = self._streams(self.spacing), self.depth * self.kernel.width // LINE_STEPS
        line = b.let("line", (self.done + k) // self.spacing)
        for stream in range(streams):
            at = self.first.shifted((line + stream * cdiv(lines, streams)) * LINE_STEPS)
            b.do(prefetch_l2(at, 0))

    def _streams(self, spacing: int) -> int:
        return cdiv(self.kernel.width * spacing, LINE_STEPS * cdiv(self.rows, self.kernel.rows))


class TileLookahead:
    def __init__(self, b: Builder, product: Operands, blocking: Blocking, tile: Tile) -> None:
        self._b, self._product, self._blocking, self._tile = b, product, blocking, tile
        self._weights: PanelPrefetch | None = None

    @property
    def spacing(self) -> int:
        return self._weights.spacing if self._weights else LINE_STEPS

    def follow(self, panel: Ref, pitch: Expr) -> None:
        """Fetch the panel that is used after this one, of weights that are all packed."""
        size, tile, at = self._blocking, self._tile, self._tile.block
        columns, width = size.tile.columns, size.tile.width
        panels, has_more_k = ceil_div(at.columns, columns), at.k + size.k < self._product.k
        # After the block's last stretch of k come the next block's panels.
        distance = select(has_more_k, size.k * width, panels * pitch - at.k * width)
        if not size.rows_outside:
            has_next = tile.j + columns < at.columns
            distance = select(has_next, pitch, distance - (panels - 1) * pitch)
        first = panel.shifted(self._b.let("distance", distance))
        done = tile.i // size.tile.rows * at.depth
        self._weights = PanelPrefetch(size.tile, first, at.depth.high, size.m, done)

    def fetch(self, rows: Sequence[Row], start: Expr, k: Expr) -> None:
        """Before step `k` of a run of `rows`, which is at `start` in the block's stretch."""
        if self._weights:
            self._weights.fetch(self._b, start + k)
        with self._b.when((k % LINE_STEPS).eq(0)):
            self._next_rows(rows, k)
            self._result(start + k)

    def _next_rows(self, rows: Sequence[Row], k: Expr) -> None:
        """Only the block's first panel meets them cold."""
        a = self._product.a
        if self._blocking.pack_a or not a.k_major:
            return
        pitch = a.conv.stride[1] * a.conv.in_channels if isinstance(a, Patches) else a.pitch
        with self._b.when(self._tile.j.eq(0)):
            for row in rows:
                self._b.do(prefetch_l2(row.first.shifted(k + pitch * len(rows)), 0))

    def _result(self, k: Expr) -> None:
        b, p, tile, at = self._b, self._product, self._tile, self._tile.block
        if p.result.planes:
            return
        output = Output(b, tile.kernel.simd, p.result, at.batch)
        each = cdiv(tile.kernel.rows, cdiv(at.depth.high, LINE_STEPS))
        first = k // LINE_STEPS * each
        with b.when((at.k + self._blocking.k >= p.k) & (first < tile.kernel.rows)):
            for i in range(each):
                output.prefetch(tile.row + first + i, tile.column, tile.kernel.columns)
