"""Inputs with their float64 results, at the sizes of one workload."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.operators.workload import Exact, InputKind
from warptune.workloads import TensorSpec, Workload
from warptune_workers.reference.inputs import Sizes, draw_flat, draw_inputs

ALIGNED_ELEMENTS = 16  # a multiple of 16 bytes, in every dtype


@dataclass(frozen=True)
class CheckCase:
    inputs: Mapping[str, NDArray[Any]]
    answer: Exact


def make_cases(
    workload: Workload, sizes: Sequence[Sizes], kind: InputKind, seed: int
) -> list[CheckCase]:
    """A case for each size.

    Sizes that differ only in independent dimensions are corners of one larger case, so they
    share its reference and, as the very same arrays, its weights.
    """
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    coupled = [name for name in workload.dynamic if name not in workload.independent_dimensions]
    for index, size in enumerate(sizes):
        groups[tuple(size[name] for name in coupled)].append(index)
    cases = {}
    for members in groups.values():
        largest = {name: max(sizes[i][name] for i in members) for name in workload.dynamic}
        fixed = workload.with_sizes(largest)
        inputs = draw_inputs(fixed, kind, seed)
        answer = fixed.reference(inputs)
        for i in members:
            corners = {s.name: _corner(inputs[s.name], s, sizes[i]) for s in workload.inputs}
            cases[i] = CheckCase(corners, _corner(answer, workload.output, sizes[i]))
    return [cases[index] for index in range(len(sizes))]


def _corner(array: NDArray[Any], spec: TensorSpec, sizes: Sizes) -> NDArray[Any]:
    shape = spec.shape_at(sizes)
    return array if shape == array.shape else array[tuple(map(slice, shape))].copy()


@dataclass(frozen=True)
class Redraws:
    """Many more cases of one size, in little more memory than one.

    Each input is a window that slides over a longer array at a pace of its own.
    """

    arrays: Mapping[str, NDArray[Any]]
    starts: Sequence[Mapping[str, int]]
    answers: Exact  # stacked


def redraw(workload: Workload, count: int, seed: int) -> Redraws:
    rng = np.random.default_rng([seed, count])
    shapes = {spec.name: spec.shape_at({}) for spec in workload.inputs}
    steps = {name: ALIGNED_ELEMENTS * pace for pace, name in enumerate(shapes, start=1)}
    steps |= dict.fromkeys(workload.group_indices, 0)  # no window of them would be valid
    arrays = {
        spec.name: draw_flat(
            workload, spec, "real", math.prod(shapes[spec.name]) + count * steps[spec.name], rng
        )
        for spec in workload.inputs
    }
    starts = [{name: draw * step for name, step in steps.items()} for draw in range(count)]
    answers = [
        workload.reference({name: window(arrays[name], at[name], shapes[name]) for name in at})
        for at in starts
    ]
    return Redraws(arrays, starts, np.stack(answers))


def window(flat: NDArray[Any], start: int, shape: tuple[int, ...]) -> NDArray[Any]:
    return flat[start : start + math.prod(shape)].reshape(shape)
