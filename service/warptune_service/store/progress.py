"""Tasks, jobs and trials as the API shows them."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from warptune import api
from warptune_service.errors import NotFound
from warptune_service.store import records
from warptune_service.store.database import Row
from warptune_service.store.paging import Paging, moment
from warptune_service.store.tables import devices, jobs, searches, tasks, trial_counts, trials

_BUDGET = ("target", "device", "trials", "time_limit_s", "seed", "elapsed_s", "created_at")
_JOBS = sa.select(jobs, devices.c.emulated).outerjoin(devices).where(jobs.c.listed)
_TASKS = sa.select(
    tasks,
    *(jobs.c[name] for name in _BUDGET),
    jobs.c.listed,
    jobs.c.reason.label("waits"),
    devices.c.emulated,
).select_from(tasks.join(jobs).outerjoin(devices))


def task(connection: sa.Connection, id: int) -> api.Task:
    for found in _tasks(connection, connection.execute(_TASKS.where(tasks.c.id == id)).all()):
        return found
    raise NotFound(f"there is no task {id}")


def tasks_of(connection: sa.Connection, job_id: int) -> list[api.Task]:
    query = _TASKS.where(tasks.c.job_id == job_id).order_by(tasks.c.id)
    return _tasks(connection, connection.execute(query).all())


def job(connection: sa.Connection, id: int) -> api.Job:
    for row in connection.execute(_JOBS.where(jobs.c.id == id)).all():
        return _job(row, tasks_of(connection, id))
    raise NotFound(f"there is no job {id}")


def task_page(connection: sa.Connection, paging: Paging, state: str | None) -> api.Page[api.Task]:
    query = _TASKS if state is None else _TASKS.where(tasks.c.state == state)
    rows, cursor = paging.fetch(connection, query, tasks.c.id)
    return api.Page(items=_tasks(connection, rows), next=cursor)


def job_page(connection: sa.Connection, paging: Paging) -> api.Page[api.Job]:
    rows, cursor = paging.fetch(connection, _JOBS, jobs.c.id)
    return api.Page(items=[_job(row, tasks_of(connection, row.id)) for row in rows], next=cursor)


def trial_page(connection: sa.Connection, task_id: int, paging: Paging) -> api.Page[api.Trial]:
    if connection.scalar(sa.select(tasks.c.id).where(tasks.c.id == task_id)) is None:
        raise NotFound(f"there is no task {task_id}")
    rows, cursor = paging.fetch(
        connection, sa.select(trials).where(trials.c.task_id == task_id), trials.c.id
    )
    items = [api.Trial(**row._asdict() | {"created_at": moment(row.created_at)}) for row in rows]
    return api.Page(items=items, next=cursor)


def _tasks(connection: sa.Connection, rows: Sequence[Row]) -> list[api.Task]:
    ids = [row.id for row in rows]
    counted, searched = (_by_task(connection, table, ids) for table in (trial_counts, searches))
    best = records.of_tasks(connection, ids)
    return [_task(row, counted[row.id], searched[row.id], best.get(row.id)) for row in rows]


def _by_task(
    connection: sa.Connection, table: sa.Table, ids: Sequence[int]
) -> dict[int, list[Row]]:
    grouped = defaultdict(list)
    for row in connection.execute(
        sa.select(table).where(table.c.task_id.in_(ids)).order_by(*table.primary_key)
    ):
        grouped[row.task_id].append(row)
    return grouped


def _task(row: Row, counted: list[Row], searched: list[Row], best: api.Record | None) -> api.Task:
    workload = records.workload_of(row)
    spent = {
        name: sum(getattr(each, name) for each in counted)
        for name in ("build_s", "check_s", "measure_s")
    }
    derived = {
        "job_id": row.job_id if row.listed else None,
        "reason": row.waits if row.state in api.UNFINISHED else row.reason,
        "workload": workload,
        "description": workload.describe(),
        "buckets": [each.label for each in searched],
        "trials_done": sum(each.trials for each in counted),
        "trials_by_status": {each.status: each.trials for each in counted},
        "time_spent": api.TimeSpent(search_s=row.search_s, finalists_s=row.finalists_s, **spent),
        "latency_us": mean_of(each.best_us for each in searched),
        "default_latency_us": mean_of(each.default_us for each in searched),
        "best": best,
    }
    return api.Task(**_common(row) | derived)


def _job(row: Row, members: list[api.Task]) -> api.Job:
    def total(field: str) -> float | None:
        times = [getattr(each, field) for each in members]
        return (
            None
            if None in times
            else sum(t * m.weight for t, m in zip(times, members, strict=True))
        )

    spent = {
        name: sum(getattr(m.time_spent, name) for m in members)
        for name in api.TimeSpent.model_fields
    }
    derived = {
        "trials_done": sum(each.trials_done for each in members),
        "time_spent": api.TimeSpent(**spent),
        "total_us": total("latency_us"),
        "default_total_us": total("default_latency_us"),
        "tasks": members,
    }
    return api.Job(**_common(row) | derived)


def _common(row: Row) -> dict[str, Any]:
    return row._asdict() | {"emulated": bool(row.emulated), "created_at": moment(row.created_at)}


def mean_of(times: Iterable[float | None]) -> float | None:
    """None unless all are known."""
    listed = list(times)
    return None if None in listed else statistics.fmean(time or 0.0 for time in listed)
