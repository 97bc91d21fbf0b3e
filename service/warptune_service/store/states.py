"""The states of tasks, searches and batches, and every change of state that is allowed.

A row starts in its column's default state, and only `transition` changes that.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum, auto

import sqlalchemy as sa


class TaskState(StrEnum):
    """The state of a task, and of a job."""

    QUEUED = auto()
    RUNNING = auto()
    DONE = auto()
    FAILED = auto()
    CANCELLED = auto()


class SearchState(StrEnum):
    """The state of one bucket's search. Once it is done, no trial changes its winner."""

    OPEN = auto()
    DONE = auto()


class BatchState(StrEnum):
    WAITING = auto()
    RUNNING = auto()
    CLOSED = auto()


UNFINISHED = (TaskState.QUEUED, TaskState.RUNNING)
OPEN = (BatchState.WAITING, BatchState.RUNNING)

# For each state, the states from which it can be reached.
_SOURCES: Mapping[type[StrEnum], Mapping[str, tuple[StrEnum, ...]]] = {
    TaskState: {
        TaskState.RUNNING: (TaskState.QUEUED,),
        TaskState.DONE: UNFINISHED,
        TaskState.FAILED: UNFINISHED,
        TaskState.CANCELLED: UNFINISHED,
    },
    SearchState: {SearchState.DONE: (SearchState.OPEN,)},
    BatchState: {
        BatchState.RUNNING: (BatchState.WAITING,),  # a worker claims it
        BatchState.WAITING: (BatchState.RUNNING,),  # it is taken back from its worker
        BatchState.CLOSED: OPEN,
    },
}


def transition(table: sa.Table, state: TaskState | SearchState | BatchState) -> sa.Update:
    """An update to `state`, which leaves alone the rows whose state does not lead there.

    The check is part of the statement, so of two racing changes only one takes effect.
    """
    may_change = sa.or_(*(table.c.state == source for source in _SOURCES[type(state)][state]))
    return table.update().where(may_change).values(state=state)


class StateColumn(sa.TypeDecorator[StrEnum]):
    """Stores the members of one of the enumerations above as text, and refuses any other value."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, states: type[StrEnum]) -> None:
        super().__init__()
        self.states = states

    def process_bind_param(self, value: StrEnum | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else self.states(value).value

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> StrEnum | None:
        return None if value is None else self.states(value)
