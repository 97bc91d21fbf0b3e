"""Builds and checks sampled schedules for a target that this machine need not have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Self

from warptune.internal.host import lacking
from warptune.workloads import Workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule, Space
from warptune_compiler.targets import CpuTarget, Target
from warptune_compiler.templates.registry import search_space
from warptune_workers.building import BuildPool, Candidate, Choice
from warptune_workers.devices import Device, cpu_device, emulated_device
from warptune_workers.evaluator import Evaluator

_DRAWS_PER_SAMPLE = 20  # a small space runs out of new schedules


class Checker:
    """Runs on the CPU or the emulator. Code that neither can run is only built and verified."""

    def __init__(self, target: Target) -> None:
        self._target, self._builders, device = target, BuildPool(), _stand_in(target)
        self._evaluator = device and Evaluator(replace(device, target=target), self._builders)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._builders.close()
        if self._evaluator:
            self._evaluator.close()

    def check(self, workload: Workload, choices: Sequence[Choice]) -> Iterator[Candidate]:
        if self._evaluator:
            yield from self._evaluator.verify(workload, choices)
            return
        note = {"message": "built and verified, but not run: this machine cannot execute that code"}
        for future in [self._builders.submit(workload, self._target, each) for each in choices]:
            outcome, bundle = future.result()
            yield Candidate(outcome.model_copy(update=note) if outcome.ok else outcome, bundle)


def sample_choices(workload: Workload, target: Target, samples: int, seed: int) -> list[Choice]:
    """Up to `samples` distinct ones, the default first. Each has a schedule for every bucket."""
    spaces = [search_space(bucket.workload, target) for bucket in buckets(workload)]
    columns = [_distinct(space, samples, Random(seed)) for space in spaces]
    rows = [[c[row % len(c)] for c in columns] for row in range(max(map(len, columns)))]
    return [row[0] if len(row) == 1 else row for row in rows]


def _distinct(space: Space, count: int, rng: Random) -> list[Schedule]:
    found = dict.fromkeys(space.defaults)
    for _ in range(_DRAWS_PER_SAMPLE * count):
        if len(found) >= count:
            break
        found[space.sample(rng)] = None
    return list(found)[:count]


def _stand_in(target: Target) -> Device | None:
    if isinstance(target, CpuTarget):
        return None if lacking(target.to_json()) else cpu_device()
    if target.capability > 90:
        return None
    return emulated_device("emulator:sm_80" if target.capability == 80 else "emulator:sm_90")
