"""Turns a database's URL or path into an SQLAlchemy engine."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from warptune.errors import InputError, WarptuneError
from warptune.internal.host import home
from warptune_service.errors import DatabaseDamaged

APPLICATION_NAME = "warptune"
SQLITE_BUSY_S = 30

_POSTGRESQL = {
    "application_name": APPLICATION_NAME,
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "prepare_threshold": None,  # behind a pooler, the next transaction may be in another session
}


def parse_location(location: str | None) -> sa.URL:
    if not location or "://" not in location:
        path = Path(location).expanduser() if location else home() / "warptune.db"
        return sa.URL.create("sqlite", database=str(path.absolute()))
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise InputError("db", "is not a database URL") from None
    if "@" in (url.host or ""):  # the driver would quote the rest of the password as a host
        raise InputError("db", "has an @ in its password; write it as %40")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        raise InputError(
            "db", f"{url.get_backend_name()} is not supported; use sqlite or postgresql"
        )
    if url.database in (None, "", ":memory:"):
        raise InputError("db", "must be a file, since several processes share it")
    return parse_location(url.database)


def describe(url: sa.URL) -> str:
    """The URL without its password, or its query, which may hold one too."""
    return url.set(query={}).render_as_string(hide_password=True)


def open_engine(url: sa.URL) -> sa.Engine:
    """Its driver starts no transactions, so a read costs no round trips for one."""
    return _sqlite_engine(url) if url.get_backend_name() == "sqlite" else _postgresql_engine(url)


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    def read_json(text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError):  # SQLite keeps no checksums of its own
            raise DatabaseDamaged(describe(url), "a stored value is not JSON") from None

    try:
        Path(url.database or "").parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"cannot make the folder of {describe(url)}: {error.strerror}"
        raise InputError("db", cause) from None
    options = {"timeout": SQLITE_BUSY_S, "isolation_level": None, "check_same_thread": False}
    engine = sa.create_engine(
        url, connect_args=options, max_overflow=-1, json_deserializer=read_json
    )
    sa.event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA foreign_keys = ON"))
    return engine


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    try:
        return sa.create_engine(
            url,
            connect_args=_POSTGRESQL,
            isolation_level="AUTOCOMMIT",
            pool_size=24,
            max_overflow=0,
            pool_timeout=10,
            pool_pre_ping=True,  # the server may have restarted since the connection's last use
            pool_use_lifo=True,
        )
    except ImportError:
        raise WarptuneError("PostgreSQL needs psycopg: pip install 'warptune[fleet]'") from None
