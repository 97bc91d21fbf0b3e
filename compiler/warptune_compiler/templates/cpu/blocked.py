"""A product in cache-sized blocks, each packed as its schedule says and run by the micro-kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, ceil_div, const, constant, minimum, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32
from warptune_compiler.templates.cpu.image import Image
from warptune_compiler.templates.cpu.microkernel import (
    Accumulators,
    Microkernel,
    Panel,
    Stream,
    row_from,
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
from warptune_compiler.templates.epilogue import is_short
from warptune_compiler.templates.product import Dense, Patches

_NEGLIGIBLE_ROWS = 0.015  # the share of m that is cheaper to compute twice than to compile for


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
    lookahead: bool

    def last_rows(self, m: Expr) -> int:
        """The rows of the shorter tile that ends a fixed m, or 0 if there is none."""
        rows, fixed = self.tile.rows, constant(m)
        return fixed % rows if fixed and -fixed % rows > fixed * _NEGLIGIBLE_ROWS else 0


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


@dataclass(frozen=True)
class _Tile:
    """A tile at `i` and `j` in its block. `row` and `column` are where it is computed."""

    kernel: Microkernel
    block: _Block
    i: Expr
    j: Expr
    row: Expr
    column: Expr
    has_all_rows: bool


class BlockedProduct:
    """An operand that is read in place has its last tile moved back to end at the edge.

    The overlap is computed twice, to the same bits, and no loop needs a mask.
    """

    def __init__(self, b: Builder, product: Operands, blocking: Blocking) -> None:
        self._b, self._product, self._blocking = b, product, blocking
        self._tile, self._simd = blocking.tile, blocking.tile.simd
        self._threads = self._simd.target.threads

    def emit(self) -> None:
        b, p, size = self._b, self._product, self._blocking
        if size.pack_b == "whole":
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
                self._multiply(_Block(thread, batch, m, n, k, rows, columns, depth))
            if p.result.planes:
                output = Output(b, self._simd, p.result, batch)
                output.write_planes(lambda i, j: self._staged(thread, i, j), m, n, rows, columns)

    def _declare_workspace(self) -> None:
        b, p, size, tile = self._b, self._product, self._blocking, self._tile
        lanes, threads = self._simd.lanes, self._threads
        if size.pack_a:
            shape = [threads, round_up(size.m, lanes), odd_lines(size.k + lanes)]
            self._a = b.workspace("packed_a", F32, shape)
        if size.pack_b == "block":
            panels = size.n // tile.columns if size.rows_outside else 1
            self._panels = b.workspace("packed_b", F32, [threads, panels, size.k, tile.width])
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
        count = ceil_div(p.n, tile.columns)
        shape = p.batch, count, ceil_div(p.k, lanes) * lanes, tile.width
        self._panels = b.workspace("packed_b", F32, shape)
        with b.launch("pack_b", p.batch * count, self._threads, prepares=True) as (block, _):
            batch, panel = b.let("item", block // count), b.let("panel", block % count)
            at = batch, panel * tile.columns, const(0)
            p.pack_panel(b, tile, self._panels.at(batch, panel, 0, 0), at, p.k)

    def _pack_a(self, at: _Block) -> None:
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
        for row in b.loop("row", ceil_div(at.rows, self._tile.rows) * self._tile.rows, at.rows):
            for k in b.loop("k", at.depth, step=simd.lanes):
                b.store(self._a.at(at.thread, row, k), simd.zero)

    def _multiply(self, at: _Block) -> None:
        b, size, tile = self._b, self._blocking, self._tile
        if size.pack_a:
            self._pack_a(at)
        for j in b.loop("j", at.columns, step=tile.columns):
            if size.pack_b == "block":
                start = at.batch, at.n + j, at.k
                self._product.pack_panel(b, tile, self._packed(at, j, const(0)), start, at.depth)
            if not size.rows_outside:
                for i, kernel in self._each_row_of_tiles(at):
                    self._one_tile(self._place(kernel, at, i, j))
        if size.rows_outside:
            for i, kernel in self._each_row_of_tiles(at):
                for j in b.loop("j", at.columns, step=tile.columns):
                    self._one_tile(self._place(kernel, at, i, j))

    def _each_row_of_tiles(self, at: _Block) -> Iterator[tuple[Expr, Microkernel]]:
        tile, last = self._tile, self._blocking.last_rows(self._product.m)
        for i in self._b.loop("i", at.rows, step=tile.rows):
            for is_full in self._b.either(i + tile.rows <= at.rows if last else const(True)):
                yield i, tile if is_full else replace(tile, rows=last)

    def _place(self, kernel: Microkernel, at: _Block, i: Expr, j: Expr) -> _Tile:
        p, size, row, column = self._product, self._blocking, at.m + i, at.n + j
        fits = p.m.is_multiple_of(self._tile.rows) or size.last_rows(p.m) > 0
        if not fits and not size.pack_a:
            row, fits = minimum(row, p.m - kernel.rows), True
        if size.pack_b == "none" and not p.n.is_multiple_of(kernel.columns):
            column = minimum(column, p.n - kernel.columns)
        return _Tile(kernel, at, i, j, self._b.let("row", row), self._b.let("column", column), fits)

    def _packed(self, at: _Block, j: Expr, k: Expr) -> Ref:
        """A row of the panel at `j` in the block."""
        size, columns = self._blocking, self._tile.columns
        if size.pack_b == "whole":
            return self._panels.at(at.batch, (at.n + j) // columns, at.k + k, 0)
        return self._panels.at(at.thread, j // columns if size.rows_outside else 0, k, 0)

    def _panel(self, tile: _Tile, start: Expr) -> Panel:
        """The tile's weights, from `start` in the block's stretch of k."""
        at, weights = tile.block, self._product.b
        if self._blocking.pack_b == "none":
            assert isinstance(weights, Dense)
            return lambda k, half: weights.at(at.batch, tile.column, at.k + start + k, half)
        return self._tile.panel_from(self._packed(at, tile.j, start))

    def _one_tile(self, tile: _Tile) -> None:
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

    def _accumulate(self, acc: Accumulators, tile: _Tile) -> None:
        b, a, kernel, at = self._b, self._product.a, tile.kernel, tile.block
        if isinstance(a, Patches) and not self._blocking.pack_a:
            pixels = [tile.row + i for i in range(kernel.rows)]
            for i in b.loop("i", kernel.rows):
                self._prefetch_result(tile, i)
            ahead = self._next_weights(tile)
            for k, depth, rows in self._image.runs(at.batch, pixels, at.k, at.depth):
                streams = [each.after(k - at.k) for each in ahead]
                kernel.accumulate(b, acc, rows, self._panel(tile, k - at.k), (0, depth), streams)
            return
        if self._blocking.pack_a:
            first, pitch, step = self._a.at(at.thread, tile.i, 0), self._a.shape[2], const(1)
        else:
            assert isinstance(a, Dense)
            first = a.at(at.batch, tile.row, at.k)
            pitch, step = (a.pitch, const(1)) if a.k_major else (const(1), a.pitch)
        rows = [row_from(first.shifted(pitch * i), step) for i in range(kernel.rows)]
        panel, streams = self._panel(tile, const(0)), self._next_weights(tile)
        if not self._blocking.lookahead:
            kernel.accumulate(b, acc, rows, panel, (0, at.depth), streams)
            return
        length = round_up(cdiv(min(self._blocking.k, at.depth.high), kernel.rows), kernel.unroll)
        for i in b.loop("i", kernel.rows):
            self._prefetch_result(tile, i)
            more = self._next_rows(
                tile, first.shifted(pitch * (kernel.rows + i) - i * length * kernel.rows)
            )
            steps = i * length, b.let("stop", minimum((i + 1) * length, at.depth))
            kernel.accumulate(b, acc, rows, panel, steps, [*streams, *more])

    def _next_rows(self, tile: _Tile, first: Ref) -> list[Stream]:
        if self._product.a.k_major and not self._blocking.pack_a:
            return [Stream(first, 4 * tile.kernel.rows)]
        return []

    def _prefetch_result(self, tile: _Tile, i: Expr) -> None:
        p, at = self._product, tile.block
        if self._blocking.lookahead and not p.result.planes:
            with self._b.when(at.k + self._blocking.k >= p.k):
                output = Output(self._b, self._simd, p.result, at.batch)
                output.prefetch(tile.row + i, tile.column, tile.kernel.columns)

    def _next_weights(self, tile: _Tile) -> list[Stream]:
        """This tile's share of the panel that is used next, so that its first pass never waits."""
        p, size, at = self._product, self._blocking, tile.block
        if not size.lookahead or size.pack_b != "whole":
            return []
        columns, pitch = self._tile.columns, self._panels.shape[2] * self._tile.width
        panels = ceil_div(at.columns, columns)
        # After the block's last stretch of k come the next block's panels.
        onward = select(
            at.k + size.k < p.k, size.k * self._tile.width, panels * pitch - at.k * self._tile.width
        )
        if size.rows_outside:
            distance = onward
        else:
            distance = select(tile.j + columns < at.columns, pitch, onward - (panels - 1) * pitch)
        following = self._packed(at, tile.j, const(0)).shifted(self._b.let("next", distance))
        stream = self._tile.shared_stream(following, size.m)
        return [stream.after(tile.i // self._tile.rows * at.depth)]

    def _write(self, acc: Accumulators, tile: _Tile) -> None:
        b, p, at, kernel, lanes = self._b, self._product, tile.block, tile.kernel, self._simd.lanes
        if p.result.planes:
            corner = tile.row - at.m, tile.column - at.n
            for (i, j), total in acc.items():
                b.store(self._staged(at.thread, corner[0] + i, corner[1] + j * lanes), total[()])
            return
        output, each = Output(b, self._simd, p.result, at.batch), kernel.columns // lanes
        is_ragged = self._blocking.pack_b != "none" and not p.n.is_multiple_of(kernel.columns)
        is_direct = const(is_short(p.result.epilogue))
        if not tile.has_all_rows:
            is_direct &= tile.row + kernel.rows <= p.m
        if is_ragged:
            is_direct &= tile.column + (kernel.columns - lanes) < p.n
        for from_registers in b.either(is_direct):
            if not from_registers:
                self._write_in_a_loop(acc, tile, output)
                continue
            for i, j in (key for key in acc if key[1] < each):
                sums = [acc[i, j + half * each][()] for half in range(kernel.halves)]
                column = tile.column + j * lanes
                left = self._simd.left(p.n, column) if is_ragged and j == each - 1 else None
                output.write(sums, tile.row + i, column, left)

    def _write_in_a_loop(self, acc: Accumulators, tile: _Tile, output: Output) -> None:
        """For a tile at an edge, or an epilogue too long to repeat for each register."""
        b, p, simd, kernel = self._b, self._product, self._simd, tile.kernel
        spilled = b.local("spilled", F32, [kernel.rows, kernel.width])
        for (i, j), total in acc.items():
            b.store(spilled.at(i, j * simd.lanes), total[()])
        for n in b.loop("i", minimum(p.m - tile.row, kernel.rows)):
            for at in b.loop("j", minimum(p.n - tile.column, kernel.columns), step=simd.lanes):
                starts = range(0, kernel.width, kernel.columns)
                sums = [simd.load(spilled.at(n, start + at)) for start in starts]
                column = tile.column + at
                output.write(sums, tile.row + n, column, simd.left(p.n, column))
