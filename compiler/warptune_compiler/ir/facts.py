"""What is known of an index: its range, and a number that divides it.

This is why templates can always write their edge guards: where a tile divides the size, the guard
is proved true and never reaches the code.
"""

from __future__ import annotations

from math import gcd
from typing import NamedTuple


class Facts(NamedTuple):
    low: int
    high: int
    multiple: int = 1

    @property
    def fits_32_bits(self) -> bool:
        return self.low >= -(2**31) and self.high < 2**31


def union(a: Facts, b: Facts) -> Facts:
    return Facts(min(a.low, b.low), max(a.high, b.high), gcd(a.multiple, b.multiple))


def apply(op: str, a: Facts | None, b: Facts | None) -> Facts | None:
    """The facts of `a op b`, if any can be had."""
    if op == "%" and b is not None and a is None:
        return Facts(0, b.high - 1)
    if a is None or b is None:
        return None
    common = gcd(a.multiple, b.multiple)
    match op:
        case "+":
            return Facts(a.low + b.low, a.high + b.high, common)
        case "-":
            return Facts(a.low - b.high, a.high - b.low, common)
        case "*":
            corners = (a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)
            return Facts(min(corners), max(corners), a.multiple * b.multiple)
        case "min":
            return Facts(min(a.low, b.low), min(a.high, b.high), common)
        case "max":
            return Facts(max(a.low, b.low), max(a.high, b.high), common)
        case "//" | "%":
            return _divide(op, a, b)
        case "^" | "|" | "&" if a.low >= 0 and b.low >= 0:
            high = (1 << max(a.high, b.high).bit_length()) - 1
            return Facts(0, min(a.high, b.high) if op == "&" else high, common & -common)
    return None


def _divide(op: str, a: Facts, b: Facts) -> Facts:
    # Division is defined for a >= 0 and b > 0. A range that reaches below that is merely loose.
    low, high = max(a.low, 0), max(a.high, 0)
    least, most = max(b.low, 1), max(b.high, 1)
    if op == "%":
        multiple = gcd(a.multiple, b.multiple)
        return Facts(0, min(high, max(most - multiple, 0)), multiple)
    exact = least == most and a.multiple % least == 0
    return Facts(low // most, high // least, a.multiple // least if exact else 1)


def decide(op: str, a: Facts | None, b: Facts | None) -> bool | None:
    """The outcome of a comparison, if the ranges settle it."""
    if a is None or b is None:
        return None
    if op == "<":
        return True if a.high < b.low else False if a.low >= b.high else None
    if op == "<=":
        return True if a.high <= b.low else False if a.low > b.high else None
    if a.high < b.low or b.high < a.low:
        return False
    return True if a.low == a.high == b.low == b.high else None
