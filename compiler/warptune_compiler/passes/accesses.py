"""What a statement does to shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from warptune_compiler.ir import walk
from warptune_compiler.ir.intrinsic import Call, Queue
from warptune_compiler.ir.memory import Load, Ref, Scope
from warptune_compiler.ir.stmt import Stmt, Store


class Access(NamedTuple):
    ref: Ref
    writes: bool
    bytes: int | None  # None if it may be anywhere in the buffer
    queue: Queue | None = None  # what completes it, if it is asynchronous


def shared_accesses(stmt: Stmt) -> list[Access]:
    """Those of the statement itself, not of the blocks inside it."""
    return [access for access in _accesses(stmt) if access.ref.buffer.scope is Scope.SHARED]


def _accesses(stmt: Stmt) -> Iterator[Access]:
    for expr in walk.own_expressions(stmt):
        if isinstance(expr, Load):
            yield Access(expr.ref, False, expr.type.bytes)
        elif isinstance(expr, Call):
            for effect in expr.intrinsic.effects:
                if isinstance(ref := expr.arguments[effect.argument], Ref):
                    yield Access(ref, effect.writes, effect.bytes, expr.intrinsic.issues)
    if isinstance(stmt, Store):
        yield Access(stmt.ref, True, stmt.value.type.bytes)
