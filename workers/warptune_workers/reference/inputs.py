"""Random inputs for any operator."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.internal.dtypes import numpy_dtype
from warptune.operators.workload import InputKind
from warptune.workloads import TensorSpec, Workload

Sizes = Mapping[str, int]

_CHUNK = 1 << 20  # elements


def draw_inputs(workload: Workload, kind: InputKind, seed: int) -> dict[str, NDArray[Any]]:
    """Every input of a fixed workload."""
    rng = np.random.default_rng(seed)
    shapes = {spec: spec.shape_at({}) for spec in workload.inputs}
    tensors = {
        spec.name: draw_flat(workload, spec, kind, math.prod(shape), rng).reshape(shape)
        for spec, shape in shapes.items()
    }
    if kind == "integer":
        workload.add_hard_cases(tensors, rng)
    return tensors


def draw_flat(
    workload: Workload, spec: TensorSpec, kind: InputKind, count: int, rng: np.random.Generator
) -> NDArray[Any]:
    """That many elements of this input, in its type. Chunks keep the float32 copy small."""
    values = np.empty(count, numpy_dtype(spec.dtype))
    step = count if spec.name in workload.group_indices else _CHUNK  # those are drawn together
    for start in range(0, count, step):
        values[start : start + step] = workload.draw(spec, kind, min(step, count - start), rng)
    return values
