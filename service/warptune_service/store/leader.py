"""The one lock that decides which service coordinates. It goes when its holder does."""

from __future__ import annotations

import fcntl
from pathlib import Path
from typing import IO

import sqlalchemy as sa

from warptune_service.store.database import Database

_KEY = 0x77745F6C


class Leadership:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: IO[str] | sa.Connection | None = None

    def hold(self) -> bool:
        """Take the lock, or make sure of still having it."""
        try:
            return self._hold_file() if self._database.is_sqlite else self._hold_advisory()
        except sa.exc.DBAPIError:
            self.release()
            return False

    def release(self) -> None:
        held, self._held = self._held, None
        if isinstance(held, sa.Connection):
            held.invalidate()  # back in the pool, it would keep the lock
        if held is not None:
            held.close()

    def _hold_file(self) -> bool:
        if self._held is None:
            self._held = Path(f"{self._database.url.database}.coordinator").open("w")  # noqa: SIM115
            try:
                fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.release()
        return self._held is not None

    def _hold_advisory(self) -> bool:
        if isinstance(self._held, sa.Connection):
            return self._held.scalar(sa.select(sa.true())) is True
        connection = self._database.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        self._held = connection
        # So that the server soon notices a holder whose machine has vanished.
        connection.exec_driver_sql("SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2")
        if not connection.scalar(sa.select(sa.func.pg_try_advisory_lock(_KEY))):
            self.release()
        return self._held is not None
