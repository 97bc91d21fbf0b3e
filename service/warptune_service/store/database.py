"""Opens SQLite or PostgreSQL, brings its schema up to date, and hands out transactions."""

from __future__ import annotations

import copy
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

import warptune_migrations
from warptune.errors import InputError
from warptune_service.errors import DatabaseBroken, DatabaseDamaged
from warptune_service.store import engines
from warptune_service.store.failures import Failures
from warptune_service.store.leases import lease_s
from warptune_service.store.states import UNFINISHED

Query = sa.Select[*tuple[Any, ...]]

_WRITERS_LOCK = 0x77745F77
_STALLED_S = 5  # how long a transaction may wait for its own client, which may be frozen

# Set for each transaction, since a pooler keeps no settings for a session. A wait for a lock
# outlasts a stalled holder.
_BEGIN_WITH_TIMEOUTS = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '{_STALLED_S}s';
    SET LOCAL lock_timeout = '{2 * _STALLED_S}s';
    SET LOCAL statement_timeout = '60s'
"""
_END_STALLED_WRITERS = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user
      AND application_name = '{engines.APPLICATION_NAME}' AND backend_xid IS NOT NULL
      AND state = 'active' AND wait_event_type = 'Client'
      AND query_start < statement_timestamp() - INTERVAL '{_STALLED_S} seconds'
"""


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
        self.url = engines.parse_location(location)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.is_read_only = engines.is_read_only(self.url)
        self.engine = engines.open_engine(self.url, read_only=self.is_read_only)
        self._copy: TemporaryDirectory[str] | None = None
        self._failures = Failures(str(self))
        self._guard: Callable[[sa.Connection], None] = lambda _: None
        try:
            if self.is_read_only and engines.lacks_log_index(self.url):
                self._read_a_copy()
            self._migrate()
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return engines.describe(self.url)

    @property
    def breakage(self) -> DatabaseBroken | None:
        """What this process has lately found that retrying will not mend."""
        return self._failures.breakage

    def close(self) -> None:
        self.engine.dispose()
        if self._copy:
            self._copy.cleanup()

    def guarded(self, guard: Callable[[sa.Connection], None]) -> Database:
        """The same database, but `guard` runs first in each transaction, and may raise."""
        view = copy.copy(self)
        view._guard = guard
        return view

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A connection on which each statement stands alone."""
        with self._failures.explained(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self, alone: bool = False, timeouts: bool = True) -> Iterator[sa.Connection]:
        """One transaction. `alone` keeps out the others that ask for it; SQLite always does.

        With `timeouts`, PostgreSQL ends one that is idle for seconds, so do slow work outside.
        """
        with self.reading() as connection, connection.begin():
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql(_BEGIN_WITH_TIMEOUTS if timeouts else "BEGIN")
                if alone:
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_WRITERS_LOCK)))
            self._guard(connection)
            yield connection

    def try_writing(self) -> None:
        """A write that changes nothing, but waits and fails as a submit would."""
        write = "PRAGMA user_version = 0" if self.is_sqlite else "SELECT txid_current()"
        with self.writing(alone=True) as connection:
            connection.exec_driver_sql(write)

    def require_intact(self) -> None:
        """Have SQLite check the whole file. PostgreSQL has no such check without an extension."""
        if self.is_sqlite:
            with self.reading() as connection:
                verdict = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one()
            if verdict != "ok":
                raise DatabaseDamaged(str(self), verdict.splitlines()[-1])

    def end_stalled_writers(self) -> None:
        """End transactions whose client froze inside a statement, where no timeout applies."""
        if not self.is_sqlite:
            with self.reading() as connection:
                connection.exec_driver_sql(_END_STALLED_WRITERS)

    def _migrate(self) -> None:
        known = warptune_migrations.revisions()
        try:
            with self.reading() as connection:
                found = _revision(connection)
        except DatabaseDamaged as error:
            raise InputError("db", f"{self} cannot be read: {error.cause}") from None
        except sa.exc.DatabaseError as error:
            raise InputError("db", f"{self} cannot be read: {error.orig}".strip()) from None
        if found is not None and found not in known:
            raise InputError(
                "db", f"{self} is from a newer release (revision {found}): upgrade warptune"
            )
        if self.is_read_only:
            if found != known[-1]:
                self._read_a_copy()
            return
        if self.is_sqlite:
            self._use_wal()
        if found != known[-1]:
            with self.writing(alone=True, timeouts=False) as connection:
                if _revision(connection) != known[-1]:  # another process may have been quicker
                    self._require_unused(connection)
                    warptune_migrations.upgrade(connection)

    def _require_unused(self, connection: sa.Connection) -> None:
        """Refuse to migrate under an earlier release's process, which could not go on."""
        if user := _current_user(connection):
            advice = f"stop it, wait {lease_s():g} s if it was killed, and try again"
            cause = f"is in use by {user} of an earlier release, so it cannot be upgraded"
            raise InputError("db", f"{self} {cause}: {advice}; or use that release's commands")

    def _read_a_copy(self) -> None:
        """Read an up-to-date, private copy of a read-only file that cannot be read as it is."""
        self._copy = TemporaryDirectory(prefix="warptune-")
        url = engines.copy_sqlite(self.url, Path(self._copy.name))
        self.engine.dispose()
        self.engine = engines.open_engine(url)
        with self.writing() as connection:
            if _revision(connection) in (None, *warptune_migrations.revisions()):
                warptune_migrations.upgrade(connection)
        self.engine.dispose()
        self.engine = engines.open_engine(url, read_only=True)  # a write to it would be lost

    def _use_wal(self) -> None:
        """Switch SQLite to its write-ahead log. That does not wait for other openers by itself."""
        deadline = time.monotonic() + engines.SQLITE_BUSY_S
        with self._failures.explained(), closing(self.engine.raw_connection()) as raw:
            while True:
                try:
                    raw.cursor().execute("PRAGMA journal_mode = WAL")
                    return
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)


def upsert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _revision(connection: sa.Connection) -> str | None:
    tables = sa.inspect(connection).get_table_names()
    if "alembic_version" in tables:
        return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    return None


def _current_user(connection: sa.Connection) -> str | None:
    """What holds a lease, in a database of any revision that has leases."""
    if "leader" not in (inspector := sa.inspect(connection)).get_table_names():
        return None
    is_fresh = sa.column("seen_at") > now() - lease_s()
    if connection.execute(sa.select(1).select_from(sa.table("leader")).where(is_fresh)).first():
        return "a running service"
    if "seen_at" not in {column["name"] for column in inspector.get_columns("jobs")}:
        return None
    is_tuning = sa.column("owner").is_not(None) & sa.column("state").in_(UNFINISHED) & is_fresh
    found = connection.execute(sa.select(1).select_from(sa.table("jobs")).where(is_tuning)).first()
    return "a running `warptune tune`" if found else None
