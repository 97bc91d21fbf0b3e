"""Multiplies float32 tiles in shared memory on the CUDA cores, into the registers of one thread."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cuda.epilogue import RegisterRun
from warptune_compiler.parts.cuda.runs import load_run
from warptune_compiler.parts.cuda.tiles import Tile
from warptune_compiler.parts.gating import UNGATED, Gating

QUAD = 4  # floats in the widest load


@dataclass(frozen=True)
class ThreadOperand:
    """A thread's rows of a tile: runs of `run`, interleaved with the other threads' runs."""

    tile: Tile
    k_major: bool
    position: Expr
    threads: int
    count: int
    gating: Gating = UNGATED  # its first runs are of the weights' first half

    @property
    def run(self) -> int:
        return 1 if self.k_major else min(self.gating.columns(self.count), QUAD)

    def row(self, index: Expr) -> Expr:
        """The first row of the thread's run with this number."""
        return (index * self.threads + self.position) * self.run

    def load(self, b: Builder, k: Expr) -> Tensor:
        """Four steps of k for each row."""
        values, at = b.local("values", F32, [self.count, QUAD]), self.tile.at
        for i in b.unrolled("i", self.count // self.run):
            if self.k_major:
                is_apart = self.threads % 8 == 0
                line = at(self.position, k, i * self.threads) if is_apart else at(self.row(i), k)
                for j, value in enumerate(load_run(b, line, QUAD)):
                    b.store(values.at(i, j), value)
                continue
            for step in b.unrolled("step", QUAD):
                for j, value in enumerate(load_run(b, at(k + step, self.row(i)), self.run)):
                    b.store(values.at(i * self.run + j, step), value)
        return values


class SimtMultiply:
    def __init__(self, b: Builder, left: ThreadOperand, right: ThreadOperand) -> None:
        self._b, self._left, self._right = b, left, right
        self._acc = b.local("sums", F32, [left.count, right.count], fill=0.0)

    def multiply(self, depth: int) -> None:
        b, acc, left, right = self._b, self._acc, self._left, self._right
        for k in b.loop("k", depth, step=QUAD, unroll=min(depth // QUAD, 4)):
            x, y = left.load(b, k), right.load(b, k)
            for step in b.unrolled("step", QUAD):
                for i in b.unrolled("i", left.count):
                    for j in b.unrolled("j", right.count):
                        b.store(acc.at(i, j), acc[i, j] + x[i, step] * y[j, step])

    def runs(self) -> Iterator[RegisterRun]:
        b, left, right = self._b, self._left, self._right
        each = right.gating.columns(right.count)
        for i in b.unrolled("i", left.count):
            row = b.let("row", left.row(i // left.run) + i % left.run)
            for j in b.unrolled("j", each // right.run):
                firsts = (self._acc.at(i, j * right.run + at) for at in right.gating.starts(each))
                runs = [[first.shifted(x) for x in range(right.run)] for first in firsts]
                yield row, b.let("column", right.row(j)), runs
