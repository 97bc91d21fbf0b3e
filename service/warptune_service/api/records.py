"""Routes for records and their bundles."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Path, Response

from warptune import api
from warptune.internal.bundle import Bundle
from warptune_service.api.parameters import Id, Paged, TheService, Word
from warptune_service.store import records

_ZIP: dict[int | str, dict[str, Any]] = {200: {"content": {"application/zip": {}}}}

router = APIRouter(prefix="/v1")


@router.post("/records/lookup")
def look_up(request: api.LookupRequest, service: TheService) -> api.Lookup:
    return service.lookup(request)


@router.get("/records")
def list_records(
    service: TheService, paging: Paged, device: Word = None, op: Word = None, dtype: Word = None
) -> api.Page[api.Record]:
    with service.database.reading() as connection:
        return records.page(connection, paging, device, op, dtype)


@router.get("/records/{id}")
def get_record(id: Id, service: TheService) -> api.Record:
    with service.database.reading() as connection:
        return records.view(records.get(connection, id))


@router.get("/records/{id}/bundle", response_class=Response, responses=_ZIP)
def download_record(id: Id, service: TheService) -> Response:
    return _download(service.record_bundle(id), f"record-{id}")


@router.get("/records/{id}/code")
def show_code(id: Id, service: TheService) -> api.Code:
    """The generated source, and what each kernel takes of the device."""
    bundle = Bundle.read(service.record_bundle(id))
    sources = {
        name: data.decode() for name, data in bundle.files.items() if name.endswith((".c", ".cu"))
    }
    provenance = bundle.manifest.provenance
    return api.Code(
        toolchain=provenance["toolchain"], sources=sources, kernels=provenance["kernels"]
    )


@router.get("/bundles/{sha256}", response_class=Response, responses=_ZIP)
def download_fallback(
    sha256: Annotated[str, Path(pattern="^[0-9a-f]{64}$")], service: TheService
) -> Response:
    return _download(service.bundle(sha256), sha256[:12])


def _download(data: bytes, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}.wtk"'}
    return Response(data, headers=headers, media_type="application/zip")
