"""Sharing one budget among weighted searches, so that their total time falls fastest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from warptune_tuner.trials import best_latency

_USUAL_GAIN = 0.5
"""After n trials, the next is expected to take this fraction, over n, off the best time."""

_RECENT = 16
_RECENT_WEIGHT = 0.3
_MOST_FAILURES = 64
"""Trials without one success after which a search goes to the back of the queue."""


@dataclass(frozen=True)
class Progress:
    """Where one search stands. It is plain data, so a restarted job decides as it would have."""

    weight: float
    """How often the workload runs."""
    latencies_us: Sequence[float | None]
    """Its trials in order, None for a failure."""
    outstanding: int = 0
    """Trials handed out and not yet reported."""


def next_search(searches: Sequence[Progress]) -> int:
    """The index of the search that gets the next batch. Pass only those that can take one."""
    return max(range(len(searches)), key=lambda index: _priority(searches[index]))


def _priority(search: Progress) -> tuple[int, float]:
    """Untried searches first, then those without a time, then by the expected saving."""
    spent = len(search.latencies_us) + search.outstanding
    if spent == 0:
        return 3, search.weight
    best = best_latency(search.latencies_us)
    if best is not None:
        return 1, search.weight * best * _gain_per_trial(search, best, spent)
    # The total is unknown until this one has a time, but a batch in flight may bring that.
    urgent = search.outstanding == 0 and spent < _MOST_FAILURES
    return 2 if urgent else 0, -spent


def _gain_per_trial(search: Progress, best: float, spent: int) -> float:
    """Diminishing returns, corrected by how fast this search has been improving."""
    earlier = best_latency(search.latencies_us[:-_RECENT])
    if not earlier:
        return _USUAL_GAIN / spent
    recent = (1 - best / earlier) * len(search.latencies_us) / _RECENT
    return ((1 - _RECENT_WEIGHT) * _USUAL_GAIN + _RECENT_WEIGHT * recent) / spent
