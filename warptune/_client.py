"""Talks to a warptune service."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from warptune._kernel import Kernel, load
from warptune.api import MAX_PAGE, Job, Lookup, Problem, Record, Task, Trial
from warptune.errors import InputError, ServiceError
from warptune.workloads import Workload, parse_workload

if TYPE_CHECKING:
    import httpx

_Spelled = Workload | Mapping[str, Any]
_Work = TypeVar("_Work", Task, Job)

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
    def refresh(self, work: Task | Job | int) -> Task | Job:
        """A task or job as it stands now. A number is a task's id."""
        return _parse(work, self._request("GET", _path(work)))

    @overload
    def cancel(self, work: _Work) -> _Work: ...
    @overload
    def cancel(self, work: int) -> Task: ...
    def cancel(self, work: Task | Job | int) -> Task | Job:
        """Stop a task or job. What it has measured is kept."""
        return _parse(work, self._request("POST", f"{_path(work)}/cancel"))

    def wait(
        self,
        work: _Work | int,
        timeout: float | None = None,
        on_progress: Callable[[_Work], object] | None = None,
    ) -> _Work:
        """A task or job once it has ended, in whichever state. Raises `TimeoutError`."""
        start = answered = time.monotonic()
        while True:
            try:
                latest: Any = self.refresh(work)
            except ServiceError as error:
                if error.status not in _AWAY or time.monotonic() - answered > _PATIENCE_S:
                    raise
            else:
                answered = time.monotonic()
                if on_progress:
                    on_progress(latest)
                if latest.finished:
                    return latest  # type: ignore[no-any-return]
            if timeout is not None and time.monotonic() - start > timeout:
                raise TimeoutError(f"{_path(work)} has not ended after {timeout} s")
            time.sleep(_POLL_S)

    def trials(self, task: Task | int) -> Iterator[Trial]:
        query: dict[str, Any] = {"limit": MAX_PAGE}
        while query.get("cursor", "") is not None:
            page = self._request("GET", f"{_path(task)}/trials", params=query).json()
            yield from map(Trial.model_validate, page["items"])
            query["cursor"] = page["next"]

    def lookup(
        self, workload: _Spelled, target: str | None = None, fallback: bool = False
    ) -> Lookup | None:
        """The best kernel that the service has; None if it has none."""
        try:
            return self._lookup(workload, target, fallback)
        except ServiceError as error:
            if error.status == _NOT_FOUND:
                return None
            raise

    def download(self, found: Lookup | Record) -> bytes:
        return self._request("GET", found.bundle_url).content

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


_NOT_FOUND, _UNPROCESSABLE = 404, 422
_AWAY = (None, 502, 503, 504)


def open_http(url: str, token: str | None, timeout_s: float) -> httpx.Client:
    import httpx  # only programs that use a service pay for loading it

    token = token or os.environ.get("WARPTUNE_TOKEN")
    if token and not (token.isascii() and token.isprintable()):
        raise InputError("token", "must be printable ASCII")
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    with suppress(httpx.InvalidURL):
        address = httpx.URL(url if "://" in url else f"http://{url}")
        if address.scheme in ("http", "https") and address.host:
            timeout = httpx.Timeout(timeout_s, connect=10.0)
            return httpx.Client(base_url=address, headers=headers, timeout=timeout)
    raise InputError("server", f"{url!r} is not an http or https address")


def request(http: httpx.Client, method: str, path: str, **options: Any) -> httpx.Response:
    """A successful answer, or the error that the service's problem document stands for."""
    import httpx

    try:
        answer = http.request(method, path, **options)
    except httpx.TransportError as error:
        raise ServiceError(f"cannot reach the service at {http.base_url}: {error}") from None
    if answer.is_success:
        return answer
    try:
        problem = Problem.model_validate_json(answer.content)
    except ValueError:
        status = answer.status_code
        message = f"{answer.url} answered {status}, and not as a warptune service does"
        raise ServiceError(message, None if status == _NOT_FOUND else status) from None
    if problem.status == _UNPROCESSABLE:
        raise InputError(problem.field or "", problem.cause)
    raise ServiceError(problem.detail, problem.status)


def _path(work: Task | Job | int) -> str:
    if isinstance(work, Job):
        return f"/v1/jobs/{work.id}"
    return f"/v1/tasks/{work.id if isinstance(work, Task) else int(work)}"


def _parse(work: Task | Job | int, answer: httpx.Response) -> Task | Job:
    return (Job if isinstance(work, Job) else Task).model_validate(answer.json())
