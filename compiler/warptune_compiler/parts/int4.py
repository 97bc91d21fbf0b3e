"""Reads 4-bit weights in any checkpoint format, for the launches that repack them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from warptune.operators.int4 import MLC_ZERO
from warptune.operators.product import ProductWorkload
from warptune.operators.quant import Quant
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, const, minimum, select
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32, I32, U32
from warptune_compiler.parts.template import Arguments


@dataclass(frozen=True)
class Checkpoint:
    """The weights as `workload.columns` columns of `k` codes, with each group's rows together.

    A gated layer's second half starts at column n. Call `sort_rows` before reading any codes.
    """

    workload: ProductWorkload
    arguments: Arguments
    order: Tensor | None = None  # with `act_order`, the stored row at each sorted position

    @property
    def quant(self) -> Quant:
        assert self.workload.quant is not None
        return self.workload.quant

    @property
    def has_zeros(self) -> bool:
        return "qzeros" in self.arguments.tensors

    @property
    def fixed_zero(self) -> int:
        """The zero point of a format that stores none."""
        return MLC_ZERO

    @property
    def k(self) -> int:
        return self.workload.terms

    def sort_rows(self, b: Builder) -> Checkpoint:
        """The same weights, after a launch that sorts their rows by group if they need it.

        Whatever `g_idx` holds, every position names some row, since it may change after its check.
        """
        if not self.quant.act_order:
            return self
        order, size = b.workspace("order", I32, [self.k]), self.workload.group_size
        with b.launch("sort_rows", self.workload.groups, 1, prepares=True) as (group, _):
            end = b.let("end", minimum((group + 1) * size, self.k))
            position = b.local("position", I32, fill=group * size)
            for row in b.loop("row", self.k):
                is_member = self.arguments["g_idx"][row].eq(cast(group, U32))
                with b.when(is_member & (position[()] < end)):
                    b.store(order.at(position[()]), row)
                    b.store(position.at(), position[()] + 1)
            for unfilled in b.loop("unfilled", end, b.let("filled", position[()])):
                b.store(order.at(unfilled), 0)
        return replace(self, order=order)

    def row(self, position: Expr) -> Expr:
        """The stored row, and so the element of `a`, at a sorted position that is under `k`."""
        if not self.quant.act_order:
            return position
        assert self.order is not None
        return self.order[position]

    def code(self, column: Expr, position: Expr) -> Expr:
        """One weight's four bits. Past the end of k they mean nothing."""
        qweight, row = self.arguments["qweight"], self.row(minimum(position, self.k - 1))
        if self.quant.format == "awq":
            return self._nibble(qweight[row, column // 8], column)
        return self._nibble(qweight[self._by_column((column, row // 8))], row)

    def word(self, column: Expr, index: Expr) -> Expr:
        """The codes of positions 8 index + j in nibble j. Past the end of k they mean nothing."""
        if self.quant.format == "awq" or self.quant.act_order:
            return reduce(or_, (self.code(column, index * 8 + j) << 4 * j for j in range(8)))
        qweight = self.arguments["qweight"]
        stored = self._by_column(qweight.shape)[1]
        return select(index < stored, qweight[self._by_column((column, index))], const(0, U32))

    def scale(self, column: Expr, group: Expr) -> Expr:
        """As it is stored."""
        return self.arguments["scales"][self._by_column((column, group))]

    def zero(self, column: Expr, group: Expr) -> Expr:
        """As an integer from 0 to 15."""
        if not self.has_zeros:
            return const(self.fixed_zero, U32)
        stored = self._nibble(self.arguments["qzeros"][group, column // 8], column)
        return (stored + 1) & 15 if self.quant.format == "gptq" else stored

    def zero_f32(self, column: Expr, group: Expr) -> Expr:
        return cast(self.zero(column, group), F32)

    def _by_column(self, pair: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return pair if (self.quant.format, self.workload.layout) == ("mlc", "nt") else pair[::-1]

    def _nibble(self, word: Expr, element: Expr) -> Expr:
        j = element % 8
        position = j % 2 * 4 + j // 2 if self.quant.format == "awq" else j
        return (word >> position * 4) & 15
