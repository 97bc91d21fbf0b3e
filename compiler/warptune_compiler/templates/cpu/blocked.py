"""A product in cache-sized blocks, each packed as its schedule says and run by the micro-kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, minimum
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.templates.cpu.microkernel import Accumulators, Microkernel
from warptune_compiler.templates.cpu.packing import copy_block, gather_patch, transpose_block
from warptune_compiler.templates.cpu.padded_image import PaddedImage
from warptune_compiler.templates.epilogue import is_short
from warptune_compiler.templates.product import Dense, Patches, Product


@dataclass(frozen=True)
class Blocking:
    tile: Microkernel
    m: int
    n: int
    k: int
    pack_a: bool
    pack_b: str  # "none", "block", or "whole": in a launch of its own, which `bind` can make
    rows_outside: bool
    balanced: bool


@dataclass(frozen=True)
class _Block:
    """Where a block is, as it works through one stretch of k."""

    thread: Expr
    batch: Expr
    m: Expr
    n: Expr
    k: Expr
    rows: Expr
    columns: Expr
    depth: Expr


class BlockedProduct:
    """An operand that is read in place has its last tile moved back to end at the edge.

    The overlap is computed twice, to the same bits, and no loop needs a mask.
    """

    def __init__(self, b: Builder, product: Product, blocking: Blocking) -> None:
        self._b, self._product, self._blocking = b, product, blocking
        self._tile, self._simd = blocking.tile, blocking.tile.simd
        self._threads = self._simd.target.threads

    def emit(self) -> None:
        b, p, size = self._b, self._product, self._blocking
        self._declare_workspace()
        if size.pack_b == "whole":
            self._pack_all_of_b()
        if isinstance(p.a, Patches) and not size.pack_a:
            self._image = PaddedImage(b, self._simd, p.a)
        down, across = ceil_div(p.m, size.m), ceil_div(p.n, size.n)
        launch = b.launch(
            "multiply", p.batch * down * across, self._threads, balanced=size.balanced
        )
        with launch as (block, thread):
            batch = b.let("item", block // (down * across))
            m, n = b.let("m0", block % down * size.m), b.let("n0", block // down % across * size.n)
            rows, columns = (
                self._extent("rows", p.m, m, size.m),
                self._extent("columns", p.n, n, size.n),
            )
            for k in b.loop("k0", p.k, step=size.k):
                depth = self._extent("depth", p.k, k, size.k)
                self._multiply(_Block(thread, batch, m, n, k, rows, columns, depth))

    def _extent(self, name: str, total: Expr, start: Expr, step: int) -> Expr:
        return (
            const(step)
            if total.is_multiple_of(step)
            else self._b.let(name, minimum(total - start, step))
        )

    def _declare_workspace(self) -> None:
        b, p, size, lanes = self._b, self._product, self._blocking, self._simd.lanes
        columns, threads = self._tile.columns, self._threads
        if size.pack_a:
            # An odd number of cache lines to a row keeps the rows out of each other's sets.
            pitch = (cdiv(size.k + lanes, 16) | 1) * 16
            self._a = b.workspace("packed_a", F32, [threads, round_up(size.m, lanes), pitch])
        if size.pack_b == "block":
            self._panels = b.workspace(
                "packed_b", F32, [threads, size.n // columns, size.k, columns]
            )
        elif size.pack_b == "whole":
            shape = (p.batch, ceil_div(p.n, columns), ceil_div(p.k, lanes) * lanes, columns)
            self._panels = b.workspace("packed_b", F32, shape)
        if p.k.high > size.k:
            self._partial = b.workspace("partial", F32, [threads, size.m * size.n])

    def _pack_all_of_b(self) -> None:
        b, p, count = self._b, self._product, self._panels.shape[1]
        with b.launch("pack_b", p.batch * count, self._threads, prepares=True) as (block, _):
            batch, panel = b.let("item", block // count), b.let("panel", block % count)
            first = self._panels.at(batch, panel, 0, 0)
            self._pack_panel(first, batch, panel * self._tile.columns, const(0), p.k)

    def _pack_panel(self, to: Ref, batch: Expr, n: Expr, k: Expr, depth: Expr) -> None:
        b, source, simd, width = self._b, self._product.b, self._simd, self._tile.columns
        columns = self._extent("width", self._product.n, n, width)
        (transpose_block if source.k_major else copy_block)(
            b,
            simd,
            lambda row, column: to.shifted(row * width + column),
            lambda row, column: source.at(batch, n + column, k + row),
            depth,
            columns,
        )
        # Stale bits could be denormal, and slow.
        for column in b.loop(
            "column", width, ceil_div(columns, simd.lanes) * simd.lanes, simd.lanes
        ):
            for row in b.loop("row", depth):
                b.store(to.shifted(row * width + column), simd.zero)

    def _pack_a(self, at: _Block) -> None:
        b, a, simd = self._b, self._product.a, self._simd
        if isinstance(a, Dense):
            (copy_block if a.k_major else transpose_block)(
                b,
                simd,
                lambda row, k: self._a.at(at.thread, row, k),
                lambda row, k: a.at(at.batch, at.m + row, at.k + k),
                at.rows,
                at.depth,
            )
        else:
            for row in b.loop("row", at.rows):
                pixel = b.let("pixel", at.m + row)
                gather_patch(b, simd, self._a.at(at.thread, row, 0), a, pixel, at.k, at.depth)
        for row in b.loop("row", ceil_div(at.rows, self._tile.rows) * self._tile.rows, at.rows):
            for k in b.loop("k", at.depth, step=simd.lanes):
                b.store(self._a.at(at.thread, row, k), simd.zero)

    def _multiply(self, at: _Block) -> None:
        b, size, tile = self._b, self._blocking, self._tile
        if size.pack_a:
            self._pack_a(at)
        if not size.rows_outside:
            for j in self._each_panel(at):
                for i in b.loop("i", at.rows, step=tile.rows):
                    self._one_tile(at, i, j)
            return
        for _ in self._each_panel(at):
            pass
        for i in b.loop("i", at.rows, step=tile.rows):
            for j in b.loop("j", at.columns, step=tile.columns):
                self._one_tile(at, i, j)

    def _each_panel(self, at: _Block) -> Iterator[Expr]:
        """Loops over the block's panels, packing each if that is the block's job."""
        for j in self._b.loop("j", at.columns, step=self._tile.columns):
            if self._blocking.pack_b == "block":
                first = self._panels.at(at.thread, j // self._tile.columns, 0, 0)
                self._pack_panel(first, at.batch, at.n + j, at.k, at.depth)
            yield j

    def _one_tile(self, at: _Block, i: Expr, j: Expr) -> None:
        b, p, size, tile = self._b, self._product, self._blocking, self._tile
        row = b.let("row", at.m + i if size.pack_a else _moved_back(at.m + i, p.m, tile.rows))
        in_place = size.pack_b == "none"
        column = b.let("column", _moved_back(at.n + j, p.n, tile.columns) if in_place else at.n + j)

        def b_at(k: Expr) -> Ref:
            if size.pack_b == "block":
                return self._panels.at(at.thread, j // tile.columns, k, 0)
            if size.pack_b == "whole":
                return self._panels.at(at.batch, column // tile.columns, at.k + k, 0)
            return p.b.at(at.batch, column, at.k + k)

        acc = tile.zeros(b)
        if p.k.high <= size.k:
            self._accumulate(acc, at, row, b_at)
            self._write(acc, at.batch, row, column)
            return
        kept = self._partial.at(at.thread, i * size.n + j * tile.rows)
        places = {key: kept.shifted(n * self._simd.lanes) for n, key in enumerate(acc)}
        with b.when(at.k > 0):
            for key, total in acc.items():
                b.store(total.at(), self._simd.load(places[key]))
        self._accumulate(acc, at, row, b_at)
        for more in b.either(at.k + size.k < p.k):
            if not more:
                self._write(acc, at.batch, row, column)
                continue
            for key, total in acc.items():
                b.store(places[key], total[()])

    def _accumulate(
        self, acc: Accumulators, at: _Block, row: Expr, b_at: Callable[[Expr], Ref]
    ) -> None:
        b, a, tile = self._b, self._product.a, self._tile
        if self._blocking.pack_a:
            first, pitch = self._a.at(at.thread, row - at.m, 0), self._a.shape[2]
            rows = [first.shifted(pitch * i) for i in range(tile.rows)]
            tile.accumulate(b, acc, at.depth, rows, 1, b_at)
        elif isinstance(a, Dense):
            pitch, step = (a.contiguous, const(1)) if a.k_major else (const(1), a.contiguous)
            rows = [a.at(at.batch, row, at.k).shifted(pitch * i) for i in range(tile.rows)]
            tile.accumulate(b, acc, at.depth, rows, step, b_at)
        else:
            corners = [self._image.corner(row + i) for i in range(tile.rows)]
            for k, depth, offset in self._image.runs(at.k, at.depth):
                rows = [each.shifted(offset) for each in corners]
                tile.accumulate(b, acc, depth, rows, 1, _from(k - at.k, b_at))

    def _write(self, acc: Accumulators, batch: Expr, row: Expr, column: Expr) -> None:
        b, p, size, tile, result = (
            self._b,
            self._product,
            self._blocking,
            self._tile,
            self._product.result,
        )
        whole = const(is_short(result.epilogue))
        if size.pack_a and not p.m.is_multiple_of(tile.rows):
            whole &= row + tile.rows <= p.m
        if size.pack_b != "none" and not p.n.is_multiple_of(tile.columns):
            whole &= column + tile.columns <= p.n
        for from_registers in b.either(whole):
            if not from_registers:
                spilled = b.local("spilled", F32, [tile.rows, tile.columns])
                for (i, j), total in acc.items():
                    b.store(spilled.at(i, j * self._simd.lanes), total[()])
                self._write_with_care(spilled, batch, row, column)
                continue
            for (i, j), total in acc.items():
                at = column + j * self._simd.lanes
                value = self._simd.finish(b, result, [total[()]], batch, row + i, at)
                self._simd.store(b, result.at(batch, row + i, at), value)

    def _write_with_care(self, tile: Tensor, batch: Expr, row: Expr, column: Expr) -> None:
        b, p, simd, result = self._b, self._product, self._simd, self._product.result
        for i in b.loop("i", minimum(p.m - row, self._tile.rows)):
            for j in b.loop("j", minimum(p.n - column, self._tile.columns), step=simd.lanes):
                value = simd.finish(
                    b, result, [simd.load(tile.at(i, j))], batch, row + i, column + j
                )
                left = b.let("left", p.n - column - j)
                simd.store(b, result.at(batch, row + i, column + j), value, left)


def _from(start: Expr, place: Callable[[Expr], Ref]) -> Callable[[Expr], Ref]:
    return lambda k: place(start + k)


def _moved_back(start: Expr, size: Expr, step: int) -> Expr:
    return start if size.is_multiple_of(step) else minimum(start, size - step)
