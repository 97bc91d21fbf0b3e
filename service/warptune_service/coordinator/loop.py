"""One turn of coordinating: place jobs on devices, and keep every worker's lanes full, fairly."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from warptune.api import UNFINISHED
from warptune.errors import InputError
from warptune_service import targets
from warptune_service.coordinator.campaign import Campaign
from warptune_service.coordinator.delivery import Delivery, Publish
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
        self._campaigns: dict[int, Campaign] = {}
        self._lanes: dict[str, int] = {}
        self._tended_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._campaigns)

    def turn(self) -> None:
        if time.monotonic() - self._tended_at > _UPKEEP_S or not self._campaigns:
            self._tend()
        still_open = self._delivery.open_batches()
        self._delivery.recover(still_open)
        ids, taken = (
            {batch.id for batch in still_open},
            Counter(batch.device for batch in still_open),
        )
        for campaign in list(self._campaigns.values()):
            with self._blaming(campaign.id):
                campaign.catch_up(
                    ids, campaign.device.key in self._lanes and not self._delivery.trouble
                )
        made = [
            self._fill(device, self._depth(lanes) - taken[device])
            for device, lanes in self._lanes.items()
        ]
        self._delivery.send(self._delivery.open_batches() if any(made) else still_open, self._lanes)

    def _depth(self, lanes: int) -> int:
        """In a fleet, spare batches hide the round trip. Alone, they would only know less."""
        return lanes if self._local else lanes + -(-lanes // 2)

    def _fill(self, device: str, room: int) -> bool:
        rivals, made = (
            [each for each in self._campaigns.values() if each.device.key == device],
            False,
        )
        while room > 0 and rivals:
            campaign = min(rivals, key=lambda each: (each.open_batches, each.served_at))
            before, advanced = campaign.open_batches, False
            with self._blaming(campaign.id):
                advanced = campaign.advance(min(-(-room // len(rivals)), _MOST_AT_ONCE))
            if not advanced:
                rivals.remove(campaign)
                continue
            campaign.served_at, made = time.monotonic(), True
            room -= campaign.open_batches - before
        return made

    def _tend(self) -> None:
        self._tended_at = time.monotonic()
        unfinished = jobs.c.state.in_(UNFINISHED)
        with self._database.reading() as connection:
            devices, self._lanes = (
                fleet.known_devices(connection),
                fleet.lanes_by_device(connection, self._owner),
            )
            rows = connection.execute(
                sa.select(jobs, now().label("now")).where(unfinished).order_by(jobs.c.id)
            ).all()
        own = [row for row in rows if row.owner == self._owner or self._adopt(row)]
        self._campaigns = {
            row.id: self._campaigns[row.id] for row in own if row.id in self._campaigns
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
        offered = [each for each in devices if each.key in self._lanes]
        key = job.device or targets.choose(job.target, offered)
        reason = self._delivery.trouble
        if key not in self._lanes:
            reason = f"waiting for a worker: {targets.none_matches(key or job.target, offered)}"
        elif job.id not in self._campaigns:
            if sum(each.device.key == key for each in self._campaigns.values()) >= _ACTIVE_JOBS:
                reason = f"waiting for its turn: {_ACTIVE_JOBS} earlier jobs are running on {key}"
            else:
                described = next(each for each in devices if each.key == key)._asdict()
                device = Device.from_json(
                    {**{k: v for k, v in described.items() if k != "workers"}, "driver": ""}
                )
                self._campaigns[job.id] = Campaign(self._database, job, device, self._local)
        changes = {"device": key, "reason": reason}
        if campaign := self._campaigns.get(job.id):
            changes |= {"state": "running", "elapsed_s": campaign.elapsed_s}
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
            self._campaigns.pop(job_id, None)
            with self._database.writing() as connection:
                work.end_job(connection, job_id, "failed", str(error) or repr(error))
