"""Tasks, jobs and trials as the API shows them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from warptune import api
from warptune_service.errors import NotFound
from warptune_service.store import fleet, records, searching, times
from warptune_service.store.paging import Paging, moment
from warptune_service.store.rows import (
    JobRow,
    Row,
    SearchRow,
    TaskRow,
    TrialCountRow,
    TrialRow,
    read_all,
    stored_workload,
)
from warptune_service.store.states import UNFINISHED, TaskState
from warptune_service.store.tables import (
    batches,
    devices,
    jobs,
    tasks,
    trial_counts,
    trials,
    workers,
)
from warptune_service.store.times import JobTimes, TaskTimes
from warptune_workers.node.protocol import Kind

_SECONDS = ("build_s", "check_s", "measure_s")
_PHASES = {"trials": "search", "finalists": "finalists", "assembly": "assembly"}
_EMULATED = sa.func.coalesce(devices.c.emulated, sa.false()).label("emulated")
_JOBS = sa.select(jobs, _EMULATED).outerjoin(devices)


@dataclass
class _Job(JobRow):
    emulated: bool


@dataclass
class _OpenKind:
    """A kind of batch that a task or a job has open."""

    id: int
    kind: Kind
    served: bool  # by a live worker; with none, nobody should wait for it


@dataclass
class _StateTotals:
    """Sums over those of a job's tasks that are in one state."""

    job_id: int
    state: TaskState
    tasks: int
    search_s: float
    finalists_s: float


@dataclass
class _TrialTotals:
    job_id: int
    trials: int
    build_s: float
    check_s: float
    measure_s: float


def task(connection: sa.Connection, id: int) -> api.Task:
    rows = read_all(connection, TaskRow, sa.select(tasks).where(tasks.c.id == id))
    for found in _tasks(connection, rows):
        return found
    raise NotFound(f"there is no task {id}")


def tasks_of(connection: sa.Connection, job_id: int) -> list[api.Task]:
    return _tasks(connection, searching.tasks_of(connection, job_id))


def job(connection: sa.Connection, id: int) -> api.Job:
    return _with_tasks(connection, job_summary(connection, id))


def job_summary(connection: sa.Connection, id: int) -> api.JobSummary:
    rows = read_all(connection, _Job, _JOBS.where(jobs.c.listed, jobs.c.id == id))
    for found in _summaries(connection, rows):
        return found
    raise NotFound(f"there is no job {id}")


def task_page(
    connection: sa.Connection, paging: Paging, state: api.State | None
) -> api.Page[api.Task]:
    query = sa.select(tasks) if state is None else sa.select(tasks).where(tasks.c.state == state)
    rows, cursor = paging.fetch(connection, TaskRow, query, tasks.c.id)
    return api.Page(items=_tasks(connection, rows), next=cursor)


def job_page(connection: sa.Connection, paging: Paging) -> api.Page[api.Job]:
    page = job_summary_page(connection, paging)
    return api.Page[api.Job](
        items=[_with_tasks(connection, each) for each in page.items], next=page.next
    )


def job_summary_page(connection: sa.Connection, paging: Paging) -> api.Page[api.JobSummary]:
    rows, cursor = paging.fetch(connection, _Job, _JOBS.where(jobs.c.listed), jobs.c.id)
    return api.Page[api.JobSummary](items=_summaries(connection, rows), next=cursor)


def trial_page(connection: sa.Connection, task_id: int, paging: Paging) -> api.Page[api.Trial]:
    if connection.scalar(sa.select(tasks.c.id).where(tasks.c.id == task_id)) is None:
        raise NotFound(f"there is no task {task_id}")
    query = sa.select(trials).where(trials.c.task_id == task_id)
    rows, cursor = paging.fetch(connection, TrialRow, query, trials.c.id)
    items = [api.Trial(**vars(row) | {"created_at": moment(row.created_at)}) for row in rows]
    return api.Page(items=items, next=cursor)


def _tasks(connection: sa.Connection, rows: Sequence[TaskRow]) -> list[api.Task]:
    """Batches are read before records, so that a task that has finished always has its record."""
    ids, by_task = [row.id for row in rows], attrgetter("task_id")
    own_jobs = _JOBS.where(jobs.c.id.in_({row.job_id for row in rows}))
    budgets = {each.id: each for each in read_all(connection, _Job, own_jobs)}
    open_kinds = _open_kinds(connection, tasks.c.id, ids)
    counts = sa.select(trial_counts).where(trial_counts.c.task_id.in_(ids))
    counted = _grouped(read_all(connection, TrialCountRow, counts), by_task)
    searched = _grouped(searching.of_tasks(connection, ids), by_task)
    timed, best = times.of_tasks(connection, ids), records.of_tasks(connection, ids)
    return [
        api.Task(
            **_task_fields(row, budgets[row.job_id], searched[row.id], counted[row.id]),
            **_outcome_fields(row, open_kinds[row.id], timed[row.id], best.get(row.id)),
        )
        for row in rows
    ]


def _task_fields(
    row: TaskRow, job: _Job, searched: Sequence[SearchRow], counted: Sequence[TrialCountRow]
) -> dict[str, Any]:
    """What was asked for, and what has been spent on it."""
    workload = stored_workload(row.workload)
    spent = {name: sum(getattr(each, name) for each in counted) for name in _SECONDS}
    return _job_fields(job) | {
        "id": row.id,
        "job_id": job.id if job.listed else None,
        "state": row.state.value,
        "reason": job.reason if row.state in UNFINISHED else row.reason,
        "workload": workload,
        "stated_workload": workload.stated_fields(),
        "description": workload.describe(),
        "weight": row.weight,
        "buckets": [each.label for each in searched],
        "trials_done": sum(each.trials for each in counted),
        "trials_by_status": {each.status: each.trials for each in counted},
        "time_spent": api.TimeSpent(search_s=row.search_s, finalists_s=row.finalists_s, **spent),
    }


def _outcome_fields(
    row: TaskRow, open_kinds: Sequence[_OpenKind], timed: TaskTimes, best: api.Record | None
) -> dict[str, Any]:
    """What has been found, and what workers are still doing."""
    in_hand = {each.kind for each in open_kinds if each.served}
    return {
        "latency_us": timed.latency_us,
        "default_latency_us": timed.default_latency_us,
        "disturbed": timed.disturbed,
        "winner_withdrawn": timed.winner_withdrawn,
        "assembling": "assembly" in in_hand,
        "phase": next((phase for kind, phase in _PHASES.items() if kind in in_hand), None),
        "best": best,
        "why_no_record": None if best else _why_no_record(row, open_kinds, timed),
    }


def _why_no_record(row: TaskRow, open_kinds: Sequence[_OpenKind], timed: TaskTimes) -> str:
    if assembly := next((each for each in open_kinds if each.kind == "assembly"), None):
        doing = "are being checked" if assembly.served else "wait for a worker to check them"
        return f"the best kernels of its range {doing} as one bundle"
    if row.reason:
        return row.reason
    if timed.winner_withdrawn:
        return "its record was withdrawn"
    if row.state not in UNFINISHED:
        return "it ended before any trial had passed"
    if stored_workload(row.workload).dynamic:
        return "it is still being tuned, and a range gets its record at the end"
    return "no trial has passed yet"


def _open_kinds(
    connection: sa.Connection, id: sa.Column[Any], ids: Sequence[int]
) -> dict[int, list[_OpenKind]]:
    """By task or by job, whichever's column `id` is."""
    served = sa.exists().where(
        workers.c.device == batches.c.device,
        workers.c.owner.is_not_distinct_from(jobs.c.owner),
        workers.c.state == "on",
        fleet.is_live(),
    )
    query = sa.select(id, batches.c.kind, served.label("served"))
    query = query.select_from(batches.join(tasks).join(jobs))
    query = query.where(id.in_(ids), searching.IS_OPEN, ~batches.c.stopping).distinct()
    return _grouped(read_all(connection, _OpenKind, query), attrgetter("id"))


def _with_tasks(connection: sa.Connection, summary: api.JobSummary) -> api.Job:
    return api.Job(**dict(summary), tasks=tasks_of(connection, summary.id))


def _summaries(connection: sa.Connection, rows: Sequence[_Job]) -> list[api.JobSummary]:
    ids = [row.id for row in rows]
    open_kinds = _open_kinds(connection, jobs.c.id, ids)
    by_state, counts = _state_totals(connection, ids), _trial_totals(connection, ids)
    timed = times.of_jobs(connection, ids)
    return [
        _summary(row, open_kinds[row.id], by_state[row.id], counts[row.id], timed[row.id])
        for row in rows
    ]


def _state_totals(connection: sa.Connection, ids: Sequence[int]) -> dict[int, list[_StateTotals]]:
    sums = (sa.func.sum(tasks.c[name]).label(name) for name in ("search_s", "finalists_s"))
    query = sa.select(tasks.c.job_id, tasks.c.state, sa.func.count().label("tasks"), *sums)
    query = query.where(tasks.c.job_id.in_(ids)).group_by(tasks.c.job_id, tasks.c.state)
    return _grouped(read_all(connection, _StateTotals, query), attrgetter("job_id"))


def _trial_totals(connection: sa.Connection, ids: Sequence[int]) -> dict[int, list[_TrialTotals]]:
    sums = (sa.func.sum(trial_counts.c[name]).label(name) for name in ("trials", *_SECONDS))
    query = sa.select(tasks.c.job_id, *sums).select_from(trial_counts.join(tasks))
    query = query.where(tasks.c.job_id.in_(ids)).group_by(tasks.c.job_id)
    return _grouped(read_all(connection, _TrialTotals, query), attrgetter("job_id"))


def _summary(
    job: _Job,
    open_kinds: Sequence[_OpenKind],
    by_state: Sequence[_StateTotals],
    counts: Sequence[_TrialTotals],
    timed: JobTimes,
) -> api.JobSummary:
    spent = {name: sum(getattr(each, name) for each in counts) for name in _SECONDS}
    for name in ("search_s", "finalists_s"):
        spent[name] = sum(getattr(each, name) for each in by_state)
    derived = {
        "state": job.state.value,
        "trials_done": sum(each.trials for each in counts),
        "time_spent": api.TimeSpent(**spent),
        "assembling": any(each.kind == "assembly" and each.served for each in open_kinds),
        "tasks_by_state": {each.state.value: each.tasks for each in by_state},
    }
    return api.JobSummary(**_job_fields(job) | vars(timed) | derived)


def _job_fields(job: _Job) -> dict[str, Any]:
    return vars(job) | {"created_at": moment(job.created_at)}


def _grouped(rows: Iterable[Row], key: Callable[[Row], int]) -> dict[int, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[key(row)].append(row)
    return grouped
