"""A kernel for a workload that nobody has tuned: a neighbour's schedule, or the default."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from warptune import __version__, api
from warptune.errors import InputError, ServiceError
from warptune.workloads import Workload, parse_workload
from warptune_compiler.buckets import buckets
from warptune_compiler.errors import CompileError, VerifyError
from warptune_compiler.space import Schedule, ScheduleError, nearest_schedule
from warptune_compiler.targets import Target, parse_target
from warptune_service.errors import QueueFull
from warptune_service.store import keys, records
from warptune_service.store.database import Database, upsert
from warptune_service.store.tables import fallbacks
from warptune_workers.child import Child, ChildError, deadline

_NEIGHBOURS = 4
_MOST_WAITING = 8
_LIMIT_S = 300


class Fallbacks:
    """Builds one at a time, in a process of its own, and keeps each in the database."""

    def __init__(self, database: Database) -> None:
        self._database, self._child = database, Child({"OPENBLAS_NUM_THREADS": "1"})
        self._turn, self._queue = threading.Lock(), threading.BoundedSemaphore(_MOST_WAITING)

    def close(self) -> None:
        self._child.interrupt()
        with self._turn:
            self._child.close()

    def get(self, workload: Workload, device: str, target: Target) -> api.Lookup:
        with self._database.reading() as connection:
            near = records.nearest(connection, workload, device, _NEIGHBOURS)
        tuned = [[row.workload, row.schedule] for row in near]
        request = (workload.to_json(), target.to_json(), tuned)
        key = keys.digest([__version__, *request])
        return self._cached(key) or self._build(key, request)

    def _cached(self, key: str) -> api.Lookup | None:
        with self._database.reading() as connection:
            row = connection.execute(sa.select(fallbacks).where(fallbacks.c.key == key)).first()
        return _answer(row.match, row.bundle) if row else None

    def _build(self, key: str, request: tuple[Any, ...]) -> api.Lookup:
        if not self._queue.acquire(blocking=False):
            raise QueueFull(f"{_MOST_WAITING} fallback builds are waiting; try again shortly")
        try:
            with self._turn:
                return self._cached(key) or self._keep(key, *self._call(request))
        finally:
            self._queue.release()

    def _call(self, request: tuple[Any, ...]) -> tuple[str, bytes]:
        self._child.renew_if_worn()
        try:
            match, made = self._child.call(build_fallback, *request)
        except ChildError as error:
            raise ServiceError(f"the fallback could not be built: {error}", 503) from None
        if match is None:
            raise InputError("workload", made)
        return match, made

    def _keep(self, key: str, match: str, bundle: bytes) -> api.Lookup:
        with self._database.writing() as connection:
            name = records.keep_bundle(connection, bundle)
            insert = upsert(connection, fallbacks).values(key=key, match=match, bundle=name)
            connection.execute(insert.on_conflict_do_nothing())
        return _answer(match, name)


def _answer(match: Any, bundle: str) -> api.Lookup:
    return api.Lookup(match=match, verified=False, record=None, bundle_url=f"/v1/bundles/{bundle}")


def build_fallback(
    data: object, described: dict[str, Any], tuned: Sequence[Sequence[Any]]
) -> tuple[str | None, bytes | str]:
    """In a child. `tuned` has the workloads and schedules of records, nearest first."""
    from warptune_compiler.build import build
    from warptune_compiler.templates.registry import search_space

    workload, target = parse_workload(data), parse_target(described)
    known = [
        pair for other, schedule in tuned for pair in schedules_of(parse_workload(other), schedule)
    ]
    with deadline(_LIMIT_S):
        try:
            spaces = {
                each.workload: search_space(each.workload, target) for each in buckets(workload)
            }
            defaults = [space.default for space in spaces.values()]
        except ScheduleError as error:
            return None, str(error)
        borrowed = []
        for part, space in spaces.items():
            ranked = sorted(known, key=lambda pair: keys.distance(part, pair[0]))
            borrowed.append(
                next(filter(None, (nearest_schedule(space, s) for _, s in ranked)), None)
            )
        if any(borrowed):
            with suppress(VerifyError, CompileError):
                chosen = [ours or default for ours, default in zip(borrowed, defaults, strict=True)]
                return "nearest", build(workload, target, chosen).to_bytes()
        return "default", build(workload, target, defaults).to_bytes()


def schedules_of(workload: Workload, schedule: dict[str, Any]) -> list[tuple[Workload, Schedule]]:
    """A record's schedules, each with its bucket's workload."""
    parts = (each.workload for each in buckets(workload))
    with suppress(ScheduleError):
        return list(
            zip(parts, map(Schedule.from_json, schedule.get("buckets", [schedule])), strict=False)
        )
    return []
