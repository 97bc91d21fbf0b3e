"""The work of a blocked product, as the cost model counts it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from warptune.internal.integers import cdiv
from warptune.workloads import Workload
from warptune_compiler.parts.product import Dense, Patches
from warptune_compiler.templates.cpu import cost
from warptune_compiler.templates.cpu.blocking import Blocking
from warptune_compiler.templates.cpu.image import needs_copy, run_length, tests_taps
from warptune_compiler.templates.cpu.int4_strips import Int4Strips
from warptune_compiler.templates.cpu.microkernel import Microkernel
from warptune_compiler.templates.cpu.operands import Operands
from warptune_compiler.templates.cpu.packing import gathered_length
from warptune_compiler.templates.cpu.vectors import CACHE_LINE

_ADDRESS_REGISTERS = 8  # that the loop has left for the rows of an image
_L1_WAY_BYTES = 4096
_CONFLICT_SLOWDOWN = 1.2


@dataclass(frozen=True)
class BlockedCost:
    workload: Workload
    product: Operands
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
            useful_flops=self.workload.flops,
            traffic_bytes=batch * self._traffic_bytes(),
            compulsory_bytes=self.workload.bytes_moved,
            inner_bytes=self._reused_bytes,
            block_bytes=self._block_bytes,
            bytes_in_flight=4 * tile.width * max(tile.prefetch, 1),
            balanced=size.balanced,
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
    def _panel_bytes(self) -> int:
        """Of a weight, as the micro-kernel reads it."""
        is_widened = self.size.pack_b in ("block", "whole") and not self.size.tile.pairs
        return 4 if is_widened else self.product.a.type.bytes

    @property
    def _reused_bytes(self) -> int:
        """The weights that each row of tiles comes back to."""
        size, k = self.size, self.product.largest[3]
        width = size.n * size.tile.halves if size.rows_outside else size.tile.width
        return self._panel_bytes * min(size.k, k) * width

    @property
    def _block_bytes(self) -> int:
        size, p = self.size, self.product
        keeps_sums = p.k.high > size.k or p.result.planes
        sums = size.m * size.n * size.tile.halves if keeps_sums else 0
        return 2 * self._reused_bytes + 4 * (size.m * size.k + sums)

    def _tile_cycles(self) -> float:
        return sum(count * self._panel_cycles(kernel) for kernel, count in self._widths)

    def _panel_cycles(self, tile: Microkernel) -> float:
        """Of all the tiles over one panel."""
        size, (_, _, n, k) = self.size, self.product.largest
        # Weights that are read in place share a few sets of the cache.
        reused = self._reused_bytes * (2 if size.pack_b == "none" and n > tile.width else 1)
        widening = tile.vectors if self._panel_bytes < 4 and not tile.dots else 0
        total = 0.0
        for rows, count in self._tiles.items():
            step = tile.cycles(rows, cost.vector_cycles(tile.simd.target, reused)) + widening
            step *= _CONFLICT_SLOWDOWN if self._rows_conflict(rows) else 1
            sums = rows * tile.vectors
            edges = cdiv(k, size.k) * (25 + 3.0 * sums) + sums * self._writing_cycles
            if size.lookahead:
                edges += 30 + k / 8
            total += count * (k * step + edges + self._image_cycles(rows))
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
        a, ways = self.product.a, self.size.tile.simd.target.l1_bytes // _L1_WAY_BYTES
        if self.size.pack_a or not isinstance(a, Dense) or not a.k_major:
            return False
        return rows >= ways and (a.pitch * a.type.bytes).is_multiple_of(_L1_WAY_BYTES)

    def _image_cycles(self, rows: int) -> float:
        """For a tile to find its patches in the image."""
        a, k = self.product.a, self.product.largest[3]
        if not isinstance(a, Patches) or self.size.pack_a:
            return 0
        runs = k / run_length(a) * (10 + rows * (3 if tests_taps(a) else 1))
        return runs + cdiv(k, self.size.k) * 6 * rows + k * max(rows - _ADDRESS_REGISTERS, 0) / 2

    def _b_cycles(self) -> float:
        """To pack or decode the weights."""
        size, b, (_, m, n, k) = self.size, self.product.b, self.product.largest
        packs = cdiv(m, size.m) if size.pack_b == "block" else 0
        if size.pack_b == "none" and n > size.tile.width and m > size.tile.rows:
            packs = cdiv(m, size.m)  # the first pass over scattered rows stalls for as long
        if size.packs_all_of_b and not self.b_is_constant:
            packs = 2
        each = 3 if isinstance(b, Int4Strips) else 6 if b.k_major else 2.5
        return packs * each * k * n * size.tile.halves / size.tile.simd.lanes

    def _a_cycles(self) -> float:
        """To pack a, or to copy an image."""
        size, a, (batch, m, n, k) = self.size, self.product.a, self.product.largest
        lanes, elements = size.tile.simd.lanes, cdiv(n, size.n) * m * k
        if not isinstance(a, Patches):
            each = 1.5 if self.product.sorted_weights else (3 if a.k_major else 6) / lanes
            return size.pack_a * elements * each
        if size.pack_a:
            return elements * (8 / gathered_length(a, lanes) + 3 / lanes)
        return needs_copy(a) * a.image.buffer.size.high * 6 / lanes / batch

    def _traffic_bytes(self) -> float:
        size, p, (_, m, n, k) = self.size, self.product, self.product.largest
        room, element = size.tile.simd.target.l2_bytes * 0.6, p.a.type.bytes
        each = 0.6 if isinstance(p.b, Int4Strips) else 4 if size.pack_b == "whole" else element
        b_bytes, a_bytes = n * size.tile.halves * k * each, m * k * element
        if isinstance(p.a, Patches):
            a_bytes = min(a_bytes, p.a.image.buffer.size.high * element // p.batch.high)
        # A thread takes the blocks of one range of columns in a row.
        b_passes = cdiv(m, size.m) if b_bytes * size.n / n > room else 1
        a_passes = cdiv(n, size.n) if a_bytes > room else 1
        # The hardware prefetches little of a short piece of a row.
        a_traffic = a_bytes * a_passes * (1 + 64 / size.k if k > size.k else 1)
        # In place, each row of b is a stream of its own, and few streams are prefetched.
        if size.pack_b == "none" and size.k > 32 and n > 2 * size.tile.columns:
            b_passes *= 2
        # Long streams are faster, and so are prefetched ones, but not on AMD's CPUs.
        if size.streams_b(p.m) and not size.tile.simd.target.amd:
            b_bytes *= 0.85 + 32 / min(size.k, k) + (0 if size.tile.prefetch else 0.05)
        run, whole = (size.m, m) if p.result.planes else (size.n, n)
        results = 2 * m * n * p.result.type.bytes * (1 + 32 / run if run < whole else 1)
        spilled = max(1 - room / self._block_bytes, 0) * 4 * m * k * cdiv(n, size.tile.columns)
        return b_bytes * b_passes + a_traffic + results + spilled
