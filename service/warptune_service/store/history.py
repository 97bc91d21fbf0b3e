"""A device's past trials, for later searches to learn from. Disturbed ones are left out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter

import sqlalchemy as sa

from warptune.errors import InputError
from warptune.workloads import Workload
from warptune_service.store import records
from warptune_service.store.database import Query, Row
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
    for row in _with_ids(connection, sa.select(tasks.c.id, tasks.c.workload), tasks.c.id, task_ids):
        with suppress(InputError):
            found[row.id] = records.workload_of(row)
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


def results(connection: sa.Connection, trial_ids: Sequence[int]) -> dict[int, Row]:
    """Each trial's `schedule` and `latency_us`, by its id."""
    query = sa.select(trials.c.id, trials.c.schedule, trials.c.latency_us)
    return {row.id: row for row in _with_ids(connection, query, trials.c.id, trial_ids)}


def _with_ids(
    connection: sa.Connection, query: Query, column: sa.Column[int], ids: Sequence[int]
) -> Iterator[Row]:
    for start in range(0, len(ids), _IDS_A_QUERY):
        result = connection.execute(query.where(column.in_(ids[start : start + _IDS_A_QUERY])))
        for rows in result.partitions(_ROWS_A_FETCH):
            yield from rows
