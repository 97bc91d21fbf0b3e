"""Turns the database drivers' errors into ours, which name the cause."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from warptune_service.errors import DatabaseAway, DatabaseBroken, DatabaseDamaged

# SQLite's primary result codes, and PostgreSQL's SQLSTATEs.
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, "XX001", "XX002")
_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, "53100", "58030")
_READ_ONLY = (sqlite3.SQLITE_READONLY, "25006")
_LOCKED = (sqlite3.SQLITE_BUSY, "55P03")

_REMEMBERED_S = 3.0  # longer than any writer waits before it tries again


class Failures:
    def __init__(self, name: str) -> None:
        self._name = name
        self._breakage: DatabaseBroken | None = None
        self._noted_at = 0.0

    @property
    def breakage(self) -> DatabaseBroken | None:
        """Damage, once seen, stays. Anything else is over once writes have stopped failing."""
        is_recent = time.monotonic() - self._noted_at < _REMEMBERED_S
        return self._breakage if is_recent or isinstance(self._breakage, DatabaseDamaged) else None

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except DatabaseBroken as error:
            self._note(error)
            raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, sqlite3.Error) as error:
            if (ours := self._translate(error)) is None:
                raise
            if isinstance(ours, DatabaseBroken):
                self._note(ours)
            raise ours from error

    def _note(self, error: DatabaseBroken) -> None:
        if not isinstance(self._breakage, DatabaseDamaged):
            self._breakage, self._noted_at = error, time.monotonic()

    def _translate(self, error: Exception) -> DatabaseAway | None:
        """None if the statement is at fault, and not the database."""
        driver_error = getattr(error, "orig", error)
        code = _code(driver_error)
        cause = str(driver_error).strip().partition("\n")[0]
        if code in _DAMAGED:
            return DatabaseDamaged(self._name, cause)
        if cause.startswith("Could not decode to UTF-8"):  # sqlite3 gives this one no code
            return DatabaseDamaged(self._name, "a stored text is not UTF-8")
        if code in _FULL:
            return DatabaseBroken("cannot grow, or its disk is failing", self._name, cause)
        if code in _READ_ONLY:
            return DatabaseBroken("is read-only", self._name, cause)
        if code in _LOCKED:
            return DatabaseAway("is locked by another process", self._name, cause)
        lost = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError, sqlite3.Error)
        if isinstance(error, lost) or getattr(error, "connection_invalidated", False):
            return DatabaseAway("is not available", self._name, cause)
        return None


def _code(driver_error: object) -> int | str | None:
    if (extended := getattr(driver_error, "sqlite_errorcode", None)) is not None:
        return int(extended) & 0xFF
    return getattr(driver_error, "sqlstate", None)
