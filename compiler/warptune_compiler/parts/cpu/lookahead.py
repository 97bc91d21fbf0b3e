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
from warptune_compiler.ir.expr import Expr, select
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.parts.cpu.blocking import Blocking, Tile
from warptune_compiler.parts.cpu.microkernel import LINE_STEPS, Row
from warptune_compiler.parts.cpu.output import Output
from warptune_compiler.parts.cpu.packing import Runs
from warptune_compiler.parts.cpu.weights import Corner, CpuProduct
from warptune_compiler.parts.product import least

_MOST_STREAMS = 4
_MANY_BLOCKS = 16


@dataclass(frozen=True)
class PanelPrefetch:
    """A block's `tiles` fetch a panel between them, while each makes `depth` steps with another.

    It is read as a few streams at once, which keeps more of the hardware's prefetchers busy.
    """

    panel: Runs
    tiles: int
    depth: int
    done: Expr  # the steps of k that earlier tiles have made

    @property
    def spacing(self) -> int:
        """The steps of k from one `fetch` to the next."""
        fitting = (steps for steps in (LINE_STEPS, 8, 4) if self._streams(steps) <= _MOST_STREAMS)
        return next(fitting, 2)

    def fetch(self, b: Builder, k: Expr) -> None:
        streams, line = self._streams(self.spacing), b.let("line", (self.done + k) // self.spacing)
        length = cdiv(self.panel.lines, streams)
        with b.when(line < length):
            for stream in range(streams):
                b.do(prefetch_l2(self.panel.line(line + stream * length), 0))

    def _streams(self, spacing: int) -> int:
        return cdiv(self.panel.lines * spacing, self.tiles * self.depth)


class TileLookahead:
    """`packed` holds all of the weights' panels, if a launch of their own has packed them."""

    def __init__(
        self, b: Builder, product: CpuProduct, blocking: Blocking, tile: Tile, packed: Tensor | None
    ) -> None:
        self._b, self._product, self._blocking, self._tile = b, product, blocking, tile
        self._weights = None if self._weights_stay_cached() else self._panel_prefetch(packed)

    @property
    def spacing(self) -> int:
        """The steps of k from one `fetch` to the next."""
        return min(self._weights.spacing if self._weights else LINE_STEPS, self._result_spacing)

    @property
    def _result_spacing(self) -> int:
        depth, rows = self._tile.block.depth.high, self._tile.kernel.rows
        return next((steps for steps in (LINE_STEPS, 8) if depth >= steps * rows), 4)

    def _weights_stay_cached(self) -> bool:
        """Whether many blocks in a row use the same few weights."""
        p, size = self._product, self._blocking
        fits = 4 * p.k.high * p.gating.sums(size.n) <= size.tile.simd.target.l2_bytes / 4
        return fits and least(p.m) >= _MANY_BLOCKS * size.m

    def _panel_prefetch(self, packed: Tensor | None) -> PanelPrefetch:
        at, kernel, depth = self._tile.block, self._blocking.tile, self._tile.block.depth.high
        column, k = self._next_panel()
        if packed is None:
            panel = self._product.b.stored_panel(kernel, Corner(at.batch, column, k), depth)
        else:
            first = packed.at(at.batch, column // kernel.columns, k, 0)
            panel = Runs([first], depth * kernel.width)
        done = self._tile.i // kernel.rows * at.depth
        return PanelPrefetch(panel, self._blocking.m // kernel.rows, depth, done)

    def _next_panel(self) -> tuple[Expr, Expr]:
        """The column and k of the panel that takes this one's place, once all rows have used it."""
        p, size, tile, at = self._product, self._blocking, self._tile, self._tile.block
        has_more_k = at.k + size.k < p.k
        column = select(has_more_k | (at.m + size.m < p.m), at.n, at.n + size.n)
        k = select(has_more_k, at.k + size.k, 0)
        if size.rows_outside:
            column += tile.j
        else:
            has_next = tile.j + size.tile.columns < at.columns
            column = select(has_next, at.n + tile.j + size.tile.columns, column)
            k = select(has_next, at.k, k)
        return self._b.let("next_column", column), self._b.let("next_k", k)

    def fetch(self, rows: Sequence[Row], start: Expr, k: Expr) -> None:
        """Before step `k` of a run of `rows`, which is at `start` in the block's stretch."""
        b = self._b
        if self._weights:
            with b.when((k % self._weights.spacing).eq(0)):
                self._weights.fetch(b, start + k)
        with b.when((k % LINE_STEPS).eq(0)):
            self._next_rows(rows, k)
        with b.when((k % self._result_spacing).eq(0)):
            self._result(start + k)

    def _next_rows(self, rows: Sequence[Row], k: Expr) -> None:
        """Only the block's first panel meets them cold."""
        if self._blocking.pack_a or (pitch := self._product.a.pitch) is None:
            return
        with self._b.when(self._tile.j.eq(0)):
            for row in rows:
                self._b.do(prefetch_l2(row.first.shifted(k + pitch * len(rows)), 0))

    def _result(self, k: Expr) -> None:
        b, p, tile, at = self._b, self._product, self._tile, self._tile.block
        if p.result.planes:
            return
        output = Output(b, tile.kernel.simd, p.result, at.batch)
        each = cdiv(tile.kernel.rows, cdiv(at.depth.high, self._result_spacing))
        first = k // self._result_spacing * each
        with b.when((at.k + self._blocking.k >= p.k) & (first < tile.kernel.rows)):
            for i in range(each):
                output.prefetch(tile.row + first + i, tile.column, tile.kernel.columns)
