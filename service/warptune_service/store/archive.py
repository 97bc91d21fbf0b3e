"""Moves records, with their bundles and devices, between databases as one zip file."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warptune import api
from warptune.api import Imported, LimitedBy, TimedFrom
from warptune.errors import InputError
from warptune.internal import zips
from warptune.internal.bundle import MAX_BUNDLE_BYTES, Bundle
from warptune.internal.files import MAX_JSON_BYTES
from warptune.internal.normalize import first_problem
from warptune.workloads import Workload, parse_workload
from warptune_compiler.targets import parse_target
from warptune_service.store import bundles, fleet, keys, records
from warptune_service.store.database import Database
from warptune_service.store.rows import RecordRow, read_all
from warptune_service.store.tables import records as table
from warptune_workers.devices import closeness

# 1 does not say how a time was taken. 2 credits Winograd with the direct algorithm's operations.
FORMAT_VERSION = 3
MAX_UNPACKED_BYTES = 16 << 30
_INDEX = "records.json"

_Amount = Annotated[float, Field(ge=0, le=1e11)]


class _Data(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Device(_Data):
    key: Annotated[str, Field(pattern=r"^[a-z0-9:_-]{1,200}$")]
    name: Annotated[str, Field(pattern=r"^[^\x00]*$")]
    kind: Literal["cpu", "cuda"]
    emulated: bool
    target: dict[str, Any]
    memory_bytes: Annotated[int, Field(gt=0, lt=2**62)]


class _Record(_Data):
    device: str
    bundle: str
    workload: dict[str, Any]
    schedule: dict[str, Any]
    algorithm: str | None
    tf32: bool
    latency_us: _Amount
    default_latency_us: _Amount | None
    error: _Amount
    created_at: _Amount
    disturbed: bool = False
    timed_from: TimedFrom | None = None
    exact: bool | None = None
    limit_us: _Amount | None = None
    limited_by: LimitedBy | None = None


class _Index(_Data):
    format_version: int
    devices: list[_Device]
    records: list[_Record]


def export_records(database: Database, file: IO[bytes], device: str | None = None) -> int:
    """Write the records that may answer a lookup, and give their number."""
    with database.reading() as connection, zipfile.ZipFile(file, "w") as archive:
        known = fleet.known_devices(connection)
        wanted = [each.key for each in known if device is None or closeness(each.key, device)]
        query = records.CURRENT.where(table.c.device.in_(wanted)).order_by(table.c.id)
        rows = read_all(connection, RecordRow, query)
        used = {row.device for row in rows}
        index = _Index(
            format_version=FORMAT_VERSION,
            devices=[_Device(**vars(each)) for each in known if each.key in used],
            records=[_Record(**vars(row)) for row in rows],
        )
        archive.writestr(_INDEX, index.model_dump_json(indent=1), zipfile.ZIP_DEFLATED)
        for name, row in sorted({row.bundle: row for row in rows}.items()):
            archive.writestr(f"bundles/{name}.wtk", records.bundle_of(connection, row))
    return len(rows)


def import_records(database: Database, file: IO[bytes], name: str) -> Imported:
    """Add an archive's records, all or none."""
    with _explained(name):
        archive = zipfile.ZipFile(file)
        zips.require_within("it", zips.unpacked_bytes(archive), MAX_UNPACKED_BYTES)
        index = _read_index(archive)
        workloads = _checked_workloads(archive, index.records)
    # The slow checks are over, so other writers wait only for the inserts.
    with archive, database.writing(alone=True) as connection:
        for device in index.devices:
            fleet.note_device(connection, device.model_dump(), refresh=False)
        pairs = zip(index.records, workloads, strict=True)
        added = sum(
            _add(connection, archive, record, workload, _why_wrong(index, record))
            for record, workload in pairs
        )
    return Imported(added=added, present=len(index.records) - added)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except zips.TooLarge as error:
        raise InputError(name, f"is too large, so nothing was imported: {error}") from None
    except Exception as error:  # a damaged zip raises errors of many kinds
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(
            name, f"is not a sound archive of records, so nothing was imported: {cause}"
        ) from None


def _read_index(archive: zipfile.ZipFile) -> _Index:
    data = json.loads(zips.read_entry(archive, _INDEX, MAX_JSON_BYTES))
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(f"its format version is {version}; upgrade warptune")
    index = _Index.model_validate(data)
    for record in index.records:
        if index.format_version < 3 and record.algorithm == "winograd":
            record.limit_us = record.limited_by = None
    for device in index.devices:
        parse_target(device.target)
    if unknown := {each.device for each in index.records} - {each.key for each in index.devices}:
        raise ValueError(f"it does not describe the device {unknown.pop()}")
    return index


def _checked_workloads(archive: zipfile.ZipFile, listed: Sequence[_Record]) -> list[Workload]:
    """Each record's workload, once its bundle is known to be sound and made for that workload."""
    names = sorted({record.bundle for record in listed})
    size = sum(_unpacked_bundle_bytes(_bundle(archive, name)) for name in names)
    zips.require_within("with its bundles, it", size, MAX_UNPACKED_BYTES)
    made_for = {name: _workload_of_bundle(archive, name) for name in names}
    workloads = [parse_workload(record.workload) for record in listed]
    for record, workload in zip(listed, workloads, strict=True):
        if made_for[record.bundle] != workload:
            raise ValueError(f"the bundle of {workload.describe()} is another workload's")
    return workloads


def _unpacked_bundle_bytes(data: bytes) -> int:
    size = zips.unpacked_bytes(zipfile.ZipFile(io.BytesIO(data)))
    zips.require_within("one of its bundles", size, MAX_BUNDLE_BYTES)
    return size


def _workload_of_bundle(archive: zipfile.ZipFile, name: str) -> Workload:
    if bundles.name_of(data := _bundle(archive, name)) != name:
        raise ValueError(f"the bundle {name[:12]} is damaged")
    return Bundle.read(data).manifest.workload


def _bundle(archive: zipfile.ZipFile, name: str) -> bytes:
    return zips.read_entry(archive, f"bundles/{name}.wtk", MAX_BUNDLE_BYTES)


def _why_wrong(index: _Index, record: _Record) -> str | None:
    """Such a record comes in withdrawn, as it is when an earlier release's database is opened."""
    is_on_cpu = any(each.key == record.device and each.kind == "cpu" for each in index.devices)
    has_exponential = record.workload.get("activation") in ("silu", "gelu", "gelu_erf")
    if index.format_version < 3 and is_on_cpu and has_exponential:
        return "its activation is wrong below -1e30; tune it again"
    return None


def _add(
    connection: sa.Connection,
    archive: zipfile.ZipFile,
    record: _Record,
    workload: Workload,
    withdrawn: str | None,
) -> bool:
    """A bundle that has been withdrawn here counts as present, so no import brings it back."""
    data = _bundle(archive, record.bundle)
    standing = (table.c.latency_us == record.latency_us) & ~table.c.superseded
    same = sa.select(table.c.id).where(
        table.c.lookup_key == keys.lookup_key(workload),
        table.c.device == record.device,
        table.c.bundle == record.bundle,
        standing | table.c.withdrawn.is_not(None),
    )
    if connection.execute(same).first():
        bundles.keep_bundle(connection, data)
        return False
    fields = record.model_dump(exclude={"workload", "bundle"})
    records.add(connection, workload, data, withdrawn=withdrawn, **fields)
    return True


def write_bundles(database: Database, file: IO[bytes], job: api.Job) -> int:
    """Write a zip of a job's bundles, and give their number. If any is missing, a file says why."""
    found = [task.best for task in job.tasks if task.best]
    with database.reading() as connection, zipfile.ZipFile(file, "w") as archive:
        for record in found:
            row = records.get(connection, record.id)
            archive.writestr(record.file_name, records.bundle_of(connection, row))
        if missing := [task for task in job.tasks if not task.best]:
            lines = [f"This zip has {len(found)} of {len(job.tasks)} bundles. These are missing:"]
            lines += [f"{task.description}: {task.why_no_record}" for task in missing]
            archive.writestr(api.MISSING_BUNDLES_FILE, "\n".join(lines) + "\n")
    return len(found)
