"""The child process that holds a device, as its parent sees it. Every wait on it has an end."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from warptune.errors import DeviceError
from warptune.workloads import Workload
from warptune_workers import measuring
from warptune_workers.capacity import TooLargeError
from warptune_workers.child import Child, ChildError, ChildHung
from warptune_workers.devices import Device
from warptune_workers.disturbance import Patience
from warptune_workers.limits import Limits
from warptune_workers.measuring import Checked, Failure, Setup, Subject, Timed, TimingRequest
from warptune_workers.outcome import shorten

_OPEN_S = 60.0
_OPEN_EMULATOR_S = 600.0  # its core may have to be compiled first
_CALL_S = 600.0  # of silence, which includes waiting for another process's use of the device
_SLOWEST_REFERENCE = 1e8  # operations or bytes a second
_TRIAL_PATIENCE_S = 0.5  # the rest is kept for the finalists, whose times are recorded

_Reply = TypeVar("_Reply")

log = logging.getLogger(__name__)


class DeviceBroken(DeviceError):
    """The device cannot be opened, or fails a kernel that is known to be right."""


class DeviceProcess:
    """Threads use it one at a time. It is replaced after whatever may have damaged it."""

    def __init__(self, device: Device, hang_s: float | None) -> None:
        self._setup = Setup(device=device, hang_s=hang_s)
        self._child = Child(_environment())
        self._lock = threading.Lock()
        self._patience = Patience()

    def interrupt(self) -> None:
        self._child.interrupt()

    def close(self) -> None:
        with self._lock:
            self._child.close()

    def check(self, subject: Subject, bundle: bytes) -> Checked | Failure:
        """The reply's seconds include making the reference, where this was the first to need it."""
        with self._lock:
            prepared_s = self._prepare(subject, timed=False)
            reply = self._run(subject, measuring.check, subject, bundle)
        return reply.model_copy(update={"seconds": reply.seconds + prepared_s})

    def measure(
        self,
        subject: Subject,
        bundles: list[bytes],
        *,
        final: bool,
        best_us: float | None = None,
        allowed_s: float | None = None,
    ) -> Timed | Failure:
        """With `allowed_s`, up to half of it may go on waiting for quiet."""
        with self._lock:
            self._prepare(subject, timed=True)
            patience_s = self._patience.available_s()
            if not final:
                patience_s = min(patience_s, _TRIAL_PATIENCE_S)
            if allowed_s is not None:
                patience_s = min(patience_s, allowed_s / 2)
                allowed_s -= patience_s
            request = TimingRequest(
                subject=subject,
                bundles=bundles,
                final=final,
                patience_s=patience_s,
                best_us=best_us,
                allowed_s=allowed_s,
            )
            reply = self._run(subject, measuring.time_bundles, request)
            if isinstance(reply, Timed):
                self._patience.spend(reply.timing.waited_s)
            return reply

    def limits(self, subject: Subject) -> Limits | None:
        """None where they cannot be measured. That is no reason to lose a record."""
        with self._lock:
            self._open()
            reply = self._run(subject, measuring.measure_limits, subject)
        if isinstance(reply, Failure):
            log.warning("the device's limits could not be measured: %s", reply.message)
            return None
        return reply

    def _open(self) -> None:
        self._child.renew_if_worn()
        if self._child.running:
            return
        device = self._setup.device
        try:
            limit_s = _OPEN_EMULATOR_S if device.emulated else _OPEN_S
            self._child.call(measuring.open_device, self._setup, limit_s=limit_s)
        except ChildError as error:
            self._child.close()
            raise DeviceBroken(f"{device.key} could not be set up: {error}") from error

    def _prepare(self, subject: Subject, *, timed: bool) -> float:
        """Gives the seconds that it took. What fails here is not the candidate, so it is raised."""
        self._open()
        start = time.perf_counter()
        try:
            limit_s = _limit_s(subject.workload)
            shortage = self._child.call(measuring.prepare, subject, timed, limit_s=limit_s)
        except ChildError as error:
            self._child.close()
            key, name = self._setup.device.key, subject.workload.describe()
            raise DeviceError(f"{key} could not be set up for {name}: {error}") from error
        if shortage:
            raise TooLargeError("workload", shortage)
        return time.perf_counter() - start

    def _run(
        self, subject: Subject, function: Callable[..., _Reply], *arguments: object
    ) -> _Reply | Failure:
        reply: _Reply | Failure
        try:
            reply = self._child.call(function, *arguments, limit_s=_limit_s(subject.workload))
        except ChildHung as error:
            reply = Failure(status="timeout", message=str(error))
        except ChildError as error:
            reply = Failure(status="fault", message=shorten(str(error)))
        if isinstance(reply, Failure) and reply.damaged:
            self._child.close()
        return reply


def _limit_s(workload: Workload) -> float:
    return _CALL_S + (workload.flops + workload.bytes_moved) / _SLOWEST_REFERENCE


def _environment() -> dict[str, str]:
    # After a reference, BLAS's threads would spin for 30 ms on the cores that the kernel needs.
    environment = {"OPENBLAS_THREAD_TIMEOUT": "4", "GOMP_SPINCOUNT": "300000"}
    # OpenMP's default spin is what users get. A longer one would steal a core from the builds.
    if os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive":
        del environment["GOMP_SPINCOUNT"]
    return environment
