"""How far a result is from what it should be."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 16  # elements


@dataclass(frozen=True)
class Deviation:
    """Of the elements' differences. A NaN counts as infinitely far off."""

    squares: float = 0.0
    worst: float = 0.0

    def __add__(self, other: Deviation) -> Deviation:
        return Deviation(self.squares + other.squares, max(self.worst, other.worst))

    def relative_to(self, reference_squares: float) -> float:
        if reference_squares == 0:
            return math.inf if self.squares else 0.0
        return math.sqrt(self.squares / reference_squares)


def deviation(result: NDArray[Any], expected: NDArray[Any]) -> Deviation:
    total = Deviation()
    ours, theirs = result.reshape(-1), expected.reshape(-1)
    for start in range(0, ours.size, _CHUNK):
        with np.errstate(invalid="ignore"):
            difference = ours[start : start + _CHUNK].astype(np.float64)
            difference -= theirs[start : start + _CHUNK].astype(np.float64, copy=False)
        worst = float(np.abs(difference).max())
        if not math.isfinite(worst):
            return Deviation(math.inf, math.inf)
        total += Deviation(sum_of_squares(difference), worst)
    return total


def sum_of_squares(values: NDArray[np.float64]) -> float:
    flat = values.reshape(-1)
    return float(np.einsum("i,i", flat, flat))  # `dot` would wake BLAS's threads


def same_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))
