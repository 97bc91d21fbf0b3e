"""A machine's runners, each lane on a thread of its own, fed from a queue per device model."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from warptune_workers.building import BuildPool
from warptune_workers.devices import Device
from warptune_workers.evaluator import Evaluator
from warptune_workers.node.protocol import Desk
from warptune_workers.node.runner import Runner

log = logging.getLogger(__name__)

_Errand = tuple[int, threading.Event]


class Crew:
    def __init__(self, desk: Desk, on_free: Callable[[], None] = lambda: None) -> None:
        self._on_free = on_free
        self.runners: list[Runner] = []
        self._desk = desk
        self._builders = BuildPool()
        self._inboxes: dict[str, SimpleQueue[_Errand | None]] = {}
        self._lanes: list[tuple[threading.Thread, SimpleQueue[_Errand | None]]] = []

    def enlist(self, devices: Iterable[Device]) -> None:
        for device in devices:
            runner = Runner(self._desk, Evaluator(device, self._builders))
            self.runners.append(runner)
            inbox = self._inboxes.setdefault(device.key, SimpleQueue())
            for _ in range(runner.lanes):
                lane = threading.Thread(
                    target=_work, args=(runner, inbox, self._on_free), daemon=True
                )
                self._lanes.append((lane, inbox))
                lane.start()

    def deliver(self, device_key: str, batch_id: int) -> threading.Event:
        """Give a batch to the first free lane. The event is set when that lane is free again."""
        done = threading.Event()
        self._inboxes[device_key].put((batch_id, done))
        return done

    def drain(self) -> None:
        for runner in self.runners:
            runner.drain()

    def stop(self) -> None:
        for runner in self.runners:
            runner.stop()
        self._builders.close()
        for _, inbox in self._lanes:
            inbox.put(None)
        for lane, _ in self._lanes:
            lane.join()


def _work(runner: Runner, inbox: SimpleQueue[_Errand | None], on_free: Callable[[], None]) -> None:
    while errand := inbox.get():
        batch_id, done = errand
        try:
            runner.run(batch_id)
        except Exception:  # the lease runs out, and the batch is published again
            log.exception("batch %d was abandoned", batch_id)
        done.set()
        on_free()
