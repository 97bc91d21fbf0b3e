"""What the coordinator reads and writes for a job's searches, and what a worker gets of a batch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from warptune.api import UNFINISHED
from warptune.workloads import Workload
from warptune_service.store.database import Row
from warptune_service.store.tables import batches, jobs, searches, tasks, trials
from warptune_workers.node.protocol import Batch, Kind, Lease

IS_OPEN = batches.c.state.in_(("waiting", "running"))

_TRIAL_FACTS = ("schedule", "latency_us", "disturbed", "build_s", "check_s", "measure_s")
_BEST = sa.select(searches.c.best_us, searches.c.best_disturbed).where(
    searches.c.task_id == sa.bindparam("task"), searches.c.bucket == sa.bindparam("part")
)

Key = tuple[int, int]
"""A search's task and bucket."""


def tasks_of(connection: sa.Connection, job_id: int) -> Sequence[Row]:
    query = sa.select(tasks).where(tasks.c.job_id == job_id).order_by(tasks.c.id)
    return connection.execute(query).all()


def open_batches(connection: sa.Connection, job_id: int) -> Sequence[Row]:
    query = sa.select(batches).join(tasks).where(tasks.c.job_id == job_id, IS_OPEN)
    return connection.execute(query).all()


def of_unfinished_tasks(connection: sa.Connection, job_id: int) -> dict[Key, Row]:
    unfinished = tasks.c.state.in_(UNFINISHED)
    query = sa.select(searches).join(tasks).where(tasks.c.job_id == job_id, unfinished)
    return {(row.task_id, row.bucket): row for row in connection.execute(query)}


def trials_in(connection: sa.Connection, batch_ids: Collection[int]) -> Sequence[Row]:
    return _trials(connection, trials.c.batch_id.in_(batch_ids))


def trials_outside(
    connection: sa.Connection, key: Key, batch_ids: Collection[int]
) -> Sequence[Row]:
    return _trials(connection, _of(trials, key) & trials.c.batch_id.not_in(batch_ids))


def first_trial(connection: sa.Connection, key: Key) -> Row | None:
    query = sa.select(trials).where(_of(trials, key)).order_by(trials.c.id).limit(1)
    return connection.execute(query).first()


def locked(connection: sa.Connection, key: Key) -> Row:
    return connection.execute(sa.select(searches).where(_of(searches, key)).with_for_update()).one()


def update(connection: sa.Connection, key: Key, **values: Any) -> None:
    connection.execute(searches.update().where(_of(searches, key)).values(values))


def forget_winners(connection: sa.Connection, task_id: int) -> None:
    """End a task's searches with nothing to record."""
    own = searches.update().where(searches.c.task_id == task_id)
    connection.execute(own.values(state="done", best_us=None, best_schedule=None))


def note_proposal(connection: sa.Connection, task_id: int, seconds: float) -> None:
    """The task has started, if it had not, and has spent that much more on searching."""
    started = sa.case((tasks.c.state == "queued", "running"), else_=tasks.c.state)
    own = tasks.update().where(tasks.c.id == task_id)
    connection.execute(own.values(search_s=tasks.c.search_s + seconds, state=started))


def note_elapsed(connection: sa.Connection, job_id: int, elapsed_s: float) -> None:
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(elapsed_s=elapsed_s))


def add_batch(
    connection: sa.Connection,
    key: Key,
    device: str,
    kind: Kind,
    workload: Workload,
    schedules: Sequence[dict[str, Any]],
    *,
    predictions: Sequence[float | None] = (),
    allowed_s: float | None = None,
) -> int:
    values = {
        "task_id": key[0],
        "bucket": key[1],
        "device": device,
        "kind": kind,
        "state": "waiting",
        "workload": workload.to_json(),
        "schedules": list(schedules),
        "predictions": list(predictions),
        "allowed_s": allowed_s,
    }
    return int(connection.execute(batches.insert().returning(batches.c.id), values).scalar_one())


def stop_batches(connection: sa.Connection, ids: Collection[int]) -> None:
    stop_where(connection, batches.c.id.in_(ids) & ~batches.c.stopping)


def stop_where(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """A running batch is told at its next report, which is still kept."""
    closed_if_waiting = sa.case((batches.c.state == "waiting", "closed"), else_=batches.c.state)
    open_ones = batches.update().where(which, IS_OPEN)
    connection.execute(open_ones.values(stopping=True, state=closed_if_waiting))


def as_claimed(connection: sa.Connection, batch: Row) -> Batch:
    """A batch for the worker that has claimed it, less the trials of earlier attempts."""
    done: set[int] = set()
    if batch.attempt > 1:
        reported = sa.select(trials.c.position).where(trials.c.batch_id == batch.id)
        done.update(connection.scalars(reported))
    best = connection.execute(_BEST, {"task": batch.task_id, "part": batch.bucket}).one()
    return Batch(
        lease=Lease(batch_id=batch.id, attempt=batch.attempt),
        kind=batch.kind,
        workload=batch.workload,
        schedules={i: schedule for i, schedule in enumerate(batch.schedules) if i not in done},
        best_us=best.best_us,
        best_disturbed=best.best_disturbed,
        allowed_s=batch.allowed_s,
    )


def _trials(connection: sa.Connection, which: sa.ColumnElement[bool]) -> Sequence[Row]:
    query = sa.select(*(trials.c[name] for name in _TRIAL_FACTS)).where(which)
    return connection.execute(query.order_by(trials.c.batch_id, trials.c.position)).all()


def _of(table: sa.Table, key: Key) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.task_id == key[0], table.c.bucket == key[1])
