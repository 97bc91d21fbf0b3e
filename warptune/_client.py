"""Talks to a warptune service."""

from __future__ import annotations

import io
import os
import time
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from warptune._kernel import Kernel, load
from warptune.api import (
    MAX_ARCHIVE_BYTES,
    MAX_PAGE,
    MISSING_BUNDLES_FILE,
    MISSING_COUNT_HEADER,
    RECORD_COUNT_HEADER,
    Imported,
    Job,
    JobSummary,
    Lookup,
    Record,
    Task,
    Trial,
)
from warptune.errors import ServiceError
from warptune.internal.files import read_bytes, replacing
from warptune.internal.http import IMPORT_PATH, open_http, request
from warptune.workloads import Workload, parse_workload

if TYPE_CHECKING:
    import httpx

_Spelled = Workload | Mapping[str, Any]
_Work = TypeVar("_Work", Task, Job, JobSummary)

_POLL_S = 0.25
_ATTEMPTS = 3
_PATIENCE_S = 60.0  # for a service that is restarting under `wait`
_TIMEOUT_S = 330.0  # a fallback is built while its request waits


class Client:
    """`token` defaults to WARPTUNE_TOKEN. A refusal of bad input raises `InputError`."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self._http = open_http(url, token, _TIMEOUT_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(
        self,
        workload: _Spelled,
        target: str | None = None,
        trials: int | None = None,
        time_limit_s: float | None = None,
        seed: int | None = None,
    ) -> Task:
        """Start tuning a workload. With no trial count, the search ends once it has converged."""
        budget = {"target": target, "trials": trials, "time_limit_s": time_limit_s, "seed": seed}
        body = {"workload": parse_workload(workload).to_json(), **budget}
        return Task.model_validate(self._create("/v1/tasks", body))

    def submit_job(
        self,
        items: Iterable[tuple[_Spelled, float]],
        target: str | None = None,
        trials: int | None = None,
        time_limit_s: float | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> Job:
        """Tune (workload, weight) pairs under one budget."""
        budget = {"target": target, "trials": trials, "time_limit_s": time_limit_s, "seed": seed}
        listed = [{"workload": parse_workload(w).to_json(), "weight": n} for w, n in items]
        return Job.model_validate(
            self._create("/v1/jobs", {"items": listed, "name": name, **budget})
        )

    @overload
    def refresh(self, work: _Work) -> _Work: ...
    @overload
    def refresh(self, work: int) -> Task: ...
    def refresh(self, work: Task | JobSummary | int) -> Task | JobSummary:
        """A task, a job or a job's summary as it stands now. A number is a task's id."""
        query = {"summary": True} if type(work) is JobSummary else {}
        return _parse(work, self._request("GET", _path(work), params=query))

    @overload
    def cancel(self, work: _Work) -> _Work: ...
    @overload
    def cancel(self, work: int) -> Task: ...
    def cancel(self, work: Task | JobSummary | int) -> Task | JobSummary:
        """Stop a task or job. The best so far is recorded: `wait` for a range's record."""
        return _parse(work, self._request("POST", f"{_path(work)}/cancel"))

    def wait(
        self,
        work: _Work | int,
        timeout: float | None = None,
        on_progress: Callable[[_Work], object] | None = None,
    ) -> _Work:
        """A task or job once it has ended, in whichever state. Raises `TimeoutError`."""
        start = answered = time.monotonic()
        # A large job is a megabyte. While nobody looks at its tasks, its summary will do.
        followed = work.summary() if isinstance(work, Job) and not on_progress else work
        while True:
            try:
                latest: Any = self.refresh(followed)
            except ServiceError as error:
                if error.status not in _AWAY or time.monotonic() - answered > _PATIENCE_S:
                    raise
            else:
                answered = time.monotonic()
                if on_progress:
                    on_progress(latest)
                if latest.finished:
                    return latest if followed is work else self.refresh(work)  # type: ignore[return-value]
            if timeout is not None and time.monotonic() - start > timeout:
                raise TimeoutError(f"{_path(work)} has not ended after {timeout} s")
            time.sleep(_POLL_S)

    def trials(self, task: Task | int) -> Iterator[Trial]:
        return map(Trial.model_validate, self._items(f"{_path(task)}/trials"))

    def lookup(
        self, workload: _Spelled, target: str | None = None, fallback: bool = False
    ) -> Lookup | None:
        """The best kernel that the service has; None if it has none."""
        try:
            return self._lookup(workload, target, fallback)
        except ServiceError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def records(
        self,
        workload: _Spelled | None = None,
        *,
        everything: bool = False,
        device: str | None = None,
        newest: int = 0,
    ) -> Iterator[Record]:
        """All records, or those that serve a workload.

        `everything` includes those that are superseded or withdrawn. `device` is a key, `cpu` or
        `cuda`. Without a workload, `newest` keeps only so many, and gives the newest first.
        """
        if workload is not None:
            body = {"workload": parse_workload(workload).to_json(), "all": everything}
            answer = self._request("POST", "/v1/records/match", json=body | {"device": device})
            return map(Record.model_validate, answer.json()["items"])
        query: dict[str, Any] = {"all": everything} | ({"device": device} if device else {})
        if newest:
            query |= {"order": "newest", "limit": min(newest, MAX_PAGE)}
        items = islice(self._items("/v1/records", **query), newest or None)
        return map(Record.model_validate, items)

    def withdraw(self, record: Record | int, reason: str) -> Record:
        """Take a record back, so that the next best answers lookups."""
        answer = self._request("POST", f"{_record_path(record)}/withdraw", json={"reason": reason})
        return Record.model_validate(answer.json())

    def restore(self, record: Record | int) -> Record:
        """Let a withdrawn record answer lookups again."""
        answer = self._request("POST", f"{_record_path(record)}/restore")
        return Record.model_validate(answer.json())

    def export_records(self, path: str | os.PathLike[str], device: str | None = None) -> int:
        """Write the service's records to an archive, and give their number."""
        query = {} if device is None else {"device": device}
        answer = self._request("GET", "/v1/records/export", params=query)
        with replacing(Path(path)) as file:
            file.write(answer.content)
        return int(answer.headers[RECORD_COUNT_HEADER])

    def import_records(self, path: str | os.PathLike[str]) -> Imported:
        """Add the records of an archive of up to 256 MiB, all or none.

        Bundles are code, so this takes the worker token, or else the home folder's secret.
        """
        data = read_bytes(path, MAX_ARCHIVE_BYTES)
        answer = self._request("POST", IMPORT_PATH, content=data)
        return Imported.model_validate(answer.json())

    def download(self, found: Lookup | Record | JobSummary) -> bytes:
        """A bundle; or for a job, a zip of its bundles, with a warning if any is missing."""
        path = f"{_path(found)}/bundles" if isinstance(found, JobSummary) else found.bundle_url
        answer = self._request("GET", path)
        if int(answer.headers.get(MISSING_COUNT_HEADER, 0)):
            with zipfile.ZipFile(io.BytesIO(answer.content)) as bundles:
                warnings.warn(bundles.read(MISSING_BUNDLES_FILE).decode().strip(), stacklevel=2)
        return answer.content

    def load(
        self,
        workload: _Spelled | Lookup | Record,
        target: str | None = None,
        fallback: bool = False,
    ) -> Kernel:
        """Look a workload up and load its kernel. With no record, raises `ServiceError`."""
        if not isinstance(workload, Lookup | Record):
            workload = self._lookup(workload, target, fallback)
        return load(self.download(workload))

    def _lookup(self, workload: _Spelled, target: str | None, fallback: bool) -> Lookup:
        body = {"workload": parse_workload(workload).to_json(), "target": target}
        answer = self._request("POST", "/v1/records/lookup", json={**body, "fallback": fallback})
        return Lookup.model_validate(answer.json())

    def _items(self, path: str, **query: Any) -> Iterator[Any]:
        query.setdefault("limit", MAX_PAGE)
        while query.get("cursor", "") is not None:
            page = self._request("GET", path, params=query).json()
            yield from page["items"]
            query["cursor"] = page["next"]

    def _create(self, path: str, body: Mapping[str, Any]) -> Any:
        """The key makes it safe to send again what may or may not have arrived."""
        options = {"json": body, "headers": {"Idempotency-Key": uuid.uuid4().hex}}
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._request("POST", path, **options).json()
            except ServiceError as error:
                if error.status not in _AWAY:
                    raise
            time.sleep(_POLL_S)
        return self._request("POST", path, **options).json()

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        return request(self._http, method, path, **options)


_AWAY = (None, 502, 503, 504)


def _path(work: Task | JobSummary | int) -> str:
    if isinstance(work, JobSummary):
        return f"/v1/jobs/{work.id}"
    return f"/v1/tasks/{work.id if isinstance(work, Task) else int(work)}"


def _record_path(record: Record | int) -> str:
    return f"/v1/records/{record.id if isinstance(record, Record) else int(record)}"


def _parse(work: Task | JobSummary | int, answer: httpx.Response) -> Task | JobSummary:
    kind = type(work) if isinstance(work, JobSummary) else Task
    return kind.model_validate(answer.json())
