"""Writes tensor-core sums through shared memory, so that device memory sees only wide accesses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from warptune_compiler.intrinsics.async_copy import SIZES, copy_async, copy_commit, copy_wait
from warptune_compiler.intrinsics.mma import store_matrices
from warptune_compiler.intrinsics.tma import proxy_fence, store_commit, store_wait, tma_store
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32, bits
from warptune_compiler.parts.cuda.epilogue import Corner, finish_in_place
from warptune_compiler.parts.cuda.fragments import Fragments
from warptune_compiler.parts.cuda.operands import Matrix
from warptune_compiler.parts.cuda.runs import load_run, pack, widest
from warptune_compiler.parts.cuda.tiles import Layout, spread
from warptune_compiler.parts.cuda.tiling import Tiling, Work
from warptune_compiler.parts.epilogue import ElementInput, nodes
from warptune_compiler.parts.product import Result


def has_tensor_map(result: Result) -> bool:
    """Whether TMA can store it."""
    return not result.planes and Matrix(result.matrix).has_tensor_map


def tile_layout(tiling: Tiling, columns: int | None = None) -> Layout:
    """For `columns` of the tile, or all. A line runs along the result's contiguous axis."""
    result, columns = tiling.product.result, columns or tiling.n
    if tiling.splits > 1:
        return Layout(F32, tiling.m, columns, swizzled=False)
    shape = (columns, tiling.m) if result.planes else (tiling.m, columns)
    return Layout(result.type, *shape, swizzled=False)


def slice_layout(tiling: Tiling, by_tma: bool) -> Layout:
    """For a slice of about 256 bytes a row, which leaves room for another stage.

    A tile that only narrow slices divide is one slice.
    """
    type = F32 if tiling.splits > 1 else tiling.product.result.type
    width = next(
        (w for w in (256 // type.bytes, 64, 32, 112, 80, 48) if tiling.n % w == 0), tiling.n
    )
    if by_tma:
        return Layout(type, tiling.m, width, swizzled=True, by_hardware=True)
    return tile_layout(tiling, width)


class StagedWriter:
    """Writes a tile slice by slice. A residual comes in through the same shared memory.

    TMA stores the slices if the layout is the hardware's and the result allows it. The thread for
    which `leads` holds issues them, and `wait` must then be called before the block ends.
    """

    def __init__(self, b: Builder, layout: Layout, result: Result, leads: Expr) -> None:
        self._b, self._layout, self._result = b, layout, result
        self._leads = leads
        self._tile = layout.declare(b, "staging")
        self._columns = layout.outer if result.planes else layout.inner
        inputs = (each for each in nodes(result.epilogue) if isinstance(each, ElementInput))
        self._residual = next(inputs, None)
        self._map = None
        if layout.by_hardware and has_tensor_map(result):
            self._map = Matrix(result.matrix).tensor_map(b, "out_map", layout, layout.outer)

    def write(self, fragments: Fragments, work: Work) -> None:
        b, across = self._b, min(self._columns // 8, fragments.across)
        for first in b.loop("first", fragments.across, step=across, unroll=16):
            corner = Corner(work.slot, work.m, work.n + first * 8)
            runs = partial(fragments.runs, first, across)
            if self._residual:
                self.wait()
                self._load_residual(self._residual, corner)
            residual = self._read_pair if self._residual else None
            finish_in_place(b, self._result, runs, corner, residual)
            if not self._residual:
                self.wait()
            if self._map is not None and self._layout.type != F32:
                self._stage_matrices(fragments, first)
            else:
                for row, column, (pair, *_) in runs():
                    self._stage_pair(row, column, pair)
            self._store(corner)

    def wait(self) -> None:
        """Until TMA has read the last slice."""
        if self._map is not None:
            with self._b.when(self._leads):
                self._b.do(store_wait())

    def _runs(self, corner: Corner) -> Iterator[tuple[Ref, Expr, Expr, int]]:
        """The slice's runs, shared out: where each is staged, its row and column, and its bytes."""
        b, layout, result = self._b, self._layout, self._result
        run = widest(result.type, result.tensor.shape[2] if result.planes else result.columns)
        for line, more, place in spread(b, layout.outer, layout.inner // run):
            row, column = line + more, place * run
            if result.planes:
                row, column = column, row
            staged = self._tile.at(line, place * run, more)
            yield staged, corner.row + row, corner.column + column, run * result.type.bytes

    def _load_residual(self, residual: ElementInput, corner: Corner) -> None:
        b, result = self._b, self._result
        for staged, row, column, size in self._runs(corner):
            source = result.input_at(residual, corner.batch, row, column)
            if size in SIZES:
                b.do(copy_async(size)(staged, source, result.has(row, column)))
            else:
                b.store(staged, select(result.has(row, column), source.load(bits(size)), 0))
        b.do(copy_commit())
        b.do(copy_wait(0)())

    def _read_pair(self, row: Expr, column: Expr) -> list[Expr]:
        if not self._result.planes:
            return load_run(self._b, self._tile.at(row, column), 2)
        return [load_run(self._b, self._tile.at(column + x, row), 1)[0] for x in range(2)]

    def _stage_pair(self, row: Expr, column: Expr, pair: Sequence[Ref]) -> None:
        b, type = self._b, self._layout.type
        if not self._result.planes:
            b.store(self._tile.at(row, column), pack([ref.load() for ref in pair], type))
            return
        for x in b.unrolled("x", 2):
            b.store(self._tile.at(column + x, row), cast(pair[0].shifted(x).load(), type))

    def _stage_matrices(self, fragments: Fragments, first: Expr) -> None:
        b, lane = self._b, fragments.thread % 32
        for i in b.unrolled("i", fragments.down):
            for j in b.loop("j", self._columns // 8, step=2, unroll=16):
                pairs = (
                    fragments.pair(i, first + j + x, lower)
                    for x, lower in ((0, 0), (0, 1), (1, 0), (1, 1))
                )
                words = [pack([ref.load() for ref in pair], self._layout.type) for pair in pairs]
                row = fragments.row + i * fragments.row_step
                b.do(store_matrices(self._tile.at(lane % 16, (j + lane // 16) * 8, row), *words))

    def _store(self, corner: Corner) -> None:
        b, layout, result = self._b, self._layout, self._result
        if self._map is None:
            for staged, row, column, size in self._runs(corner):
                with b.when(result.has(row, column)):
                    b.store(result.at(corner.batch, row, column), staged.load(bits(size)))
            return
        store = tma_store(3, layout.outer * layout.span, layout.align)
        b.do(proxy_fence())
        with b.when(self._leads):
            for panel in range(layout.inner // layout.width):
                column = corner.column + panel * layout.width
                at = Matrix(result.matrix).coordinates(corner.batch, corner.row, column)
                b.do(store(self._map, self._tile.panel(panel), *at))
            b.do(store_commit())
