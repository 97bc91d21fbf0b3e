"""Routes for tasks and jobs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from warptune import api
from warptune_service.api.parameters import Id, IdempotencyKey, Paged, TheHealth, TheService
from warptune_service.errors import DatabaseAway
from warptune_service.store import progress

_POLL_S = 0.25
_POLLS_BETWEEN_PINGS = 40
_EVENTS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

router = APIRouter(prefix="/v1")


@router.post("/tasks", status_code=201)
def submit_task(
    request: api.TaskRequest,
    service: TheService,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> api.Task:
    task = service.submit_task(request, idempotency_key)
    response.headers["Location"] = f"/v1/tasks/{task.id}"
    return task


@router.get("/tasks")
def list_tasks(
    service: TheService, health: TheHealth, paging: Paged, state: api.State | None = None
) -> api.Page[api.Task]:
    with service.database.reading() as connection:
        page = progress.task_page(connection, paging, state)
    return health.explained_page(page)


@router.get("/tasks/{id}")
def get_task(id: Id, service: TheService, health: TheHealth) -> api.Task:
    return health.explained(service.task(id))


@router.get("/tasks/{id}/trials")
def list_trials(id: Id, service: TheService, paging: Paged) -> api.Page[api.Trial]:
    with service.database.reading() as connection:
        return progress.trial_page(connection, id, paging)


@router.get("/tasks/{id}/events", response_class=StreamingResponse, responses=_EVENTS)
def follow_task(id: Id, service: TheService, health: TheHealth) -> StreamingResponse:
    """Server-sent events: the task each time that it changes, until it has ended."""
    return _events(lambda: get_task(id, service, health))


@router.post("/tasks/{id}/cancel")
def cancel_task(id: Id, service: TheService) -> api.Task:
    return service.cancel_task(id)


@router.post("/jobs", status_code=201)
def submit_job(
    request: api.JobRequest,
    service: TheService,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> api.Job:
    job = service.submit_job(request, idempotency_key)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("/jobs")
def list_jobs(
    service: TheService, health: TheHealth, paging: Paged, summary: bool = False
) -> api.Page[api.Job] | api.Page[api.JobSummary]:
    """With `summary`, each job comes without its tasks."""
    read_page = progress.job_summary_page if summary else progress.job_page
    with service.database.reading() as connection:
        page: api.Page[Any] = read_page(connection, paging)
    return health.explained_page(page)


@router.get("/jobs/{id}")
def get_job(
    id: Id, service: TheService, health: TheHealth, summary: bool = False
) -> api.Job | api.JobSummary:
    return health.explained(service.job_summary(id) if summary else service.job(id))


@router.get("/jobs/{id}/events", response_class=StreamingResponse, responses=_EVENTS)
def follow_job(
    id: Id, service: TheService, health: TheHealth, summary: bool = False
) -> StreamingResponse:
    return _events(lambda: get_job(id, service, health, summary))


@router.post("/jobs/{id}/cancel")
def cancel_job(id: Id, service: TheService) -> api.Job:
    return service.cancel_job(id)


def _events(read: Callable[[], api.Task | api.JobSummary]) -> StreamingResponse:
    first = read()  # so that an unknown id is a plain 404

    async def stream() -> AsyncIterator[str]:
        latest, sent, quiet = first, None, 0
        while True:
            if latest != sent:
                yield f"data: {latest.model_dump_json()}\n\n"
                sent = latest
            elif (quiet := quiet + 1) % _POLLS_BETWEEN_PINGS == 0:
                yield ": waiting\n\n"
            if latest.finished:
                return
            await asyncio.sleep(_POLL_S)
            with suppress(DatabaseAway):
                latest = await run_in_threadpool(read)

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(stream(), media_type="text/event-stream", headers=headers)
