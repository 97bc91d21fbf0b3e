"""Reads 8-bit weights as words of unsigned codes, as 4-bit ones are read."""

from __future__ import annotations

from functools import reduce
from operator import or_

from warptune.operators.product import ProductWorkload
from warptune_compiler.ir.expr import Expr, cast, minimum
from warptune_compiler.ir.types import U32
from warptune_compiler.parts.int4 import Checkpoint
from warptune_compiler.parts.template import Arguments


class ByteCheckpoint(Checkpoint):
    """An int8 weight's code is 128 more than it. An fp8 weight's code is its bits."""

    @property
    def fixed_zero(self) -> int:
        return 128 if self.quant.format == "int8" else 0

    def code(self, column: Expr, position: Expr) -> Expr:
        stored = self.arguments["qweight"][column, minimum(position, self.k - 1)]
        return cast(stored, U32) ^ self.fixed_zero

    def word(self, column: Expr, index: Expr) -> Expr:
        return reduce(or_, (self.code(column, index * 4 + j) << 8 * j for j in range(4)))

    def scale(self, column: Expr, group: Expr) -> Expr:
        return self.arguments["scales"][column, group]


def checkpoint_of(workload: ProductWorkload, arguments: Arguments) -> Checkpoint:
    assert workload.quant is not None
    return (ByteCheckpoint if workload.quant.bits == 8 else Checkpoint)(workload, arguments)
