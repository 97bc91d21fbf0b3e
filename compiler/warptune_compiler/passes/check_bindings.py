"""Checks that all work is bound to a launch's threads, while names are still the author's."""

from __future__ import annotations

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import walk
from warptune_compiler.ir.function import Function
from warptune_compiler.ir.memory import Ref, TensorMap
from warptune_compiler.ir.stmt import Allocate, Block, For, Region, Stmt


def check_bindings(function: Function) -> None:
    """The host only launches, so a function's body holds regions and nothing else."""
    for stmt in function.body:
        if isinstance(stmt, Region):
            _check_not_nested(stmt)
        else:
            raise VerifyError(f"{function.name}: {_why_unbound(function.body, stmt)}")
    if not any(isinstance(stmt, Region) for stmt in function.body):
        raise VerifyError(f"{function.name}: there is no launch region")


def _check_not_nested(region: Region) -> None:
    for stmt in walk.statements(region.body):
        if isinstance(stmt, Region):
            raise VerifyError(f"{region.name}: launch {stmt.name} is inside another launch")


def _why_unbound(body: Block, stray: Stmt) -> str:
    if access := _host_access(body, ()):
        return access
    if isinstance(stray, Allocate):
        buffer = stray.buffer
        return f"{buffer.scope.value} buffer {buffer.name} is declared outside a launch region"
    if isinstance(stray, For):
        return f"loop {stray.var.name} is outside a launch region, and the host runs no loops"
    return f"a {type(stray).__name__} statement is outside a launch region"


def _host_access(block: Block, loops: tuple[str, ...]) -> str | None:
    for stmt in block:
        for expr in walk.own_expressions(stmt):
            if isinstance(expr, Ref | TensorMap):
                where = ""
                if loops:
                    where = f", in loop {' and loop '.join(loops)}, not bound to threads"
                return f"{expr.buffer.name} is accessed outside a launch region{where}"
        inside = (*loops, stmt.var.name) if isinstance(stmt, For) else loops
        for inner in () if isinstance(stmt, Region) else walk.blocks(stmt):
            if access := _host_access(inner, inside):
                return access
    return None
