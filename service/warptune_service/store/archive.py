"""Moves records, with their bundles and devices, between databases as one zip file."""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warptune.errors import BundleError, InputError
from warptune.internal.bundle import Bundle
from warptune.internal.files import replacing
from warptune.internal.normalize import first_problem
from warptune.workloads import parse_workload
from warptune_compiler.targets import parse_target
from warptune_service.store import fleet, keys, records
from warptune_service.store.database import Database
from warptune_service.store.tables import devices
from warptune_service.store.tables import records as table

FORMAT_VERSION = 1
_INDEX = "records.json"

_Amount = Annotated[float, Field(ge=0, le=1e11)]


class _Data(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Device(_Data):
    key: Annotated[str, Field(pattern=r"^[a-z0-9:_-]{1,200}$")]
    name: str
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


class _Index(_Data):
    format_version: int
    devices: list[_Device]
    records: list[_Record]


def export_records(database: Database, path: Path, device: str | None = None) -> int:
    query = records.CURRENT if device is None else records.CURRENT.where(table.c.device == device)
    with (
        database.reading() as connection,
        replacing(path) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        listed = [
            _Record(**row._asdict()) for row in connection.execute(query.order_by(table.c.id))
        ]
        used = sa.select(devices).where(devices.c.key.in_({each.device for each in listed}))
        described = [_Device(**row._asdict()) for row in connection.execute(used)]
        index = _Index(format_version=FORMAT_VERSION, devices=described, records=listed)
        archive.writestr(_INDEX, index.model_dump_json(indent=1), zipfile.ZIP_DEFLATED)
        for name in sorted({each.bundle for each in listed}):
            archive.writestr(f"bundles/{name}.wtk", records.bundle_data(connection, name))
    return len(listed)


def import_records(database: Database, path: Path) -> tuple[int, int]:
    """How many were added, and how many were there already. It is one transaction."""
    try:
        with zipfile.ZipFile(path) as archive, database.writing(alone=True) as connection:
            index = _read_index(archive)
            for device in index.devices:
                parse_target(device.target)
                fleet.note_device(connection, device.model_dump(), refresh=False)
            added = sum(_add(connection, archive, each) for each in index.records)
            return added, len(index.records) - added
    except OSError as error:
        raise InputError(str(path), error.strerror or "cannot be read") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        ValueError,
        RuntimeError,
        BundleError,
    ) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(
            str(path), f"is not a sound archive of records, so nothing was imported: {cause}"
        ) from None


def _read_index(archive: zipfile.ZipFile) -> _Index:
    data = json.loads(archive.read(_INDEX))
    if isinstance(data, dict) and data.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"its format version is {data['format_version']}; upgrade warptune")
    index = _Index.model_validate(data)
    if unknown := {each.device for each in index.records} - {each.key for each in index.devices}:
        raise ValueError(f"it does not describe the device {unknown.pop()}")
    return index


def _add(connection: sa.Connection, archive: zipfile.ZipFile, record: _Record) -> bool:
    data, workload = archive.read(f"bundles/{record.bundle}.wtk"), parse_workload(record.workload)
    if (
        hashlib.sha256(data).hexdigest() != record.bundle
        or Bundle.read(data).manifest.workload != workload
    ):
        raise ValueError(
            f"the bundle of {workload.describe()} is damaged, or is another workload's"
        )
    same = records.CURRENT.where(
        table.c.lookup_key == keys.lookup_key(workload),
        table.c.device == record.device,
        table.c.bundle == record.bundle,
        table.c.latency_us == record.latency_us,
    )
    if connection.execute(same).first():
        return False
    records.add(connection, workload, data, **record.model_dump(exclude={"workload", "bundle"}))
    return True
