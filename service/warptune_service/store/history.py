"""A device's past trials, for later searches to learn from. Disturbed ones are left out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from warptune.errors import InputError
from warptune.workloads import Workload
from warptune_service.store.database import Query
from warptune_service.store.rows import Json, stored_workload
from warptune_service.store.tables import jobs, tasks, trial_counts, trials

_IDS_A_QUERY = 500
_ROWS_A_FETCH = 500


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
    query = sa.select(tasks.c.id, tasks.c.workload)
    for id, workload in _with_ids(connection, query, tasks.c.id, task_ids):
        with suppress(InputError):
            found[id] = stored_workload(workload)
    return found


def ranked_trials(
    connection: sa.Connection, task_ids: Sequence[int]
) -> dict[tuple[int, int], list[int]]:
    """The ids of each task's and bucket's trials, fastest first, and then the failed ones."""
    search = trials.c.task_id, trials.c.bucket
    query = sa.select(*search, trials.c.id).where(~trials.c.disturbed)
    query = query.order_by(*search, trials.c.latency_us.nulls_last(), trials.c.id)
    rows = _with_ids(connection, query, trials.c.task_id, task_ids)
    return {
        key: [row[2] for row in group] for key, group in itertools.groupby(rows, itemgetter(0, 1))
    }


def results(
    connection: sa.Connection, trial_ids: Sequence[int]
) -> dict[int, tuple[Json, float | None]]:
    """Each trial's schedule and time, by its id."""
    query = sa.select(trials.c.id, trials.c.schedule, trials.c.latency_us)
    rows = _with_ids(connection, query, trials.c.id, trial_ids)
    return {id: (schedule, latency_us) for id, schedule, latency_us in rows}


def _with_ids(
    connection: sa.Connection, query: Query, column: sa.Column[int], ids: Sequence[int]
) -> Iterator[Sequence[Any]]:
    for start in range(0, len(ids), _IDS_A_QUERY):
        result = connection.execute(query.where(column.in_(ids[start : start + _IDS_A_QUERY])))
        for rows in result.partitions(_ROWS_A_FETCH):
            yield from rows
