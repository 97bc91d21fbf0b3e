"""Learns each device's model from its stored trials, and keeps it until they have grown.

This imports XGBoost, so the process that answers requests must not import it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from warptune.operators.fields import ends
from warptune.workloads import Range, Workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule, ScheduleError
from warptune_compiler.targets import Target
from warptune_compiler.templates.registry import search_space
from warptune_service.store import history, keys
from warptune_tuner import device_model
from warptune_tuner.device_model import DeviceModel
from warptune_tuner.encoding import number
from warptune_tuner.prior import NEIGHBOURS, Related
from warptune_tuner.trials import Observation, PastSearch, thinned

Winner = tuple[Workload, Schedule]
Trials = tuple[Workload, Sequence[Observation]]
"""A workload, or one bucket of it, and its trials, fastest first."""

_GROWTH, _MOST_UNLEARNED = 0.2, 2000  # a share of the trials or a count: either renews the model
_MOST_ALIGNMENT = 256


@dataclass(frozen=True)
class Learned:
    """What one device's trials teach."""

    model: DeviceModel | None
    winners: Sequence[Winner]


_learned: WeakKeyDictionary[sa.Engine, dict[str, tuple[int, Learned]]] = WeakKeyDictionary()


def of_device(connection: sa.Connection, device: str, target: Target) -> Learned:
    by_device = _learned.setdefault(connection.engine, {})
    count = history.trial_count(connection, device)
    if device in by_device:
        then, learned = by_device[device]
        if abs(count - then) <= min(_GROWTH * then, _MOST_UNLEARNED):
            return learned
    searches = _read(connection, device)
    winners = [(workload, seen[0].schedule) for workload, seen in searches if seen[0].latency_us]
    learned = Learned(device_model.learn(_past_searches(searches, target)), winners)
    by_device[device] = count, learned
    return learned


def related(workload: Workload, winners: Iterable[Winner], model: DeviceModel | None) -> Related:
    """The nearest winners of the workload's family, and the model that will rank them."""
    family = workload.canonical.family
    alike = [winner for winner in dict.fromkeys(winners) if winner[0].canonical.family == family]
    alike.sort(key=lambda winner: keys.distance(workload, winner[0]))
    return Related([schedule for _, schedule in alike[:NEIGHBOURS]], model, traits(workload))


def traits(workload: Workload) -> dict[str, float]:
    """Each size with its alignment, and a code for every other field."""
    found = {}
    for name, value in workload:
        if isinstance(value, int | Range) and not isinstance(value, bool):
            size = ends(value)[1]
            found[f"workload {name}"] = float(size)
            found[f"workload {name} alignment"] = float(min(size & -size, _MOST_ALIGNMENT))
        else:
            found[f"workload {name}"] = number(repr(value))
    return found


def _past_searches(searches: Iterable[Trials], target: Target) -> Iterator[PastSearch]:
    for workload, seen in searches:
        with suppress(ScheduleError):
            yield PastSearch(search_space(workload, target), traits(workload), seen)


def _read(connection: sa.Connection, device: str) -> list[Trials]:
    """A sample of bounded size: the latest tasks and the fastest trials, and some of the rest."""
    task_ids = thinned(history.timed_tasks(connection, device), device_model.MOST_SEARCHES)
    parts = {
        (task_id, index): bucket.workload
        for task_id, workload in history.workloads(connection, task_ids).items()
        for index, bucket in enumerate(buckets(workload))
    }
    ranked = history.ranked_trials(connection, task_ids)
    searches = sorted(parts.keys() & ranked.keys(), reverse=True)
    searches = thinned(searches, device_model.MOST_SEARCHES)
    most = device_model.trials_each(len(searches))
    chosen = {search: thinned(ranked[search], most) for search in searches}
    rows = history.results(connection, [id for ids in chosen.values() for id in ids])
    seen = {
        id: Observation(Schedule.from_json(schedule), latency_us)
        for id, (schedule, latency_us) in rows.items()
    }
    return [(parts[search], [seen[id] for id in ids]) for search, ids in chosen.items()]
