"""One step of coordinating: place jobs on devices, and keep every worker's slots full, fairly."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from warptune.errors import InputError
from warptune.internal.integers import cdiv
from warptune_service import targets
from warptune_service.coordinator.capacity import Capacity
from warptune_service.coordinator.delivery import Channel, Delivery
from warptune_service.coordinator.job_scheduler import JobScheduler
from warptune_service.errors import DatabaseAway
from warptune_service.store import dispatch, fleet, work
from warptune_service.store.database import Database
from warptune_service.store.dispatch import OpenBatch, UnfinishedJob
from warptune_service.store.fleet import KnownDevice
from warptune_service.store.leases import lease_s
from warptune_service.store.states import TaskState
from warptune_workers.devices import Device

_ACTIVE_JOBS = 32  # on one device; later ones wait
_MOST_AT_ONCE = 48  # batches from one proposal
_UPKEEP_S = 0.5
_FILL_S = 0.5  # then what is made is published, since rebuilding many searches takes long

log = logging.getLogger(__name__)


class Coordinator:
    """Runs the jobs of `owner`. A service has none, and adopts those whose owners have died.

    If it is `local`, no other worker will ever come, so what its workers cannot do fails.
    """

    def __init__(
        self, database: Database, channel: Channel, owner: str | None, local: bool
    ) -> None:
        self._database, self._owner, self._local = database, owner, local
        self.delivery = Delivery(database, channel, owner)
        self._schedulers: dict[int, JobScheduler] = {}
        self._capacity = Capacity()
        self._stalled = Counter[str]()  # batches of each device
        self._operators: Mapping[int, set[str]] = {}  # that each job still needs
        self._upkeep_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._schedulers)

    def step(self) -> None:
        if time.monotonic() - self._upkeep_at > _UPKEEP_S or not self._schedulers:
            self._upkeep()
        still_open = self.delivery.open_batches()
        self.delivery.recover(still_open)
        if self._local:
            self._give_up_assemblies(still_open)
        ids = {batch.id for batch in still_open}
        for scheduler in list(self._schedulers.values()):
            with self._failing_job(scheduler.id):
                obstacle = self.delivery.obstacle(scheduler.id)
                scheduler.catch_up(ids, self._is_served(scheduler) and not obstacle)
        taken = Counter(
            batch.device for batch in still_open if self._capacity.serves(batch.device, batch.op)
        )
        self._stalled = self._capacity.stalled(still_open)
        made = [
            self._fill(device, self._depth(device) - taken[device])
            for device in self._capacity.devices
        ]
        self.delivery.send(
            self.delivery.open_batches() if any(made) else still_open, self._capacity
        )

    def _depth(self, device: str, operators: set[str] | None = None) -> int:
        """How many batches to keep open. In a fleet, spare ones hide the round trip.

        Stalled batches take the place of spare ones, which they would queue behind once taken back.
        """
        slots = self._capacity.slots(device, operators)
        return slots if self._local else slots + max(cdiv(slots, 2), self._stalled[device])

    def _is_served(self, scheduler: JobScheduler) -> bool:
        return not self._capacity.unserved(scheduler.device.key, self._operators[scheduler.id])

    def _active(self, device: str) -> list[JobScheduler]:
        placed = (each for each in self._schedulers.values() if each.device.key == device)
        return [each for each in placed if self._is_served(each)]

    def _fill(self, device: str, room: int) -> bool:
        """Share the room for batches among the device's jobs. Returns whether any advanced."""
        active, made = self._active(device), False
        wanting, end_at = active.copy(), time.monotonic() + _FILL_S
        while room > 0 and wanting and not (made and time.monotonic() > end_at):
            scheduler = min(wanting, key=lambda each: (each.open_batches, each.served_at))
            share = min(cdiv(room, len(wanting)), self._room_for(scheduler, active), _MOST_AT_ONCE)
            before, advanced = scheduler.open_batches, False
            with self._failing_job(scheduler.id):
                advanced = share > 0 and scheduler.advance(share)
            if not advanced:
                wanting.remove(scheduler)
                continue
            scheduler.served_at, made = time.monotonic(), True
            room -= scheduler.open_batches - before
        return made

    def _room_for(self, scheduler: JobScheduler, active: Sequence[JobScheduler]) -> int:
        """The room on the workers that serve this job, which may be few of the device's."""
        operators = self._operators[scheduler.id]
        taken = sum(each.open_batches for each in active if self._operators[each.id] <= operators)
        return self._depth(scheduler.device.key, operators) - taken

    def _upkeep(self) -> None:
        """Learn which workers and jobs there are, and start the jobs that can run."""
        self._upkeep_at = time.monotonic()
        with self._database.reading() as connection:
            self._capacity = Capacity(fleet.live_workers(connection, self._owner))
            devices = fleet.known_devices(connection)
            jobs = dispatch.unfinished_jobs(connection)
            self._operators = dispatch.operators_by_job(connection)
        if self._owner is None:
            work.adopt_assemblies(self._database)
        own = [job for job in jobs if job.owner == self._owner or self._adopt(job)]
        self._schedulers = {
            job.id: self._schedulers[job.id] for job in own if job.id in self._schedulers
        }
        for job in own:
            with self._failing_job(job.id):
                self._place(job, devices)

    def _adopt(self, job: UnfinishedJob) -> bool:
        if self._owner is not None or job.silent_s < lease_s():
            return False
        self._update(job, {"owner": None})
        return True

    def _place(self, job: UnfinishedJob, devices: Sequence[KnownDevice]) -> None:
        """Give a job its device and its scheduler, or else the reason why it waits."""
        offered = [each for each in devices if each.key in self._capacity.devices]
        set_aside = [each for each in devices if self._capacity.set_aside(each.key)]
        key = (
            job.device
            or targets.choose(job.target, offered)
            or targets.choose(job.target, set_aside)
        )
        reason: str | None
        if key is None or not (key in self._capacity.devices or self._capacity.set_aside(key)):
            reason = f"waiting for a worker: {targets.none_matches(key or job.target, offered)}"
        elif unserved := self._capacity.unserved(key, self._operators[job.id]):
            reason = f"waiting for a worker: {self._why_unserved(key, unserved[0])}"
            if self._local:
                self._fail_tasks(job, key, unserved)
                return
        elif job.id not in self._schedulers and len(self._active(key)) >= _ACTIVE_JOBS:
            reason = f"waiting behind {_ACTIVE_JOBS} earlier jobs on {key}"
        else:
            if job.id not in self._schedulers:
                device = _device(next(each for each in devices if each.key == key))
                self._schedulers[job.id] = JobScheduler(self._database, job, device, self._local)
            reason = self.delivery.obstacle(job.id)
        changes: dict[str, object] = {"device": key, "reason": reason}
        if scheduler := self._schedulers.get(job.id):
            changes["elapsed_s"] = scheduler.elapsed_s
        if self._owner or any(getattr(job, name) != value for name, value in changes.items()):
            self._update(job, changes)
        if scheduler and job.state is TaskState.QUEUED:
            with self._database.writing() as connection:
                dispatch.start_job(connection, job.id)

    def _why_unserved(self, device: str, op: str) -> str:
        if worker := self._capacity.set_aside(device, op):
            return f"worker {worker.name} is set aside: {worker.reason}"
        return f"no worker of {device} has a template for the operator {op}"

    def _fail_tasks(self, job: UnfinishedJob, device: str, operators: Sequence[str]) -> None:
        with self._database.writing() as connection:
            for op in operators:
                for task_id in dispatch.unfinished_tasks(connection, job.id, op):
                    work.end_task(
                        connection, task_id, TaskState.FAILED, self._why_unserved(device, op)
                    )

    def _give_up_assemblies(self, still_open: Sequence[OpenBatch]) -> None:
        """A range is assembled even after its task has failed, but not on a broken device."""
        for batch in still_open:
            device, op = batch.device, batch.op
            is_stranded = self._capacity.set_aside(device) and not self._capacity.serves(device, op)
            if batch.kind == "assembly" and is_stranded:
                with self._database.writing() as connection:
                    dispatch.give_up(connection, batch.id, self._why_unserved(device, op))

    def _update(self, job: UnfinishedJob, changes: Mapping[str, object]) -> None:
        with self._database.writing() as connection:
            dispatch.update_job(connection, job.id, changes)

    @contextmanager
    def _failing_job(self, job_id: int) -> Iterator[None]:
        """An error inside ends this job, and no other."""
        try:
            yield
        except DatabaseAway:
            raise
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("job %d failed", job_id)
            self._schedulers.pop(job_id, None)
            with self._database.writing() as connection:
                work.end_job(connection, job_id, TaskState.FAILED, str(error) or repr(error))


def _device(row: KnownDevice) -> Device:
    described = vars(row).copy()
    del described["workers"]
    return Device.from_json({**described, "driver": ""})
