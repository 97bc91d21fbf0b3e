"""Notices that this process's threads waited for cores that something else was using."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MOST_WAITING = 0.4  # of one thread's time
_LONG_WAIT_S = 2e-4  # waking a thread takes less, and another process's time slice more


class _Waits(NamedTuple):
    """How long this process's threads have stood ready without a core, and how often."""

    seconds: float
    slices: int


def watch_for_stalls() -> Callable[[], str | None]:
    """Begins to watch. What is returned describes the stalls since then, or gives None."""
    start, before = time.perf_counter(), _waits()

    def since() -> str | None:
        after = _waits()
        waited_s, count = after.seconds - before.seconds, after.slices - before.slices
        share = waited_s / (time.perf_counter() - start)
        if share <= _MOST_WAITING or waited_s <= _LONG_WAIT_S * count:
            return None
        return f"its threads waited {waited_s * 1000:.0f} ms for cores that were in use"

    return since


def _waits() -> _Waits:
    """From the scheduler's own accounts. A kernel that keeps none reports no waits."""
    nanoseconds = count = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            _, waited, slices = map(int, (thread / "schedstat").read_text().split())
            nanoseconds, count = nanoseconds + waited, count + slices
    return _Waits(nanoseconds / 1e9, count)
