"""HTTP requests to a warptune service, with its problem documents raised as errors."""

from __future__ import annotations

import os
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from warptune.api import Problem
from warptune.errors import InputError, ServiceError
from warptune.internal.urls import without_secrets

if TYPE_CHECKING:
    import httpx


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
    raise InputError("server", f"{without_secrets(url)!r} is not an http or https address")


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
