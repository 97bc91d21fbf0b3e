"""Keeps a coordinator going: with this machine's devices as its workers, or with a broker."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from warptune_service.coordinator.delivery import Publish
from warptune_service.coordinator.loop import Coordinator
from warptune_service.errors import DatabaseAway
from warptune_service.logs import log_to_stderr
from warptune_service.store.database import Database
from warptune_service.store.leader import Leadership
from warptune_service.store.tables import workers
from warptune_service.store.work_queue import SqlWorkQueue
from warptune_service.tuning_service import own_devices
from warptune_workers.devices import Device
from warptune_workers.node.pool import WorkerPool

_BUSY_PAUSE_S, _IDLE_PAUSE_S, _RETRY_S = 0.03, 0.2, 1.0
_LONGEST_REST_S = 0.15
_LOCAL_PAUSE_S = 0.25  # a slot that comes free cuts it short

log = logging.getLogger(__name__)


def coordinate(location: str, broker: str | None) -> None:
    """The service's coordinating process. It runs until it is killed."""
    log_to_stderr()
    database = Database(location)
    leadership = Leadership(database)
    while True:
        while not leadership.hold():
            time.sleep(_RETRY_S)
        log.info("coordinating")
        with suppress(DatabaseAway):
            if broker is None:
                with database.writing() as connection:  # the last coordinator's went with it
                    connection.execute(
                        workers.update().where(workers.c.owner.is_(None)).values(state="gone")
                    )
                run_locally(database, own_devices(), None, leadership.hold)
            else:
                from warptune_workers.node.broker import Publisher

                with closing(Publisher(broker)) as publisher:
                    _run(database, publisher.publish, None, leadership.hold, None)
        time.sleep(_RETRY_S)


def run_locally(
    database: Database, devices: Sequence[Device], owner: str | None, go_on: Callable[[], bool]
) -> None:
    freed = threading.Event()
    with _pool(database, owner, freed.set) as pool:
        pool.add_devices(devices)
        _run(database, pool.deliver, owner, go_on, freed)


@contextmanager
def _pool(
    database: Database, owner: str | None, on_free: Callable[[], None]
) -> Iterator[WorkerPool]:
    pool = WorkerPool(SqlWorkQueue(database, owner), on_free)
    try:
        yield pool
    finally:
        pool.stop()


def _run(
    database: Database,
    publish: Publish,
    owner: str | None,
    go_on: Callable[[], bool],
    freed: threading.Event | None,
) -> None:
    coordinator = None
    while go_on():
        coordinator = coordinator or Coordinator(database, publish, owner, local=freed is not None)
        start = time.monotonic()
        try:
            coordinator.turn()
        except DatabaseAway as error:
            log.warning("%s", error)
            coordinator = None  # what it holds may not be what was committed
            time.sleep(_RETRY_S)
            continue
        if freed is None:
            # Under load, a longer rest lets one proposal fill more batches, at the same cost.
            rest_s = min(max(_BUSY_PAUSE_S, 2 * (time.monotonic() - start)), _LONGEST_REST_S)
            time.sleep(rest_s if coordinator.busy else _IDLE_PAUSE_S)
        else:
            freed.wait(_LOCAL_PAUSE_S)
            freed.clear()
