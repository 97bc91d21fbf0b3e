"""Reads the values of a workload however people write them."""

from __future__ import annotations

import json
import numbers
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from warptune.errors import InputError

_MODULES = ("torch.", "numpy.", "np.", "ml_dtypes.", "jnp.")


def shown(value: object) -> str:
    """A value as it may appear in a message: as JSON, and short."""
    text = json.dumps(value, default=str) if not isinstance(value, Mapping | list) else "this"
    return text if len(text) <= 40 else f"{text[:37]}..."


def whole(value: object, low: int, high: int) -> int:
    """4096, 4096.0 and "4096" alike."""
    number = value
    if isinstance(value, str):
        try:
            number = float(value)
        except ValueError:
            number = None
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or number % 1 != 0:
        raise ValueError(f"must be a whole number, not {shown(value)}")
    if number < low or not number <= high:
        raise ValueError(f"must be from {low} to {high}, not {shown(value)}")
    return round(float(number))


def real(value: object) -> float:
    """0.125 and "0.125" alike."""
    if not isinstance(value, bool) and isinstance(value, numbers.Real | str):
        with suppress(ValueError, OverflowError):
            return float(value)
    raise ValueError(f"must be a number, not {shown(value)}")


def pair(low: int, high: int) -> Callable[[object], tuple[int, int]]:
    def read(value: object) -> tuple[int, int]:
        both = value if isinstance(value, list | tuple) else (value, value)
        if len(both) != 2:
            raise ValueError("must be a whole number or [height, width]")
        return whole(both[0], low, high), whole(both[1], low, high)

    return read


def choice(*names: str, aliases: Mapping[str, str] | None = None) -> Callable[[object], str]:
    def read(value: object) -> str:
        name = str(getattr(value, "__name__", value)).strip().lower().replace("-", "_")
        for module in _MODULES:
            name = name.removeprefix(module)
        name = (aliases or {}).get(name, name)
        if name not in names:
            raise ValueError(f"{shown(value)} is not one of {', '.join(names)}")
        return name

    return read


def refuse_unknown(given: Iterable[object], known: Iterable[str]) -> None:
    names = list(known)
    for name in given:
        if name not in names:
            (nearest,) = get_close_matches(str(name).lower()[:100], names, n=1, cutoff=0)
            raise InputError(str(name)[:100], f"unknown field; did you mean {nearest}?")


def first_problem(error: ValidationError) -> InputError:
    return problem_of(error.errors()[0])


def problem_of(problem: Mapping[str, Any]) -> InputError:
    """From one of pydantic's error details."""
    path = [str(part) for part in problem["loc"]]
    raised = problem.get("ctx", {}).get("error")
    if isinstance(raised, InputError):
        return InputError(".".join([*path, raised.field]), raised.cause)
    cause = "is required" if problem["type"] == "missing" else str(raised or problem["msg"])
    return InputError(".".join(path), cause)
