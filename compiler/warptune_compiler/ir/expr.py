"""Expressions, simplified as they are built.

Python's operators build nodes, except `==`, which compares nodes: write `a.eq(b)`. On conditions
`&`, `|` and `~` are and, or and not. `//` and `%` are defined for non-negative operands only.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warptune_compiler.ir import facts as known
from warptune_compiler.ir.facts import Facts
from warptune_compiler.ir.types import BOOL, F32, I32, I64, Type


def _forward(op: str) -> Callable[[Expr, ExprLike], Expr]:
    return lambda self, other: binary(op, self, other)


def _reflected(op: str) -> Callable[[Expr, ExprLike], Expr]:
    return lambda self, other: binary(op, other, self)


@dataclass(frozen=True, eq=False)
class Expr:
    type: Type
    facts: Facts | None = field(default=None, compare=False, repr=False, kw_only=True)

    __add__, __radd__ = _forward("+"), _reflected("+")
    __sub__, __rsub__ = _forward("-"), _reflected("-")
    __mul__, __rmul__ = _forward("*"), _reflected("*")
    __truediv__, __rtruediv__ = _forward("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _forward("//"), _reflected("//")
    __mod__, __rmod__ = _forward("%"), _reflected("%")
    __and__, __rand__ = _forward("&"), _reflected("&")
    __or__, __ror__ = _forward("|"), _reflected("|")
    __xor__, __rxor__ = _forward("^"), _reflected("^")
    __lshift__, __rshift__ = _forward("<<"), _forward(">>")
    __lt__, __gt__ = _forward("<"), _reflected("<")
    __le__, __ge__ = _forward("<="), _reflected("<=")
    eq = _forward("==")

    def __invert__(self) -> Expr:
        if self.type != BOOL:
            raise TypeError("~ negates a condition; use ^ to flip bits")
        return self.eq(False)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value yet: use Builder.when, or select")

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def high(self) -> int:
        """The largest value that this index can take."""
        if self.facts is None:
            raise TypeError(f"{self} has no known range")
        return self.facts.high

    def is_multiple_of(self, divisor: int) -> bool:
        return divisor == 1 or (self.facts is not None and self.facts.multiple % divisor == 0)


ExprLike = Expr | int | float


@dataclass(frozen=True)
class Const(Expr):
    value: int | float


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A name bound once. Two variables are the same only if they are one object."""

    name: str


@dataclass(frozen=True)
class Binary(Expr):
    op: str
    left: Expr
    right: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.left, self.right


@dataclass(frozen=True)
class Select(Expr):
    """Evaluates only the side that it chooses, so it may guard a load."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.condition, self.then, self.otherwise


@dataclass(frozen=True)
class Cast(Expr):
    """Converts a number, rounding floats to nearest; or, with `bitwise`, keeps its bits."""

    value: Expr
    bitwise: bool = False

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True)
class Vector(Expr):
    """A vector from its lanes, or from one value that fills them all."""

    lanes: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.lanes


@dataclass(frozen=True)
class Lane(Expr):
    vector: Expr
    index: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.vector, self.index


def const(value: int | float, type: Type | None = None) -> Expr:
    if type is None:
        type = BOOL if isinstance(value, bool) else I32 if isinstance(value, int) else F32
    if type.lanes > 1:
        return broadcast(const(value, type.x(1)), type.lanes)
    if type.is_float:
        return Const(type, float(value))
    if not isinstance(value, int):
        raise TypeError(f"{value} is not a value of type {type}")
    if not type.is_index:
        return Const(type, value)
    facts = Facts(value, value, abs(value))
    return Const(type if facts.fits_32_bits else I64, value, facts=facts)


def wrap(value: ExprLike, like: Type | None = None) -> Expr:
    return value if isinstance(value, Expr) else const(value, like)


def constant(value: ExprLike) -> int | None:
    """The value of an integer or a condition, if it is known now."""
    number = value.value if isinstance(value, Const) else value
    return number if isinstance(number, int) else None


_FOLD: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv,
    "%": operator.mod, "min": min, "max": max, "&": operator.and_, "|": operator.or_,
    "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
}  # fmt: skip
COMPARISONS = ("<", "<=", "==")


def binary(op: str, left: ExprLike, right: ExprLike) -> Expr:
    a = wrap(left, right.type.x(1) if isinstance(right, Expr) else None)
    b = wrap(right, a.type.x(1))
    if a.type.is_index and b.type.is_index:
        return _index_binary(op, a, b)
    if op not in ("<<", ">>") and a.type.scalar != b.type.scalar:
        raise TypeError(f"{op} mixes {a.type} and {b.type}: cast one of them")
    if a.type.scalar in ("f16", "bf16"):
        raise TypeError(f"{a.type} is for storage: cast it to f32 to compute")
    if a.type == BOOL:
        return _logical(op, a, b)
    lanes = max(a.type.lanes, b.type.lanes)
    return Binary(BOOL if op in COMPARISONS else a.type.x(lanes), op, a, b)


def _logical(op: str, a: Expr, b: Expr) -> Expr:
    if op == "==":
        both = isinstance(a, Const) and isinstance(b, Const)
        return const(a == b) if both else Binary(BOOL, op, a, b)
    op = {"&": "and", "|": "or"}[op]
    for this, other in ((a, b), (b, a)):
        if isinstance(this, Const):
            return other if bool(this.value) == (op == "and") else this
    return Binary(BOOL, op, a, b)


def _index_binary(op: str, a: Expr, b: Expr) -> Expr:
    if op in COMPARISONS:
        outcome = known.decide(op, a.facts, b.facts)
        return Binary(BOOL, op, a, b) if outcome is None else const(outcome)
    if isinstance(a, Const) and isinstance(b, Const):
        return const(_FOLD[op](a.value, b.value))
    if op in ("+", "*") and isinstance(a, Const):
        a, b = b, a
    if (simpler := _simplify(op, a, b)) is not None:
        return simpler
    facts = known.apply(op, a.facts, b.facts)
    if facts is not None and facts.low == facts.high:
        return const(facts.low)
    if facts is not None and not facts.fits_32_bits and I64 not in (a.type, b.type):
        a = cast(a, I64)
    if I64 not in (a.type, b.type):
        return Binary(I32, op, a, b, facts=facts)
    wide = Binary(I64, op, a, b, facts=facts)
    return cast(wide, I32) if op in ("//", "%") and facts and facts.fits_32_bits else wide


def _simplify(op: str, a: Expr, b: Expr) -> Expr | None:
    number = constant(b)
    if (number == 0 and op in ("+", "-", "|", "^")) or (number == 1 and op in ("*", "//")):
        return a
    if (number == 0 and op == "*") or (op == "%" and number and a.is_multiple_of(number)):
        return const(0)
    if op == "%" and known.decide("<", a.facts, b.facts):
        return a
    if op in ("min", "max"):
        for small, large in ((a, b), (b, a)):
            if known.decide("<=", small.facts, large.facts):
                return small if op == "min" else large
    chained = isinstance(a, Binary) and a.op == op and op in ("+", "*", "//")
    if chained and isinstance(a, Binary) and isinstance(a.right, Const) and number is not None:
        return binary(op, a.left, a.right + b if op == "+" else a.right * b)
    return None


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    return binary("min", a, b)


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    return binary("max", a, b)


def ceil_div(a: ExprLike, b: ExprLike) -> Expr:
    return (wrap(a) + (b - 1)) // b


def select(condition: Expr, then: ExprLike, otherwise: ExprLike) -> Expr:
    a = wrap(then, otherwise.type if isinstance(otherwise, Expr) else None)
    b = wrap(otherwise, a.type)
    if isinstance(condition, Const):
        return a if condition.value else b
    if a.type != b.type and not (a.type.is_index and b.type.is_index):
        raise TypeError(f"select mixes {a.type} and {b.type}")
    facts = known.union(a.facts, b.facts) if a.facts and b.facts else None
    return Select(I64 if b.type == I64 else a.type, condition, a, b, facts=facts)


def cast(value: Expr, type: Type) -> Expr:
    if value.type == type:
        return value
    if value.type.lanes != type.lanes:
        raise TypeError(f"cannot convert {value.type} to {type}: the lanes differ")
    return Cast(type, value, facts=value.facts if type.is_index else None)


def bitcast(value: Expr, type: Type) -> Expr:
    if value.type.bytes != type.bytes:
        raise TypeError(f"cannot view {value.type} as {type}: the sizes differ")
    return value if value.type == type else Cast(type, value, bitwise=True)


def vector(*lanes: Expr) -> Expr:
    return lanes[0] if len(lanes) == 1 else Vector(lanes[0].type.x(len(lanes)), lanes)


def broadcast(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else Vector(value.type.x(lanes), (value,))


def lane(value: Expr, index: Expr | int) -> Expr:
    if value.type.lanes == 1:
        return value
    if isinstance(value, Vector) and isinstance(index, int):
        return value.lanes[index % len(value.lanes)]
    return Lane(value.type.x(1), value, wrap(index))


def lanes_of(value: Expr) -> list[Expr]:
    return [lane(value, i) for i in range(value.type.lanes)]
