"""Opens SQLite or PostgreSQL, brings its schema up to date, and hands out transactions."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

import warptune_migrations
from warptune.errors import InputError, WarptuneError
from warptune.internal.host import home
from warptune_service.errors import DatabaseAway

Row = sa.Row[*tuple[Any, ...]]
Query = sa.Select[*tuple[Any, ...]]

_WRITERS_LOCK = 0x77745F77
_BUSY_S = 30
_POSTGRESQL = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
}


class now(FunctionElement[float]):
    """The database's clock, which all machines then agree on."""

    type = sa.Double()
    inherit_cache = True


@compiles(now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM statement_timestamp()) AS DOUBLE PRECISION)"


class Database:
    """`location` is a URL or the path of an SQLite file; by default, the one in WARPTUNE_HOME."""

    def __init__(self, location: str | None = None) -> None:
        self.url = _parse(location)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = self._sqlite_engine() if self.is_sqlite else self._postgresql_engine()
        # Each read stands alone, which saves the round trips of a transaction.
        self._reader = self.engine if self.is_sqlite else self._postgresql_engine("AUTOCOMMIT")
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return self.url.render_as_string(hide_password=True)

    def close(self) -> None:
        self.engine.dispose()
        self._reader.dispose()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._explained(), self._reader.connect() as connection:
            yield connection

    @contextmanager
    def writing(self, alone: bool = False) -> Iterator[sa.Connection]:
        """One transaction. `alone` keeps out the others that ask for it; SQLite always does."""
        with self._explained(), self.engine.connect() as connection, connection.begin():
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif alone:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_WRITERS_LOCK)))
            yield connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise DatabaseAway(f"the database {self} is not available: {cause}") from error

    def _sqlite_engine(self) -> sa.Engine:
        try:
            Path(self.url.database or "").parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError("db", f"cannot make the folder of {self}: {error.strerror}") from None
        # The driver starts no transactions of its own, so `writing` can take the lock up front.
        options = {"timeout": _BUSY_S, "isolation_level": None, "check_same_thread": False}
        engine = sa.create_engine(self.url, connect_args=options, max_overflow=-1)
        sa.event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA foreign_keys = ON"))
        return engine

    def _postgresql_engine(self, isolation: str = "READ COMMITTED") -> sa.Engine:
        try:
            return sa.create_engine(
                self.url,
                connect_args=_POSTGRESQL,
                isolation_level=isolation,
                pool_size=12,
                max_overflow=0,
            )
        except ImportError:
            raise WarptuneError("PostgreSQL needs psycopg: pip install 'warptune[fleet]'") from None

    def _migrate(self) -> None:
        known = warptune_migrations.revisions()
        try:
            with self.reading() as connection:
                found = _revision(connection)
        except sa.exc.DatabaseError as error:
            raise InputError("db", f"{self} cannot be read: {error.orig}") from None
        if found is not None and found not in known:
            raise InputError(
                "db", f"{self} is from a newer release (revision {found}): upgrade warptune"
            )
        if self.is_sqlite:
            self._use_wal()
        if found != known[-1]:
            with self.writing(alone=True) as connection:
                warptune_migrations.upgrade(connection)

    def _use_wal(self) -> None:
        """The switch does not wait for other openers by itself."""
        deadline = time.monotonic() + _BUSY_S
        with closing(self.engine.raw_connection()) as raw:
            while True:
                try:
                    raw.cursor().execute("PRAGMA journal_mode = WAL")
                    return
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise DatabaseAway(
                            f"the database {self} is not available: {error}"
                        ) from None
                    time.sleep(0.05)


def upsert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _revision(connection: sa.Connection) -> str | None:
    tables = sa.inspect(connection).get_table_names()
    if "alembic_version" in tables:
        return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    return None


def _parse(location: str | None) -> sa.URL:
    if not location or "://" not in location:
        path = Path(location).expanduser() if location else home() / "warptune.db"
        return sa.URL.create("sqlite", database=str(path.absolute()))
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise InputError("db", "is not a database URL") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        raise InputError(
            "db", f"{url.get_backend_name()} is not supported; use sqlite or postgresql"
        )
    if url.database in (None, "", ":memory:"):
        raise InputError("db", "must be a file, since several processes share it")
    return _parse(url.database)
