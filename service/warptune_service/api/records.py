"""Routes for records and their bundles."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from warptune import api
from warptune.internal.bundle import Bundle
from warptune_service.api.parameters import Id, Paged, TheService, Word
from warptune_service.store import archive, record_list

_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_ZIP: dict[int | str, dict[str, Any]] = {200: {"content": {"application/zip": {}}}}
_CHUNK_BYTES = 1 << 20

router = APIRouter(prefix="/v1")


@router.post("/records/lookup")
def look_up(request: api.LookupRequest, service: TheService) -> api.Lookup:
    return service.lookup(request)


@router.post("/records/match")
def match_records(request: api.MatchRequest, service: TheService) -> api.Page[api.Record]:
    """Every record that serves a workload, by device, in the order that a lookup prefers."""
    found = service.answering(request)
    return api.Page(items=found, total=len(found))


@router.get("/records")
def list_records(
    service: TheService,
    paging: Paged,
    device: Word = None,
    op: Word = None,
    dtype: Word = None,
    q: Annotated[str | None, Query(max_length=200)] = None,
    sort: record_list.Sort = "id",
    all: bool = False,
) -> api.Page[api.Record]:
    """`q` has words that must all occur in the description. `order=newest` sorts downwards."""
    selection = record_list.Selection(device, op, dtype, q, all, sort)
    with service.database.reading() as connection:
        return record_list.page(connection, paging, selection)


@router.get("/records/export", response_class=StreamingResponse, responses=_ZIP)
def export_records(service: TheService, device: Word = None) -> Response:
    """An archive of the records that lookups may give, with their bundles."""
    return _zip("records", lambda file: archive.export_records(service.database, file, device))


@router.post("/records/import", openapi_extra={"requestBody": {"content": _BINARY}})
async def import_records(request: Request, service: TheService) -> api.Imported:
    """Add an archive's records, all or none. It takes the worker token, and at most 256 MiB."""
    file = io.BytesIO(await request.body())
    return await run_in_threadpool(archive.import_records, service.database, file, "archive")


@router.get("/jobs/{id}/bundles", response_class=StreamingResponse, responses=_ZIP)
def download_job(id: Id, service: TheService) -> Response:
    """A zip with each task's bundle. If some have none, its name and a file in it say so."""
    job = service.job(id)
    missing, total = sum(task.best is None for task in job.tasks), len(job.tasks)
    name = f"job-{id}-{total - missing}-of-{total}" if missing else f"job-{id}"
    answer = _zip(name, lambda file: archive.write_bundles(service.database, file, job))
    answer.headers[api.MISSING_COUNT_HEADER] = str(missing)
    return answer


@router.get("/records/{id}")
def get_record(id: Id, service: TheService) -> api.Record:
    return service.record(id)


@router.post("/records/{id}/withdraw")
def withdraw_record(id: Id, withdrawal: api.Withdrawal, service: TheService) -> api.Record:
    """It answers no lookup and is not exported. The next best record answers."""
    return service.withdraw(id, withdrawal)


@router.post("/records/{id}/restore")
def restore_record(id: Id, service: TheService) -> api.Record:
    return service.restore(id)


@router.get("/records/{id}/bundle", response_class=Response, responses=_ZIP)
def download_record(id: Id, service: TheService) -> Response:
    return _download(service.record_bundle(id), service.record(id).file_name)


@router.get("/records/{id}/code")
def show_code(id: Id, service: TheService) -> api.Code:
    """The generated source, and what each kernel takes of the device."""
    bundle = Bundle.read(service.record_bundle(id))
    sources = {
        name: data.decode() for name, data in bundle.files.items() if name.endswith((".c", ".cu"))
    }
    provenance, signature = bundle.manifest.provenance, bundle.manifest.signature
    return api.Code(
        toolchain=provenance["toolchain"],
        sources=sources,
        kernels=provenance["kernels"],
        inputs=[spec.name for spec in signature.inputs],
        constants=list(signature.constants),
    )


@router.get("/bundles/{sha256}", response_class=Response, responses=_ZIP)
def download_fallback(
    sha256: Annotated[str, Path(pattern="^[0-9a-f]{64}$")], service: TheService
) -> Response:
    return _download(service.bundle(sha256), f"{sha256[:12]}.wtk")


def _download(data: bytes, name: str) -> Response:
    return Response(data, headers=_attachment(name), media_type="application/zip")


def _zip(name: str, write: Callable[[IO[bytes]], int]) -> Response:
    """It is written whole before any of it is sent, so that a damaged bundle is an error."""
    with ExitStack() as on_error:
        file = on_error.enter_context(tempfile.SpooledTemporaryFile(16 * _CHUNK_BYTES))
        count = write(file)
        on_error.pop_all()
    sizes = {api.RECORD_COUNT_HEADER: str(count), "Content-Length": str(file.tell())}
    headers = _attachment(f"{name}.zip") | sizes
    return StreamingResponse(_chunks(file), headers=headers, media_type="application/zip")


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}
