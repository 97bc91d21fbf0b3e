"""Follows tasks or a job until they end, showing their progress on standard error."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from rich.live import Live
from rich.text import Text

from warptune.api import Job, Task
from warptune.errors import ServiceError
from warptune_service.cli.output import duration, gain, notes

Work = TypeVar("Work", Task, Job)

_POLL_S = 0.4
_LINE_S = 2.0  # between lines, where there is no terminal to redraw
_PATIENCE_S = 60.0
_MOST_LINES = 12


def watch(works: list[Work], refresh: Callable[[Work], Work]) -> None:
    """Keeps `works` up to date in place, so that an interrupted caller has the latest."""
    answered, shown, shown_at = time.monotonic(), "", 0.0
    with Live(console=notes, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        while not all(each.finished for each in works):
            time.sleep(_POLL_S)
            try:
                works[:] = [each if each.finished else refresh(each) for each in works]
                answered, text = time.monotonic(), _progress(works)
            except ServiceError as error:
                if (error.status or 503) < 500 or time.monotonic() - answered > _PATIENCE_S:
                    raise
                text = f"{error}; trying again"
            if notes.is_terminal:
                live.update(Text(text), refresh=True)
            elif text and text != shown and time.monotonic() - shown_at > _LINE_S:
                notes.print(text)
                shown, shown_at = text, time.monotonic()


def _progress(works: Sequence[Task | Job]) -> str:
    lines = [_line(each) for each in works if not each.finished]
    more = [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
    return "\n".join(lines[:_MOST_LINES] + more)


def _line(work: Task | Job) -> str:
    trials = f"{work.trials_done}{f'/{work.trials}' if work.trials else ''} trials"
    if isinstance(work, Job):
        name, label, times = work.name, "model total", (work.total_us, work.default_total_us)
    else:
        name, label, times = work.description, "best", (work.latency_us, work.default_latency_us)
    standing = f"{label} {duration(times[0])}{' (emulated)' * work.emulated}, {gain(*times)}"
    return (
        f"{name}: {trials}, {work.reason or (standing if times[0] is not None else 'no time yet')}"
    )
