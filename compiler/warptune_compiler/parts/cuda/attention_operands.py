"""How a block of an attention kernel reads its queries, keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.mma import op_for
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, minimum, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import U32, bits
from warptune_compiler.parts.attention import Heads, RowMatrix, Span
from warptune_compiler.parts.cuda.mma_multiply import WarpOperand
from warptune_compiler.parts.cuda.operands import Matrix, Window
from warptune_compiler.parts.cuda.runs import join_bits, widest
from warptune_compiler.parts.cuda.streams import Stream
from warptune_compiler.parts.cuda.tiles import Tile, spread
from warptune_compiler.parts.product import Dense


@dataclass(frozen=True)
class KeyWalk:
    """A span of keys, in tiles of `size`."""

    span: Span
    size: int

    @property
    def steps(self) -> Expr:
        return ceil_div(self.span.end - self.span.first, self.size)

    def k_at(self, step: Expr) -> Expr:
        return self.span.first + step * self.size


@dataclass(frozen=True)
class _HeadColumns(Matrix):
    """A matrix with a row for each position, in which several heads may lie side by side."""

    head_dim: int

    @cached_property
    def run(self) -> int:
        return widest(self.type, self.head_dim)


def key_stream(name: str, matrix: RowMatrix, heads: Heads) -> Stream:
    """Tiles of one head's keys or values. What lies past the walk is zeros, and is not read."""
    batch, outer, inner, head_dim = heads.tensor.shape
    head = matrix.kv_head + heads.first
    if heads.layout == "bhld":
        tensor = heads.tensor.reshape(batch * outer, inner, head_dim)
        item, column = matrix.item * outer + head, const(0)
    else:
        tensor = heads.tensor.reshape(batch, outer, inner * head_dim)
        item, column = matrix.item, head * head_dim
    operand = _HeadColumns(Dense(tensor, k_major=True), head_dim.high)

    def window(walk: KeyWalk, key: Expr) -> Window:
        return Window(item, key, walk.span.end, column, column + head_dim)

    return Stream(name, operand, window)


class Queries:
    """A warp's queries as left operands: kept in registers, or read from `tile` for each use.

    The warp has `rows` rows, from the `first` of those that the block has from `top` on.
    """

    def __init__(
        self, b: Builder, matrix: RowMatrix, top: Expr, first: Expr, rows: int, tile: Tile | None
    ) -> None:
        self._b, self._matrix, self._strips = b, matrix, rows // 16
        lane = b.group.thread % 32
        self._operand = (
            None
            if tile is None
            else WarpOperand(op_for(tile.layout.type), tile, True, True, first, rows, lane)
        )
        if tile:
            self._fill(tile, top)
            return
        parts = cdiv(matrix.tensors.workload.head_dim, 16)
        self._held = b.local("queries", U32, [parts, self._strips, 4])
        for own in b.unrolled("own", 2 * self._strips):
            row = b.let("row", top + first + lane // 4 + own * 8)
            for half in b.unrolled("half", 2 * parts):
                pair = self._read(row, half * 8 + lane % 4 * 2, 2)
                b.store(self._held.at(half // 2, own // 2, half % 2 * 2 + own % 2), pair)

    def fragments(self, part: Expr) -> Ref:
        """For 16 elements of `head_dim`, as `multiply_registers` takes them."""
        if self._operand is None:
            return self._held.at(part, 0, 0)
        registers = self._b.local("q_fragments", U32, [self._strips, 4]).at(0, 0)
        self._operand.load(self._b, registers, part * 16)
        return registers

    def _fill(self, tile: Tile, top: Expr) -> None:
        b, layout = self._b, tile.layout
        places = spread(b, layout.outer, layout.inner // 8)
        for line, more, place in places:
            b.store(tile.at(line, place * 8, more), self._read(top + line + more, place * 8, 8))

    def _read(self, row: Expr, column: Expr, count: int) -> Expr:
        """The bits of `count` elements: zeros past `head_dim`, and the last row's past the rows."""
        tensors = self._matrix.tensors
        head_dim, type = tensors.workload.head_dim, tensors.q.tensor.type
        run, row = min(count, widest(type, head_dim)), minimum(row, tensors.rows - 1)
        pieces = []
        for i in range(0, count, run):
            piece = self._matrix.query(row, column + i).load(bits(run * type.bytes))
            pieces.append(self._b.let("piece", select(column + i < head_dim, piece, 0)))
        return join_bits(pieces)
