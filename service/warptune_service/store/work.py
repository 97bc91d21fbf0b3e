"""Jobs and their tasks come in here, and are cancelled or ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from warptune.api import UNFINISHED, JobItem, State
from warptune.errors import InputError
from warptune.workloads import Workload
from warptune_compiler.buckets import buckets
from warptune_service.errors import QueueFull
from warptune_service.store import fleet, records, searching
from warptune_service.store.database import Database, now
from warptune_service.store.tables import batches, jobs, searches, tasks, workers

MAX_QUEUED_TASKS = 2000


def repeated(connection: sa.Connection, key: str | None, request_hash: str) -> int | None:
    """The job that an earlier request with this idempotency key made."""
    earlier = (
        key and connection.execute(sa.select(jobs).where(jobs.c.idempotency_key == key)).first()
    )
    if not earlier:
        return None
    if earlier.request_hash != request_hash:
        raise InputError("Idempotency-Key", "was already used, for a different request")
    return int(earlier.id)


def create(connection: sa.Connection, job: Mapping[str, Any], items: Sequence[JobItem]) -> int:
    """Equal workloads become one task, with the sum of their weights."""
    weights: dict[Workload, float] = {}
    for item in items:
        weights[item.workload] = weights.get(item.workload, 0.0) + item.weight
    queued = connection.scalar(sa.select(sa.func.count()).where(tasks.c.state.in_(UNFINISHED))) or 0
    if queued + len(weights) > MAX_QUEUED_TASKS:
        raise QueueFull(f"{queued} tasks are unfinished, and the limit is {MAX_QUEUED_TASKS}")
    insert = jobs.insert().values(**job, state="queued", created_at=now(), seen_at=now())
    job_id = connection.execute(insert.returning(jobs.c.id)).scalar_one()
    for workload, weight in weights.items():
        _create_task(connection, job_id, workload, weight)
    return int(job_id)


def _create_task(connection: sa.Connection, job_id: int, workload: Workload, weight: float) -> None:
    values = {"workload": workload.to_json(), "family": workload.family, "weight": weight}
    insert = tasks.insert().values(job_id=job_id, state="queued", **values)
    task_id = connection.execute(insert.returning(tasks.c.id)).scalar_one()
    labels = (
        ", ".join(
            f"{name} {low}..{high}" if high > low else f"{name} {low}"
            for name, (low, high) in each.ranges.items()
        )
        for each in buckets(workload)
    )
    rows = [
        {"task_id": task_id, "bucket": i, "label": text, "state": "open"}
        for i, text in enumerate(labels)
    ]
    connection.execute(searches.insert(), rows)


def end_task(connection: sa.Connection, id: int, state: State, reason: str | None = None) -> None:
    """Does nothing to a task that has ended. A job ends with the last of its tasks."""
    job_id = connection.scalar(sa.select(tasks.c.job_id).where(tasks.c.id == id))
    if job_id is not None:
        _end(connection, job_id, tasks.c.id == id, state, reason)


def end_job(connection: sa.Connection, id: int, state: State, reason: str | None = None) -> None:
    _end(connection, id, tasks.c.job_id == id, state, reason)


def _end(
    connection: sa.Connection,
    job_id: int,
    which: sa.ColumnElement[bool],
    state: State,
    reason: str | None,
) -> None:
    """A few statements, however many tasks there are, since other writers wait meanwhile."""
    _lock_job(connection, job_id)
    unfinished = tasks.update().where(which, tasks.c.state.in_(UNFINISHED))
    ending = unfinished.values(state=state, reason=reason).returning(tasks.c.id)
    if not (ids := connection.scalars(ending).all()):
        return
    searching.stop_where(connection, batches.c.task_id.in_(ids) & (batches.c.kind != "whole"))
    assemble(connection, job_id, ids)
    siblings = sa.select(tasks.c.state, tasks.c.reason).where(tasks.c.job_id == job_id)
    if connection.execute(siblings.where(tasks.c.state.in_(UNFINISHED)).limit(1)).first():
        return
    ended = connection.execute(siblings.order_by(tasks.c.id)).all()
    if failures := [row.reason for row in ended if row.state == "failed"]:
        why = f"{len(failures)} of {len(ended)} tasks failed; the first: {failures[0]}"
        verdict: dict[str, str | None] = {"state": "failed", "reason": why}
    else:
        cancelled = any(row.state == "cancelled" for row in ended)
        verdict = {"state": "cancelled" if cancelled else "done", "reason": None}
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(verdict))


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
        ~sa.exists().where(batches.c.task_id == tasks.c.id, batches.c.kind == "whole"),
    )
    if not (found := {row.id: row for row in connection.execute(ready)}):
        return []
    # Closed, they take no winner from a batch that is still running, so their times stay true.
    closing = searches.update().where(searches.c.task_id.in_(found)).values(state="done")
    closed = connection.execute(closing.returning(searches)).all()
    ids = []
    in_order = sorted(closed, key=lambda row: (row.task_id, row.bucket))
    for task_id, parts in groupby(in_order, key=lambda row: row.task_id):
        task, winners = found[task_id], [row.best_schedule or {} for row in parts]
        workload = records.workload_of(task)
        ids.append(
            searching.add_batch(connection, (task_id, 0), task.device, "whole", workload, winners)
        )
    return ids


def adopt_assemblies(database: Database) -> None:
    """Give the service the ended jobs whose `warptune tune` left before it had assembled them."""
    assembling = sa.select(tasks.c.job_id).join(batches)
    assembling = assembling.where(batches.c.kind == "whole", searching.IS_OPEN)
    attended = sa.exists().where(workers.c.owner == jobs.c.owner, fleet.is_live())
    left = (jobs.c.id.in_(assembling), jobs.c.state.not_in(UNFINISHED), ~attended)
    with database.reading() as connection:
        ids = connection.scalars(sa.select(jobs.c.id).where(jobs.c.owner.is_not(None), *left)).all()
    if ids:
        with database.writing() as connection:
            connection.execute(jobs.update().where(jobs.c.id.in_(ids)).values(owner=None))


def _lock_job(connection: sa.Connection, id: int) -> None:
    connection.execute(sa.select(jobs.c.id).where(jobs.c.id == id).with_for_update(key_share=True))
