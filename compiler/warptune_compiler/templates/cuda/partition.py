"""Cuts a product into the work of blocks: tiles in an order that suits L2, and shares of k."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from warptune.internal.integers import cdiv
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, minimum
from warptune_compiler.parts.product import Product
from warptune_compiler.templates.cuda.epilogue import Corner
from warptune_compiler.templates.cuda.tiles import Window, prefetch

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_LARGEST_CLUSTER = 8


@dataclass(frozen=True)
class Work:
    """One block's share."""

    batch: Expr
    slot: Expr  # the batch index of its result, which differs if k is split
    m: Expr
    n: Expr
    k: Expr
    k_end: Expr
    tile: Expr  # the same number for all shares of one tile

    @property
    def corner(self) -> Corner:
        return Corner(self.batch, self.m, self.n)

    def windows(self, product: Product) -> tuple[Window, Window]:
        return (
            Window(product.a, self.batch, self.m, product.m, self.k_end),
            Window(product.b, self.batch, self.n, product.n, self.k_end),
        )


class Extents(NamedTuple):
    down: int
    across: int
    pieces: int
    steps: int


@dataclass(frozen=True)
class Partition:
    product: Product
    m: int
    n: int  # of the result: a gated tile has twice as many sums
    k: int
    splits: int
    group: int = 1  # this many rows of tiles go across together, and share b in L2
    cluster: int = 1  # this many tiles, one above the other, are one piece of work
    cluster_n: int = 1  # and this many side by side
    reduction: str = "launch"  # of the shares: see `split_k.reductions`

    def reduces_by(self, reduction: str) -> bool:
        return self.splits > 1 and self.reduction == reduction

    @property
    def b_rows(self) -> int:
        """In a tile of b."""
        return self.n * self.product.halves

    @property
    def piece_tiles(self) -> int:
        return self.cluster * self.cluster_n

    @property
    def cluster_blocks(self) -> int:
        """For the launch: the blocks of one piece, or those that add up one tile."""
        return self.splits if self.reduces_by("cluster") else self.piece_tiles

    @property
    def down(self) -> Expr:
        return ceil_div(self.product.m, self.m * self.cluster)

    @property
    def across(self) -> Expr:
        return ceil_div(self.product.n, self.n * self.cluster_n)

    @property
    def tiles(self) -> Expr:
        return self.product.batch * self.down * self.across * self.piece_tiles

    @property
    def count(self) -> Expr:
        """Of pieces."""
        return self.product.batch * self.down * self.across * self.splits

    @property
    def steps(self) -> Expr:
        """Of k, in each share. The last share may run past the end, into zeros."""
        return ceil_div(self.product.k, self.k * self.splits)

    @cached_property
    def most(self) -> Extents:
        """The same at the largest sizes. Every candidate asks this, and IR would be slow."""
        batch, m, n, k = self.product.largest
        down, across = cdiv(m, self.m * self.cluster), cdiv(n, self.n * self.cluster_n)
        return Extents(
            down, across, batch * down * across * self.splits, cdiv(k, self.k * self.splits)
        )

    def why_invalid(self) -> str | None:
        if (self.splits - 1) * self.most.steps * self.k >= self.product.k.high:
            return "split_k leaves a share with nothing to do"
        if self.splits == 1 and self.reduction != "launch":
            return "without split_k there is nothing to reduce"
        if self.reduction == "cluster" and self.splits > _LARGEST_CLUSTER:
            return f"a cluster adds up at most {_LARGEST_CLUSTER} shares"
        if self.reduction == "cluster" and self.piece_tiles > 1:
            return "a cluster shares either its operands or its sums"
        if self.splits > 1 and self.most.pieces > 2**16:
            return "there are blocks enough without split_k"
        return "there are more tiles than a grid holds" if self.most.pieces >= 2**30 else None

    def work(self, b: Builder, index: Expr, rank: Expr | int = 0) -> Work:
        """Of the block with this `rank` among those of the piece."""
        down, across = b.let("down", self.down), b.let("across", self.across)
        if self.reduction == "launch":
            tile, slot = index % (down * across), index // (down * across)
            item, share = slot // self.splits, slot % self.splits
        else:  # shares that meet within the launch are neighbours, and so run at the same time
            piece, share = index // self.splits, index % self.splits
            tile, item = piece % (down * across), piece // (down * across)
        tile, item = b.let("tile", tile), b.let("item", item)
        row, column = self._place(b, tile, down, across)
        length, k_end = self.steps * self.k, self.product.k
        k = b.let("k_start", share * length)
        if self.splits > 1:
            k_end = b.let("k_end", minimum(k + length, k_end))
        return Work(
            batch=item,
            slot=item * self.splits + share,
            m=b.let("m0", (row * self.cluster + rank % self.cluster) * self.m),
            n=b.let("n0", (column * self.cluster_n + rank // self.cluster) * self.n),
            k=k,
            k_end=k_end,
            tile=(item * down * across + tile) * self.piece_tiles + rank,
        )

    def prefetch_b(self, b: Builder, work: Work, steps: int) -> None:
        """Asks L2 for the weights of the first steps, which may be done before any wait."""
        if steps:
            depth = min(steps, self.most.steps) * self.k
            prefetch(b, work.windows(self.product)[1], self.b_rows, work.k, depth)

    def _place(self, b: Builder, tile: Expr, down: Expr, across: Expr) -> tuple[Expr, Expr]:
        """The row and column of the piece with this number."""
        if self.group == 1:
            return tile // across, tile % across
        first = b.let("first", tile // (across * self.group) * self.group)
        height = (
            self.group if down.is_multiple_of(self.group) else minimum(down - first, self.group)
        )
        within = b.let("within", tile % (across * self.group))
        return minimum(first + within % height, down - 1), within // height % across
