"""What the coordinator reads and writes to place jobs, and to get their batches to workers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from warptune_service.store import fleet, results, work_queue
from warptune_service.store.database import now
from warptune_service.store.rows import BatchRow, JobRow, read_all, read_first
from warptune_service.store.states import OPEN, UNFINISHED, BatchState, TaskState, transition
from warptune_service.store.tables import batches, jobs, tasks, workers
from warptune_workers.node.protocol import Kind, WorkerState


@dataclass
class UnfinishedJob(JobRow):
    silent_s: float  # since its owner was last heard from


@dataclass
class OpenBatch:
    """A waiting or running batch, without its schedules."""

    id: int
    device: str
    kind: Kind
    state: BatchState
    attempt: int
    worker_id: int | None
    publications: int
    heartbeat_at: float | None
    job_id: int
    op: str
    undelivered: bool
    worker_state: WorkerState | None
    published_s: float | None  # ago; None if it has not been published since it began to wait
    silent_s: float  # since its worker's last heartbeat


_OPEN_BATCHES = (
    sa.select(
        *batches.c["id", "device", "kind", "state", "attempt", "worker_id"],
        *batches.c["publications", "heartbeat_at"],
        tasks.c.job_id,
        fleet.operator_of(tasks).label("op"),
        fleet.is_undelivered().label("undelivered"),
        workers.c.state.label("worker_state"),
        (now() - batches.c.published_at).label("published_s"),
        sa.func.coalesce(now() - batches.c.heartbeat_at, 0.0).label("silent_s"),
    )
    .select_from(
        batches.join(tasks).join(jobs).outerjoin(workers, workers.c.id == batches.c.worker_id)
    )
    .where(batches.c.state.in_(OPEN))
    .order_by(batches.c.id)
)


def unfinished_jobs(connection: sa.Connection) -> list[UnfinishedJob]:
    """Oldest first."""
    query = sa.select(jobs, (now() - jobs.c.seen_at).label("silent_s"))
    unfinished = query.where(jobs.c.state.in_(UNFINISHED)).order_by(jobs.c.id)
    return read_all(connection, UnfinishedJob, unfinished)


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


def start_job(connection: sa.Connection, id: int) -> None:
    connection.execute(transition(jobs, TaskState.RUNNING).where(jobs.c.id == id))


def open_batches(connection: sa.Connection, owner: str | None) -> list[OpenBatch]:
    """The open batches of an owner's jobs, whether or not those jobs have ended."""
    own = _OPEN_BATCHES.where(jobs.c.owner.is_not_distinct_from(owner))
    return read_all(connection, OpenBatch, own)


def mark_published(connection: sa.Connection, sent: Sequence[OpenBatch]) -> None:
    """Count a publication for each of these that has not been claimed meanwhile."""
    attempts = sa.tuple_(batches.c.id, batches.c.attempt)
    unclaimed = batches.update().where(attempts.in_([(each.id, each.attempt) for each in sent]))
    connection.execute(
        unclaimed.values(published_at=now(), publications=batches.c.publications + 1)
    )


def give_up(connection: sa.Connection, batch_id: int, why: str) -> None:
    """Close a waiting batch that no worker will ever take."""
    is_waiting = (batches.c.id == batch_id) & (batches.c.state == BatchState.WAITING)
    closing = transition(batches, BatchState.CLOSED).where(is_waiting)
    if batch := read_first(connection, BatchRow, closing.returning(batches)):
        results.give_up(connection, batch, why)


def take_back_if_unchanged(connection: sa.Connection, seen: OpenBatch, failure: str | None) -> bool:
    """Offer a batch again, unless its worker has been heard from since it was `seen`."""
    unchanged = sa.select(batches).where(
        batches.c.id == seen.id,
        batches.c.state == seen.state,
        batches.c.attempt == seen.attempt,
        batches.c.heartbeat_at.is_not_distinct_from(seen.heartbeat_at),
    )
    if batch := read_first(connection, BatchRow, unchanged.with_for_update(key_share=True)):
        work_queue.take_back(connection, batch, failure)
    return batch is not None
