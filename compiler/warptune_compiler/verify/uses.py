"""What a statement itself reads and writes, in any scope."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Select, const
from warptune_compiler.ir.intrinsic import Call, Intrinsic
from warptune_compiler.ir.memory import Load, Ref, TensorMap


@dataclass(frozen=True)
class Use:
    ref: Ref
    writes: bool
    size: int | None  # None if it may be anywhere in the buffer
    align: int
    how: Intrinsic | None = None
    guarded: bool = False  # by a select
    remote: bool = False  # in another block of the cluster


def uses_of(stmt: s.Stmt) -> Iterator[Use]:
    """Not those of the blocks inside it. A prefetch has no effects, so it is no use."""
    exprs = walk.own_expressions(stmt)
    guarded = any(isinstance(expr, Select) for expr in exprs)
    for expr in exprs:
        if isinstance(expr, Load):
            yield Use(expr.ref, False, expr.type.bytes, expr.type.bytes, guarded=guarded)
        elif isinstance(expr, Call):
            yield from _of_call(expr)
    if isinstance(stmt, s.Store):
        yield Use(stmt.ref, True, stmt.value.type.bytes, stmt.value.type.bytes)


def _of_call(call: Call) -> Iterator[Use]:
    for effect in call.intrinsic.effects:
        place = call.arguments[effect.argument]
        if isinstance(place, TensorMap):
            place = Ref(place.type, place.buffer, const(0))
        if isinstance(place, Ref):
            size, align = effect.bytes, effect.align
            yield Use(place, effect.writes, size, align, call.intrinsic, remote=effect.remote)
