"""What a new search can learn from: similar workloads' trials and records on the same device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

import sqlalchemy as sa

from warptune.workloads import Workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule, ScheduleError, Space
from warptune_compiler.targets import Target
from warptune_compiler.templates.registry import search_space
from warptune_service.fallback import schedules_of
from warptune_service.store import keys, records
from warptune_service.store.database import Row
from warptune_service.store.tables import jobs, tasks, trial_counts, trials
from warptune_tuner.trials import Observation, Related

_NEIGHBOURS = 6
_TASKS_CONSIDERED = 500
_TRIALS_EACH = 768  # the latest


def observations(rows: Iterable[Row]) -> list[Observation]:
    return [Observation(Schedule.from_json(row.schedule), row.latency_us) for row in rows]


def related(
    connection: sa.Connection, workload: Workload, own: tuple[int, int], device: str, target: Target
) -> list[Related]:
    """Nearest first. `own` is the search's task and bucket."""
    found = [*_tried(connection, workload, own, device), *_imported(connection, workload, device)]
    found.sort(key=lambda pair: keys.distance(workload, pair[0]))
    spaces = ((_space(other, target), seen) for other, seen in found)
    return [Related(space, seen) for space, seen in spaces if space and seen][:_NEIGHBOURS]


def _tried(
    connection: sa.Connection, workload: Workload, own: tuple[int, int], device: str
) -> Iterator[tuple[Workload, list[Observation]]]:
    has_times = sa.exists().where(
        trial_counts.c.task_id == tasks.c.id, trial_counts.c.status == "ok"
    )
    query = (
        sa.select(tasks.c.id, tasks.c.workload)
        .join(jobs)
        .where(tasks.c.family == keys.family(workload), jobs.c.device == device, has_times)
    )
    rows = connection.execute(query.order_by(tasks.c.id.desc()).limit(_TASKS_CONSIDERED))
    nearest = sorted(rows, key=lambda row: keys.distance(workload, records.workload_of(row)))
    for row in nearest[:_NEIGHBOURS]:
        parts = [
            (i, each.workload)
            for i, each in enumerate(buckets(records.workload_of(row)))
            if (row.id, i) != own
        ]
        for bucket, other in sorted(parts, key=lambda part: keys.distance(workload, part[1]))[:2]:
            latest = sa.select(trials.c.schedule, trials.c.latency_us).where(
                trials.c.task_id == row.id, trials.c.bucket == bucket
            )
            yield (
                other,
                observations(
                    connection.execute(latest.order_by(trials.c.id.desc()).limit(_TRIALS_EACH))
                ),
            )


def _imported(
    connection: sa.Connection, workload: Workload, device: str
) -> Iterator[tuple[Workload, list[Observation]]]:
    """Their trials stayed behind in another database."""
    for row in records.nearest(connection, workload, device, _NEIGHBOURS):
        for other, schedule in (
            schedules_of(records.workload_of(row), row.schedule) if row.task_id is None else ()
        ):
            yield other, [Observation(schedule, row.latency_us)]


def _space(workload: Workload, target: Target) -> Space | None:
    with suppress(ScheduleError):
        space = search_space(workload, target)
        return space if space.defaults else None
    return None
