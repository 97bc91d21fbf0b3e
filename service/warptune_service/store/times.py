"""The times that are shown for tasks and jobs: those of the kernels that a download gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from warptune_service.store.database import Query
from warptune_service.store.rows import read_all
from warptune_service.store.states import TaskState
from warptune_service.store.tables import records, searches, tasks


@dataclass
class TaskTimes:
    task_id: int
    latency_us: float | None
    default_latency_us: float | None  # None unless both times are quiet
    disturbed: bool
    winner_withdrawn: bool


@dataclass
class JobTimes:
    """Weighted sums of the tasks' times."""

    job_id: int
    total_us: float | None  # None while any task lacks its time
    default_total_us: float | None
    disturbed: bool
    timed_tasks: int  # the rest cover only the tasks that have a time and have not failed
    timed_us: float | None
    timed_default_us: float | None  # a task with no default time counts its own


def of_tasks(connection: sa.Connection, ids: Sequence[int]) -> dict[int, TaskTimes]:
    rows = read_all(connection, TaskTimes, _task_times(tasks.c.id.in_(ids)))
    return {row.task_id: row for row in rows}


def of_jobs(connection: sa.Connection, ids: Sequence[int]) -> dict[int, JobTimes]:
    """The database does the sums, so that a large job costs no more than a small one here."""
    each = _task_times(tasks.c.job_id.in_(ids)).subquery()
    best, default = (tasks.c.weight * each.c[name] for name in ("latency_us", "default_latency_us"))
    is_timed = each.c.latency_us.is_not(None) & (tasks.c.state != TaskState.FAILED)
    query = sa.select(
        tasks.c.job_id,
        _if_all_known(sa.func.sum, best).label("total_us"),
        _if_all_known(sa.func.sum, default).label("default_total_us"),
        _any(each.c.disturbed).label("disturbed"),
        sa.func.count().filter(is_timed).label("timed_tasks"),
        sa.func.sum(best).filter(is_timed).label("timed_us"),
        sa.func.sum(sa.func.coalesce(default, best)).filter(is_timed).label("timed_default_us"),
    ).join_from(tasks, each, each.c.task_id == tasks.c.id)
    rows = read_all(connection, JobTimes, query.group_by(tasks.c.job_id))
    return {row.job_id: row for row in rows}


def _task_times(which: sa.ColumnElement[bool]) -> Query:
    """A task's record gives its times. Until it has had one, its searches do."""
    searched = (
        sa.select(
            searches.c.task_id,
            _if_all_known(sa.func.avg, searches.c.best_us).label("latency_us"),
            _if_all_known(sa.func.avg, searches.c.default_us).label("default_latency_us"),
            _any(searches.c.best_disturbed).label("disturbed"),
            _any(searches.c.default_disturbed).label("default_disturbed"),
        )
        .join_from(searches, tasks)
        .where(which)
        .group_by(searches.c.task_id)
        .subquery()
    )
    later = records.alias()
    is_withdrawn = sa.exists().where(
        later.c.task_id == searched.c.task_id, ~later.c.superseded, later.c.withdrawn.is_not(None)
    )

    def shown(name: str, searching: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return sa.case((records.c.id.is_not(None) | is_withdrawn, records.c[name]), else_=searching)

    disturbed = sa.func.coalesce(shown("disturbed", searched.c.disturbed), sa.false())
    quiet_default = sa.case((~searched.c.default_disturbed, searched.c.default_latency_us))
    is_current = ~records.c.superseded & records.c.withdrawn.is_(None)
    return sa.select(
        searched.c.task_id,
        shown("latency_us", searched.c.latency_us).label("latency_us"),
        sa.case((~disturbed, shown("default_latency_us", quiet_default))).label(
            "default_latency_us"
        ),
        disturbed.label("disturbed"),
        is_withdrawn.label("winner_withdrawn"),
    ).outerjoin_from(searched, records, (records.c.task_id == searched.c.task_id) & is_current)


def _if_all_known(aggregate: Any, values: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.case((sa.func.count(values) == sa.func.count(), aggregate(values)))


def _any(flags: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    return sa.func.count().filter(flags) > 0
