"""Traversal of statements and expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.intrinsic import Call, Intrinsic
from warptune_compiler.ir.stmt import Block, Do, For, If, Let, Region, RingStep, Roles, Stmt, Store

_Node = TypeVar("_Node", Stmt, Expr)


def blocks(stmt: Stmt) -> tuple[Block, ...]:
    """The blocks directly inside a statement."""
    match stmt:
        case For() | Region():
            return (stmt.body,)
        case If():
            return stmt.then, stmt.otherwise
        case Roles():
            return tuple(role.body for role in stmt.roles)
    return ()


def map_blocks(stmt: Stmt, change: Callable[[Block], Block]) -> Stmt:
    """The statement with `change` applied to each block directly inside it."""
    match stmt:
        case For() | Region():
            return replace(stmt, body=change(stmt.body))
        case If():
            return replace(stmt, then=change(stmt.then), otherwise=change(stmt.otherwise))
        case Roles():
            return Roles(tuple(replace(role, body=change(role.body)) for role in stmt.roles))
    return stmt


def rewrite(block: Block, change: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Replace each statement, innermost first, by those that `change` gives for it."""
    rebuilt = (map_blocks(stmt, lambda inner: rewrite(inner, change)) for stmt in block)
    return tuple(new for stmt in rebuilt for new in change(stmt))


def statements(block: Block) -> Iterator[Stmt]:
    """Every statement at any depth, in source order."""
    for stmt in block:
        yield stmt
        for inner in blocks(stmt):
            yield from statements(inner)


def operands(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that a statement itself evaluates."""
    match stmt:
        case Let():
            return (stmt.value,)
        case Store():
            return stmt.ref, stmt.value
        case Do():
            return (stmt.call,)
        case For():
            return stmt.start, stmt.stop, stmt.step
        case If():
            return (stmt.condition,)
        case Region():
            return (stmt.blocks,)
        case RingStep() if stmt.value is not None:
            return (stmt.value,)
    return ()


def map_operands(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """The statement with `change` applied to each of its operands."""
    return _map_fields(stmt, change, skip=("var", "block", "thread"))


def map_children(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """The expression with `change` applied to each child. Its facts are kept."""
    return _map_fields(expr, change) if expr.children else expr


def _map_fields(node: _Node, change: Callable[[Expr], Expr], skip: tuple[str, ...] = ()) -> _Node:
    changed: dict[str, Any] = {}
    for name, value in vars(node).items():
        if isinstance(value, Expr) and name not in skip:
            changed[name] = change(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Expr):
            changed[name] = tuple(map(change, value))
    return replace(node, **changed) if changed else node


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    """The roots and everything inside them, in source order."""
    stack = list(reversed(roots))
    while stack:
        expr = stack.pop()
        yield expr
        stack.extend(reversed(expr.children))


@lru_cache(maxsize=4096)  # every pass asks again
def own_expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The statement's operands and everything inside them, but nothing of its blocks."""
    return tuple(subexpressions(*operands(stmt)))


def expressions(block: Block) -> Iterator[Expr]:
    """Every expression at any depth."""
    for stmt in statements(block):
        yield from own_expressions(stmt)


def intrinsics(block: Block) -> Iterator[Intrinsic]:
    return (expr.intrinsic for expr in expressions(block) if isinstance(expr, Call))
