"""Bundles, each stored once under its SHA-256, which is checked on every read."""

from __future__ import annotations

import hashlib

import sqlalchemy as sa

from warptune.errors import BundleError, ServiceError
from warptune_service.errors import NotFound
from warptune_service.store.database import upsert
from warptune_service.store.tables import bundles


class DamagedBundle(ServiceError, BundleError):
    def __init__(self, what: str) -> None:
        super().__init__(what, 500)


def name_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def keep_bundle(connection: sa.Connection, data: bytes) -> str:
    """Store a bundle, and give its name. Storing it again repairs a damaged copy."""
    name = name_of(data)
    insert = upsert(connection, bundles).values(sha256=name, data=data)
    repair = {"data": insert.excluded.data}
    connection.execute(insert.on_conflict_do_update(index_elements=["sha256"], set_=repair))
    return name


def read(connection: sa.Connection, name: str) -> bytes:
    # SQLite lets a column hold anything, and the driver would decode text.
    stored = sa.cast(bundles.c.data, sa.LargeBinary)
    data = connection.scalar(sa.select(stored).where(bundles.c.sha256 == name))
    if data is None:
        raise NotFound("there is no such bundle")
    if name_of(data) != name:
        raise DamagedBundle(f"the stored bundle {name[:12]} is damaged: its SHA-256 has changed")
    return bytes(data)
