"""Takes a block's sums to the result, adding up the shares of a split k on the way.

Shares are always added in one order: atomics would not give the same bits twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from warptune.internal.integers import cdiv
from warptune_compiler.allocator import Request
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.epilogue import Run
from warptune_compiler.parts.product import Result
from warptune_compiler.reductions import Counters, cluster_sums
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.epilogue import (
    RegisterRuns,
    finish_in_place,
    load_run,
    store_inside,
    store_run,
    widest,
    write_run,
)
from warptune_compiler.templates.cuda.partition import Partition, Work

TileRun = tuple[Expr, Expr, Sequence[Run]]
"""A row and a column in the tile, and the sums from there on: one run for each half."""

_SUM_THREADS = 128
_SHARES_IN_FLIGHT = 8
_CLUSTER_BYTES_PER_US = 25_000  # that one block reads from the others


def reductions(target: CudaTarget) -> tuple[str, ...]:
    """Who adds the shares: a second launch, the last block to arrive, or a cluster's blocks."""
    anywhere = ("launch", "last_block")
    return (*anywhere, "cluster") if target.capability >= 90 else anywhere


@dataclass(frozen=True)
class SharedSums:
    """`layers` tiles of partial sums in shared memory, with the halves of a column side by side."""

    layers: int
    rows: int
    columns: int
    halves: int
    padding: int = 8  # floats after each row, so that a warp's pairs are in different banks

    @property
    def width(self) -> int:
        return self.columns * self.halves

    @property
    def run(self) -> int:
        """The floats in one read."""
        return gcd(self.width, 4)

    @property
    def count(self) -> int:
        """Of one layer's runs."""
        return self.rows * self.width // self.run

    def request(self) -> Request:
        return 4 * self.layers * self.rows * (self.width + self.padding), 16

    def declare(self, b: Builder) -> PartialSums:
        shape = [self.layers, self.rows, self.width + self.padding]
        return PartialSums(b, self, b.shared("partial", F32, shape))


@dataclass(frozen=True)
class PartialSums:
    b: Builder
    layout: SharedSums
    storage: Tensor

    def put(self, layer: Index, row: Index, column: Expr, acc: Sequence[Run]) -> None:
        values = [value for halves in zip(*acc, strict=True) for value in halves]
        store_run(self.b, self.storage.at(layer, row, column * self.layout.halves), values)

    def at(self, layer: Index, index: Expr) -> Ref:
        """Of the run with this number."""
        layout = self.layout
        across = layout.width // layout.run
        return self.storage.at(layer, index // across, index % across * layout.run)

    def placed(self, index: Expr, values: Run) -> TileRun:
        layout, halves = self.layout, self.layout.halves
        across = layout.width // layout.run
        row = self.b.let("row", index // across)
        column = self.b.let("column", index % across * (layout.run // halves))
        return row, column, [values[half::halves] for half in range(halves)]

    def runs(self) -> Iterator[TileRun]:
        """A loop over the sums of the layers, which the threads share out."""
        b, layout = self.b, self.layout
        for index in b.loop("index", layout.count, b.group.thread, b.group.threads):
            total = b.local("total", F32, [layout.run], fill=0.0)
            for layer in b.unrolled("layer", layout.layers):
                _add_to(b, total, self.at(layer, index))
            yield self.placed(index, _values(total))


def _cluster_sums(cut: Partition) -> SharedSums:
    return SharedSums(1, cut.m, cut.n, cut.product.halves)


def shared_request(cut: Partition) -> Request:
    """What `Output.write` declares."""
    return _cluster_sums(cut).request() if cut.reduces_by("cluster") else (0, 16)


def adding_us(cut: Partition, target: CudaTarget, overlaps: bool) -> float:
    """An estimate of what the reduction adds to the time."""
    if cut.splits == 1:
        return 0.0
    (batch, m, n, _), halves = cut.product.largest, cut.product.halves
    tile_bytes = 4 * min(cut.m, m) * min(cut.n, n) * halves
    waves = cdiv(cut.most.pieces, target.multiprocessors)
    if cut.reduction == "cluster":
        return waves * (2 * cost.LATENCY_US + tile_bytes / _CLUSTER_BYTES_PER_US)
    rounds = cdiv(cut.splits, _SHARES_IN_FLIGHT)
    streaming_us = cost.streaming_us(target, 6 * cut.splits * batch * m * n * halves)
    if cut.reduction == "launch":
        launch_us = cost.LAUNCH_US / 2 if overlaps else cost.LAUNCH_US
        return launch_us + cost.LATENCY_US * (1 + rounds) + streaming_us
    # One block reads every share of its tile, from L2, whose latency is half of memory's.
    rounds *= cdiv(tile_bytes, 16 * _SUM_THREADS)
    return cost.LATENCY_US * (1 + waves + rounds / 2) + streaming_us


class Output:
    """Make it before the launch, and `close` it afterwards."""

    def __init__(self, b: Builder, cut: Partition) -> None:
        self._b, self._cut, self._result = b, cut, cut.product.result
        p = cut.product
        self.stored = p.result
        """What blocks write to device memory: the result, or plain float32 shares of it."""
        if cut.reduces_by("launch") or cut.reduces_by("last_block"):
            shape = [p.batch * cut.splits * p.halves, p.m, p.n]
            self.stored = Result(b.workspace("shares", F32, shape))
        if cut.reduces_by("last_block"):
            self._counters = Counters(b, cut.tiles)

    def write(self, work: Work, runs: Iterable[TileRun]) -> None:
        """Every thread of the block, or of the role, must come here once for each tile."""
        if self._cut.splits == 1:
            self._finish(work, runs)
        elif self._cut.reduction == "cluster":
            self._finish(work, self._summed_by_cluster(runs))
        else:
            self._store_share(work, runs)
        if self._cut.reduces_by("last_block"):
            with self._counters.last_to_arrive(work.tile, self._cut.splits):
                self._add_tile(work)

    def write_registers(self, work: Work, runs: RegisterRuns) -> None:
        """The same, with all of the epilogue's loads before the first store.

        The compiler cannot move a load above a store where pointers may alias.
        """
        if self._cut.splits > 1:
            self.write(work, loaded(runs))
            return
        finish_in_place(self._b, self._result, runs, work.corner)
        for row, column, acc in loaded(runs):
            store_inside(self._b, self._result, work.batch, work.m + row, work.n + column, acc[0])

    def close(self, target: CudaTarget, overlaps: bool) -> None:
        """Adds the second launch, if there is one."""
        if not self._cut.reduces_by("launch"):
            return
        b, p = self._b, self._cut.product
        threads = min(_SUM_THREADS, target.max_threads_per_block // 32 * 32)
        run = widest(F32, p.n)
        across = p.n // run
        total = p.batch * p.m * across
        blocks = ceil_div(total, threads)
        with b.launch("add_shares", blocks, threads, overlaps=overlaps) as (block, thread):
            index = b.let("index", block * threads + thread)
            with b.when(index < total):
                line, column = b.let("line", index // across), b.let("column", index % across * run)
                self._add_run(b.let("item", line // p.m), b.let("row", line % p.m), column, run)

    def _finish(self, work: Work, runs: Iterable[TileRun]) -> None:
        for row, column, acc in runs:
            write_run(self._b, self._result, work.batch, work.m + row, work.n + column, acc)

    def _summed_by_cluster(self, runs: Iterable[TileRun]) -> Iterator[TileRun]:
        layout = _cluster_sums(self._cut)
        partial = layout.declare(self._b)
        for row, column, acc in runs:
            partial.put(0, row, column, acc)
        for i, values in cluster_sums(
            self._b, layout.count, lambda i: partial.at(0, i), layout.run
        ):
            yield partial.placed(i, values)

    def _store_share(self, work: Work, runs: Iterable[TileRun]) -> None:
        for row, column, acc in runs:
            for half, values in enumerate(acc):
                slot = work.slot * len(acc) + half
                store_inside(self._b, self.stored, slot, work.m + row, work.n + column, values)

    def _add_tile(self, work: Work) -> None:
        b, cut, p = self._b, self._cut, self._cut.product
        run = widest(F32, p.n, cut.n)
        down, across = min(cut.m, p.m.high), cdiv(min(cut.n, p.n.high), run)
        for index in b.loop("index", down * across, b.group.thread, b.group.threads, unroll=1):
            # Neighbouring threads store neighbouring elements.
            row, place = index // across, index % across
            if p.result.planes:
                row, place = index % down, index // down
            row, column = b.let("row", work.m + row), b.let("column", work.n + place * run)
            with b.when((row < p.m) & (column < p.n)):
                self._add_run(work.batch, row, column, run)

    def _add_run(self, batch: Expr, row: Expr, column: Expr, run: int) -> None:
        b, splits, halves = self._b, self._cut.splits, self._result.halves
        acc = [b.local("sums", F32, [run], fill=0.0) for _ in range(halves)]
        for share in b.loop("share", splits, unroll=min(splits, _SHARES_IN_FLIGHT // halves)):
            for half, total in enumerate(acc):
                slot = (batch * splits + share) * halves + half
                _add_to(b, total, self.stored.at(slot, row, column))
        write_run(b, self._result, batch, row, column, [_values(total) for total in acc])


def loaded(runs: RegisterRuns) -> Iterator[TileRun]:
    for row, column, halves in runs():
        yield row, column, [[ref.load() for ref in refs] for refs in halves]


def _add_to(b: Builder, total: Tensor, ref: Ref) -> None:
    for i, value in enumerate(load_run(b, ref, total.shape[0].high)):
        b.store(total.at(i), total[i] + value)


def _values(total: Tensor) -> list[Expr]:
    return [total[i] for i in range(total.shape[0].high)]
