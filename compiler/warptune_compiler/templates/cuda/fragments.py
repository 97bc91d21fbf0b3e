"""Tensor-core sums as a warp holds them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.templates.cuda.epilogue import RegisterRun


@dataclass(frozen=True)
class Fragments:
    """`acc` is [down, halves * across, 4], of 16x8 pieces. The first is at (`row`, `column`)."""

    acc: Tensor
    row: Expr
    column: Expr
    row_step: int
    thread: Expr
    halves: int = 1

    @property
    def down(self) -> int:
        return self.acc.shape[0].high

    @property
    def across(self) -> int:
        return self.acc.shape[1].high // self.halves

    def pair(self, i: Index, j: Expr, lower: Index, half: int = 0) -> list[Ref]:
        """The thread's two neighbouring sums in the upper or lower 8 rows of a piece."""
        return [self.acc.at(i, j + half * self.across, lower * 2 + x) for x in range(2)]

    def runs(self, b: Builder, first: Index = 0, count: int | None = None) -> Iterator[RegisterRun]:
        """The pairs in `count` columns of pieces. Columns are counted from the `first` piece."""
        lane = self.thread % 32
        for i in b.unrolled("i", self.down):
            for lower in b.unrolled("lower", 2):
                row = b.let("row", self.row + lane // 4 + (i * self.row_step + lower * 8))
                for j in b.unrolled("j", count or self.across):
                    column = b.let("column", self.column + lane % 4 * 2 + j * 8)
                    yield (
                        row,
                        column,
                        [self.pair(i, j + first, lower, h) for h in range(self.halves)],
                    )
