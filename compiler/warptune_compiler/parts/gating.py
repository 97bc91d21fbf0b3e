"""Gating: two sums, one from each half of the weights' columns, make one element of the result.

A main loop only computes sums. It asks a `Gating` which weights they take, and which of them
belong together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from warptune.operators.fused import FusedWorkload
from warptune.operators.product import ProductWorkload
from warptune_compiler.ir.expr import Expr

N = TypeVar("N", int, Expr)
T = TypeVar("T")


@dataclass(frozen=True)
class Gating:
    """A row of sums has all of the gate's half and then all of the other, as the weights do."""

    halves: int = 1  # 2 for a gated layer

    @staticmethod
    def of(workload: FusedWorkload) -> Gating:
        return Gating(2 if isinstance(workload, ProductWorkload) and workload.gated else 1)

    def sums(self, columns: N) -> N:
        """How many sums make this many columns of the result."""
        return columns * self.halves

    def columns(self, sums: N) -> N:
        """How many columns of the result this many sums make."""
        return sums // self.halves

    def starts(self, columns: N) -> list[N]:
        """Where each half starts, in the row of sums for this many columns."""
        return [columns * half for half in range(self.halves)]

    def locate(self, index: Expr, sums: int) -> tuple[Expr, Expr]:
        """The half and the column of the sum at `index`, in a row of this many."""
        return index // self.columns(sums), index % self.columns(sums)

    def by_column(self, sums: Sequence[T]) -> list[Sequence[T]]:
        """A row of sums, as the epilogue takes it: for each column, its sum from each half."""
        columns = self.columns(len(sums))
        return [sums[column::columns] for column in range(columns)]

    def separated(self, sums: Sequence[T]) -> list[Sequence[T]]:
        """A run for each half, from sums in which the halves of each column are neighbours."""
        return [sums[half :: self.halves] for half in range(self.halves)]


UNGATED = Gating()
