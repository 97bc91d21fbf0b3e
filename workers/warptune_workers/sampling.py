"""Builds and checks sampled schedules for a target that this machine need not have."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from random import Random

from warptune._host import can_run
from warptune.workloads import Workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule, Space
from warptune_compiler.targets import CpuTarget, Target
from warptune_compiler.templates.registry import search_space
from warptune_workers.building import BuildPool, Candidate, Choice
from warptune_workers.devices import Device, cpu_device, emulated_device
from warptune_workers.evaluator import Evaluator

_DRAWS_PER_SAMPLE = 20  # a small space runs out of new schedules


def check_samples(
    workload: Workload, target: Target, samples: int, seed: int
) -> Iterator[Candidate]:
    """Up to `samples` distinct schedules, the default first, run on the CPU or the emulator.

    Code that neither can run is only built and verified, and its outcome's message says so.
    """
    choices = sample_choices(workload, target, samples, seed)
    if device := _stand_in(target):
        with Evaluator(replace(device, target=target)) as evaluator:
            yield from evaluator.verify(workload, choices)
        return
    note = {"message": "built and verified, but not run: this machine cannot execute that code"}
    with closing(BuildPool()) as builders:
        for future in [builders.submit(workload, target, choice) for choice in choices]:
            outcome, bundle = future.result()
            yield Candidate(outcome.model_copy(update=note) if outcome.ok else outcome, bundle)


def sample_choices(workload: Workload, target: Target, samples: int, seed: int) -> list[Choice]:
    """Each bucket has a space of its own, so a sample has a schedule for each."""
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
        return cpu_device() if can_run(target.isa) else None
    if target.capability > 90:
        return None
    return emulated_device("emulator:sm_80" if target.capability == 80 else "emulator:sm_90")
