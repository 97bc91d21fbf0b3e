"""The service, reached over its REST API. A worker holds no database credentials."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from warptune import __version__
from warptune._client import open_http, request
from warptune.errors import InputError, ServiceError
from warptune_workers.node import protocol as p

_TIMEOUT_S = 30.0


class HttpDesk:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._http = open_http(url, token, _TIMEOUT_S)
        self._http.headers.update(
            {p.VERSION_HEADER: __version__, "Content-Type": "application/json"}
        )

    def register(self, registration: p.Registration) -> p.Welcome:
        return p.Welcome.model_validate(self._call("register", registration))

    def heartbeat(self, beat: p.Heartbeat) -> None:
        self._call("heartbeat", beat)

    def claim(self, claim: p.Claim) -> p.Order | None:
        order = self._call("claim", claim)
        return None if order is None else p.Order.model_validate(order)

    def report(self, report: p.Report) -> p.Receipt:
        return p.Receipt.model_validate(self._call("report", report))

    def close(self, closing: p.Closing) -> None:
        self._call("close", closing)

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
