"""Keeps a coordinator going: with this machine's devices as its workers, or with a broker."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from warptune.errors import WarptuneError
from warptune_service.coordinator.delivery import Channel
from warptune_service.coordinator.loop import Coordinator
from warptune_service.coordinator.term import Term
from warptune_service.errors import DatabaseAway
from warptune_service.logs import log_to_stderr
from warptune_service.store import fleet
from warptune_service.store.database import Database
from warptune_service.store.work_queue import SqlWorkQueue
from warptune_service.tuning_service import own_devices
from warptune_workers.devices import Device
from warptune_workers.node.broker import Publisher
from warptune_workers.node.pool import WorkerPool

_BUSY_PAUSE_S, _IDLE_PAUSE_S, _RETRY_S = 0.03, 0.2, 1.0
_LONGEST_BUSY_PAUSE_S = 0.15
_LOCAL_PAUSE_S = 0.25  # a slot that comes free cuts it short

log = logging.getLogger(__name__)


def coordinate(location: str, broker: str | None, service: str) -> None:
    """The service's coordinating process. It runs until it is killed."""
    log_to_stderr()
    database = Database(location)
    while True:
        with Term(database, service) as term, suppress(DatabaseAway):
            log.info("coordinating")
            if broker is None:
                with term.database.writing() as connection:
                    fleet.sign_off_workers(connection)  # they went with the last coordinator
                run_locally(term.database, own_devices(), None, term.goes_on)
            else:
                _run_with_broker(term, broker)


def run_locally(
    database: Database, devices: Sequence[Device], owner: str | None, go_on: Callable[[], bool]
) -> None:
    """A service outwaits a broken database. An `owner` is a command, which must end instead."""
    freed = threading.Event()
    pool = WorkerPool(SqlWorkQueue(database, owner), freed.set)
    stepper = _Stepper(database, pool, owner, local=True)

    def wanted() -> bool:
        return go_on() and not (owner and database.breakage)

    try:
        pool.add_devices(devices, wanted)
        while wanted():
            stepper.step()
            freed.wait(_LOCAL_PAUSE_S)
            freed.clear()
        if owner and (breakage := database.breakage):
            raise WarptuneError(str(breakage))
    finally:
        pool.stop()


def _run_with_broker(term: Term, broker: str) -> None:
    with closing(Publisher(broker)) as publisher:
        stepper = _Stepper(term.database, publisher, None, local=False)
        while term.goes_on():
            start = time.monotonic()
            if coordinator := stepper.step():
                term.broker_trouble = coordinator.delivery.trouble
                # Under load, a longer pause lets one proposal fill more batches, at the same cost.
                spent_s = time.monotonic() - start
                pause_s = min(max(_BUSY_PAUSE_S, 2 * spent_s), _LONGEST_BUSY_PAUSE_S)
                time.sleep(pause_s if coordinator.busy else _IDLE_PAUSE_S)


class _Stepper:
    """Steps a coordinator. After a database error it starts a new one, from what was committed."""

    def __init__(
        self, database: Database, channel: Channel, owner: str | None, local: bool
    ) -> None:
        self._new = partial(Coordinator, database, channel, owner, local)
        self._coordinator: Coordinator | None = None
        self._logged = ""

    def step(self) -> Coordinator | None:
        """The coordinator, if its step succeeded."""
        self._coordinator = self._coordinator or self._new()
        try:
            self._coordinator.step()
            self._logged = ""
        except DatabaseAway as error:
            if str(error) != self._logged:
                log.warning("%s", error)
            self._coordinator, self._logged = None, str(error)
            time.sleep(_RETRY_S)
        return self._coordinator
