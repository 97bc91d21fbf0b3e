"""A block's threads as a grid over k and n, multiplying on the CUDA cores.

Each weight is read once for all of the block's rows. Sums go through registers, then shuffles,
then shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.scalar import shuffle_xor
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Index
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cuda.shared_sums import PartialSums, SharedSums
from warptune_compiler.parts.cuda.weights import Loaded, Weights
from warptune_compiler.space import Config

BATCH_ROWS = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class ThreadGrid:
    weights: Weights
    rows: int
    own: int  # a thread's loads along n
    along: int  # threads along k
    across: int  # and along n
    loads: int  # a thread's along k, in one step

    @staticmethod
    def of(weights: Weights, config: Config, loads: int) -> ThreadGrid:
        names = ("batch_rows", "rows_per_thread", "threads_k", "threads_n")
        rows, own, along, across = (int(config[name]) for name in names)
        return ThreadGrid(weights, rows, own, along, across, loads)

    @property
    def threads(self) -> int:
        return self.along * self.across

    @property
    def tile(self) -> tuple[int, int, int]:
        """The block's m and n, and one step's k."""
        weights = self.weights
        depth = self.along * self.loads * weights.depth
        return self.rows, self.across * self.own * weights.columns, depth

    @property
    def load_sums(self) -> int:
        """That one load adds to, in each row."""
        return self.weights.product.gating.sums(self.weights.columns)

    @property
    def thread_sums(self) -> int:
        return self.rows * self.own * self.load_sums

    @property
    def layers(self) -> int:
        """The warps along k."""
        if self.weights.k_major:
            return cdiv(self.along, 32)
        return self.along // min(self.along, max(32 // self.across, 1))

    @property
    def shared_sums(self) -> SharedSums:
        gating = self.weights.product.gating
        return SharedSums(self.layers, self.rows, self.tile[1], gating, padding=0)

    @property
    def instructions(self) -> int:
        """Of one thread, in one step."""
        each_k = self.own * self.load_sums * (self.rows + self.weights.decoding) + self.rows
        return self.loads * self.weights.depth * each_k + 10

    @property
    def read_bytes(self) -> float:
        """That the block reads in one step, less the activations that a warp's lanes share."""
        weights, (rows, n, k) = self.weights, self.tile
        activations = rows * k * weights.product.a.type.bytes * self.threads / 32 / self.layers
        return weights.product.gating.sums(n) * k * weights.bytes_per_weight + activations

    @property
    def multiplies(self) -> int:
        """Of one thread, for each of its `loads`."""
        return self.thread_sums * self.weights.depth


class ThreadSums:
    """One thread's part of the grid."""

    def __init__(self, b: Builder, grid: ThreadGrid) -> None:
        self._b, self._grid, thread, weights = b, grid, b.group.thread, grid.weights
        # Neighbouring threads follow the weights' contiguous axis.
        if weights.k_major:
            z, x = thread % grid.along, thread // grid.along % grid.across
        else:
            z, x = thread // grid.across % grid.along, thread % grid.across
        self._z, self._x = b.let("z", z), b.let("x", x)
        self.columns = [self._column(i) for i in range(grid.own)]
        """Of the thread's loads, within the tile."""
        self._acc = b.local("sums", F32, [grid.rows, grid.own, grid.load_sums], fill=0.0)

    def offset(self, load: Index) -> Expr:
        """Where one of the thread's loads starts along k, within a step."""
        return (self._z + load * self._grid.along) * self._grid.weights.depth

    def multiply(
        self, loaded: Sequence[Loaded], activations: Callable[[Expr], Sequence[Expr]]
    ) -> None:
        """Adds a load for each of `columns`, times the matching `activations` of each row."""
        b, acc = self._b, self._acc
        decoded = [self._grid.weights.floats(b, each) for each in loaded]
        for i in b.unrolled("i", self._grid.rows):
            values = [b.let("a", value) for value in activations(i)]
            for j, lines in enumerate(decoded):
                for c, line in enumerate(lines):
                    products = (x * weight for x, weight in zip(values, line, strict=True))
                    b.store(acc.at(i, j, c), sum(products, acc[i, j, c]))

    def put(self) -> PartialSums:
        """Adds up each warp's sums along k, and stores them in shared memory."""
        b, grid, gating = self._b, self._grid, self._grid.weights.product.gating
        partial, together = grid.shared_sums.declare(b), grid.along // grid.layers
        stride = 1 if grid.weights.k_major else grid.across
        for i in b.unrolled("i", grid.rows):
            for j in b.unrolled("j", grid.own):
                totals = [self._acc[i, j, c] for c in range(grid.load_sums)]
                for bit in range(together.bit_length() - 1):
                    totals = [b.let("total", x + shuffle_xor(x, stride << bit)) for x in totals]
                with b.when((self._z % together).eq(0)):
                    partial.put(self._z // together, i, self._column(j), gating.separated(totals))
        return partial

    def _column(self, load: Index) -> Expr:
        return (self._x + load * self._grid.across) * self._grid.weights.columns
