"""Takes a block's sums to the result, adding up the shares of a split k on the way.

Shares are always added in one order: atomics would not give the same bits twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from warptune.internal.integers import cdiv
from warptune_compiler.allocator import Request
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cuda import cost, epilogue
from warptune_compiler.parts.cuda.elementwise import block_size, elementwise
from warptune_compiler.parts.cuda.runs import widest
from warptune_compiler.parts.cuda.shared_sums import SharedSums, TileRun, add_to, loaded, values_of
from warptune_compiler.parts.cuda.tiling import Tiling, Work
from warptune_compiler.parts.product import Result
from warptune_compiler.reductions import Counters, cluster_sums
from warptune_compiler.targets import CudaTarget

_SUM_THREADS = 128
_SHARES_IN_FLIGHT = 8
_CLUSTER_BYTES_PER_US = 25_000  # that one block reads from the others


def reductions(target: CudaTarget) -> tuple[str, ...]:
    """Who adds the shares: a second launch, the last block to arrive, or a cluster's blocks."""
    anywhere = ("launch", "last_block")
    return (*anywhere, "cluster") if target.capability >= 90 else anywhere


def _cluster_sums(tiling: Tiling) -> SharedSums:
    return SharedSums(1, tiling.m, tiling.n, tiling.product.gating)


def shared_request(tiling: Tiling) -> Request:
    """What `Output.write` declares."""
    return _cluster_sums(tiling).request() if tiling.reduces_by("cluster") else (0, 16)


def adding_us(tiling: Tiling, target: CudaTarget, overlaps: bool) -> float:
    """An estimate of what the reduction adds to the time."""
    if tiling.splits == 1:
        return 0.0
    (batch, m, n, _), gating = tiling.product.largest, tiling.product.gating
    tile_bytes = 4 * min(tiling.m, m) * gating.sums(min(tiling.n, n))
    waves = cdiv(tiling.most.units, target.multiprocessors)
    if tiling.reduction == "cluster":
        return waves * (2 * cost.LATENCY_US + tile_bytes / _CLUSTER_BYTES_PER_US)
    rounds = cdiv(tiling.splits, _SHARES_IN_FLIGHT)
    streaming_us = cost.streaming_us(target, 6 * tiling.splits * batch * m * gating.sums(n))
    if tiling.reduction == "launch":
        return cost.launch_us(overlaps) + cost.LATENCY_US * (1 + rounds) + streaming_us
    # One block reads every share of its tile, from L2, whose latency is half of memory's.
    rounds *= cdiv(tile_bytes, 16 * _SUM_THREADS)
    return cost.LATENCY_US * (1 + waves + rounds / 2) + streaming_us


class Output:
    """Make it before the launch, and `close` it afterwards."""

    def __init__(self, b: Builder, tiling: Tiling) -> None:
        self._b, self._tiling, self._result = b, tiling, tiling.product.result
        p = tiling.product
        self.stored = p.result
        """What blocks write to device memory: the result, or plain float32 shares of it."""
        if tiling.reduces_by("launch") or tiling.reduces_by("last_block"):
            shape = [p.gating.sums(p.batch * tiling.splits), p.m, p.n]
            self.stored = Result(b.workspace("shares", F32, shape))
        if tiling.reduces_by("last_block"):
            self._counters = Counters(b, tiling.tiles)

    def write(self, work: Work, runs: Iterable[TileRun]) -> None:
        """Every thread of the block, or of the role, must come here once for each tile."""
        if self._tiling.splits == 1:
            self._finish(work, runs)
        elif self._tiling.reduction == "cluster":
            self._finish(work, self._summed_by_cluster(runs))
        else:
            self._store_share(work, runs)
        if self._tiling.reduces_by("last_block"):
            with self._counters.last_to_arrive(work.tile, self._tiling.splits):
                self._add_tile(work)

    def write_registers(self, work: Work, runs: epilogue.RegisterRuns) -> None:
        """The same, with all of the epilogue's loads before the first store.

        The compiler cannot move a load above a store where pointers may alias.
        """
        if self._tiling.splits > 1:
            self.write(work, loaded(runs))
            return
        epilogue.finish_in_place(self._b, self._result, runs, work.corner)
        for row, column, acc in loaded(runs):
            epilogue.store_inside(self._b, self._result, work.corner.moved(row, column), acc[0])

    def close(self, target: CudaTarget, overlaps: bool) -> None:
        """Adds the second launch, if there is one."""
        if not self._tiling.reduces_by("launch"):
            return
        b, p = self._b, self._tiling.product
        threads, run = block_size(target, _SUM_THREADS), widest(F32, p.n)
        across = p.n // run
        with elementwise(b, "add_shares", p.batch * p.m * across, threads, overlaps=overlaps) as i:
            line, column = b.let("line", i // across), b.let("column", i % across * run)
            item, row = b.let("item", line // p.m), b.let("row", line % p.m)
            self._add_run(epilogue.Corner(item, row, column), run)

    def _finish(self, work: Work, runs: Iterable[TileRun]) -> None:
        for row, column, acc in runs:
            epilogue.write_run(self._b, self._result, work.corner.moved(row, column), acc)

    def _summed_by_cluster(self, runs: Iterable[TileRun]) -> Iterator[TileRun]:
        layout = _cluster_sums(self._tiling)
        partial = layout.declare(self._b)
        for row, column, acc in runs:
            partial.put(0, row, column, acc)
        sums = cluster_sums(self._b, layout.count, lambda i: partial.at(0, i), layout.run)
        for i, values in sums:
            yield partial.placed(i, values)

    def _store_share(self, work: Work, runs: Iterable[TileRun]) -> None:
        for row, column, acc in runs:
            for half, values in enumerate(acc):
                at = epilogue.Corner(work.slot * len(acc) + half, work.m + row, work.n + column)
                epilogue.store_inside(self._b, self.stored, at, values)

    def _add_tile(self, work: Work) -> None:
        b, tiling, p = self._b, self._tiling, self._tiling.product
        run = widest(F32, p.n, tiling.n)
        down, across = min(tiling.m, p.m.high), cdiv(min(tiling.n, p.n.high), run)
        for index in b.loop("index", down * across, b.group.thread, b.group.threads, unroll=1):
            # Neighbouring threads store neighbouring elements.
            row, place = index // across, index % across
            if p.result.planes:
                row, place = index % down, index // down
            row, column = b.let("row", work.m + row), b.let("column", work.n + place * run)
            with b.when((row < p.m) & (column < p.n)):
                self._add_run(epilogue.Corner(work.batch, row, column), run)

    def _add_run(self, at: epilogue.Corner, run: int) -> None:
        b, splits, halves = self._b, self._tiling.splits, self._result.gating.halves
        acc = [b.local("sums", F32, [run], fill=0.0) for _ in range(halves)]
        for share in b.loop("share", splits, unroll=min(splits, _SHARES_IN_FLIGHT // halves)):
            for half, total in enumerate(acc):
                slot = (at.batch * splits + share) * halves + half
                add_to(b, total, self.stored.at(slot, at.row, at.column))
        epilogue.write_run(b, self._result, at, [values_of(total) for total in acc])
