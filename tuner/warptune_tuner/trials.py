"""What a search learns from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warptune_compiler.space import Schedule, Space


@dataclass(frozen=True)
class Observation:
    """One trial. A failed one has no latency."""

    schedule: Schedule
    latency_us: float | None


@dataclass(frozen=True)
class Related:
    """The trials of another workload on the same device."""

    space: Space
    observations: Sequence[Observation]


def best_latency(latencies_us: Iterable[float | None]) -> float | None:
    return min((latency for latency in latencies_us if latency is not None), default=None)
