"""The workers' routes. They are not public, and may change with any minor release."""

from __future__ import annotations

from typing import Any

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from warptune.internal.normalize import first_problem
from warptune_service.errors import NotFound
from warptune_service.store.work_queue import SqlWorkQueue, require_compatible
from warptune_workers.node import protocol as p

_MESSAGES: dict[str, type[BaseModel]] = {
    "register": p.Registration,
    "heartbeat": p.Heartbeat,
    "claim": p.Claim,
    "report": p.Report,
    "close": p.BatchResult,
}

router = APIRouter(prefix="/internal", include_in_schema=False)


@router.post("/{call}")
async def answer_worker(call: str, request: Request) -> Response:
    # The version comes first, since another release's message may not even parse.
    require_compatible(request.headers.get(p.VERSION_HEADER, "of no stated version"))
    if call not in _MESSAGES:
        raise NotFound("there is no such call")
    try:
        message = _MESSAGES[call].model_validate_json(await request.body())
    except ValidationError as error:
        raise first_problem(error) from None
    answer_call = getattr(SqlWorkQueue(request.app.state.service.database), call)
    answer: Any = await to_thread.run_sync(
        answer_call, message, limiter=request.app.state.for_workers
    )
    return Response(
        "null" if answer is None else answer.model_dump_json(), media_type="application/json"
    )
