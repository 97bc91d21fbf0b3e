"""A kernel refers only to its own parameters and allocations."""

from __future__ import annotations

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Expr, Var
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.memory import Buffer, Ref, Scope, TensorMap

Name = Buffer | Var | TensorMap


def check_names(kernel: Kernel) -> None:
    passed = [p.buffer.name if isinstance(p, TensorMap) else p.name for p in kernel.parameters]
    given = [argument.name for argument in kernel.launch.arguments]
    if passed != given:
        raise VerifyError(
            f"it takes ({', '.join(passed)}), but its launch passes ({', '.join(given)})"
        )
    for parameter in kernel.parameters:
        if isinstance(parameter, Buffer) and parameter.scope is not Scope.GLOBAL:
            raise VerifyError(
                f"{parameter.scope.value} buffer {parameter.name} is passed across a launch"
            )
    region = kernel.region
    _check_block(region.body, {*kernel.parameters, region.block, region.thread})


def _check_block(block: s.Block, outer: set[Name]) -> None:
    known = set(outer)
    for stmt in block:
        for expr in walk.own_expressions(stmt):
            _check_expression(expr, known)
        match stmt:
            case s.Let():
                known.add(stmt.var)
            case s.Allocate():
                known.add(stmt.buffer)
            case s.DynamicShared():
                known.add(stmt.arena)
            case s.View():
                if stmt.arena not in known:
                    raise VerifyError(
                        f"{stmt.buffer.name} lies in an allocation that it does not own"
                    )
                known.add(stmt.buffer)
            case s.Region():
                raise VerifyError(f"it contains the launch {stmt.name}")
        for inner in walk.blocks(stmt):
            _check_block(inner, known | {stmt.var} if isinstance(stmt, s.For) else known)


def _check_expression(expr: Expr, known: set[Name]) -> None:
    name = expr.buffer if isinstance(expr, Ref) else expr
    if isinstance(name, Name) and name not in known:
        raise VerifyError(f"{name.name} is neither one of its parameters nor declared in it")
