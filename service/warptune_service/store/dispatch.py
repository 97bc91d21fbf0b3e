"""What the coordinator reads and writes to place jobs, and to get their batches to workers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from warptune.api import UNFINISHED
from warptune_service.store import fleet, results, work_queue
from warptune_service.store.database import Row, now
from warptune_service.store.tables import batches, jobs, tasks, workers

_BATCH_COLUMNS = (
    "id",
    "device",
    "kind",
    "state",
    "attempt",
    "worker_id",
    "publications",
    "published_at",
    "heartbeat_at",
)
_OPEN_BATCHES = (
    sa.select(
        *(batches.c[name] for name in _BATCH_COLUMNS),
        tasks.c.job_id,
        fleet.operator_of(tasks).label("op"),
        fleet.is_undelivered().label("undelivered"),
        workers.c.state.label("worker_state"),
        now().label("now"),
    )
    .select_from(
        batches.join(tasks).join(jobs).outerjoin(workers, workers.c.id == batches.c.worker_id)
    )
    .where(batches.c.state.in_(("waiting", "running")))
    .order_by(batches.c.id)
)


def unfinished_jobs(connection: sa.Connection) -> Sequence[Row]:
    """Oldest first, each with the database's clock as `now`."""
    query = sa.select(jobs, now().label("now")).where(jobs.c.state.in_(UNFINISHED))
    return connection.execute(query.order_by(jobs.c.id)).all()


def operators_by_job(connection: sa.Connection) -> dict[int, set[str]]:
    """The operators of each job's unfinished tasks."""
    query = sa.select(tasks.c.job_id, fleet.operator_of(tasks)).where(tasks.c.state.in_(UNFINISHED))
    operators = defaultdict(set)
    for job_id, op in connection.execute(query.distinct()):
        operators[job_id].add(op)
    return operators


def unfinished_tasks(connection: sa.Connection, job_id: int, op: str) -> Sequence[int]:
    query = sa.select(tasks.c.id).where(
        tasks.c.job_id == job_id, tasks.c.state.in_(UNFINISHED), fleet.operator_of(tasks) == op
    )
    return connection.scalars(query).all()


def update_job(connection: sa.Connection, id: int, changes: Mapping[str, object]) -> None:
    """Change a job unless it has ended, and note that its owner is alive."""
    unfinished = jobs.update().where(jobs.c.id == id, jobs.c.state.in_(UNFINISHED))
    connection.execute(unfinished.values(**changes, seen_at=now()))


def open_batches(connection: sa.Connection, owner: str | None) -> Sequence[Row]:
    """The waiting and running batches of an owner's jobs, whether or not those have ended."""
    return connection.execute(_OPEN_BATCHES.where(jobs.c.owner.is_not_distinct_from(owner))).all()


def mark_published(connection: sa.Connection, sent: Sequence[Row]) -> None:
    """Count a publication for each of these that has not been claimed meanwhile."""
    attempts = sa.tuple_(batches.c.id, batches.c.attempt)
    unclaimed = batches.update().where(attempts.in_([(each.id, each.attempt) for each in sent]))
    connection.execute(
        unclaimed.values(published_at=now(), publications=batches.c.publications + 1)
    )


def give_up(connection: sa.Connection, batch_id: int, why: str) -> None:
    """Close a waiting batch that no worker will ever take."""
    waiting = batches.update().where(batches.c.id == batch_id, batches.c.state == "waiting")
    if batch := connection.execute(waiting.values(state="closed").returning(batches)).first():
        results.give_up(connection, batch, why)


def take_back_if_unchanged(connection: sa.Connection, seen: Row, failure: str | None) -> bool:
    """Offer a batch again, unless its worker has been heard from since it was `seen`."""
    unchanged = sa.select(batches).where(
        batches.c.id == seen.id,
        batches.c.state == seen.state,
        batches.c.attempt == seen.attempt,
        batches.c.heartbeat_at.is_not_distinct_from(seen.heartbeat_at),
    )
    if batch := connection.execute(unchanged.with_for_update(key_share=True)).first():
        work_queue.take_back(connection, batch, failure)
    return batch is not None
