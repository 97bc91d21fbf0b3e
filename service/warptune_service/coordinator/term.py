"""A service's term as the one that coordinates."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress
from typing import Self

from warptune_service.errors import DatabaseAway
from warptune_service.store import leader
from warptune_service.store.database import Database

_RENEWALS_PER_TERM = 5

log = logging.getLogger(__name__)


class Term:
    """Entering its `with` block waits for the lease, which a thread then renews."""

    def __init__(self, database: Database, service: str) -> None:
        self._unfenced = database
        self._leadership = leader.Leadership(database, service)
        self._interval_s = leader.term_s() / _RENEWALS_PER_TERM
        self._ended, self._is_late = threading.Event(), False
        self.database = self._leadership.fenced_database()
        self.broker_trouble: str | None = None

    def __enter__(self) -> Self:
        while not self._acquire():
            time.sleep(self._interval_s)
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def goes_on(self) -> bool:
        return not self._ended.is_set()

    def _acquire(self) -> bool:
        """A lease must be late at two polls running: an outage makes it late once, for everyone."""
        was_late, self._is_late = self._is_late, False
        with suppress(DatabaseAway):
            self._unfenced.end_stalled_writers()
            with self._unfenced.reading() as connection:
                lease = leader.current(connection)
            self._is_late = lease is not None and lease.silent_s > leader.term_s() / 2
            return (lease is None or (was_late and self._is_late)) and self._leadership.acquire()
        return False

    def _keep_renewing(self) -> None:
        try:
            while not self._ended.wait(self._interval_s) and self._renew():
                pass
        finally:
            self._ended.set()

    def _renew(self) -> bool:
        """While the database is away the term goes on, since nobody else can start one."""
        breakage = self._unfenced.breakage
        database_trouble = breakage.summary if breakage else None
        with suppress(DatabaseAway):
            self._unfenced.end_stalled_writers()
            if not self._leadership.renew(database_trouble, self.broker_trouble):
                log.warning("another service has taken over coordinating")
                return False
        return True
