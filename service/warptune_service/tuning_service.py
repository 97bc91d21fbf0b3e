"""What users can ask of the service. The API and the command line both come here."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from warptune import api
from warptune.errors import InputError
from warptune_compiler.targets import Target, parse_target
from warptune_service import targets
from warptune_service.cold_weights import mark_cold_weights
from warptune_service.errors import NotFound
from warptune_service.fallback import Fallbacks
from warptune_service.store import bundles, fleet, keys, progress, records, work
from warptune_service.store.database import Database
from warptune_service.store.states import TaskState
from warptune_workers.devices import EMULATORS, Device, closeness, emulated_device, local_devices


def own_devices() -> list[Device]:
    return [*local_devices(), *map(emulated_device, EMULATORS)]


class TuningService:
    """With `devices`, those are all that there will be. Without, workers may attach at any time."""

    def __init__(
        self, database: Database, devices: Sequence[Device] | None, owner: str | None = None
    ) -> None:
        self.database, self._devices, self._owner = database, devices, owner
        self._fallbacks = Fallbacks(database)
        self._keys: dict[str, Target] = {}  # of devices, which are never forgotten

    def close(self) -> None:
        self._fallbacks.close()

    def submit_task(self, request: api.TaskRequest, key: str | None = None) -> api.Task:
        job_id = self._submit(request, [api.JobItem(workload=request.workload)], key)
        with self.database.reading() as connection:
            return progress.tasks_of(connection, job_id)[0]

    def submit_job(
        self, request: api.JobRequest, key: str | None = None, *, spent_s: float = 0.0
    ) -> api.Job:
        """`spent_s` has gone on preparing the job. It counts, up to a quarter of a time limit."""
        elapsed_s = min(spent_s, (request.time_limit_s or 0.0) / 4)
        return self.job(self._submit(request, request.items, key, elapsed_s))

    def task(self, id: int) -> api.Task:
        with self.database.reading() as connection:
            return progress.task(connection, id)

    def job(self, id: int) -> api.Job:
        with self.database.reading() as connection:
            return progress.job(connection, id)

    def job_summary(self, id: int) -> api.JobSummary:
        with self.database.reading() as connection:
            return progress.job_summary(connection, id)

    def cancel_task(self, id: int) -> api.Task:
        with self.database.writing() as connection:
            work.end_task(connection, id, TaskState.CANCELLED)
        return self.task(id)

    def cancel_job(self, id: int) -> api.Job:
        self.job_summary(id)
        with self.database.writing() as connection:
            work.end_job(connection, id, TaskState.CANCELLED)
        return self.job(id)

    def lookup(self, request: api.LookupRequest) -> api.Lookup:
        workload, target = request.workload, targets.spelled(request.target)
        with self.database.reading() as connection:
            device, described = self._known(connection, target, request.fallback)
            if found := records.find(connection, workload, device):
                return found
        missing = f"there is no record of {workload.describe()} on {device}"
        if not request.fallback:
            raise NotFound(missing)
        if workload.error_bound < workload.default_error_bound:
            raise NotFound(
                f"{missing}, and no fallback is known to meet a max_error under the default"
            )
        return self._fallbacks.get(workload, device, described)

    def record(self, id: int) -> api.Record:
        with self.database.reading() as connection:
            return records.views(connection, [records.get(connection, id)])[0]

    def answering(self, request: api.MatchRequest) -> list[api.Record]:
        with self.database.reading() as connection:
            return records.answering(
                connection, request.workload, records.listed(request.all, request.device)
            )

    def withdraw(self, id: int, withdrawal: api.Withdrawal) -> api.Record:
        return self._set_withdrawn(id, withdrawal.reason)

    def restore(self, id: int) -> api.Record:
        return self._set_withdrawn(id, None)

    def record_bundle(self, id: int) -> bytes:
        with self.database.reading() as connection:
            return records.bundle_of(connection, records.get(connection, id))

    def bundle(self, sha256: str) -> bytes:
        for data in self._fallbacks.unstored.copy():
            if bundles.name_of(data) == sha256:
                return data
        with self.database.reading() as connection:
            return bundles.read(connection, sha256)

    def _set_withdrawn(self, id: int, reason: str | None) -> api.Record:
        with self.database.writing(alone=True) as connection:  # as pruning is
            records.set_withdrawn(connection, id, reason)
        return self.record(id)

    def _submit(
        self,
        request: api.TaskRequest | api.JobRequest,
        items: Sequence[api.JobItem],
        key: str | None,
        elapsed_s: float = 0.0,
    ) -> int:
        target, request_hash = (
            targets.spelled(request.target),
            keys.digest(request.model_dump(mode="json")),
        )
        with self.database.writing(alone=True) as connection:
            if (earlier := work.repeated(connection, key, request_hash)) is not None:
                return earlier
            job = {
                **request.model_dump(include={"trials", "time_limit_s", "name"}),
                **self._placed(connection, target),
                "target": target,
                "seed": request.seed or 0,
                "listed": isinstance(request, api.JobRequest),
                "elapsed_s": elapsed_s,
                "owner": self._owner,
                "idempotency_key": key,
                "request_hash": request_hash,
            }
            if isinstance(request, api.JobRequest) and isinstance(job["device"], str):
                _, placed = self._known(connection, job["device"], may_build=False)
                items = mark_cold_weights(items, placed)
            return work.create(connection, job, items)

    def _placed(self, connection: sa.Connection, target: str | None) -> dict[str, str | None]:
        """A new job's device, or else why it waits."""
        offered: Sequence[targets.Offered] = self._devices or [
            each for each in fleet.known_devices(connection) if each.workers
        ]
        key = targets.choose(target, offered)
        if key is None and (self._devices or not targets.could_come(target)):
            raise InputError("target", targets.none_matches(target, offered))
        for device in self._devices or ():
            if device.key == key:
                fleet.note_device(connection, fleet.device_row(device))
        return {
            "device": key,
            "reason": None
            if key
            else f"waiting for a worker: {targets.none_matches(target, offered)}",
        }

    def _known(
        self, connection: sa.Connection, target: str | None, may_build: bool
    ) -> tuple[str, Target]:
        """For a lookup: a device on offer, else one of the past, else a mere architecture."""
        own = self._devices or ()
        if key := targets.choose(target, own):
            return key, next(each.target for each in own if each.key == key)
        # Which device a CPU's key stands for depends on the workers: see `answering_keys`.
        if target is not None and target in self._keys and not target.startswith("cpu-"):
            return target, self._keys[target]
        known = fleet.known_devices(connection)
        self._keys = {each.key: parse_target(each.target) for each in known}
        if key := targets.choose(
            target, [each for each in known if each.workers]
        ) or targets.choose(target, known):
            return key, self._keys[key]
        for each in known:
            if target and closeness(each.key, target):  # the same CPU, at another thread count
                return target, self._keys[each.key]
        if target and (target in EMULATORS or (may_build and target.startswith(("sm_", "{")))):
            return target, parse_target(target)
        unknown = targets.none_matches(target, [*own, *known])
        if may_build or target in (None, "cpu", "cuda") or not targets.could_come(target):
            raise InputError("target", unknown)
        raise NotFound(f"there is no record, as {unknown}")
