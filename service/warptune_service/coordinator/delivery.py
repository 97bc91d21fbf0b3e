"""Publishes every batch, and again if its worker or its message is lost."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import sqlalchemy as sa

from warptune_service.store import fleet, work_queue
from warptune_service.store.database import Database, Row, now
from warptune_service.store.tables import batches, jobs, tasks, workers
from warptune_workers.node.protocol import Unreachable

Publish = Callable[[str, int], object]
"""Takes a device's key and a batch's id to one of that device's workers. Raises `Unreachable`."""

_MOST_PUBLICATIONS = 30

log = logging.getLogger(__name__)


class Delivery:
    def __init__(self, database: Database, publish: Publish, owner: str | None) -> None:
        self._database, self._publish, self._owner = database, publish, owner
        self._since = time.monotonic()
        self.trouble: str | None = None

    def open_batches(self) -> Sequence[Row]:
        facts = (
            batches.c[name]
            for name in (
                "id",
                "device",
                "state",
                "attempt",
                "publications",
                "published_at",
                "heartbeat_at",
            )
        )
        query = (
            sa.select(*facts, workers.c.state.label("worker_state"), now().label("now"))
            .select_from(
                batches.join(tasks)
                .join(jobs)
                .outerjoin(workers, workers.c.id == batches.c.worker_id)
            )
            .where(
                batches.c.state.in_(("waiting", "running")),
                jobs.c.owner.is_not_distinct_from(self._owner),
            )
        )
        with self._database.reading() as connection:
            return connection.execute(query.order_by(batches.c.id)).all()

    def recover(self, still_open: Sequence[Row]) -> None:
        lease_s = fleet.lease_s()
        # Workers could not be heard while there was no service or database, so give them time.
        listening = time.monotonic() - self._since > lease_s
        for batch in still_open:
            if batch.state == "running" and batch.worker_state == "gone":
                self._take_back(batch, None)
            elif (
                batch.state == "running" and listening and batch.now - batch.heartbeat_at > lease_s
            ):
                self._take_back(batch, "its worker fell silent")

    def send(self, still_open: Sequence[Row], slots: Mapping[str, int]) -> None:
        """A waiting batch counts as lost only while a slot that could have taken it is idle."""
        running = Counter(batch.device for batch in still_open if batch.state == "running")
        patience_s = fleet.lease_s() / 2
        sent: list[Row] = []
        for batch in still_open:
            if batch.state != "waiting" or not slots.get(batch.device):
                continue
            running[batch.device] += 1
            idle = running[batch.device] <= slots[batch.device]
            if batch.published_at and not (idle and batch.now - batch.published_at > patience_s):
                continue
            if batch.publications >= _MOST_PUBLICATIONS:
                self._take_back(batch, "no worker received it from the broker")
            elif self._try_to_publish(batch):
                sent.append(batch)
            else:
                break
        if sent:
            self._mark_published(sent)

    def _try_to_publish(self, batch: Row) -> bool:
        try:
            self._publish(batch.device, batch.id)
        except Unreachable as error:
            if self.trouble is None:
                log.warning("%s", error)
            self.trouble = str(error)
            return False
        self.trouble = None
        return True

    def _mark_published(self, sent: Sequence[Row]) -> None:
        """Those that have been claimed meanwhile need no mark."""
        attempts = sa.tuple_(batches.c.id, batches.c.attempt)
        unclaimed = batches.update().where(attempts.in_([(b.id, b.attempt) for b in sent]))
        with self._database.writing() as connection:
            connection.execute(
                unclaimed.values(published_at=now(), publications=batches.c.publications + 1)
            )

    def _take_back(self, seen: Row, blame: str | None) -> None:
        unchanged = sa.select(batches).where(
            batches.c.id == seen.id,
            batches.c.state == seen.state,
            batches.c.attempt == seen.attempt,
            batches.c.heartbeat_at.is_not_distinct_from(seen.heartbeat_at),
        )
        with self._database.writing() as connection:
            if batch := connection.execute(unchanged.with_for_update(key_share=True)).first():
                log.info("batch %d is taken back: %s", batch.id, blame or "its worker has left")
                work_queue.take_back(connection, batch, blame)
