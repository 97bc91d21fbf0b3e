"""The embedded database behind the client's methods, so that commands treat the two alike."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from warptune import Client, api
from warptune.errors import InputError
from warptune.internal.files import replacing
from warptune.workloads import Workload
from warptune_service.errors import NotFound
from warptune_service.store import archive, progress, record_list
from warptune_service.store.database import Database
from warptune_service.store.paging import Paging
from warptune_service.tuning_service import TuningService, own_devices
from warptune_workers.devices import find_device

_Work = TypeVar("_Work", api.Task, api.Job, api.JobSummary)


class Embedded:
    def __init__(self, database: Database, exits: ExitStack, started_at: float | None) -> None:
        self._started_at = started_at
        self._database, self._exits, self._owner = database, exits, uuid.uuid4().hex
        self._service = exits.enter_context(
            closing(TuningService(database, own_devices(), self._owner))
        )
        self._running: Future[None] | None = None

    def submit(self, workload: Workload, **budget: Any) -> api.Task:
        return self._started(
            self._service.submit_task(api.TaskRequest(workload=workload, **budget))
        )

    def submit_job(self, items: Iterable[tuple[Workload, float]], **budget: Any) -> api.Job:
        listed = [api.JobItem(workload=workload, weight=weight) for workload, weight in items]
        request = api.JobRequest(items=listed, **budget)
        spent_s = 0.0 if self._started_at is None else time.monotonic() - self._started_at
        return self._started(self._service.submit_job(request, spent_s=spent_s))

    def refresh(self, work: _Work) -> _Work:
        if self._running is not None and self._running.done():
            self._running.result()  # raises what stopped the coordinator
        if isinstance(work, api.Task):
            return self._service.task(work.id)
        if isinstance(work, api.Job):
            return self._service.job(work.id)
        return self._service.job_summary(work.id)

    def cancel(self, work: _Work) -> _Work:
        if isinstance(work, api.Task):
            return self._service.cancel_task(work.id)
        job = self._service.cancel_job(work.id)
        return job if isinstance(work, api.Job) else job.summary()

    def trials(self, task: api.Task) -> list[api.Trial]:
        with self._database.reading() as connection:
            return progress.trial_page(connection, task.id, Paging(limit=2 * api.MAX_TRIALS)).items

    def lookup(self, workload: Workload, target: str | None, fallback: bool) -> api.Lookup | None:
        try:
            return self._service.lookup(
                api.LookupRequest(workload=workload, target=target, fallback=fallback)
            )
        except NotFound:
            return None

    def records(
        self,
        workload: Workload | None = None,
        *,
        everything: bool,
        device: str | None,
        newest: int = 0,
    ) -> list[api.Record]:
        if workload is not None:
            request = api.MatchRequest(workload=workload, all=everything, device=device)
            return self._service.answering(request)
        paging = Paging(limit=newest or 2**30, newest_first=bool(newest))
        selection = record_list.Selection(device, everything=everything)
        with self._database.reading() as connection:
            return record_list.page(connection, paging, selection).items

    def withdraw(self, id: int, reason: str) -> api.Record:
        return self._service.withdraw(id, api.Withdrawal(reason=reason))

    def restore(self, id: int) -> api.Record:
        return self._service.restore(id)

    def export_records(self, path: Path, device: str | None) -> int:
        with replacing(path) as file:
            return archive.export_records(self._database, file, device)

    def import_records(self, path: Path) -> api.Imported:
        try:
            file = path.open("rb")
        except OSError as error:
            raise InputError(str(path), error.strerror or "cannot be read") from None
        with file:
            return archive.import_records(self._database, file, str(path))

    def download(self, found: api.Lookup | api.Record) -> bytes:
        record = found if isinstance(found, api.Record) else found.record
        return (
            self._service.record_bundle(record.id)
            if record
            else self._service.bundle(found.bundle_url.rpartition("/")[2])
        )

    def _started(self, work: _Work) -> _Work:
        if self._running is None:
            from warptune_service.coordinator.running import run_locally

            device, stopped = find_device(work.device), threading.Event()
            alike = [each for each in own_devices() if each.key == device.key]
            thread = self._exits.enter_context(ThreadPoolExecutor(1, "coordinator"))
            self._exits.callback(stopped.set)
            self._running = thread.submit(
                run_locally, self._database, alike, self._owner, lambda: not stopped.is_set()
            )
        return work


@contextmanager
def connect(
    server: str | None, db: str | None, started_at: float | None = None
) -> Iterator[Client | Embedded]:
    """A job in the embedded database counts its time from `started_at`, by the monotonic clock."""
    with ExitStack() as exits:
        if server:
            yield exits.enter_context(Client(server))
        else:
            yield Embedded(exits.enter_context(closing(Database(db))), exits, started_at)
