"""Whether the service can do its work, for `/healthz` and for the `reason` of what waits.

The database cannot always hold that reason: it may be the thing that has stopped.
"""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass
from typing import TypeVar

from warptune import api
from warptune_service.errors import DatabaseAway
from warptune_service.store import leader
from warptune_service.store.database import Database
from warptune_service.store.leases import lease_s

_FRESH_S = 1.0  # how long a verdict is used again
_SLOW_S = 3.0  # a probe that takes longer has found a stall
_READERS_WAIT_S = 0.2

_Work = TypeVar("_Work", bound=api.Task | api.JobSummary)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """What is wrong with each part, if anything, in words that name no host."""

    database: str | None = None
    coordinator: str | None = None
    broker: str | None = None


class Health:
    """Probes on demand, one probe at a time, on a thread that a hung database may keep."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._verdict = Verdict()
        self._lock = threading.Lock()
        self._probe: threading.Thread | None = None
        self._started_at = self._probed_at = time.monotonic()

    def check(self) -> Verdict:
        """The state now, within `_SLOW_S`. Bad news about the database is never used again."""
        return self._latest(0.0 if self._verdict.database else _FRESH_S, _SLOW_S)

    def explained(self, work: _Work) -> _Work:
        """A task or job, whose `reason` also tells of what stops all work."""
        if work.finished:
            return work
        verdict = self._latest(_FRESH_S, _READERS_WAIT_S)
        if (reason := verdict.database or verdict.coordinator) is None:
            return work
        changes: dict[str, object] = {"reason": reason}
        if isinstance(work, api.Job):
            changes["tasks"] = [self.explained(each) for each in work.tasks]
        return work.model_copy(update=changes)  # type: ignore[return-value]

    def explained_page(self, page: api.Page[_Work]) -> api.Page[_Work]:
        return page.model_copy(update={"items": [self.explained(each) for each in page.items]})

    def _latest(self, fresh_s: float, wait_s: float) -> Verdict:
        with self._lock:
            is_stale = time.monotonic() - self._probed_at >= fresh_s
            if self._probe is None or (is_stale and not self._probe.is_alive()):
                self._probe = threading.Thread(target=self._run_probe, name="health", daemon=True)
                self._probed_at = time.monotonic()
                self._probe.start()
            probe, probed_at = self._probe, self._probed_at
        probe.join(max(0.0, probed_at + wait_s - time.monotonic()))
        if probe.is_alive() and time.monotonic() - probed_at >= _SLOW_S:
            return Verdict("the database is locked by another process, or is not answering")
        return self._verdict

    def _run_probe(self) -> None:
        try:
            self._verdict = self._examine()
        except DatabaseAway as error:
            if error.summary != self._verdict.database:
                log.warning("%s", error)
            self._verdict = Verdict(error.summary)

    def _examine(self) -> Verdict:
        self._database.try_writing()
        with self._database.reading() as connection:
            lease = leader.current(connection)
        breakage = self._database.breakage
        own_trouble = breakage.summary if breakage else None
        if lease and lease.silent_s <= leader.term_s():
            return Verdict(own_trouble or lease.database_trouble, broker=lease.broker_trouble)
        if time.monotonic() - self._started_at < lease_s():  # ours is still starting
            return Verdict(own_trouble)
        return Verdict(own_trouble, "no service is coordinating; the services' logs may say why")
