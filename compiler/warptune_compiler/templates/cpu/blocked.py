"""A product in cache-sized blocks, each packed as its schedule says and run by the micro-kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from warptune.internal.integers import round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, ceil_div, const, minimum
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.product import Dense, Patches
from warptune_compiler.templates.cpu.blocking import Block, Blocking, Tile
from warptune_compiler.templates.cpu.image import Image
from warptune_compiler.templates.cpu.lookahead import TileLookahead
from warptune_compiler.templates.cpu.microkernel import (
    Accumulators,
    Lookahead,
    Microkernel,
    Panel,
    Row,
)
from warptune_compiler.templates.cpu.operands import Operands
from warptune_compiler.templates.cpu.output import Output
from warptune_compiler.templates.cpu.packing import (
    copy_block,
    extent,
    gather_patch,
    odd_lines,
    transpose_block,
)
from warptune_compiler.templates.cpu.tile_output import write_tile


class BlockedProduct:
    def __init__(self, b: Builder, product: Operands, blocking: Blocking) -> None:
        self._b, self._product, self._blocking = b, product, blocking
        self._tile, self._simd = blocking.tile, blocking.tile.simd
        self._threads = self._simd.target.threads

    def emit(self) -> None:
        b, p, size = self._b, self._product, self._blocking
        if size.packs_all_of_b:
            self._pack_all_of_b()
        self._declare_workspace()
        if isinstance(p.a, Patches) and not size.pack_a:
            self._image = Image(b, self._simd, p.a)
        down, across = ceil_div(p.m, size.m), ceil_div(p.n, size.n)
        blocks = p.batch * down * across
        with b.launch("multiply", blocks, self._threads, balanced=size.balanced) as (block, thread):
            batch = b.let("item", block // (down * across))
            m, n = b.let("m0", block % down * size.m), b.let("n0", block // down % across * size.n)
            rows, columns = extent(b, "rows", p.m, m, size.m), extent(b, "columns", p.n, n, size.n)
            for k in b.loop("k0", p.k, step=size.k):
                depth = extent(b, "depth", p.k, k, size.k)
                self._multiply(Block(thread, batch, m, n, k, rows, columns, depth))
            if p.result.planes:
                output = Output(b, self._simd, p.result, batch)
                output.write_planes(lambda i, j: self._staged(thread, i, j), m, n, rows, columns)

    def _declare_workspace(self) -> None:
        b, p, size, tile = self._b, self._product, self._blocking, self._tile
        lanes, threads = self._simd.lanes, self._threads
        if size.pack_a:
            shape = [threads, round_up(size.m, lanes), odd_lines(size.k + lanes)]
            self._a = b.workspace("packed_a", p.a.type if tile.dots else F32, shape)
        if size.pack_b == "block":
            panels = size.n // tile.columns if size.rows_outside else 1
            type, depth = p.a.type if tile.pairs else F32, round_up(size.k, lanes * tile.step)
            self._panels = b.workspace("packed_b", type, [threads, panels, depth, tile.width])
        if p.k.high > size.k:
            self._partial = b.workspace("partial", F32, [threads, size.m * size.n * tile.halves])
        if p.result.planes:
            shape = [threads, tile.rows + size.m, odd_lines(tile.columns + size.n)]
            self._sums = b.workspace("sums", F32, shape)

    def _staged(self, thread: Expr, i: Expr, j: Expr) -> Ref:
        """A block's finished sum, before it is transposed. Tiles moved back use the margins."""
        return self._sums.at(thread, i + self._tile.rows, j + self._tile.columns)

    def _pack_all_of_b(self) -> None:
        b, p, tile, lanes = self._b, self._product, self._tile, self._simd.lanes
        count, whole = ceil_div(p.n, tile.columns), lanes * tile.step
        shape = p.batch, count, ceil_div(p.k, whole) * whole, tile.width
        type = p.a.type if self._blocking.pack_b == "compact" else F32
        self._panels = b.workspace("packed_b", type, shape)
        threads = self._simd.packing_threads
        with b.launch("pack_b", p.batch * count, threads, prepares=True) as (block, _):
            batch, panel = b.let("item", block // count), b.let("panel", block % count)
            at = batch, panel * tile.columns, const(0)
            p.pack_panel(b, tile, self._panels.at(batch, panel, 0, 0), at, p.k)

    def _pack_a(self, at: Block) -> None:
        b, a, simd = self._b, self._product.a, self._simd
        if isinstance(a, Patches):
            for row in b.loop("row", at.rows):
                start = at.batch, b.let("pixel", at.m + row), at.k
                gather_patch(b, simd, self._a.at(at.thread, row, 0), a, start, at.depth)
        elif weights := self._product.sorted_weights:
            for row in b.loop("row", at.rows):
                for k in b.loop("k", at.depth, unroll=4):
                    value = a.at(at.batch, at.m + row, weights.row(at.k + k)).load()
                    b.store(self._a.at(at.thread, row, k), cast(value, F32))
        else:
            (copy_block if a.k_major else transpose_block)(
                b,
                simd,
                lambda row, k: self._a.at(at.thread, row, k),
                lambda row, k: a.at(at.batch, at.m + row, at.k + k),
                at.rows,
                at.depth,
            )
        self._pad_a(at)

    def _pad_a(self, at: Block) -> None:
        """With zeros, up to whole tiles and whole pairs."""
        b, tile, simd = self._b, self._tile, self._simd
        with b.when(at.depth % tile.step > 0):
            for row in b.loop("row", at.rows):
                simd.store(b, self._a.at(at.thread, row, at.depth), simd.zero)
        for row in b.loop("row", ceil_div(at.rows, tile.rows) * tile.rows, at.rows):
            for k in b.loop("k", at.depth, step=simd.lanes):
                simd.store(b, self._a.at(at.thread, row, k), simd.zero)

    def _multiply(self, at: Block) -> None:
        b, size, tile = self._b, self._blocking, self._tile
        if size.pack_a:
            self._pack_a(at)
        for j in b.loop("j", at.columns, step=tile.columns):
            if size.pack_b == "block":
                start = at.batch, at.n + j, at.k
                self._product.pack_panel(b, tile, self._packed(at, j, const(0)), start, at.depth)
            if not size.rows_outside:
                for kernel in self._each_width(at, j):
                    for i, rows in self._each_row_of_tiles(at):
                        self._one_tile(self._place(replace(kernel, rows=rows), at, i, j))
        if size.rows_outside:
            for i, rows in self._each_row_of_tiles(at):
                for j in b.loop("j", at.columns, step=tile.columns):
                    for kernel in self._each_width(at, j):
                        self._one_tile(self._place(replace(kernel, rows=rows), at, i, j))

    def _each_row_of_tiles(self, at: Block) -> Iterator[tuple[Expr, int]]:
        """Its first row in the block, and its height."""
        tile, last = self._tile, self._blocking.last_rows(self._product.m)
        for i in self._b.loop("i", at.rows, step=tile.rows):
            for is_full in self._b.either(at.rows - i > last if last else const(True)):
                yield i, tile.rows if is_full else last

    def _each_width(self, at: Block, j: Expr) -> Iterator[Microkernel]:
        tile, last = self._tile, self._blocking.last_tile(self._product.n)
        for is_full in self._b.either(at.columns - j >= tile.columns if last else const(True)):
            yield tile if is_full or last is None else last

    def _place(self, kernel: Microkernel, at: Block, i: Expr, j: Expr) -> Tile:
        b, p, size, row, column = self._b, self._product, self._blocking, at.m + i, at.n + j
        all_rows = size.fits_rows(p.m)
        all_columns = size.fits_columns(p.n, kernel)
        if not all_rows and not size.pack_a:
            row, all_rows = minimum(row, p.m - kernel.rows), True
        if not all_columns and size.pack_b == "none":
            column, all_columns = minimum(column, p.n - kernel.columns), True
        row, column = b.let("row", row), b.let("column", column)
        return Tile(kernel, at, i, j, row, column, all_rows, all_columns)

    def _packed(self, at: Block, j: Expr, k: Expr) -> Ref:
        """A row of the panel at `j` in the block."""
        size, columns = self._blocking, self._tile.columns
        if size.packs_all_of_b:
            return self._panels.at(at.batch, (at.n + j) // columns, at.k + k, 0)
        return self._panels.at(at.thread, j // columns if size.rows_outside else 0, k, 0)

    def _panel(self, tile: Tile, start: Expr) -> Panel:
        """The tile's weights, from `start` in the block's stretch of k."""
        at, weights = tile.block, self._product.b
        if self._blocking.pack_b == "none":
            assert isinstance(weights, Dense)
            return lambda k, half: weights.at(at.batch, tile.column, at.k + start + k, half)
        return self._tile.panel_from(self._packed(at, tile.j, start))

    def _one_tile(self, tile: Tile) -> None:
        b, p, size, at = self._b, self._product, self._blocking, tile.block
        acc = tile.kernel.zeros(b)
        if p.k.high <= size.k:
            self._accumulate(acc, tile)
            self._write(acc, tile)
            return
        within = (tile.i * size.n + tile.j * self._tile.rows) * self._tile.halves
        kept = self._partial.at(at.thread, within)
        places = {key: kept.shifted(n * self._simd.lanes) for n, key in enumerate(acc)}
        with b.when(at.k > 0):
            for key, total in acc.items():
                b.store(total.at(), self._simd.load(places[key]))
        self._accumulate(acc, tile)
        for more in b.either(at.k + size.k < p.k):
            if not more:
                self._write(acc, tile)
                continue
            for key, total in acc.items():
                b.store(places[key], total[()])

    def _accumulate(self, acc: Accumulators, tile: Tile) -> None:
        b, size, kernel = self._b, self._blocking, tile.kernel
        if size.streams_b(self._product.m):
            for start, depth, rows in self._each_run(tile):
                kernel.accumulate_in_streams(b, acc, rows, self._panel(tile, start), depth)
            return
        packed = self._panels if size.packs_all_of_b else None
        ahead = TileLookahead(b, self._product, size, tile, packed) if size.lookahead else None
        for start, depth, rows in self._each_run(tile):
            fetch = Lookahead(partial(ahead.fetch, rows, start), ahead.spacing) if ahead else None
            kernel.accumulate(b, acc, rows, self._panel(tile, start), depth, fetch)

    def _each_run(self, tile: Tile) -> Iterator[tuple[Expr, Expr, list[Row]]]:
        """Loops over the pieces of the block's stretch of k that lie in order in a's rows."""
        a, at, rows = self._product.a, tile.block, range(tile.kernel.rows)
        if self._blocking.pack_a:
            yield const(0), at.depth, [Row(self._a.at(at.thread, tile.i + i, 0)) for i in rows]
        elif isinstance(a, Dense):
            pitch, step = (a.pitch, const(1)) if a.k_major else (const(1), a.pitch)
            firsts = [a.at(at.batch, tile.row, at.k).shifted(pitch * i) for i in rows]
            whole = at.depth // tile.kernel.step * tile.kernel.step
            # An odd k's last step comes first: after the loop, it makes GCC spill the sums.
            if not at.depth.is_multiple_of(tile.kernel.step):
                with self._b.when(whole < at.depth):
                    yield whole, const(1), [Row(each.shifted(whole), lone=True) for each in firsts]
            yield const(0), whole, [Row(first, step) for first in firsts]
        else:
            pixels = [tile.row + i for i in rows]
            for k, depth, patches in self._image.runs(at.batch, pixels, at.k, at.depth):
                yield k - at.k, depth, patches

    def _write(self, acc: Accumulators, tile: Tile) -> None:
        b, result, at, lanes = self._b, self._product.result, tile.block, self._simd.lanes
        if not result.planes:
            write_tile(Output(b, self._simd, result, at.batch), acc, tile)
            return
        top, left = tile.row - at.m, tile.column - at.n
        for (i, j), total in acc.items():
            b.store(self._staged(at.thread, top + i, left + j * lanes), total[()])
