"""Totals over the whole database, for metrics and `warptune doctor`."""

from __future__ import annotations

import sqlalchemy as sa

from warptune_service.store import records
from warptune_service.store.database import Query
from warptune_service.store.states import BatchState
from warptune_service.store.tables import batches, tasks, trial_counts


def waiting_batches_by_device(connection: sa.Connection) -> dict[str, int]:
    query = sa.select(batches.c.device, sa.func.count())
    return _grouped(connection, query.where(batches.c.state == BatchState.WAITING))


def tasks_by_state(connection: sa.Connection) -> dict[str, int]:
    return _grouped(connection, sa.select(tasks.c.state, sa.func.count()))


def trials_by_status(connection: sa.Connection) -> dict[str, int]:
    query = sa.select(trial_counts.c.status, sa.func.sum(trial_counts.c.trials))
    return _grouped(connection, query)


def current_records(connection: sa.Connection) -> int:
    query = sa.select(sa.func.count()).select_from(records.CURRENT.subquery())
    return connection.execute(query).scalar_one()


def _grouped(connection: sa.Connection, query: Query) -> dict[str, int]:
    rows = connection.execute(query.group_by(query.selected_columns[0]))
    return {label: int(count) for label, count in rows}
