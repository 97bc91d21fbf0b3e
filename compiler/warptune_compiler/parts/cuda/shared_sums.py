"""Partial sums in shared memory, where the warps of a block or the blocks of a cluster add up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from warptune_compiler.allocator import Request
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cuda.epilogue import RegisterRuns
from warptune_compiler.parts.cuda.runs import load_run, store_run
from warptune_compiler.parts.epilogue import Run
from warptune_compiler.parts.gating import Gating

TileRun = tuple[Expr, Expr, Sequence[Run]]
"""A row and a column in the tile, and the sums from there on: one run for each half."""


@dataclass(frozen=True)
class SharedSums:
    """`layers` tiles of partial sums in shared memory, with the halves of a column side by side."""

    layers: int
    rows: int
    columns: int
    gating: Gating
    padding: int = 8  # floats after each row, so that a warp's pairs are in different banks

    @property
    def width(self) -> int:
        return self.gating.sums(self.columns)

    @property
    def run(self) -> int:
        """The floats in one read."""
        return gcd(self.width, 4)

    @property
    def count(self) -> int:
        """Of one layer's runs."""
        return self.rows * self.width // self.run

    def request(self) -> Request:
        return 4 * self.layers * self.rows * (self.width + self.padding), 16

    def declare(self, b: Builder) -> PartialSums:
        shape = [self.layers, self.rows, self.width + self.padding]
        return PartialSums(b, self, b.shared("partial", F32, shape))


@dataclass(frozen=True)
class PartialSums:
    b: Builder
    layout: SharedSums
    storage: Tensor

    def put(self, layer: Index, row: Index, column: Expr, acc: Sequence[Run]) -> None:
        values = [value for halves in zip(*acc, strict=True) for value in halves]
        store_run(self.b, self.storage.at(layer, row, self.layout.gating.sums(column)), values)

    def at(self, layer: Index, index: Expr) -> Ref:
        """Of the run with this number."""
        layout = self.layout
        across = layout.width // layout.run
        return self.storage.at(layer, index // across, index % across * layout.run)

    def placed(self, index: Expr, values: Run) -> TileRun:
        layout, gating = self.layout, self.layout.gating
        across = layout.width // layout.run
        row = self.b.let("row", index // across)
        column = self.b.let("column", index % across * gating.columns(layout.run))
        return row, column, gating.separated(values)

    def runs(self) -> Iterator[TileRun]:
        """A loop over the sums of the layers, which the threads share out."""
        b, layout = self.b, self.layout
        for index in b.loop("index", layout.count, b.group.thread, b.group.threads):
            total = b.local("total", F32, [layout.run], fill=0.0)
            for layer in b.unrolled("layer", layout.layers):
                add_to(b, total, self.at(layer, index))
            yield self.placed(index, values_of(total))


def loaded(runs: RegisterRuns) -> Iterator[TileRun]:
    for row, column, halves in runs():
        yield row, column, [[ref.load() for ref in refs] for refs in halves]


def add_to(b: Builder, total: Tensor, ref: Ref) -> None:
    for i, value in enumerate(load_run(b, ref, total.shape[0].high)):
        b.store(total.at(i), total[i] + value)


def values_of(total: Tensor) -> list[Expr]:
    return [total[i] for i in range(total.shape[0].high)]
