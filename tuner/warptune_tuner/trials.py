"""What a search learns from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from warptune_compiler.space import Schedule, Space

T = TypeVar("T")

Traits = Mapping[str, float]
"""A workload's sizes and options as numbers, under names that similar workloads share."""


@dataclass(frozen=True)
class Observation:
    """One trial. A failed one has no latency."""

    schedule: Schedule
    latency_us: float | None


@dataclass(frozen=True)
class PastSearch:
    """The trials of one workload."""

    space: Space
    traits: Traits
    observations: Sequence[Observation]


def best_latency(latencies_us: Iterable[float | None]) -> float | None:
    return min((latency for latency in latencies_us if latency is not None), default=None)


def failures_last(latency_us: float | None) -> float:
    """A sort key."""
    return math.inf if latency_us is None else latency_us


def thinned(items: Sequence[T], most: int) -> list[T]:
    """At most `most` items, in order: half are the very first, and half span the rest evenly."""
    if len(items) <= most:
        return list(items)
    head = most // 2
    rest, count = items[head:], most - head
    return [*items[:head], *(rest[i * (len(rest) - 1) // max(count - 1, 1)] for i in range(count))]
