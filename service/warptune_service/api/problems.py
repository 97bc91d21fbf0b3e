"""Every error as an RFC 9457 problem document."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from warptune.api import Problem
from warptune.errors import InputError, ServiceError
from warptune.internal.normalize import problem_of
from warptune_service.errors import DatabaseAway
from warptune_workers.node.protocol import Refused, Unreachable

MEDIA_TYPE = "application/problem+json"
_RETRY_AFTER_S = {HTTPStatus.TOO_MANY_REQUESTS: 30, HTTPStatus.SERVICE_UNAVAILABLE: 2}

log = logging.getLogger(__name__)


def problem(
    status: int, cause: str, field: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    detail = f"{field}: {cause}" if field else cause
    document = Problem.model_construct(
        title=HTTPStatus(status).phrase, status=status, detail=detail, field=field, cause=cause
    )
    if wait_s := _RETRY_AFTER_S.get(HTTPStatus(status)):
        headers = {**(headers or {}), "Retry-After": str(wait_s)}
    # Escaped to ASCII, since the text may quote a request's lone surrogates.
    return Response(json.dumps(dict(document)), status, headers, MEDIA_TYPE)


def explain_errors(app: FastAPI) -> None:
    for kind in (
        RequestValidationError,
        InputError,
        ServiceError,
        Refused,
        Unreachable,
        HTTPException,
        Exception,
    ):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        if first["loc"][0] == "path":
            return problem(404, "nothing has such an id", str(first["loc"][-1]))
        error = problem_of({**first, "loc": first["loc"][1:] or first["loc"]})
    if isinstance(error, Unreachable) and isinstance(error.__cause__, DatabaseAway):
        error = error.__cause__
    match error:
        case InputError():
            return problem(422, error.cause, error.field or None)
        case DatabaseAway():
            log.warning("%s", error)
            return problem(503, error.summary)
        case ServiceError():
            return problem(error.status or 503, str(error))
        case Refused():
            return problem(409, str(error))
        case HTTPException():
            return problem(error.status_code, error.detail, headers=error.headers)
    return problem(500, "the service has a fault; its log has the details")
