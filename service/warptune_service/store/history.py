"""A device's past trials, for later searches to learn from. Disturbed ones are left out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from warptune.errors import InputError
from warptune.workloads import Workload
from warptune_service.store import records
from warptune_service.store.database import Query, Row
from warptune_service.store.tables import jobs, tasks, trial_counts, trials

_IDS_A_QUERY = 500


class Timing(NamedTuple):
    trial_id: int
    latency_us: float | None


def trial_count(connection: sa.Connection, device: str) -> int:
    query = sa.select(sa.func.sum(trial_counts.c.trials)).select_from(
        trial_counts.join(tasks).join(jobs)
    )
    return int(connection.scalar(query.where(jobs.c.device == device)) or 0)


def timed_tasks(connection: sa.Connection, device: str) -> list[int]:
    """The ids of the tasks with a successful trial, latest first."""
    query = sa.select(tasks.c.id).select_from(trial_counts.join(tasks).join(jobs))
    query = query.where(jobs.c.device == device, trial_counts.c.status == "ok")
    return list(connection.scalars(query.order_by(tasks.c.id.desc())))


def workloads(connection: sa.Connection, task_ids: Sequence[int]) -> dict[int, Workload]:
    """By task. An operator that is no longer installed is left out."""
    found = {}
    for row in _with_ids(connection, sa.select(tasks.c.id, tasks.c.workload), tasks.c.id, task_ids):
        with suppress(InputError):
            found[row.id] = records.workload_of(row)
    return found


def timings(
    connection: sa.Connection, task_ids: Sequence[int]
) -> dict[tuple[int, int], list[Timing]]:
    """By task and bucket. Schedules are slow to read, so they come apart, for a chosen few."""
    query = sa.select(trials.c.task_id, trials.c.bucket, trials.c.id, trials.c.latency_us)
    query = query.where(~trials.c.disturbed).order_by(trials.c.task_id, trials.c.id)
    found = defaultdict(list)
    for task_id, bucket, id, latency_us in _with_ids(connection, query, trials.c.task_id, task_ids):
        found[task_id, bucket].append(Timing(id, latency_us))
    return found


def schedules(connection: sa.Connection, trial_ids: Sequence[int]) -> dict[int, dict[str, Any]]:
    query = sa.select(trials.c.id, trials.c.schedule)
    return {row.id: row.schedule for row in _with_ids(connection, query, trials.c.id, trial_ids)}


def _with_ids(
    connection: sa.Connection, query: Query, column: sa.Column[int], ids: Sequence[int]
) -> Iterator[Row]:
    for start in range(0, len(ids), _IDS_A_QUERY):
        yield from connection.execute(query.where(column.in_(ids[start : start + _IDS_A_QUERY])))
