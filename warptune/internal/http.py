"""HTTP requests to a warptune service, with its problem documents raised as errors."""

from __future__ import annotations

import os
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from warptune.api import Problem
from warptune.errors import InputError, ServiceError
from warptune.internal.secret import read_secret
from warptune.internal.urls import is_loopback, without_secrets

if TYPE_CHECKING:
    import httpx

IMPORT_PATH = "/v1/records/import"


def stores_code(path: str) -> bool:
    """Whether a route takes bundles, and therefore needs the worker token."""
    return path == IMPORT_PATH or path.startswith("/internal")


def open_http(url: str, token: str | None, timeout_s: float) -> httpx.Client:
    """A connection to a service. With no scheme, `url` means https, except on loopback."""
    import httpx  # only programs that use a service pay for loading it

    token = token or os.environ.get("WARPTUNE_TOKEN")
    if token and not (token.isascii() and token.isprintable()):
        raise InputError("token", "must be printable ASCII")
    address = _parse_address(url.strip())
    is_local = is_loopback(address.netloc.decode())
    return httpx.Client(
        base_url=address,
        headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
        event_hooks={"request": [_add_secret] if is_local and not token else []},
        # A proxy would see the token, and would have another loopback.
        mounts={f"all://{address.netloc.decode()}": None} if is_local else None,
        timeout=httpx.Timeout(timeout_s, connect=10.0),
    )


def _parse_address(url: str) -> httpx.URL:
    import httpx

    with suppress(httpx.InvalidURL):
        scheme = "" if "://" in url else "http://" if is_loopback(url) else "https://"
        address = httpx.URL(scheme + url)
        if address.scheme in ("http", "https") and address.host:
            return address
    raise InputError("server", f"{without_secrets(url)!r} is not an http or https address")


def _add_secret(outgoing: httpx.Request) -> None:
    """The secret is read for each request, since a worker may start before its service."""
    if stores_code(outgoing.url.path) and (secret := read_secret()):
        outgoing.headers["Authorization"] = f"Bearer {secret}"


def request(http: httpx.Client, method: str, path: str, **options: Any) -> httpx.Response:
    """A successful answer, or the error that the service's problem document stands for."""
    import httpx

    try:
        answer = http.request(method, path, **options)
    except httpx.TransportError as error:
        address = without_secrets(str(http.base_url))
        raise ServiceError(f"cannot reach the service at {address}: {error}") from None
    if answer.is_success:
        return answer
    try:
        problem = Problem.model_validate_json(answer.content)
    except ValueError:
        status, address = answer.status_code, without_secrets(str(answer.url))
        message = f"{address} answered {status}, and not as a warptune service does"
        raise ServiceError(message, None if status == HTTPStatus.NOT_FOUND else status) from None
    if problem.status == HTTPStatus.UNPROCESSABLE_ENTITY:
        raise InputError(problem.field or "", problem.cause)
    raise ServiceError(problem.detail, problem.status)
