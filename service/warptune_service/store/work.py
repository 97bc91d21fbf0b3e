"""Jobs and their tasks come in here, and are cancelled or ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from warptune.api import JobItem
from warptune.errors import InputError
from warptune.workloads import Workload
from warptune_compiler.buckets import buckets
from warptune_service.errors import QueueFull
from warptune_service.store import fleet, searching
from warptune_service.store.database import Database, now
from warptune_service.store.rows import JobRow, TaskRow, read_first, stored_workload
from warptune_service.store.states import UNFINISHED, TaskState, transition
from warptune_service.store.tables import batches, jobs, searches, tasks, workers

MAX_QUEUED_TASKS = 2000


def repeated(connection: sa.Connection, key: str | None, request_hash: str) -> int | None:
    """The job that an earlier request with this idempotency key made."""
    query = sa.select(jobs).where(jobs.c.idempotency_key == key)
    if not key or (earlier := read_first(connection, JobRow, query)) is None:
        return None
    if earlier.request_hash != request_hash:
        raise InputError("Idempotency-Key", "was already used, for a different request")
    return earlier.id


def create(connection: sa.Connection, job: Mapping[str, Any], items: Sequence[JobItem]) -> int:
    """Equal workloads become one task, with the sum of their weights."""
    weights: dict[Workload, float] = {}
    for item in items:
        weights[item.workload] = weights.get(item.workload, 0.0) + item.weight
    queued = connection.scalar(sa.select(sa.func.count()).where(tasks.c.state.in_(UNFINISHED))) or 0
    if queued + len(weights) > MAX_QUEUED_TASKS:
        raise QueueFull(f"{queued} tasks are unfinished, and the limit is {MAX_QUEUED_TASKS}")
    insert = jobs.insert().values(**job, created_at=now(), seen_at=now())
    job_id = connection.execute(insert.returning(jobs.c.id)).scalar_one()
    for workload, weight in weights.items():
        _create_task(connection, job_id, workload, weight)
    return int(job_id)


def _create_task(connection: sa.Connection, job_id: int, workload: Workload, weight: float) -> None:
    values = {"workload": workload.to_json(), "family": workload.canonical.family, "weight": weight}
    insert = tasks.insert().values(job_id=job_id, **values)
    task_id = connection.execute(insert.returning(tasks.c.id)).scalar_one()
    labels = (
        ", ".join(
            f"{name} {low}..{high}" if high > low else f"{name} {low}"
            for name, (low, high) in each.ranges.items()
        )
        for each in buckets(workload)
    )
    rows = [{"task_id": task_id, "bucket": i, "label": text} for i, text in enumerate(labels)]
    connection.execute(searches.insert(), rows)


def end_task(
    connection: sa.Connection, id: int, state: TaskState, reason: str | None = None
) -> None:
    """Does nothing to a task that has ended. A job ends with the last of its tasks."""
    job_id = connection.scalar(sa.select(tasks.c.job_id).where(tasks.c.id == id))
    if job_id is not None:
        _end(connection, job_id, tasks.c.id == id, state, reason)


def end_job(
    connection: sa.Connection, id: int, state: TaskState, reason: str | None = None
) -> None:
    _end(connection, id, tasks.c.job_id == id, state, reason)


def _end(
    connection: sa.Connection,
    job_id: int,
    which: sa.ColumnElement[bool],
    state: TaskState,
    reason: str | None,
) -> None:
    """A few statements, however many tasks there are, since other writers wait meanwhile."""
    _lock_job(connection, job_id)
    ending = transition(tasks, state).where(which).values(reason=reason)
    if not (ids := connection.scalars(ending.returning(tasks.c.id)).all()):
        return
    searching.stop_where(connection, batches.c.task_id.in_(ids) & (batches.c.kind != "assembly"))
    assemble(connection, job_id, ids)
    unfinished = sa.select(tasks.c.id).where(
        tasks.c.job_id == job_id, tasks.c.state.in_(UNFINISHED)
    )
    if connection.scalar(unfinished.limit(1)) is None:
        verdict, why = _verdict(searching.tasks_of(connection, job_id))
        connection.execute(transition(jobs, verdict).where(jobs.c.id == job_id).values(reason=why))


def _verdict(ended: Sequence[TaskRow]) -> tuple[TaskState, str | None]:
    """The state and the reason with which a job ends, once all of its tasks have."""
    if failures := [task.reason for task in ended if task.state is TaskState.FAILED]:
        why = f"{len(failures)} of {len(ended)} tasks failed; the first: {failures[0]}"
        return TaskState.FAILED, why
    is_cancelled = any(task.state is TaskState.CANCELLED for task in ended)
    return TaskState.CANCELLED if is_cancelled else TaskState.DONE, None


def assemble(connection: sa.Connection, job_id: int, task_ids: Sequence[int]) -> list[int]:
    """Make the batch that checks a range's winners as one bundle, and give those batches' ids.

    A task gets one if it has several buckets, a winner in any of them, and no such batch yet.
    """
    _lock_job(connection, job_id)
    own = searches.c.task_id == tasks.c.id
    query = sa.select(tasks.c.id, tasks.c.workload, jobs.c.device).select_from(tasks.join(jobs))
    ready = query.where(
        tasks.c.id.in_(task_ids),
        sa.exists().where(own, searches.c.bucket > 0),
        sa.exists().where(own, searches.c.best_us.is_not(None)),
        ~sa.exists().where(batches.c.task_id == tasks.c.id, batches.c.kind == "assembly"),
    )
    if not (
        found := {id: (workload, device) for id, workload, device in connection.execute(ready)}
    ):
        return []
    # Once done, they take no winner from a batch that is still running, so their times stay true.
    searching.finish_all(connection, found)
    ids = []
    for task_id, parts in groupby(searching.of_tasks(connection, found), lambda row: row.task_id):
        (data, device), winners = found[task_id], [row.best_schedule or {} for row in parts]
        workload = stored_workload(data)
        ids.append(
            searching.add_batch(connection, (task_id, 0), device, "assembly", workload, winners)
        )
    return ids


def adopt_assemblies(database: Database) -> None:
    """Give the service the ended jobs whose `warptune tune` left before it had assembled them."""
    assembling = sa.select(tasks.c.job_id).join(batches)
    assembling = assembling.where(batches.c.kind == "assembly", searching.IS_OPEN)
    attended = sa.exists().where(workers.c.owner == jobs.c.owner, fleet.is_live())
    left = (jobs.c.id.in_(assembling), jobs.c.state.not_in(UNFINISHED), ~attended)
    with database.reading() as connection:
        ids = connection.scalars(sa.select(jobs.c.id).where(jobs.c.owner.is_not(None), *left)).all()
    if ids:
        with database.writing() as connection:
            connection.execute(jobs.update().where(jobs.c.id.in_(ids)).values(owner=None))


def _lock_job(connection: sa.Connection, id: int) -> None:
    connection.execute(sa.select(jobs.c.id).where(jobs.c.id == id).with_for_update(key_share=True))
