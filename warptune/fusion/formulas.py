"""Functions of one variable in a normal form, so that two spellings of one can be compared.

A formula is a sum of terms, and a term is a coefficient times factors. Multiplying out and
sorting removes the differences in grouping and order. Nothing is ever cancelled or collected,
since `(x + c) - c` is not `x` in floating point.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

LARGEST_NUMBER = 2.0**10
"""A model may use a larger number for the rounding or overflow that it causes."""

_MOST_TERMS = 4
_LONGEST_STRUCTURE = 200  # characters, several times as many as any activation has


class NoFormula(Exception):
    """The operation has no normal form, so it is part of no activation."""


def is_moderate(number: float, limit: float = LARGEST_NUMBER) -> bool:
    """Whether its magnitude is from 1 / limit to limit."""
    return 1 / limit <= abs(number) <= limit


class Factor(NamedTuple):
    """The variable, or a function of a formula."""

    function: str
    argument: Formula | None = None
    bounds: tuple[float, ...] = ()  # of a clamp

    @property
    def structure(self) -> str:
        return f"{self.function}({self.argument.structure})" if self.argument else self.function


class Term(NamedTuple):
    coefficient: float
    factors: tuple[Factor, ...] = ()

    @property
    def structure(self) -> str:
        return "*".join(each.structure for each in self.factors) or "1"


@dataclass(frozen=True)
class Formula:
    terms: tuple[Term, ...]

    @property
    def structure(self) -> str:
        """Its text without the constants."""
        return " + ".join(each.structure for each in self.terms)

    def constants(self) -> Iterator[float]:
        """Its coefficients and bounds, in an order that its structure fixes."""
        for term in self.terms:
            yield term.coefficient
            for factor in term.factors:
                yield from factor.bounds
                if factor.argument:
                    yield from factor.argument.constants()

    def __add__(self, other: Formula | float) -> Formula:
        return _sum_of(self.terms + _terms(other))

    def __mul__(self, other: Formula | float) -> Formula:
        return _sum_of(
            Term(a.coefficient * b.coefficient, _sorted(a.factors + b.factors))
            for a in self.terms
            for b in _terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Formula:
        return self * -1

    def __sub__(self, other: Formula | float) -> Formula:
        return self + -other

    def __rsub__(self, other: float) -> Formula:
        return -self + other

    def __truediv__(self, other: Formula | float) -> Formula:
        if isinstance(other, Formula):
            return self * call("reciprocal", other)
        return self * (1 / other if other else math.inf)

    def __rtruediv__(self, other: float) -> Formula:
        return call("reciprocal", self) * other

    def __pow__(self, exponent: Formula | float) -> Formula:
        if exponent == 2:
            return self * self
        if exponent == 3:
            return self * self * self
        raise NoFormula

    def __rpow__(self, base: float) -> Formula:
        raise NoFormula


X = Formula((Term(1, (Factor("x"),)),))


def call(function: str, argument: Formula, *bounds: float) -> Formula:
    """The named function of a formula."""
    return _sum_of([Term(1, (Factor(function, argument, bounds),))])


def clamp(x: Formula | float, low: Formula | float, high: Formula | float) -> Formula:
    """`min(max(x, low), high)`. A clamp of a clamp whose range overlaps its own is one clamp."""
    if not isinstance(x, Formula) or isinstance(low, Formula) or isinstance(high, Formula):
        raise NoFormula
    if not low < high:
        raise NoFormula
    match x.terms:
        case (Term(1, (Factor("clamp", Formula() as inner, (inner_low, inner_high)),)),):
            return clamp(inner, max(low, inner_low), min(high, inner_high))
    return call("clamp", x, low, high)


def _terms(value: Formula | float) -> tuple[Term, ...]:
    return value.terms if isinstance(value, Formula) else (Term(value),)


def _sorted(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
    return tuple(sorted(factors, key=lambda each: each.structure))


def _sum_of(terms: Iterable[Term]) -> Formula:
    formula = Formula(tuple(sorted(terms, key=lambda each: each.structure)))
    has_like_terms = len({each.structure for each in formula.terms}) < len(formula.terms)
    is_large = len(formula.terms) > _MOST_TERMS or len(formula.structure) > _LONGEST_STRUCTURE
    if has_like_terms or is_large or not all(is_moderate(t.coefficient) for t in formula.terms):
        raise NoFormula
    return formula
