"""Follows tasks or a job until they end, showing their progress on standard error."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from rich.live import Live
from rich.text import Text

from warptune.api import UNFINISHED, JobSummary, Task
from warptune.errors import ServiceError
from warptune_service.cli.output import notes

Work = TypeVar("Work", Task, JobSummary)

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


def _progress(works: Sequence[Task | JobSummary]) -> str:
    lines = [_line(each) for each in works if not each.finished]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    return "\n".join(lines)


def _line(work: Task | JobSummary) -> str:
    """A line of progress. It shows no time, since the fastest trial's is partly luck."""
    name = work.name if isinstance(work, JobSummary) else work.description
    if work.state not in UNFINISHED:
        return f"{name}: checking the best of each bucket as one bundle"
    trials = f"{work.trials_done}{f'/{work.trials}' if work.trials else ''} trials"
    is_final = isinstance(work, Task) and work.phase == "finalists"
    remark = work.reason or (is_final and "timing the fastest few again")
    return f"{name}: {trials}, {remark}" if remark else f"{name}: {trials}"
