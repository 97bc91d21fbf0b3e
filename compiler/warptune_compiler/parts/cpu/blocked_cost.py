"""The work of a blocked product, as the cost model counts it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from warptune.internal.integers import cdiv
from warptune_compiler.ir.types import Type
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.blocking import Blocking, PackB
from warptune_compiler.parts.cpu.microkernel import Microkernel
from warptune_compiler.parts.cpu.vectors import CACHE_LINE
from warptune_compiler.parts.cpu.weights import CpuProduct

_L1_WAY_BYTES = 4096
_CONFLICT_SLOWDOWN = 1.2


@dataclass(frozen=True)
class BlockedCost:
    product: CpuProduct
    size: Blocking
    b_is_constant: bool

    def work(self) -> cost.Work:
        size, tile, (batch, m, n, k) = self.size, self.size.tile, self.product.largest
        padded_m = sum(rows * count for rows, count in self._tiles.items())
        padded_n = sum(kernel.width * count for kernel, count in self._widths)
        padded_flops = 2 * batch * padded_m * padded_n * k
        blocks = batch * cdiv(m, size.m) * cdiv(n, size.n)
        return cost.Work(
            blocks=blocks,
            cycles=batch * (self._tile_cycles() + self._b_cycles() + self._a_cycles()),
            padded_flops=padded_flops,
            traffic_bytes=batch * self._traffic_bytes(),
            inner_bytes=self._reused_bytes,
            block_bytes=self._block_bytes,
            bytes_in_flight=4 * tile.width * max(tile.prefetch, 1),
            largest_block=min(size.m, m) * min(size.n, n) / (batch * m * n),
            prefetches=size.lookahead,
        )

    @cached_property
    def _tiles(self) -> dict[int, int]:
        """How many tiles of each height cover the largest m."""
        rows, m = self.size.tile.rows, self.product.m
        last = self.size.last_rows(m)
        if 0 < m.high % rows <= last:
            return {rows: m.high // rows, last: 1}
        return {rows: cdiv(m.high, rows)}

    @cached_property
    def _widths(self) -> list[tuple[Microkernel, int]]:
        """How many tiles of each width cover the largest n."""
        tile, n = self.size.tile, self.product.n
        if last := self.size.last_tile(n):
            return [(tile, n.high // tile.columns), (last, 1)]
        return [(tile, cdiv(n.high, tile.columns))]

    @property
    def _panel_type(self) -> Type:
        return self.size.panel_type(self.product.a.source.type)

    @property
    def _reused_bytes(self) -> int:
        """The weights that each row of tiles comes back to."""
        size, k = self.size, self.product.largest[3]
        width = self.product.gating.sums(size.n) if size.rows_outside else size.tile.width
        return self._panel_type.bytes * min(size.k, k) * width

    @property
    def _block_bytes(self) -> int:
        size, p = self.size, self.product
        keeps_sums = p.k.high > size.k or p.result.planes
        sums = size.m * p.gating.sums(size.n) if keeps_sums else 0
        return 2 * self._reused_bytes + 4 * (size.m * size.k + sums)

    def _tile_cycles(self) -> float:
        return sum(count * self._panel_cycles(kernel) for kernel, count in self._widths)

    def _panel_cycles(self, tile: Microkernel) -> float:
        """Of all the tiles over one panel."""
        size, (_, _, n, k) = self.size, self.product.largest
        # Weights that are read in place share a few sets of the cache.
        reused = self._reused_bytes * (2 if size.pack_b == PackB.NONE and n > tile.width else 1)
        widening = tile.vectors if self._panel_type != tile.instruction.a else 0
        total = 0.0
        for rows, count in self._tiles.items():
            step = tile.cycles(rows, cost.vector_cycles(tile.simd.target, reused)) + widening
            step *= _CONFLICT_SLOWDOWN if self._rows_conflict(rows) else 1
            sums = rows * tile.vectors
            edges = cdiv(k, size.k) * (25 + 3.0 * sums) + sums * self._writing_cycles
            if size.lookahead:
                edges += 30 + k / 8
            finding = 0 if size.pack_a else self.product.a.finding_cycles(rows, k, cdiv(k, size.k))
            total += count * (k * step + edges + finding)
        return total

    @property
    def _writing_cycles(self) -> int:
        """For a vector of the result."""
        result = self.product.result
        if result.planes:
            return 16
        if self.size.rows_outside:
            return 5
        # Else a cache line that two tiles share is fetched for each of them.
        return 4 if (result.columns * result.type.bytes).is_multiple_of(CACHE_LINE) else 8

    def _rows_conflict(self, rows: int) -> bool:
        """Whether a tile's rows, read in place, fill the sets of L1 that they fall into."""
        ways = self.size.tile.simd.target.l1_bytes // _L1_WAY_BYTES
        return not self.size.pack_a and rows >= ways and self.product.a.is_apart_by(_L1_WAY_BYTES)

    def _b_cycles(self) -> float:
        """To pack or decode the weights."""
        size, p, (_, m, n, k) = self.size, self.product, self.product.largest
        packs = cdiv(m, size.m) if size.pack_b == PackB.BY_BLOCK else 0
        if size.pack_b == PackB.NONE and n > size.tile.width and m > size.tile.rows:
            packs = cdiv(m, size.m)  # the first pass over scattered rows stalls for as long
        if size.packs_all_of_b and not self.b_is_constant:
            packs = 2
        return packs * p.b.packing_cycles * k * p.gating.sums(n) / size.tile.simd.lanes

    def _a_cycles(self) -> float:
        """To pack a, or to prepare it for being read in place."""
        size, a, (batch, m, n, k) = self.size, self.product.a, self.product.largest
        if size.pack_a:
            return cdiv(n, size.n) * m * k * a.packing_cycles(size.tile.simd.lanes)
        return a.preparing_cycles(size.tile.simd.lanes) / batch

    def _traffic_bytes(self) -> float:
        size, p, (batch, m, n, k) = self.size, self.product, self.product.largest
        room = size.tile.simd.target.l2_bytes * 0.6
        b_bytes = p.gating.sums(n) * k * (4 if size.pack_b == PackB.WIDENED else p.b.bytes_each)
        a_bytes = min(m * k, p.a.distinct_elements / batch) * p.a.source.type.bytes
        # A thread takes the blocks of one range of columns in a row.
        b_passes = cdiv(m, size.m) if b_bytes * size.n / n > room else 1
        a_passes = cdiv(n, size.n) if a_bytes > room else 1
        # The hardware prefetches little of a short part of a row.
        a_traffic = a_bytes * a_passes * (1 + 64 / size.k if k > size.k else 1)
        # In place, each row of b is a stream of its own, and few streams are prefetched.
        if size.pack_b == PackB.NONE and size.k > 32 and n > 2 * size.tile.columns:
            b_passes *= 2
        # Long streams are faster, and so are prefetched ones, but not on AMD's CPUs.
        if size.streams_b(p.m) and not size.tile.simd.target.amd:
            b_bytes *= 0.85 + 32 / min(size.k, k) + (0 if size.tile.prefetch else 0.05)
        run, whole = (size.m, m) if p.result.planes else (size.n, n)
        results = 2 * m * n * p.result.type.bytes * (1 + 32 / run if run < whole else 1)
        spilled = max(1 - room / self._block_bytes, 0) * 4 * m * k * cdiv(n, size.tile.columns)
        return b_bytes * b_passes + a_traffic + results + spilled
