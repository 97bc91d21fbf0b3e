"""Tensor-core sums as a warp holds them, and three ways to get them to the result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warptune_compiler.intrinsics.mma import store_matrices
from warptune_compiler.intrinsics.tma import proxy_fence, store_commit, store_wait, tma_store
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Tensor, TensorMap
from warptune_compiler.ir.types import F32, Type, bits
from warptune_compiler.templates.cuda.epilogue import finish, pack, widest, write
from warptune_compiler.templates.cuda.partition import Work
from warptune_compiler.templates.cuda.tiles import Layout, Tile, spread
from warptune_compiler.templates.product import Product


@dataclass(frozen=True)
class Fragments:
    """`sums` is [down, across, 4], of 16x8 pieces. The first is at (`row`, `column`)."""

    acc: Tensor
    row: Expr
    column: Expr
    row_step: int
    thread: Expr

    @property
    def down(self) -> int:
        return self.acc.shape[0].high

    def pairs(
        self, b: Builder, first: Expr | int = 0, count: int | None = None
    ) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """The thread's pairs of neighbouring sums, each with its row and column in the tile."""
        lane = self.thread % 32
        for i in b.unrolled("i", self.down):
            for half in b.unrolled("half", 2):
                row = b.let("row", self.row + lane // 4 + (i * self.row_step + half * 8))
                for j in b.unrolled("j", count or self.acc.shape[1].high):
                    column = b.let("column", self.column + lane % 4 * 2 + (first + j) * 8)
                    yield row, column, [self.acc[i, first + j, half * 2 + x] for x in range(2)]


def write_directly(b: Builder, fragments: Fragments, product: Product, work: Work) -> None:
    for row, column, pair in fragments.pairs(b):
        write(b, product, work.slot, work.m + row, work.n + column, pair)


def staging_layout(type: Type, rows: int, columns: int) -> Layout:
    return Layout(type, rows, columns, swizzled=False)


def write_staged(
    b: Builder, fragments: Fragments, product: Product, work: Work, tile: Tile, threads: int
) -> None:
    """Through shared memory, so that each store is as wide as the result allows."""
    result, layout = product.result, tile.layout
    for row, column, pair in fragments.pairs(b):
        values = finish(b, result, [pair], work.slot, work.m + row, work.n + column)
        b.store(tile.at(row, column), pack(values, result.type))
    run = widest(result.type, result.contiguous)
    for line, more, place in spread(
        b, fragments.thread, threads, layout.outer, layout.inner // run
    ):
        row, column = work.m + line + more, work.n + place * run
        with b.when((row < product.m) & (column < product.n)):
            value = tile.at(line, place * run, more).load(bits(run * result.type.bytes))
            b.store(result.at(work.slot, row, column), value)


def box_layout(type: Type, rows: int, columns: int) -> Layout:
    """For TMA stores: a slice of at most 256 bytes a row, which leaves room for another stage."""
    width = next(w for w in (256 // type.bytes, 64, 32, 16) if columns % w == 0)
    return Layout(type, rows, width, swizzled=True, by_hardware=True)


def write_by_tma(
    b: Builder, fragments: Fragments, product: Product, work: Work, tile: Tile, to: TensorMap
) -> None:
    """Leaves the last store in flight. `finish_tma` must follow before the block ends."""
    layout, pieces = tile.layout, tile.layout.inner // 8
    store = tma_store(3, layout.outer * layout.span, layout.align)
    for first in b.loop("first", fragments.acc.shape[1], step=pieces, unroll=16):
        finish_tma(b, fragments.thread)
        if layout.type == F32:
            for row, column, pair in fragments.pairs(b, first, pieces):
                values = finish(b, product.result, [pair], work.slot, work.m + row, work.n + column)
                b.store(tile.at(row, column % layout.inner), pack(values, F32))
        else:
            _store_matrices(b, fragments, product, work, tile, first)
        b.do(proxy_fence())
        with b.when(fragments.thread.eq(0)):
            for panel in range(layout.inner // layout.width):
                column = work.n + first * 8 + panel * layout.width
                b.do(store(to, tile.panel(panel), column, work.m, work.slot))
            b.do(store_commit())


def finish_tma(b: Builder, thread: Expr) -> None:
    with b.when(thread.eq(0)):
        b.do(store_wait())


def _store_matrices(
    b: Builder, fragments: Fragments, product: Product, work: Work, tile: Tile, first: Expr
) -> None:
    lane, result = fragments.thread % 32, product.result
    for i in b.unrolled("i", fragments.down):
        for j in b.loop("j", tile.layout.inner // 8, step=2, unroll=16):
            words = []
            for piece, half in ((0, 0), (0, 1), (1, 0), (1, 1)):
                pair = [fragments.acc[i, first + j + piece, half * 2 + x] for x in range(2)]
                column = work.n + (first + j + piece) * 8 + lane % 4 * 2
                row = work.m + fragments.row + lane // 4 + (i * fragments.row_step + half * 8)
                words.append(pack(finish(b, result, [pair], work.slot, row, column), result.type))
            line = tile.at(lane % 16, (j + lane // 16) * 8, fragments.row + i * fragments.row_step)
            b.do(store_matrices(line, *words))
