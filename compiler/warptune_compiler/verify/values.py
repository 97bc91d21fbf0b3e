"""Evaluates index expressions for all of a block's threads at once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from warptune_compiler.ir.expr import Binary, Cast, Const, Expr, Select, Var

Value = Any
"""A number, an array with one for each thread, or None if it is known only at run time."""

_OPERATORS: dict[str, Callable[[Value, Value], Value]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv,
    "%": operator.mod, "min": np.minimum, "max": np.maximum, "&": operator.and_, "|": operator.or_,
    "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift, "<": operator.lt,
    "<=": operator.le, "==": operator.eq, "and": operator.and_, "or": operator.or_,
}  # fmt: skip


class Values:
    def __init__(self) -> None:
        self._known: dict[Var, Value] = {}
        self._defined: dict[Var, Expr] = {}
        self._remainders: dict[Expr, int] = {}

    def bind(self, var: Var, value: Value) -> None:
        self._known[var] = value

    def bind_remainder(self, var: Var, divisor: int, remainder: int) -> None:
        """Makes `var % divisor` known, and what follows from it."""
        factors = (each for each in range(2, divisor + 1) if divisor % each == 0)
        self._remainders = {var % each: remainder % each for each in factors}
        if var.high < divisor:
            self.bind(var, remainder)

    def define(self, var: Var, expr: Expr) -> None:
        """It is evaluated only if something needs it."""
        self._known.pop(var, None)
        self._defined[var] = expr

    def of(self, expr: Expr) -> Value:
        if expr.type.is_float or expr.type.lanes > 1:
            return None
        match expr:
            case Const():
                return expr.value
            case Var():
                if expr not in self._known and expr in self._defined:
                    self._known[expr] = self.of(self._defined[expr])
                return self._known.get(expr)
            case Cast(bitwise=False):
                return self.of(expr.value)
            case Binary(op="%", left=Var(), right=Const()) if expr in self._remainders:
                return self._remainders[expr]
            case Binary() | Select():
                parts = [self.of(child) for child in expr.children]
                if any(part is None for part in parts):
                    return None
                return _OPERATORS[expr.op](*parts) if isinstance(expr, Binary) else np.where(*parts)
        return None

    def truth(self, condition: Expr) -> tuple[Value, Value]:
        """Where it may hold, and where it must."""
        if isinstance(condition, Var) and condition in self._defined:
            return self.truth(self._defined[condition])
        if isinstance(condition, Binary) and condition.op in ("and", "or"):
            (a_may, a_must), (b_may, b_must) = map(self.truth, condition.children)
            join = _OPERATORS[condition.op]
            return join(a_may, b_may), join(a_must, b_must)
        value = self.of(condition)
        return (np.True_, np.False_) if value is None else (np.asarray(value, bool),) * 2
