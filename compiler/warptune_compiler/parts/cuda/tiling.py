"""Divides a product among blocks: tiles in an order that suits L2, and shares of k.

A work unit is what one cluster computes at a time: a tile for each of its blocks, over one share
of k. A tile scheduler says which units a cluster takes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from warptune.internal.integers import cdiv
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, minimum
from warptune_compiler.parts.cuda.epilogue import Corner
from warptune_compiler.parts.cuda.operands import GpuProduct, Window
from warptune_compiler.targets import CLUSTER_SIZES


@dataclass(frozen=True)
class Work:
    """One block's part of a work unit."""

    tiling: Tiling
    unit: Expr
    batch: Expr
    slot: Expr  # the batch index of its result, which differs if k is split
    m: Expr
    n: Expr
    k: Expr
    k_end: Expr
    steps: Expr
    tile: Expr  # the same number for all shares of one tile

    @property
    def corner(self) -> Corner:
        return Corner(self.batch, self.m, self.n)

    def k_at(self, step: Expr) -> Expr:
        return self.k + step * self.tiling.k

    def window_of_a(self, k: Expr) -> Window:
        return Window(self.batch, self.m, self.tiling.product.m, k, self.k_end)

    def window_of_b(self, k: Expr) -> Window:
        return Window(self.batch, self.n, self.tiling.product.n, k, self.k_end)


class Multicast(NamedTuple):
    """The blocks of a cluster that need the same tile. Each brings one part of it to all."""

    parts: int
    part: Expr
    mask: Expr | None = None  # of their ranks, unless they are the whole cluster


class Extents(NamedTuple):
    down: int
    across: int
    units: int
    steps: int


@dataclass(frozen=True)
class Tiling:
    product: GpuProduct
    m: int
    n: int  # of the result: a gated tile has twice as many sums
    k: int
    splits: int
    reduction: str = "launch"  # of the shares: see `output.reductions`
    group: int = 1  # this many rows of tiles go across together, and share b in L2
    cluster_m: int = 1  # a work unit has this many tiles one above the other
    cluster_n: int = 1  # and this many side by side

    def reduces_by(self, reduction: str) -> bool:
        return self.splits > 1 and self.reduction == reduction

    @property
    def b_rows(self) -> int:
        """The rows in a tile of b."""
        return self.product.gating.sums(self.n)

    @property
    def unit_tiles(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def cluster_blocks(self) -> int:
        """The launch's cluster: the blocks of one work unit, or those that add up one tile."""
        return self.splits if self.reduces_by("cluster") else self.unit_tiles

    @property
    def down(self) -> Expr:
        return ceil_div(self.product.m, self.m * self.cluster_m)

    @property
    def across(self) -> Expr:
        return ceil_div(self.product.n, self.n * self.cluster_n)

    @property
    def tiles(self) -> Expr:
        return self.product.batch * self.down * self.across * self.unit_tiles

    @property
    def units(self) -> Expr:
        return self.product.batch * self.down * self.across * self.splits

    @property
    def steps(self) -> Expr:
        """The steps along k in each share. The last share may run past the end, into zeros."""
        return ceil_div(self.product.k, self.k * self.splits)

    @cached_property
    def most(self) -> Extents:
        """The counts at the largest sizes. Every candidate asks for them, and IR would be slow."""
        batch, m, n, k = self.product.largest
        down, across = cdiv(m, self.m * self.cluster_m), cdiv(n, self.n * self.cluster_n)
        return Extents(
            down, across, batch * down * across * self.splits, cdiv(k, self.k * self.splits)
        )

    def why_invalid(self) -> str | None:
        if (self.splits - 1) * self.most.steps * self.k >= self.product.k.high:
            return "split_k leaves a share with nothing to do"
        if self.splits == 1 and self.reduction != "launch":
            return "without split_k there is nothing to reduce"
        if self.reduction == "cluster" and self.splits > CLUSTER_SIZES[-1]:
            return f"a cluster adds up at most {CLUSTER_SIZES[-1]} shares"
        if self.reduction == "cluster" and self.unit_tiles > 1:
            return "a cluster shares either its operands or its sums"
        if self.splits > 1 and self.most.units > 2**16:
            return "there are blocks enough without split_k"
        return "there are more tiles than a grid holds" if self.most.units >= 2**30 else None

    def work(self, b: Builder, unit: Expr, rank: Expr) -> Work:
        """The part of the block that has this `rank` among those of the unit."""
        down, across = b.let("down", self.down), b.let("across", self.across)
        if self.reduction == "launch":
            tile, slot = unit % (down * across), unit // (down * across)
            item, share = slot // self.splits, slot % self.splits
        else:  # shares that meet within the launch are neighbours, and so run at the same time
            index, share = unit // self.splits, unit % self.splits
            tile, item = index % (down * across), index // (down * across)
        tile, item = b.let("tile", tile), b.let("item", item)
        row, column = self._place(b, tile, down, across)
        length, k_end = self.steps * self.k, self.product.k
        k = b.let("k_start", share * length)
        if self.splits > 1:
            k_end = b.let("k_end", minimum(k + length, k_end))
        return Work(
            self,
            unit,
            batch=item,
            slot=item * self.splits + share,
            m=b.let("m0", (row * self.cluster_m + rank % self.cluster_m) * self.m),
            n=b.let("n0", (column * self.cluster_n + rank // self.cluster_m) * self.n),
            k=k,
            k_end=k_end,
            steps=self.steps,
            tile=(item * down * across + tile) * self.unit_tiles + rank,
        )

    def multicasts(self, rank: Expr) -> tuple[Multicast, Multicast]:
        """Blocks side by side have the same a, and blocks one above the other the same b."""
        tall, wide = self.cluster_m, self.cluster_n
        down, across, a_mask, b_mask = rank % tall, rank // tall, None, None
        if tall > 1 and wide > 1:
            a_mask = const(sum(1 << i * tall for i in range(wide))) << down
            b_mask = const((1 << tall) - 1) << across * tall
        return Multicast(wide, across, a_mask), Multicast(tall, down, b_mask)

    def _place(self, b: Builder, tile: Expr, down: Expr, across: Expr) -> tuple[Expr, Expr]:
        """The row and column of the work unit with this number."""
        if self.group == 1:
            return tile // across, tile % across
        first = b.let("first", tile // (across * self.group) * self.group)
        height = (
            self.group if down.is_multiple_of(self.group) else minimum(down - first, self.group)
        )
        within = b.let("within", tile % (across * self.group))
        return minimum(first + within % height, down - 1), within // height % across


class TileScheduler:
    """Gives each cluster one work unit."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.clusters = tiling, tiling.units

    @property
    def blocks(self) -> Expr:
        return self.clusters * self.tiling.unit_tiles

    def first(self, b: Builder, block: Expr) -> Work:
        return self.tiling.work(b, block // self.tiling.unit_tiles, block % self.tiling.unit_tiles)

    def works(self, b: Builder, block: Expr, turn: int = 0, turns: int = 1) -> Iterator[Work]:
        """A loop over the block's work, or over every `turns`-th from the `turn`-th on."""
        yield self.first(b, block)

    def is_first(self, work: Work) -> Expr:
        return work.unit < self.clusters

    def is_last(self, work: Work) -> Expr:
        return work.unit + self.clusters >= self.tiling.units


class PersistentScheduler(TileScheduler):
    """Starts only the clusters that the device holds at once. Each goes from unit to unit."""

    def __init__(self, tiling: Tiling, most_clusters: int) -> None:
        self.tiling, self.clusters = tiling, minimum(tiling.units, most_clusters)

    def works(self, b: Builder, block: Expr, turn: int = 0, turns: int = 1) -> Iterator[Work]:
        tiling = self.tiling
        first = block // tiling.unit_tiles + self.clusters * turn
        for unit in b.loop("index", tiling.units, first, self.clusters * turns, unroll=1):
            yield tiling.work(b, unit, block % tiling.unit_tiles)
