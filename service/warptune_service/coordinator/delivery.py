"""Publishes every batch, and again if its worker or its message is lost."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from warptune_service.coordinator.capacity import Capacity
from warptune_service.store import dispatch, fleet
from warptune_service.store.database import Database
from warptune_service.store.dispatch import OpenBatch
from warptune_service.store.fleet import LiveWorker
from warptune_service.store.leases import lease_s
from warptune_service.store.states import BatchState
from warptune_workers.node.protocol import Unreachable

_PING_S = 2.0
_WATCHED_SHARE = 0.4  # of a lease, which is two heartbeats
# After this many publications, repeats slow down, so that a queue that nobody reads stays small.
_PROMPT_PUBLICATIONS, _SLOWDOWN = 30, 12

log = logging.getLogger(__name__)


class Channel(Protocol):
    """Takes batches' ids to workers. Both calls raise `Unreachable`."""

    def publish(self, device: str, op: str, batch_id: int) -> object: ...

    def ping(self) -> None: ...


class Delivery:
    def __init__(self, database: Database, channel: Channel, owner: str | None) -> None:
        self._database, self._channel, self._owner = database, channel, owner
        self._late_since: dict[int, float] = {}  # when each batch's heartbeat was first missed
        self._tried_at = 0.0
        self._broker_error: str | None = None
        self._undelivered_jobs: set[int] = set()

    @property
    def trouble(self) -> str | None:
        """What is wrong with delivery, in words that name no host."""
        if self._broker_error:
            return "the broker cannot be reached"
        return fleet.NOT_RECEIVING if self._undelivered_jobs else None

    def obstacle(self, job_id: int) -> str | None:
        """Why this job's batches are not getting to workers."""
        undelivered = fleet.NOT_RECEIVING if job_id in self._undelivered_jobs else None
        return self._broker_error or undelivered

    def open_batches(self) -> Sequence[OpenBatch]:
        with self._database.reading() as connection:
            return dispatch.open_batches(connection, self._owner)

    def recover(self, still_open: Sequence[OpenBatch]) -> None:
        """Take batches back from workers that have left or fallen silent."""
        limit_s, clock = lease_s(), time.monotonic()
        running = [batch for batch in still_open if batch.state is BatchState.RUNNING]
        self._late_since = {
            batch.id: self._late_since.get(batch.id, clock)
            for batch in running
            if batch.silent_s > limit_s / 2
        }
        for batch in running:
            # No heartbeat gets through while the service or the database is away, so part of the
            # silence must have passed while we were watching.
            watched = clock - self._late_since.get(batch.id, clock) > _WATCHED_SHARE * limit_s
            if batch.worker_state == "gone":
                self._take_back(batch, None)
            elif watched and batch.silent_s > limit_s:
                self._take_back(batch, "its worker fell silent")

    def send(self, still_open: Sequence[OpenBatch], capacity: Capacity) -> None:
        """Publish new batches, and again those that an idle worker should have claimed by now."""
        waiting = list(_waiting(still_open, capacity))
        sent = []
        for batch, idle_worker in waiting:
            if batch.published_s is None or (idle_worker and _is_overdue(batch)):
                if not self._try(partial(self._channel.publish, batch.device, batch.op, batch.id)):
                    break
                sent.append(batch)
        if sent:
            with self._database.writing() as connection:
                dispatch.mark_published(connection, sent)
        if time.monotonic() - self._tried_at > _PING_S:
            self._try(self._channel.ping)
        undelivered = {
            batch.job_id
            for batch, idle_worker in waiting
            if batch.undelivered and idle_worker and idle_worker.responsive
        }
        undelivered -= {batch.job_id for batch in still_open if batch.state is BatchState.RUNNING}
        if undelivered and not self._undelivered_jobs:
            log.warning("%s", fleet.NOT_RECEIVING)
        self._undelivered_jobs = undelivered

    def _try(self, call: Callable[[], object]) -> bool:
        try:
            call()
            self._broker_error = None
        except Unreachable as error:
            if self._broker_error is None:
                log.warning("%s", error)
            self._broker_error = str(error)
        self._tried_at = time.monotonic()
        return self._broker_error is None

    def _take_back(self, batch: OpenBatch, failure: str | None) -> None:
        with self._database.writing() as connection:
            if dispatch.take_back_if_unchanged(connection, batch, failure):
                log.info("batch %d is taken back: %s", batch.id, failure or "its worker has left")


def _waiting(
    still_open: Sequence[OpenBatch], capacity: Capacity
) -> Iterator[tuple[OpenBatch, LiveWorker | None]]:
    """The waiting batches that some worker serves, each with an idle worker if one is left."""
    taken = Counter(batch.worker_id for batch in still_open if batch.state is BatchState.RUNNING)
    for batch in still_open:
        if batch.state is BatchState.WAITING and capacity.serves(batch.device, batch.op):
            idle = (
                worker
                for worker in capacity.workers
                if taken[worker.id] < worker.slots
                and worker.device == batch.device
                and batch.op in worker.operators
            )
            if worker := next(idle, None):
                taken[worker.id] += 1
            yield batch, worker


def _is_overdue(batch: OpenBatch) -> bool:
    wait_s = lease_s() / 2
    if batch.publications >= _PROMPT_PUBLICATIONS:
        wait_s *= _SLOWDOWN
    return (batch.published_s or 0.0) > wait_s
