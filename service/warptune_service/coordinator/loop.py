"""One turn of coordinating: place jobs on devices, and keep every worker's slots full, fairly."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from warptune.api import UNFINISHED
from warptune.errors import InputError
from warptune.internal.integers import cdiv
from warptune_service import targets
from warptune_service.coordinator.delivery import Delivery, Publish
from warptune_service.coordinator.job_scheduler import JobScheduler
from warptune_service.errors import DatabaseAway
from warptune_service.store import fleet, work
from warptune_service.store.database import Database, Row, now
from warptune_service.store.tables import jobs
from warptune_workers.devices import Device

_ACTIVE_JOBS = 32  # on one device; later ones wait
_MOST_AT_ONCE = 48  # batches from one proposal
_UPKEEP_S = 0.5

log = logging.getLogger(__name__)


class Coordinator:
    """Runs the jobs of `owner`. A service has none, and adopts those whose owners have died."""

    def __init__(
        self, database: Database, publish: Publish, owner: str | None, local: bool
    ) -> None:
        self._database, self._owner, self._local = database, owner, local
        self._delivery = Delivery(database, publish, owner)
        self._schedulers: dict[int, JobScheduler] = {}
        self._slots: dict[str, int] = {}
        self._tended_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._schedulers)

    def turn(self) -> None:
        if time.monotonic() - self._tended_at > _UPKEEP_S or not self._schedulers:
            self._tend()
        still_open = self._delivery.open_batches()
        self._delivery.recover(still_open)
        ids, taken = (
            {batch.id for batch in still_open},
            Counter(batch.device for batch in still_open),
        )
        for scheduler in list(self._schedulers.values()):
            with self._blaming(scheduler.id):
                scheduler.catch_up(
                    ids, scheduler.device.key in self._slots and not self._delivery.trouble
                )
        made = [
            self._fill(device, self._depth(slots) - taken[device])
            for device, slots in self._slots.items()
        ]
        self._delivery.send(self._delivery.open_batches() if any(made) else still_open, self._slots)

    def _depth(self, slots: int) -> int:
        """In a fleet, spare batches hide the round trip. Alone, they would only know less."""
        return slots if self._local else slots + cdiv(slots, 2)

    def _fill(self, device: str, room: int) -> bool:
        rivals, made = (
            [each for each in self._schedulers.values() if each.device.key == device],
            False,
        )
        while room > 0 and rivals:
            scheduler = min(rivals, key=lambda each: (each.open_batches, each.served_at))
            before, advanced = scheduler.open_batches, False
            with self._blaming(scheduler.id):
                advanced = scheduler.advance(min(cdiv(room, len(rivals)), _MOST_AT_ONCE))
            if not advanced:
                rivals.remove(scheduler)
                continue
            scheduler.served_at, made = time.monotonic(), True
            room -= scheduler.open_batches - before
        return made

    def _tend(self) -> None:
        self._tended_at = time.monotonic()
        unfinished = jobs.c.state.in_(UNFINISHED)
        with self._database.reading() as connection:
            devices, self._slots = (
                fleet.known_devices(connection),
                fleet.slots_by_device(connection, self._owner),
            )
            rows = connection.execute(
                sa.select(jobs, now().label("now")).where(unfinished).order_by(jobs.c.id)
            ).all()
        own = [row for row in rows if row.owner == self._owner or self._adopt(row)]
        self._schedulers = {
            row.id: self._schedulers[row.id] for row in own if row.id in self._schedulers
        }
        for job in own:
            with self._blaming(job.id):
                self._tend_job(job, devices)

    def _adopt(self, job: Row) -> bool:
        if self._owner is not None or job.now - job.tended_at < fleet.lease_s():
            return False
        self._update(job, {"owner": None})
        return True

    def _tend_job(self, job: Row, devices: Sequence[Row]) -> None:
        offered = [each for each in devices if each.key in self._slots]
        key = job.device or targets.choose(job.target, offered)
        reason = self._delivery.trouble
        if key not in self._slots:
            reason = f"waiting for a worker: {targets.none_matches(key or job.target, offered)}"
        elif job.id not in self._schedulers:
            if sum(each.device.key == key for each in self._schedulers.values()) >= _ACTIVE_JOBS:
                reason = f"waiting for its turn: {_ACTIVE_JOBS} earlier jobs are running on {key}"
            else:
                described = next(each for each in devices if each.key == key)._asdict()
                device = Device.from_json(
                    {**{k: v for k, v in described.items() if k != "workers"}, "driver": ""}
                )
                self._schedulers[job.id] = JobScheduler(self._database, job, device, self._local)
        changes = {"device": key, "reason": reason}
        if scheduler := self._schedulers.get(job.id):
            changes |= {"state": "running", "elapsed_s": scheduler.elapsed_s}
        if self._owner or any(getattr(job, name) != value for name, value in changes.items()):
            self._update(job, changes)

    def _update(self, job: Row, changes: Mapping[str, object]) -> None:
        with self._database.writing() as connection:
            unfinished = jobs.update().where(jobs.c.id == job.id, jobs.c.state.in_(UNFINISHED))
            connection.execute(unfinished.values(**changes, tended_at=now()))

    @contextmanager
    def _blaming(self, job_id: int) -> Iterator[None]:
        """One job's trouble ends that job, and no other."""
        try:
            yield
        except DatabaseAway:
            raise
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("job %d failed", job_id)
            self._schedulers.pop(job_id, None)
            with self._database.writing() as connection:
                work.end_job(connection, job_id, "failed", str(error) or repr(error))
