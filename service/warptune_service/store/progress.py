"""Tasks, jobs and trials as the API shows them."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from warptune import api
from warptune_service.errors import NotFound
from warptune_service.store import fleet, records, searching
from warptune_service.store.database import Query, Row
from warptune_service.store.paging import Paging, moment
from warptune_service.store.tables import (
    batches,
    devices,
    jobs,
    searches,
    tasks,
    trial_counts,
    trials,
    workers,
)

_BUDGET = ("target", "device", "trials", "time_limit_s", "seed", "elapsed_s", "created_at")
_SECONDS = ("build_s", "check_s", "measure_s")
_PHASES = {"trials": "search", "finalists": "finalists", "whole": "assembly"}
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
    return _with_tasks(connection, job_summary(connection, id))


def job_summary(connection: sa.Connection, id: int) -> api.JobSummary:
    for found in _summaries(connection, connection.execute(_JOBS.where(jobs.c.id == id)).all()):
        return found
    raise NotFound(f"there is no job {id}")


def task_page(connection: sa.Connection, paging: Paging, state: str | None) -> api.Page[api.Task]:
    query = _TASKS if state is None else _TASKS.where(tasks.c.state == state)
    rows, cursor = paging.fetch(connection, query, tasks.c.id)
    return api.Page(items=_tasks(connection, rows), next=cursor)


def job_page(connection: sa.Connection, paging: Paging) -> api.Page[api.Job]:
    page = job_summary_page(connection, paging)
    return api.Page[api.Job](
        items=[_with_tasks(connection, each) for each in page.items], next=page.next
    )


def job_summary_page(connection: sa.Connection, paging: Paging) -> api.Page[api.JobSummary]:
    rows, cursor = paging.fetch(connection, _JOBS, jobs.c.id)
    return api.Page[api.JobSummary](items=_summaries(connection, rows), next=cursor)


def trial_page(connection: sa.Connection, task_id: int, paging: Paging) -> api.Page[api.Trial]:
    if connection.scalar(sa.select(tasks.c.id).where(tasks.c.id == task_id)) is None:
        raise NotFound(f"there is no task {task_id}")
    rows, cursor = paging.fetch(
        connection, sa.select(trials).where(trials.c.task_id == task_id), trials.c.id
    )
    items = [api.Trial(**row._asdict() | {"created_at": moment(row.created_at)}) for row in rows]
    return api.Page(items=items, next=cursor)


def _tasks(connection: sa.Connection, rows: Sequence[Row]) -> list[api.Task]:
    """Batches are read before records, so that a task that has finished always has its record."""
    ids = [row.id for row in rows]
    in_hand = _grouped(connection, _in_hand(tasks.c.id, ids))
    counted, searched = (
        _grouped(connection, _by_task(table, ids)) for table in (trial_counts, searches)
    )
    best = records.of_tasks(connection, ids)
    return [
        _task(row, counted[row.id], searched[row.id], in_hand[row.id], best.get(row.id))
        for row in rows
    ]


def _grouped(connection: sa.Connection, query: Query) -> dict[int, list[Row]]:
    """By the first column."""
    grouped = defaultdict(list)
    for row in connection.execute(query):
        grouped[row[0]].append(row)
    return grouped


def _by_task(table: sa.Table, ids: Sequence[int]) -> Query:
    return sa.select(table).where(table.c.task_id.in_(ids)).order_by(*table.primary_key)


def _in_hand(id: sa.Column[Any], ids: Sequence[int]) -> Query:
    """The kinds of these tasks' or jobs' open batches. With no worker, nobody should wait."""
    served = sa.exists().where(
        workers.c.device == batches.c.device,
        workers.c.owner.is_not_distinct_from(jobs.c.owner),
        workers.c.state == "on",
        fleet.is_live(),
    )
    query = sa.select(id, batches.c.kind).select_from(batches.join(tasks).join(jobs))
    return query.where(id.in_(ids), searching.IS_OPEN, ~batches.c.stopping, served).distinct()


def _task(
    row: Row, counted: list[Row], searched: list[Row], in_hand: list[Row], best: api.Record | None
) -> api.Task:
    workload = records.workload_of(row)
    spent = {name: sum(getattr(each, name) for each in counted) for name in _SECONDS}
    kinds = {each.kind for each in in_hand}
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
        "disturbed": any(each.best_disturbed or each.default_disturbed for each in searched),
        "assembling": "whole" in kinds,
        "phase": next((phase for kind, phase in _PHASES.items() if kind in kinds), None),
        "best": best,
    }
    return api.Task(**_common(row) | derived)


def _with_tasks(connection: sa.Connection, summary: api.JobSummary) -> api.Job:
    return api.Job(**dict(summary), tasks=tasks_of(connection, summary.id))


def _summaries(connection: sa.Connection, rows: Sequence[Row]) -> list[api.JobSummary]:
    """The database does the sums, so that a large job costs no more than a small one here."""
    ids = [row.id for row in rows]
    queries = (_in_hand(jobs.c.id, ids), _by_state(ids), _counts(ids), _totals(ids))
    in_hand, by_state, counts, totals = (_grouped(connection, each) for each in queries)
    return [
        _summary(row, in_hand[row.id], by_state[row.id], counts[row.id], totals[row.id][0])
        for row in rows
    ]


def _by_state(job_ids: Sequence[int]) -> Query:
    sums = (sa.func.sum(tasks.c[name]).label(name) for name in ("search_s", "finalists_s"))
    query = sa.select(tasks.c.job_id, tasks.c.state, sa.func.count().label("tasks"), *sums)
    return query.where(tasks.c.job_id.in_(job_ids)).group_by(tasks.c.job_id, tasks.c.state)


def _counts(job_ids: Sequence[int]) -> Query:
    sums = (sa.func.sum(trial_counts.c[name]).label(name) for name in ("trials", *_SECONDS))
    query = sa.select(tasks.c.job_id, *sums).select_from(trial_counts.join(tasks))
    return query.where(tasks.c.job_id.in_(job_ids)).group_by(tasks.c.job_id)


def _totals(job_ids: Sequence[int]) -> Query:
    """The weighted sums of the tasks' times. One is null while any bucket lacks its time."""

    def if_all_known(total: sa.ColumnElement[Any], of: sa.ColumnElement[Any]) -> Any:
        return sa.case((sa.func.count(of) == sa.func.count(), total))

    names = ("best_us", "default_us")
    means = (if_all_known(sa.func.avg(searches.c[n]), searches.c[n]).label(n) for n in names)
    disturbed = sa.cast(searches.c.best_disturbed | searches.c.default_disturbed, sa.Integer)
    each = (
        sa.select(tasks.c.job_id, tasks.c.weight, sa.func.max(disturbed).label("disturbed"), *means)
        .select_from(searches.join(tasks))
        .where(tasks.c.job_id.in_(job_ids))
        .group_by(tasks.c.id)
        .subquery()
    )
    sums = (if_all_known(sa.func.sum(each.c.weight * each.c[n]), each.c[n]).label(n) for n in names)
    query = sa.select(each.c.job_id, sa.func.max(each.c.disturbed).label("disturbed"), *sums)
    return query.group_by(each.c.job_id)


def _summary(
    row: Row, in_hand: list[Row], by_state: list[Row], counts: list[Row], totals: Row
) -> api.JobSummary:
    spent = {name: sum(getattr(each, name) for each in counts) for name in _SECONDS}
    for name in ("search_s", "finalists_s"):
        spent[name] = sum(getattr(each, name) for each in by_state)
    derived = {
        "trials_done": sum(each.trials for each in counts),
        "time_spent": api.TimeSpent(**spent),
        "total_us": totals.best_us,
        "default_total_us": totals.default_us,
        "disturbed": bool(totals.disturbed),
        "assembling": any(each.kind == "whole" for each in in_hand),
        "tasks_by_state": {each.state: each.tasks for each in by_state},
    }
    return api.JobSummary(**_common(row) | derived)


def _common(row: Row) -> dict[str, Any]:
    return row._asdict() | {"emulated": bool(row.emulated), "created_at": moment(row.created_at)}


def mean_of(times: Iterable[float | None]) -> float | None:
    """None unless all are known."""
    listed = list(times)
    return None if None in listed else statistics.fmean(time or 0.0 for time in listed)
