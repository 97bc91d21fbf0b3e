"""One registered device: its leases, its heartbeat, and whether it can take work."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from warptune import __version__
from warptune.errors import InputError, WarptuneError
from warptune_compiler.templates.registry import served_operators
from warptune_workers.child import cancelled_by
from warptune_workers.evaluator import Evaluator
from warptune_workers.node.batches import DeviceBroken, require_health, run_batch
from warptune_workers.node.protocol import (
    Batch,
    BatchResult,
    Claim,
    Heartbeat,
    Lease,
    Refused,
    Registration,
    Unreachable,
    WorkerState,
    WorkQueue,
)
from warptune_workers.outcome import shorten

_RETRY_S = 0.5
_HEARTBEATS_BETWEEN_PROBES = 10

_Sent = TypeVar("_Sent")
_Answer = TypeVar("_Answer")

log = logging.getLogger(__name__)


class _Stopped(WarptuneError):
    """The runner was stopped while it waited for the service."""


class Runner:
    def __init__(self, work_queue: WorkQueue, evaluator: Evaluator) -> None:
        self.device = evaluator.device
        # On a GPU, one batch builds while the other is measured.
        self.slots = 2 if self.device.kind == "cuda" and not self.device.emulated else 1
        self.operators = served_operators(self.device.target)
        self.state: WorkerState = "on"
        self._why_set_aside = ""
        self.refusal: Refused | None = None
        self._work_queue = work_queue
        self._evaluator = evaluator
        self._leases: dict[Lease, threading.Event] = {}  # each is set if its lease is revoked
        self._busy_s, self._counted_at = 0.0, time.monotonic()
        self._counting = threading.Lock()
        self._stopped = threading.Event()
        self._heartbeats = threading.Thread(
            target=self._send_heartbeats, name="heartbeat", daemon=True
        )

    def start(self, go_on: Callable[[], bool]) -> bool:
        """Register, and begin heartbeats. False if `go_on` gave up on a service that is away."""
        registration = Registration(
            name=f"{socket.gethostname()}:{os.getpid()}:{self.device.index}",
            version=__version__,
            device=self.device.to_json(),
            slots=self.slots,
            operators=self.operators,
        )
        try:
            self._registered = self._retrying(self._work_queue.register, registration, go_on)
        except _Stopped:
            return False
        self._heartbeats.start()
        return True

    def run(self, batch_id: int) -> None:
        """Claim a batch and run it. While the device is set aside, this does not return."""
        with suppress(_Stopped, Refused):
            claim = Claim(worker_id=self._registered.worker_id, batch_id=batch_id)
            if self.state == "on" and (batch := self._retrying(self._work_queue.claim, claim)):
                with self._holding(batch.lease):
                    self._retrying(self._work_queue.close, self._attempt(batch))
        self._await_recovery()

    def drain(self) -> None:
        """Finish the batches in hand, and take no more."""
        self.state = "draining"

    def stop(self) -> None:
        """Abort what is running, and sign off. Its unreported schedules go to another worker."""
        self.state = "gone"
        self._stopped.set()
        self._evaluator.close()
        self._heartbeats.join()
        self._send_heartbeat()

    def _attempt(self, batch: Batch) -> BatchResult:
        try:
            with cancelled_by(self._leases[batch.lease]):
                deliver = partial(self._retrying, self._work_queue.report)
                return run_batch(batch, self._evaluator, deliver)
        except InputError as error:
            return BatchResult(lease=batch.lease, verdict="failed", message=shorten(str(error)))
        except DeviceBroken as error:
            return self._set_aside(batch.lease, error)
        except (_Stopped, Refused):
            raise
        except Exception as error:
            return self._explain(batch.lease, error)

    def _explain(self, lease: Lease, error: Exception) -> BatchResult:
        """Put an error down to a shutdown or a cancel, else the device, else the batch."""
        if self._stopped.is_set() or self._leases[lease].is_set():
            return BatchResult(lease=lease, verdict="released")
        log.error("batch %d: %s", lease.batch_id, error, exc_info=log.isEnabledFor(logging.INFO))
        if not self._healthy():
            return self._set_aside(lease, error)
        return BatchResult(lease=lease, verdict="crashed", message=shorten(str(error)))

    def _set_aside(self, lease: Lease, cause: Exception) -> BatchResult:
        if self.state == "on":
            log.error("set aside: %s", cause)
            self._why_set_aside, self.state = shorten(str(cause)), "set_aside"
            self._send_heartbeat()
        return BatchResult(lease=lease, verdict="released")

    def _await_recovery(self) -> None:
        pause_s = _HEARTBEATS_BETWEEN_PROBES * self._registered.heartbeat_s
        while self.state == "set_aside":
            probe_at = time.monotonic() + pause_s
            while self.state == "set_aside" and time.monotonic() < probe_at:
                self._stopped.wait(_RETRY_S)
            if self.state == "set_aside" and self._healthy() and self.state == "set_aside":
                log.warning("%s works again", self.device.key)
                self.state = "on"

    def _healthy(self) -> bool:
        try:
            require_health(self._evaluator)
        except WarptuneError:
            return False
        return True

    def _retrying(
        self,
        call: Callable[[_Sent], _Answer],
        message: _Sent,
        go_on: Callable[[], bool] = lambda: True,
    ) -> _Answer:
        """Repeat a call until the service answers, so that its restart loses no result."""
        warned = False
        while True:
            try:
                return call(message)
            except Unreachable as error:
                if not warned:
                    log.warning("%s; trying again", error)
                warned = True
            if self._stopped.wait(_RETRY_S) or not go_on():
                raise _Stopped

    @contextmanager
    def _holding(self, lease: Lease) -> Iterator[None]:
        self._count_busy_time()
        self._leases[lease] = threading.Event()
        try:
            yield
        finally:
            self._count_busy_time()
            del self._leases[lease]

    def _count_busy_time(self) -> float:
        with self._counting:
            now = time.monotonic()
            self._busy_s += now - self._counted_at if self._leases else 0.0
            self._counted_at = now
            return self._busy_s

    def _send_heartbeats(self) -> None:
        while not self._stopped.wait(self._registered.heartbeat_s):
            self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        beat = Heartbeat(
            worker_id=self._registered.worker_id,
            state=self.state,
            leases=list(self._leases.copy()),
            busy_s=self._count_busy_time(),
            reason=self._why_set_aside if self.state == "set_aside" else "",
        )
        try:
            for lease in self._work_queue.heartbeat(beat).revoked:
                if revoked := self._leases.get(lease):
                    revoked.set()
            if self.state != "set_aside" and (path := os.environ.get("WARPTUNE_HEALTH_FILE")):
                with suppress(OSError):  # the health check will say so
                    Path(path).touch()
        except Refused as refusal:
            self.refusal = refusal
        except Unreachable as error:
            log.debug("a heartbeat was lost: %s", error)
