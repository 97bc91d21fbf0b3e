"""Fallback kernels that have been built, by a digest of all that decided them."""

from __future__ import annotations

import sqlalchemy as sa

from warptune_service.store.bundles import keep_bundle
from warptune_service.store.database import Row, upsert
from warptune_service.store.tables import fallbacks


def find(connection: sa.Connection, key: str) -> Row | None:
    return connection.execute(sa.select(fallbacks).where(fallbacks.c.key == key)).first()


def add(connection: sa.Connection, key: str, match: str, bundle: bytes) -> str:
    """Returns the bundle's name."""
    name = keep_bundle(connection, bundle)
    insert = upsert(connection, fallbacks).values(key=key, match=match, bundle=name)
    connection.execute(insert.on_conflict_do_nothing())
    return name
