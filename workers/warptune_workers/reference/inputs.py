"""Random inputs for any operator."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from warptune.internal.dtypes import numpy_dtype
from warptune.workloads import TensorSpec, Workload

Sizes = Mapping[str, int]
Kind = Literal["real", "integer"]
"""With `integer` inputs every sum is exact in float32, in any order."""

_PIECE = 1 << 20  # elements
_INT4_RMS = 5.5  # of a random code less its zero point
_LONG_SUM = 4096  # terms, past which smaller integers keep one term visible in the rounded sum


def shape_at(spec: TensorSpec, sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[extent] if isinstance(extent, str) else extent for extent in spec.shape)


def draw_inputs(workload: Workload, kind: Kind, seed: int) -> dict[str, NDArray[Any]]:
    """Inputs with zero mean for a fixed workload. Real ones give results of about unit size."""
    rng = np.random.default_rng(seed)
    shapes = {spec: shape_at(spec, {}) for spec in workload.inputs}
    return {
        spec.name: draw_flat(workload, spec, kind, math.prod(shape), rng).reshape(shape)
        for spec, shape in shapes.items()
    }


def draw_flat(
    workload: Workload, spec: TensorSpec, kind: Kind, count: int, rng: np.random.Generator
) -> NDArray[Any]:
    """That many elements of the sort that this input holds."""
    if spec.dtype == "int32":  # every nibble, padding included, takes every value
        return rng.integers(-(2**31), 2**31, count, np.int32)
    terms = workload.flops / (2 * math.prod(shape_at(workload.output, {})))
    values = np.empty(count, numpy_dtype(spec.dtype))
    for start in range(0, count, _PIECE):
        size = min(_PIECE, count - start)
        if kind == "integer":
            values[start : start + size] = _integers(terms, size, rng)
        else:
            values[start : start + size] = _reals(spec.name, terms, size, rng)
    return values


def _integers(terms: float, count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Never zero, so that every term counts."""
    choices = np.array([-1, 1] if terms > _LONG_SUM else [-2, -1, 1, 2], np.float32)
    return choices[rng.integers(len(choices), size=count, dtype=np.uint8)]


def _reals(name: str, terms: float, count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    if name == "scales":
        return (rng.random(count, np.float32) + 0.5) / np.float32(_INT4_RMS * math.sqrt(terms))
    values = rng.standard_normal(count, np.float32)
    return values / np.float32(math.sqrt(terms)) if name in ("b", "w") else values
