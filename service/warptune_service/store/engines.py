"""Turns a database's URL or path into an SQLAlchemy engine."""

from __future__ import annotations

import json
import os
import re
import shutil
import sqlite3
from contextlib import suppress
from functools import partial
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

# What no file's name is likely to be: `host=h ...`, `postgresql:/...` or `...user:password@...`.
_CONNECTION_STRING = re.compile(r"[^/]*[=:]|(?!\.{0,2}/[^/]).*(:.*@|password\s*=)", re.I | re.S)


def parse_location(location: str | None) -> sa.URL:
    """The URL of a database, from a URL or an SQLite file's path. No error repeats a password."""
    if not location:
        return _sqlite_url(home() / "warptune.db")
    if "://" not in location:
        if _CONNECTION_STRING.match(location):
            cause = "write postgresql://user:password@host/name, or put ./ before a file's name"
            raise InputError("db", f"looks like a connection string, but is not a URL: {cause}")
        return _sqlite_url(Path(location))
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
    return _sqlite_url(Path(url.database or ""))


def _sqlite_url(path: Path) -> sa.URL:
    return sa.URL.create("sqlite", database=str(path.expanduser().absolute()))


def describe(url: sa.URL) -> str:
    """The URL without its password, or its query, which may hold one too."""
    return url.set(query={}).render_as_string(hide_password=True)


def is_read_only(url: sa.URL) -> bool:
    """Whether it is an SQLite file that this process can only read, as in a container's image."""
    path = Path(url.database or "")
    if url.get_backend_name() != "sqlite" or not os.access(path, os.R_OK):
        return False
    return not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK))


def lacks_log_index(url: sa.URL) -> bool:
    """Whether an SQLite file has a write-ahead log, but not the index that reading it takes."""
    path = Path(url.database or "")
    return _beside(path, "-wal").exists() and not _beside(path, "-shm").exists()


def copy_sqlite(url: sa.URL, folder: Path) -> sa.URL:
    """Copy an SQLite file into a folder with its write-ahead log, and give the copy's URL."""
    source, target = Path(url.database or ""), folder / "warptune.db"
    shutil.copyfile(source, target)
    with suppress(FileNotFoundError):
        shutil.copyfile(_beside(source, "-wal"), _beside(target, "-wal"))
    return _sqlite_url(target)


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path.resolve()}{suffix}")


def open_engine(url: sa.URL, *, read_only: bool = False) -> sa.Engine:
    """An engine whose driver starts no transactions, so a read costs no round trips for one."""
    if url.get_backend_name() != "sqlite":
        return _postgresql_engine(url)
    path = Path(url.database or "")
    if not read_only:
        _require_creatable(path)

    def read_json(text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError):  # SQLite keeps no checksums of its own
            raise DatabaseDamaged(describe(url), "a stored value is not JSON") from None

    connect = partial(_connect_sqlite, path, read_only=read_only)
    return sa.create_engine(url, creator=connect, max_overflow=-1, json_deserializer=read_json)


def _connect_sqlite(path: Path, *, read_only: bool) -> sqlite3.Connection:
    query = ""
    if read_only:
        # A reader needs the write-ahead log's files, and cannot make them here. If there are
        # none, nobody is writing and the main file has everything.
        query = "?mode=ro" if _beside(path, "-wal").exists() else "?mode=ro&immutable=1"
    connection = sqlite3.connect(
        path.as_uri() + query,
        SQLITE_BUSY_S,
        isolation_level=None,
        check_same_thread=False,
        uri=True,
    )
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def _require_creatable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_missing = not path.exists()
    except OSError as error:
        raise InputError("db", f"cannot make the folder of {path}: {error.strerror}") from None
    if is_missing and not os.access(path.parent, os.W_OK):
        raise InputError("db", f"{path} does not exist, and its folder is read-only")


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
