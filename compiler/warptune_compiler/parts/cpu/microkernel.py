"""The register-blocked loop that every CPU matrix product comes down to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warptune_compiler.intrinsics.cpu import float_at, prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, broadcast, cast
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.parts.cpu.instructions import Instruction
from warptune_compiler.parts.cpu.packing import extent
from warptune_compiler.parts.cpu.vectors import CACHE_LINE, Vectors
from warptune_compiler.parts.epilogue import Run
from warptune_compiler.parts.gating import Gating
from warptune_compiler.parts.template import covering
from warptune_compiler.space import Config

ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14)
VECTORS = (1, 2, 3, 4, 5, 6, 8, 12)
PREFETCHES = (0, 8, 24, 64)  # steps of k ahead
LINE_STEPS = CACHE_LINE // 4  # the steps of k that one cache line of a row lasts
_STREAMS = 8

Accumulators = dict[tuple[int, int], Tensor]
"""A variable for each row and vector, so that the compiler keeps them all in registers."""

Panel = Callable[[Expr], Sequence[Ref]]
"""The tile's weights: from k to the start of each run of its columns."""


@dataclass(frozen=True)
class Row:
    """A row of a, which moves by `step` with each k. It gives the bits of one lane."""

    first: Ref
    step: Index = 1
    address: Expr | None = None  # if set, it is read there: at `first`, or in a row of zeros
    lone: bool = False  # the last bfloat16 of an odd k, which is paired with zero

    def at(self, k: Expr) -> Expr:
        if self.lone:
            return bitcast(bitcast(cast(self.first.load(), F32), U32) >> 16, F32)
        if self.address is not None:
            return float_at(self.address, k * self.first.type.bytes)
        return self.first.shifted(k * self.step).load(F32)


@dataclass(frozen=True)
class Lookahead:
    """Prefetches for later work. `fetch(k)` comes before every `spacing` steps."""

    fetch: Callable[[Expr], None]
    spacing: int


@dataclass(frozen=True)
class Microkernel:
    simd: Vectors
    rows: int
    vectors: int  # of sums in a row
    unroll: int
    prefetch: int
    gating: Gating
    instruction: Instruction

    @staticmethod
    def of(simd: Vectors, config: Config, gating: Gating, instruction: Instruction) -> Microkernel:
        rows, vectors = int(config["rows"]), int(config["vectors"])
        unroll, distance = int(config["unroll"]), int(config["prefetch"])
        return Microkernel(simd, rows, vectors, unroll, distance, gating, instruction)

    @property
    def steps(self) -> int:
        """The steps of k that one vector of b holds."""
        return self.instruction.b_steps

    @property
    def width(self) -> int:
        """How many sums a row has."""
        return self.vectors * self.simd.lanes

    @property
    def columns(self) -> int:
        """How many columns of the result they make."""
        return self.gating.columns(self.width)

    @property
    def registers(self) -> int:
        return self.rows * self.vectors + min(self.rows, self.vectors) + 1

    def cycles(self, rows: int, b_cycles_per_vector: float) -> float:
        """For a step of k with that many rows: bound by the multipliers, their latency, or loads.

        The other instructions are not free, least of all on a core that another thread shares.
        """
        loads = rows + self.vectors * (2 if self.prefetch else 1)
        fetching = b_cycles_per_vector * self.vectors
        busy = max(rows * self.vectors / 2, 4, 0.6 * loads, fetching)
        cycles = busy + 0.22 * loads + 0.15 * fetching + 0.05 / self.unroll
        return cycles / self.instruction.a_steps

    def zeros(self, b: Builder) -> Accumulators:
        return {
            (i, j): b.local("sum", self.instruction.sums.x(self.simd.lanes), fill=0)
            for i in range(self.rows)
            for j in range(self.vectors)
        }

    def panel_from(self, first: Ref) -> Panel:
        """The packed panel that starts there."""
        starts = self.gating.starts(self.columns * self.steps)
        return lambda k: [first.shifted(k * self.width + start) for start in starts]

    def accumulate(
        self,
        b: Builder,
        acc: Accumulators,
        rows: Sequence[Row],
        panel: Panel,
        depth: Expr,
        lookahead: Lookahead | None,
    ) -> None:
        if lookahead is None:
            for k in b.loop("k", depth, step=self.steps, unroll=self.unroll):
                self._multiply(b, acc, rows, panel, k)
            return
        for start in b.loop("start", depth, step=lookahead.spacing):
            lookahead.fetch(start)
            steps = extent(b, "steps", depth, start, lookahead.spacing)
            for k in b.loop("k", steps, step=self.steps, unroll=self.unroll):
                self._multiply(b, acc, rows, panel, start + k)

    def accumulate_in_streams(
        self, b: Builder, acc: Accumulators, rows: Sequence[Row], panel: Panel, depth: Expr
    ) -> None:
        """For a panel that is read once, from far away: several streams outrun a single one."""
        length = b.let("length", depth // (_STREAMS * self.steps) * self.steps)
        for k in b.loop("k", length, step=self.steps):
            for stream in b.loop("stream", _STREAMS, unroll=self.unroll):
                self._multiply(b, acc, rows, panel, stream * length + k)
        for k in b.loop("k", depth, length * _STREAMS, self.steps):
            self._multiply(b, acc, rows, panel, k)

    def _multiply(
        self, b: Builder, acc: Accumulators, rows: Sequence[Row], panel: Panel, k: Expr
    ) -> None:
        simd, firsts = self.instruction.panel_vectors(self.simd), panel(k)
        for first, following in zip(firsts, panel(k + 1), strict=True) if self.prefetch else ():
            pitch = (following.index - first.index) * first.type.bytes
            for line in range(0, self.columns * self.steps * first.type.bytes, CACHE_LINE):
                b.do(prefetch(first, pitch * self.prefetch + line))
        columns = range(0, self.columns * self.steps, simd.lanes * self.steps)
        loaded = (simd.load(first.shifted(j)) for first in firsts for j in columns)
        for i, vectors in enumerate(zip(*map(self.instruction.unpack, loaded), strict=True)):
            self.step(b, acc, [broadcast(row.at(k + i), simd.lanes) for row in rows], vectors)

    def step(self, b: Builder, acc: Accumulators, a: Run, vectors: Run) -> None:
        """Hold the shorter side in registers, and pass the longer one by it."""
        loaded = dict[tuple[str, int], Expr]()

        def operand(name: str, values: Run, index: int, uses: int) -> Expr:
            if (name, index) not in loaded:
                value = values[index]
                loaded[name, index] = self.simd.held(b, name, value) if uses > 1 else value
            return loaded[name, index]

        for i, j in sorted(acc, key=lambda at: at if self.rows >= self.vectors else at[::-1]):
            x, y = operand("a", a, i, self.vectors), operand("b", vectors, j, self.rows)
            b.store(acc[i, j].at(), self.instruction.multiply_add(acc[i, j][()], x, y))


def vector_choices(vectors: int, gating: Gating, counts: Sequence[int] = VECTORS) -> Sequence[int]:
    """The widths of a tile that are worth trying, for a result of this many vectors."""
    return covering(gating.sums(vectors), [each for each in counts if each % gating.sums(1) == 0])
