"""Deletes what nothing can need again: finished batches, and records that can no longer answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from warptune_service.store.database import Database
from warptune_service.store.paging import chunks
from warptune_service.store.rows import Json
from warptune_service.store.states import UNFINISHED, BatchState
from warptune_service.store.tables import batches, bundles, fallbacks, records, tasks

_ENDED = sa.select(tasks.c.id).where(tasks.c.state.not_in(UNFINISHED))


@dataclass(frozen=True)
class Pruned:
    batches: int
    records: int
    bundles: int
    bundle_bytes: int


def prune(database: Database, *, dry_run: bool = False) -> Pruned:
    """It may run beside a service, and be interrupted at any point."""
    with database.reading() as connection:
        finished = _finished_batches(connection)
        task_ids = _tasks_with_superseded_records(connection)
    if not dry_run:
        for ids in chunks(finished):
            with database.writing() as connection:
                connection.execute(batches.delete().where(batches.c.id.in_(ids)))
    spare: set[int] = set()
    for ids in chunks(task_ids):
        with database.writing(alone=True) as connection:  # so no withdrawal comes between
            found = _spare_records(connection, ids)
            for some in chunks([] if dry_run else found):
                connection.execute(records.delete().where(records.c.id.in_(some)))
        spare.update(found)
    with database.reading() as connection:
        sizes = _unused_bundles(connection, spare)
    for names in chunks([] if dry_run else list(sizes)):
        with database.writing() as connection:
            connection.execute(bundles.delete().where(bundles.c.sha256.in_(names), _is_unused()))
    return Pruned(len(finished), len(spare), len(sizes), sum(sizes.values()))


def _finished_batches(connection: sa.Connection) -> Sequence[int]:
    """The newest stays. SQLite would give its id out again, and trials are unique by that id."""
    newest = sa.select(sa.func.max(batches.c.id)).scalar_subquery()
    is_closed = batches.c.state == BatchState.CLOSED
    finished = (is_closed, batches.c.task_id.in_(_ENDED), batches.c.id < newest)
    return connection.scalars(sa.select(batches.c.id).where(*finished)).all()


def _tasks_with_superseded_records(connection: sa.Connection) -> Sequence[int]:
    superseded = sa.exists().where(records.c.task_id == tasks.c.id, records.c.superseded)
    return connection.scalars(_ENDED.where(superseded)).all()


def _spare_records(connection: sa.Connection, task_ids: Sequence[int]) -> list[int]:
    """A task keeps its record, the one that would replace it, and any that can be restored."""
    query = sa.select(records.c.id, records.c.task_id, records.c.schedule).where(
        records.c.task_id.in_(task_ids), records.c.withdrawn.is_(None)
    )
    by_task: dict[int, list[tuple[int, Json]]] = defaultdict(list)
    for id, task_id, schedule in connection.execute(query.order_by(records.c.id.desc())):
        by_task[task_id].append((id, schedule))
    spare = []
    for (_, current), *earlier in by_task.values():
        next_best = next((id for id, schedule in earlier if schedule != current), None)
        spare += [id for id, _ in earlier if id != next_best]
    return spare


def _unused_bundles(connection: sa.Connection, spare: set[int]) -> dict[str, int]:
    """The sizes of those that only the spare records, or nothing, refer to."""
    referring = connection.execute(sa.select(records.c.id, records.c.bundle))
    used = {bundle for id, bundle in referring if id not in spare}
    used.update(connection.scalars(sa.select(fallbacks.c.bundle)))
    sizes = connection.execute(sa.select(bundles.c.sha256, sa.func.length(bundles.c.data)))
    return {name: size for name, size in sizes if name not in used}


def _is_unused() -> sa.ColumnElement[bool]:
    by_record = sa.exists().where(records.c.bundle == bundles.c.sha256)
    by_fallback = sa.exists().where(fallbacks.c.bundle == bundles.c.sha256)
    return ~by_record & ~by_fallback
