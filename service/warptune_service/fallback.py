"""A kernel for a workload that nobody has tuned: a neighbour's schedule, or the default."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import sqlalchemy as sa

from warptune import __version__, api
from warptune.errors import CompileError, InputError, ServiceError
from warptune.workloads import Workload, parse_workload
from warptune_compiler.buckets import buckets
from warptune_compiler.errors import VerifyError
from warptune_compiler.space import Schedule, ScheduleError, Space
from warptune_compiler.targets import Target, parse_target
from warptune_service.errors import QueueFull
from warptune_service.store import bundles, fallbacks, keys, records
from warptune_service.store.database import Database
from warptune_workers.child import Child, ChildError, deadline
from warptune_workers.messages import Message

Tuned = tuple[dict[str, Any], dict[str, Any]]
"""A record's workload and schedule, as JSON."""

_MOST_RECORDS = 64
_MOST_WAITING = 8
_LIMIT_S = 300


class Built(Message):
    match: Literal["nearest", "default"]
    bundle: bytes


class Refused(Message):
    reason: str


class Fallbacks:
    """Builds one at a time, in a process of its own, and keeps each in the database.

    If the database is read-only, the latest few are kept in memory for their downloads.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._child = database, Child({"OPENBLAS_NUM_THREADS": "1"})
        self._building, self._queue = threading.Lock(), threading.BoundedSemaphore(_MOST_WAITING)
        self.unstored: deque[bytes] = deque(maxlen=_MOST_WAITING)

    def close(self) -> None:
        self._child.interrupt()
        with self._building:
            self._child.close()

    def get(self, workload: Workload, device: str, target: Target) -> api.Lookup:
        with self._database.reading() as connection:
            tuned = nearest_records(connection, workload, device, or_disturbed=True)
        request = (device, workload.to_json(), target.to_json(), tuned)
        key = keys.digest([__version__, *request])
        return self._cached(key) or self._build(key, request)

    def _cached(self, key: str) -> api.Lookup | None:
        with self._database.reading() as connection:
            row = fallbacks.find(connection, key)
        return _answer(row.match, row.bundle) if row else None

    def _build(self, key: str, request: tuple[Any, ...]) -> api.Lookup:
        if not self._queue.acquire(blocking=False):
            raise QueueFull(f"{_MOST_WAITING} fallback builds are waiting; try again shortly")
        try:
            with self._building:
                return self._cached(key) or self._keep(key, self._call(request))
        finally:
            self._queue.release()

    def _call(self, request: tuple[Any, ...]) -> Built:
        self._child.renew_if_worn()
        location = self._database.url.render_as_string(hide_password=False)
        try:
            made = self._child.call(build_fallback, location, *request, limit_s=_LIMIT_S)
        except ChildError as error:
            raise ServiceError(f"the fallback could not be built: {error}", 503) from None
        if isinstance(made, Refused):
            raise InputError("workload", made.reason)
        return made

    def _keep(self, key: str, built: Built) -> api.Lookup:
        if self._database.is_read_only:
            self.unstored.append(built.bundle)
            return _answer(built.match, bundles.name_of(built.bundle))
        with self._database.writing() as connection:
            return _answer(built.match, fallbacks.add(connection, key, built.match, built.bundle))


def _answer(match: Any, bundle: str) -> api.Lookup:
    return api.Lookup(match=match, verified=False, record=None, bundle_url=f"/v1/bundles/{bundle}")


def nearest_records(
    connection: sa.Connection, workload: Workload, device: str, *, or_disturbed: bool = False
) -> list[Tuned]:
    """Those timed on a quiet device. With `or_disturbed`, the others if there are none such."""
    rows = records.nearest(connection, workload, device, _MOST_RECORDS)
    chosen = [row for row in rows if not row.disturbed]
    if or_disturbed and not chosen:
        chosen = rows
    return [(row.workload, row.schedule) for row in chosen]


def winners_of(tuned: Iterable[Tuned]) -> list[tuple[Workload, Schedule]]:
    """The schedules of records, each with its bucket's workload."""
    winners: list[tuple[Workload, Schedule]] = []
    for data, schedule in tuned:
        parts = (each.workload for each in buckets(parse_workload(data)))
        with suppress(ScheduleError):
            schedules = [Schedule.from_json(each) for each in schedule.get("buckets", [schedule])]
            winners += zip(parts, schedules, strict=False)
    return winners


def build_fallback(
    location: str, device: str, data: object, described: dict[str, Any], tuned: Sequence[Tuned]
) -> Built | Refused:
    """Chooses and builds a fallback, in a child. `location` is the database's."""
    from warptune_compiler.build import build
    from warptune_compiler.templates.registry import search_space

    workload, target = parse_workload(data), parse_target(described)
    with deadline(_LIMIT_S):
        try:
            spaces = {
                each.workload: search_space(each.workload, target) for each in buckets(workload)
            }
            defaults = [space.default for space in spaces.values()]
        except ScheduleError as error:
            return Refused(reason=str(error))
        picks = _first_picks(location, device, target, spaces, tuned) if tuned else []
        if any(picks):
            with suppress(VerifyError, CompileError):
                chosen = [pick or default for pick, default in zip(picks, defaults, strict=True)]
                return Built(match="nearest", bundle=build(workload, target, chosen).to_bytes())
        return Built(match="default", bundle=build(workload, target, defaults).to_bytes())


def _first_picks(
    location: str,
    device: str,
    target: Target,
    spaces: Mapping[Workload, Space],
    tuned: Sequence[Tuned],
) -> list[Schedule | None]:
    """For each bucket, the record's schedule, or the default, that the device's model prefers."""
    from warptune_service import learning
    from warptune_tuner.prior import first_pick

    with _open_database(location).reading() as connection:
        model = learning.of_device(connection, device, target).model
    winners = winners_of(tuned)
    return [
        first_pick(space, learning.related(part, winners, model)) for part, space in spaces.items()
    ]


_open_database = cache(Database)  # a child keeps it, and so keeps the models learned from it
