"""Reads 4-bit weights in any checkpoint format. Only the repacking launches use this."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_

from warptune.workloads import Gemv
from warptune_compiler.ir.expr import Expr, cast, const, select
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.templates.template import Arguments

MLC_ZERO = 7


@dataclass(frozen=True)
class Checkpoint:
    gemv: Gemv
    arguments: Arguments

    @property
    def format(self) -> str:
        assert self.gemv.quant is not None
        return self.gemv.quant.format

    @property
    def has_zeros(self) -> bool:
        return self.format != "mlc"

    @property
    def k(self) -> int:
        return self.arguments["a"].shape[2].high

    def word(self, column: Expr, index: Expr) -> Expr:
        """The codes of k = 8 index + j in nibble j. Past the end of k they mean nothing."""
        qweight = self.arguments["qweight"]
        if self.format == "awq":
            return reduce(or_, (self._awq_code(column, index * 8 + j) << 4 * j for j in range(8)))
        stored = self._by_column(qweight.shape)[1]
        at = self._by_column((column, index))
        return select(index < stored, qweight[at], const(0, U32))

    def scale(self, column: Expr, group: Expr) -> Expr:
        """As it is stored."""
        return self.arguments["scales"][self._by_column((column, group))]

    def zero(self, column: Expr, group: Expr) -> Expr:
        """As an integer from 0 to 15."""
        if not self.has_zeros:
            return const(MLC_ZERO, U32)
        stored = self._nibble(self.arguments["qzeros"][group, column // 8], column)
        return (stored + 1) & 15 if self.format == "gptq" else stored

    def zero_f32(self, column: Expr, group: Expr) -> Expr:
        return cast(self.zero(column, group), F32)

    def _by_column(self, pair: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return pair if (self.format, self.gemv.layout) == ("mlc", "nt") else pair[::-1]

    def _awq_code(self, column: Expr, k: Expr) -> Expr:
        word = select(k < self.k, self.arguments["qweight"][k, column // 8], const(0, U32))
        return self._nibble(word, column)

    def _nibble(self, word: Expr, column: Expr) -> Expr:
        j = column % 8
        position = j % 2 * 4 + j // 2 if self.format == "awq" else j
        return (word >> position * 4) & 15
