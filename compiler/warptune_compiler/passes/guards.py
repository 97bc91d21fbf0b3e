"""Finds what differs between a block's threads, and moves such guards off barriers."""

from __future__ import annotations

import itertools
from dataclasses import replace

from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Expr, Var, const, select
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Buffer, Load, Scope
from warptune_compiler.ir.stmt import Allocate, Barrier, Block, For, If, Let, Stmt, View
from warptune_compiler.ir.types import BOOL


class Guards:
    def __init__(self, kernel: Kernel) -> None:
        region, self._written = kernel.region, kernel.launch.written
        self._varying: set[Var] = {region.thread}
        self._names = (f"guard_{i}" for i in itertools.count())
        for stmt in walk.statements(region.body):
            if isinstance(stmt, Let | For) and self.varies(*walk.operands(stmt)):
                self._varying.add(stmt.var)

    def varies(self, *roots: Expr) -> bool:
        return any(map(self._varies, roots))

    def _varies(self, expr: Expr) -> bool:
        if isinstance(expr, Call):
            return expr.intrinsic.votes_at is None
        if isinstance(expr, Var):
            return expr in self._varying
        if isinstance(expr, Load) and not self._is_input(expr.ref.buffer):
            return True
        return self.varies(*expr.children)

    def _is_input(self, buffer: Buffer) -> bool:
        """Whether all threads that read one element of it get the same value."""
        return buffer.scope is Scope.GLOBAL and buffer.name not in self._written

    def pushed_inside(self, stmt: If) -> list[Stmt]:
        """The same work, with every barrier reached by all threads."""
        holds = Var(BOOL, next(self._names))
        self._varying.add(holds)
        sides = self._guarded(holds, stmt.then), self._guarded(~holds, stmt.otherwise)
        return [Let(holds, stmt.condition), *sides[0], *sides[1]]

    def _guarded(self, guard: Expr, block: Block) -> Block:
        result: list[Stmt] = []
        for stays_inside, run in itertools.groupby(block, _can_stay_inside):
            stmts = tuple(run)
            result += (
                [If(guard, stmts)] if stays_inside else [self._lifted(guard, s) for s in stmts]
            )
        return tuple(result)

    def _lifted(self, guard: Expr, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Let) and any(map(_reads_memory, walk.subexpressions(stmt.value))):
            return replace(stmt, value=select(guard, stmt.value, const(0, stmt.value.type)))
        return walk.map_blocks(stmt, lambda inner: self._guarded(guard, inner))


def count_barriers(block: Block) -> int:
    return sum(isinstance(stmt, Barrier) for stmt in walk.statements(block))


def _reads_memory(expr: Expr) -> bool:
    return isinstance(expr, Load) or (isinstance(expr, Call) and bool(expr.intrinsic.effects))


def _can_stay_inside(stmt: Stmt) -> bool:
    """Names must come out, since the statements after a barrier may use them."""
    return not isinstance(stmt, Let | Allocate | View) and not count_barriers((stmt,))
