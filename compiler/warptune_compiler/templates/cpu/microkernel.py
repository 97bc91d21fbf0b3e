"""The register-blocked loop that every CPU matrix product comes down to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warptune_compiler.intrinsics.cpu import prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, broadcast, cast
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.space import Config
from warptune_compiler.templates.cpu.vectors import Vectors

CACHE_LINE = 64
PREFETCHES = (0, 8, 24, 64)  # steps of k ahead

Accumulators = dict[tuple[int, int], Tensor]
"""A variable for each row and vector, so that the compiler keeps them all in registers."""


@dataclass(frozen=True)
class Microkernel:
    simd: Vectors
    rows: int
    vectors: int
    unroll: int
    prefetch: int

    @staticmethod
    def of(simd: Vectors, config: Config) -> Microkernel:
        knobs = (int(config[name]) for name in ("rows", "vectors", "unroll", "prefetch"))
        return Microkernel(simd, *knobs)

    @property
    def columns(self) -> int:
        return self.vectors * self.simd.lanes

    def why_invalid(self) -> str | None:
        needed = self.rows * self.vectors + min(self.rows, self.vectors) + 1
        if needed > self.simd.registers:
            return f"the tile needs {needed} vector registers, of {self.simd.registers}"
        return None

    def cycles(self, b_cycles_per_vector: float = 0.0) -> float:
        """For one step of k: bound by the multipliers, their latency, or the loads."""
        loads = (self.rows + self.vectors) * 0.6 + 1 / self.unroll
        busy = max(self.rows * self.vectors / 2, 4, loads, b_cycles_per_vector * self.vectors)
        return busy + 0.15 * loads

    def zeros(self, b: Builder) -> Accumulators:
        return {
            (i, j): b.local("sum", self.simd.type, fill=self.simd.zero)
            for i in range(self.rows)
            for j in range(self.vectors)
        }

    def accumulate(
        self,
        b: Builder,
        acc: Accumulators,
        depth: Index,
        rows: Sequence[Ref],
        step: Index,
        b_at: Callable[[Expr], Ref],
    ) -> None:
        """`rows` of a move by `step` with each k. `b_at(k)` is the first of the tile's columns."""
        for k in b.loop("k", depth, unroll=self.unroll):
            first = b_at(k)
            if self.prefetch:
                pitch = (b_at(k + 1).index - first.index) * first.type.bytes
                for line in range(0, self.columns * first.type.bytes, CACHE_LINE):
                    b.do(prefetch(first, pitch * self.prefetch + line))
            self._step(b, acc, [row.shifted(k * step) for row in rows], first)

    def _step(self, b: Builder, acc: Accumulators, a: list[Ref], first: Ref) -> None:
        """Hold the shorter side in registers, and pass the longer one by it."""
        simd, loaded = self.simd, dict[tuple[str, int], Expr]()

        def operand(name: str, index: int, uses: int) -> Expr:
            if (name, index) not in loaded:
                if name == "a":
                    value = broadcast(cast(a[index].load(), F32), simd.lanes)
                else:
                    value = simd.load(first.shifted(index * simd.lanes))
                loaded[name, index] = simd.held(b, name, value) if uses > 1 else value
            return loaded[name, index]

        for i, j in sorted(acc, key=lambda at: at if self.rows >= self.vectors else at[::-1]):
            term = operand("a", i, self.vectors) * operand("b", j, self.rows)
            b.store(acc[i, j].at(), acc[i, j][()] + term)
