"""Jobs and their tasks come in here, and are cancelled or ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from warptune.api import UNFINISHED, JobItem, State
from warptune.errors import InputError
from warptune.workloads import Workload
from warptune_compiler.buckets import buckets
from warptune_service.errors import QueueFull
from warptune_service.store.database import now
from warptune_service.store.tables import batches, jobs, searches, tasks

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
    insert = jobs.insert().values(**job, state="queued", created_at=now(), tended_at=now())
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
            f"{name} {low}" + f"..{high}" * (high > low)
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
    connection.execute(
        sa.select(jobs.c.id).where(jobs.c.id == job_id).with_for_update(key_share=True)
    )
    unfinished = tasks.update().where(tasks.c.id == id, tasks.c.state.in_(UNFINISHED))
    if not connection.execute(unfinished.values(state=state, reason=reason)).rowcount:
        return
    stop_batches(connection, batches.c.task_id == id)
    siblings = connection.execute(
        sa.select(tasks.c.state, tasks.c.reason).where(tasks.c.job_id == job_id)
    ).all()
    states = [row.state for row in siblings]
    if set(states) & set(UNFINISHED):
        return
    failures = [row.reason for row in siblings if row.state == "failed"]
    why = (
        f"{len(failures)} of {len(states)} tasks failed; the first: {failures[0]}"
        if failures
        else None
    )
    ended = "failed" if failures else "cancelled" if "cancelled" in states else "done"
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(state=ended, reason=why))


def end_job(connection: sa.Connection, id: int, state: State, reason: str | None = None) -> None:
    unfinished = sa.select(tasks.c.id).where(tasks.c.job_id == id, tasks.c.state.in_(UNFINISHED))
    for task_id in connection.scalars(unfinished).all():
        end_task(connection, task_id, state, reason)


def stop_batches(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """A running one is told at its next report, which is still kept."""
    closed_if_waiting = sa.case((batches.c.state == "waiting", "closed"), else_=batches.c.state)
    open_ones = batches.update().where(which, batches.c.state.in_(("waiting", "running")))
    connection.execute(open_ones.values(stopping=True, state=closed_if_waiting))
