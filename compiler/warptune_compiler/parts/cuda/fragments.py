"""Tensor-core sums as a warp holds them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.parts.cuda.epilogue import RegisterRun
from warptune_compiler.parts.gating import UNGATED, Gating


@dataclass(frozen=True)
class Fragments:
    """`acc` is [down, across, 4], of 16x8 fragments. The first is at (`row`, `column`)."""

    b: Builder
    acc: Tensor
    row: Expr
    column: Expr
    row_step: int
    thread: Expr
    gating: Gating = UNGATED

    @property
    def down(self) -> int:
        return self.acc.shape[0].high

    @property
    def across(self) -> int:
        """The fragments in one row of the result."""
        return self.gating.columns(self.acc.shape[1].high)

    def pair(self, i: Index, j: Expr, lower: Index) -> list[Ref]:
        """The thread's two neighbouring sums in the upper or lower 8 rows of a fragment."""
        return [self.acc.at(i, j, lower * 2 + x) for x in range(2)]

    def runs(self, first: Index = 0, count: int | None = None) -> Iterator[RegisterRun]:
        """The pairs in `count` columns of fragments, counted from the `first` of them."""
        b, lane = self.b, self.thread % 32
        for i in b.unrolled("i", self.down):
            for lower in b.unrolled("lower", 2):
                row = b.let("row", self.row + lane // 4 + (i * self.row_step + lower * 8))
                for j in b.unrolled("j", count or self.across):
                    column = b.let("column", self.column + lane % 4 * 2 + j * 8)
                    starts = self.gating.starts(self.across)
                    yield row, column, [self.pair(i, j + first + at, lower) for at in starts]
