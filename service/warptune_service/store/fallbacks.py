"""Fallback kernels that have been built, by a digest of all that decided them."""

from __future__ import annotations

import sqlalchemy as sa

from warptune_service.store.bundles import keep_bundle
from warptune_service.store.database import upsert
from warptune_service.store.rows import FallbackRow, read_first
from warptune_service.store.tables import fallbacks


def find(connection: sa.Connection, key: str) -> FallbackRow | None:
    return read_first(connection, FallbackRow, sa.select(fallbacks).where(fallbacks.c.key == key))


def add(connection: sa.Connection, key: str, match: str, bundle: bytes) -> str:
    """Returns the bundle's name."""
    name = keep_bundle(connection, bundle)
    insert = upsert(connection, fallbacks).values(key=key, match=match, bundle=name)
    connection.execute(insert.on_conflict_do_nothing())
    return name
