"""The service, reached over its REST API. A worker holds no database credentials."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from warptune import __version__
from warptune.errors import InputError, ServiceError
from warptune.internal.http import open_http, request
from warptune_workers.node import protocol as p

_TIMEOUT_S = 30.0


class HttpWorkQueue:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._http = open_http(url, token, _TIMEOUT_S)
        self._http.headers.update(
            {p.VERSION_HEADER: __version__, "Content-Type": "application/json"}
        )

    def register(self, registration: p.Registration) -> p.RegisterResponse:
        return p.RegisterResponse.model_validate(self._call("register", registration))

    def heartbeat(self, beat: p.Heartbeat) -> p.HeartbeatResponse:
        return p.HeartbeatResponse.model_validate(self._call("heartbeat", beat))

    def claim(self, claim: p.Claim) -> p.Batch | None:
        batch = self._call("claim", claim)
        return None if batch is None else p.Batch.model_validate(batch)

    def report(self, report: p.Report) -> p.ReportResponse:
        return p.ReportResponse.model_validate(self._call("report", report))

    def close(self, result: p.BatchResult) -> None:
        self._call("close", result)

    def _call(self, name: str, message: BaseModel) -> Any:
        try:
            return request(
                self._http, "POST", f"/internal/{name}", content=message.model_dump_json()
            ).json()
        except InputError as error:
            raise p.Refused(f"the service refused this worker's {name}: {error}") from None
        except ServiceError as error:
            if error.status is None or error.status >= 500:
                raise p.Unreachable(str(error)) from None
            raise p.Refused(f"the service refused this worker: {error}") from None
