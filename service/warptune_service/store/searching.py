"""What the coordinator reads and writes for a job's searches, and what a worker gets of a batch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from warptune.workloads import Workload
from warptune_service.store.rows import BatchRow, SearchRow, TaskRow, TrialRow, read_all, read_first
from warptune_service.store.states import (
    OPEN,
    UNFINISHED,
    BatchState,
    SearchState,
    TaskState,
    transition,
)
from warptune_service.store.tables import batches, jobs, searches, tasks, trials
from warptune_workers.node.protocol import Batch, Kind, Lease

IS_OPEN = batches.c.state.in_(OPEN)

_BEST = sa.select(searches.c.best_us, searches.c.best_disturbed).where(
    searches.c.task_id == sa.bindparam("task"), searches.c.bucket == sa.bindparam("part")
)

Key = tuple[int, int]
"""A search's task and bucket."""


def tasks_of(connection: sa.Connection, job_id: int) -> list[TaskRow]:
    query = sa.select(tasks).where(tasks.c.job_id == job_id).order_by(tasks.c.id)
    return read_all(connection, TaskRow, query)


def open_batches(connection: sa.Connection, job_id: int) -> list[BatchRow]:
    query = sa.select(batches).join(tasks).where(tasks.c.job_id == job_id, IS_OPEN)
    return read_all(connection, BatchRow, query)


def of_unfinished_tasks(connection: sa.Connection, job_id: int) -> dict[Key, SearchRow]:
    unfinished = tasks.c.state.in_(UNFINISHED)
    query = sa.select(searches).join(tasks).where(tasks.c.job_id == job_id, unfinished)
    return {(row.task_id, row.bucket): row for row in read_all(connection, SearchRow, query)}


def trials_in(connection: sa.Connection, batch_ids: Collection[int]) -> list[TrialRow]:
    return _trials(connection, trials.c.batch_id.in_(batch_ids))


def trials_outside(
    connection: sa.Connection, key: Key, batch_ids: Collection[int]
) -> list[TrialRow]:
    return _trials(connection, _of(trials, key) & trials.c.batch_id.not_in(batch_ids))


def first_trial(connection: sa.Connection, key: Key) -> TrialRow | None:
    query = sa.select(trials).where(_of(trials, key)).order_by(trials.c.id).limit(1)
    return read_first(connection, TrialRow, query)


def locked(connection: sa.Connection, key: Key) -> SearchRow:
    query = sa.select(searches).where(_of(searches, key)).with_for_update()
    (search,) = read_all(connection, SearchRow, query)
    return search


def of_tasks(connection: sa.Connection, task_ids: Collection[int]) -> list[SearchRow]:
    """The tasks' searches, by task and then by bucket."""
    query = sa.select(searches).where(searches.c.task_id.in_(task_ids))
    return read_all(connection, SearchRow, query.order_by(*searches.primary_key))


def update(connection: sa.Connection, key: Key, **values: Any) -> None:
    connection.execute(searches.update().where(_of(searches, key)).values(values))


def finish(connection: sa.Connection, key: Key) -> None:
    connection.execute(transition(searches, SearchState.DONE).where(_of(searches, key)))


def finish_all(connection: sa.Connection, task_ids: Collection[int]) -> None:
    finishing = transition(searches, SearchState.DONE)
    connection.execute(finishing.where(searches.c.task_id.in_(task_ids)))


def forget_winners(connection: sa.Connection, task_id: int) -> None:
    """End a task's searches with nothing to record."""
    finish_all(connection, [task_id])
    own = searches.update().where(searches.c.task_id == task_id)
    connection.execute(own.values(best_us=None, best_schedule=None))


def note_proposal(connection: sa.Connection, task_id: int, seconds: float) -> None:
    """The task has started, if it had not, and has spent that much more on searching."""
    own = tasks.c.id == task_id
    connection.execute(transition(tasks, TaskState.RUNNING).where(own))
    connection.execute(tasks.update().where(own).values(search_s=tasks.c.search_s + seconds))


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
        "workload": workload.to_json(),
        "schedules": list(schedules),
        "predictions": list(predictions),
        "allowed_s": allowed_s,
    }
    return int(connection.execute(batches.insert().returning(batches.c.id), values).scalar_one())


def stop_batches(connection: sa.Connection, ids: Collection[int]) -> None:
    stop_where(connection, batches.c.id.in_(ids) & ~batches.c.stopping)


def stop_where(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Close the waiting batches. A running one is told at its next report, which is still kept."""
    stopping = batches.update().where(which, IS_OPEN).values(stopping=True)
    stopped = connection.execute(stopping.returning(batches.c.id, batches.c.state))
    if waiting := [id for id, state in stopped if state is BatchState.WAITING]:
        connection.execute(transition(batches, BatchState.CLOSED).where(batches.c.id.in_(waiting)))


def as_claimed(connection: sa.Connection, batch: BatchRow) -> Batch:
    """A batch for the worker that has claimed it, less the trials of earlier attempts."""
    done: set[int] = set()
    if batch.attempt > 1:
        reported = sa.select(trials.c.position).where(trials.c.batch_id == batch.id)
        done.update(connection.scalars(reported))
    key = {"task": batch.task_id, "part": batch.bucket}
    best_us, best_disturbed = connection.execute(_BEST, key).one()
    return Batch(
        lease=Lease(batch_id=batch.id, attempt=batch.attempt),
        kind=batch.kind,
        workload=batch.workload,
        schedules={i: schedule for i, schedule in enumerate(batch.schedules) if i not in done},
        best_us=best_us,
        best_disturbed=best_disturbed,
        allowed_s=batch.allowed_s,
    )


def _trials(connection: sa.Connection, which: sa.ColumnElement[bool]) -> list[TrialRow]:
    query = sa.select(trials).where(which).order_by(trials.c.batch_id, trials.c.position)
    return read_all(connection, TrialRow, query)


def _of(table: sa.Table, key: Key) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.task_id == key[0], table.c.bucket == key[1])
