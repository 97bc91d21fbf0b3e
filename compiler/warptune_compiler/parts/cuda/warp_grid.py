"""A block's warps as a grid over m, n and k, with the weights as the tensor cores' left operand.

So the sums come out transposed. Rows g and g + 8 of an instruction are one pair of columns: two
neighbours, or a gated layer's two halves of one column.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Index
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cuda.epilogue import RegisterRun
from warptune_compiler.parts.cuda.shared_sums import PartialSums, SharedSums, loaded
from warptune_compiler.parts.gating import Gating


@dataclass(frozen=True)
class WarpGrid:
    gating: Gating
    groups: int  # of 8 rows, in one warp
    strips: int  # of 8 pairs of columns, the same
    down: int  # warps along m
    across: int  # along n
    along: int  # along k

    @property
    def threads(self) -> int:
        return 32 * self.down * self.across * self.along

    @property
    def rows(self) -> int:
        return 8 * self.groups * self.down

    @property
    def columns(self) -> int:
        """Of the result."""
        return self.gating.columns(16 * self.strips * self.across)

    @property
    def thread_sums(self) -> int:
        return 4 * self.groups * self.strips

    @property
    def shared_sums(self) -> SharedSums:
        """Lanes store to every second row, which this padding puts in other banks."""
        return SharedSums(self.along, self.rows, self.columns, self.gating, padding=4)


class WarpSums:
    """One warp's part. Lane 4 g + q has pair g of each strip, in rows 2 q and 2 q + 1 of eight."""

    def __init__(self, b: Builder, grid: WarpGrid) -> None:
        self.b, self.grid, thread = b, grid, b.group.thread
        warp = b.let("warp", thread // 32)
        self.g, self.q = b.let("g", thread % 32 // 4), b.let("q", thread % 4)
        self._strip = b.let("strip", warp % grid.across * grid.strips)
        self.row = b.let("warp_m", warp // grid.across % grid.down * (8 * grid.groups))
        self.layer = b.let("layer", warp // (grid.across * grid.down) % grid.along)
        self.acc = b.local("sums", F32, [grid.strips, grid.groups, 4], fill=0.0)

    def column(self, strip: Index) -> Expr:
        """Where the lane's pair in one of the warp's strips starts, within the tile."""
        return ((self._strip + strip) * 8 + self.g) * self.grid.gating.columns(2)

    def runs(self) -> Iterator[RegisterRun]:
        b, grid = self.b, self.grid
        for strip in b.unrolled("strip", grid.strips):
            column = b.let("column", self.column(strip))
            for group in b.unrolled("group", grid.groups):
                for i in b.unrolled("i", 2):
                    pair = [self.acc.at(strip, group, i + 2 * c) for c in range(2)]
                    row = b.let("row", self.row + self.q * 2 + (group * 8 + i))
                    yield row, column, grid.gating.separated(pair)

    def put(self) -> PartialSums:
        """Stores the sums in shared memory, for the layers to be added up."""
        partial = self.grid.shared_sums.declare(self.b)
        for row, column, acc in loaded(self.runs):
            partial.put(self.layer, row, column, acc)
        return partial
