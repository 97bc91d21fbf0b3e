"""A machine's runners, each slot on a thread of its own, fed from a queue per device model."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from warptune_workers.building import BuildPool
from warptune_workers.devices import Device
from warptune_workers.evaluator import Evaluator
from warptune_workers.node.protocol import WorkQueue
from warptune_workers.node.runner import Runner

log = logging.getLogger(__name__)

_Delivery = tuple[int, threading.Event]


class WorkerPool:
    def __init__(self, work_queue: WorkQueue, on_free: Callable[[], None] = lambda: None) -> None:
        self._on_free = on_free
        self.runners: list[Runner] = []
        self._work_queue = work_queue
        self._builders = BuildPool()
        self._inboxes: dict[str, SimpleQueue[_Delivery | None]] = {}
        self._slots: list[tuple[threading.Thread, SimpleQueue[_Delivery | None]]] = []

    def add_devices(
        self, devices: Iterable[Device], go_on: Callable[[], bool] = lambda: True
    ) -> None:
        """Register each device, waiting for a service that is away as long as `go_on` allows."""
        for device in devices:
            runner = Runner(self._work_queue, Evaluator(device, self._builders))
            if not runner.start(go_on):
                return
            self.runners.append(runner)
            inbox = self._inboxes.setdefault(device.key, SimpleQueue())
            # Even a device with one slot may be sent two batches: a job with a time limit pairs
            # its first trials, so that their builds overlap.
            for _ in range(max(runner.slots, 2)):
                slot = threading.Thread(
                    target=_work, args=(runner, inbox, self._on_free), daemon=True
                )
                self._slots.append((slot, inbox))
                slot.start()

    def publish(self, device: str, op: str, batch_id: int) -> threading.Event:
        """Give a batch to the first free slot. The event is set when that slot is free again.

        A device's runners are of one installation, so they all serve the same operators.
        """
        done = threading.Event()
        self._inboxes[device].put((batch_id, done))
        return done

    def ping(self) -> None:
        """The queues are in this process, so they can always be reached."""

    def drain(self) -> None:
        for runner in self.runners:
            runner.drain()

    def stop(self) -> None:
        for runner in self.runners:
            runner.stop()
        self._builders.close()
        for _, inbox in self._slots:
            inbox.put(None)
        for slot, _ in self._slots:
            slot.join()


def _work(
    runner: Runner, inbox: SimpleQueue[_Delivery | None], on_free: Callable[[], None]
) -> None:
    while delivery := inbox.get():
        batch_id, done = delivery
        try:
            runner.run(batch_id)
        except Exception:  # the lease runs out, and the batch is published again
            log.exception("batch %d was abandoned", batch_id)
        done.set()
        on_free()
