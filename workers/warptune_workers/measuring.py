"""What runs in a device's child process. Only here is a candidate's code ever loaded."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import warptune
from warptune.api import TimedFrom
from warptune.errors import DeviceError
from warptune.internal.bundle import Bundle
from warptune.internal.integers import byte_size
from warptune.workloads import Workload
from warptune_compiler.buckets import Bucket, buckets
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import is_exact
from warptune_workers.backends.opening import open_backend
from warptune_workers.capacity import TooLargeError, footprint, require_memory
from warptune_workers.correctness import CorrectnessCheck, WrongResult
from warptune_workers.devices import Device
from warptune_workers.disturbance import Timing, time_quietly
from warptune_workers.host_memory import free_host_bytes, host_memory_bytes
from warptune_workers.limits import Limits
from warptune_workers.messages import Message
from warptune_workers.outcome import Status, joint_timed_from

_MOST_CHECKS = 48
_KEPT_SHARE = 0.25  # of the memory, for the references of tasks that may come back


class Setup(Message):
    device: Device
    hang_s: float | None


class Subject(Message):
    """One bucket of a workload, with the seed of its inputs. With no seed, any inputs will do."""

    workload: Workload
    index: int
    seed: int | None

    @cached_property
    def bucket(self) -> Bucket:
        return buckets(self.workload)[self.index]


class TimingRequest(Message):
    subject: Subject
    bundles: list[bytes]
    final: bool  # at length, as for finalists
    patience_s: float
    best_us: float | None = None
    allowed_s: float | None = None


class Failure(Message):
    status: Status
    message: str
    error: float | None = None
    seconds: float = 0.0
    damaged: bool = True  # whether this process may have been, so that it must be replaced


class Checked(Message):
    error: float
    exact: bool  # whether small integers had to give the exact result
    seconds: float


class Timed(Message):
    timing: Timing
    timed_from: TimedFrom | None
    seconds: float


class _Prepared(NamedTuple):
    correctness: CorrectnessCheck
    seed: int
    held_bytes: int


class _DeviceSession:
    """A device, and the correctness checks of the tasks that have lately used it."""

    def __init__(self, setup: Setup) -> None:
        self.device, self._hang_s = setup.device, setup.hang_s
        self.backend = open_backend(setup.device)
        self._checks: OrderedDict[str, _Prepared] = OrderedDict()  # by workload, oldest first

    def correctness(self, subject: Subject) -> CorrectnessCheck:
        """Raises `TooLargeError`. A bucket's inputs of a new seed replace those of the last."""
        key = subject.bucket.workload.key
        if key in self._checks and subject.seed not in (None, self._checks[key].seed):
            del self._checks[key]
        if key not in self._checks:
            self._checks[key] = self._prepare(subject.bucket, subject.seed or 0)
        self._checks.move_to_end(key)
        return self._checks[key].correctness

    def _prepare(self, bucket: Bucket, seed: int) -> _Prepared:
        size = footprint(bucket, self.device)
        running = size.running if self.device.uses_host_memory else 0
        on_host = size.held + max(size.preparing, running)
        self._make_room(size.held, on_host)
        require_memory(on_host, free_host_bytes(), "the worker's host has only")
        with self.backend.checking():
            made = CorrectnessCheck(self.backend, bucket, seed, self._hang_s)
        return _Prepared(made, seed, size.held)

    def _make_room(self, held: int, on_host: int) -> None:
        room = _KEPT_SHARE * min(self.device.memory_bytes, host_memory_bytes()) - held
        while self._checks and (
            len(self._checks) >= _MOST_CHECKS
            or sum(each.held_bytes for each in self._checks.values()) > room
            or free_host_bytes() < on_host
        ):
            self._checks.popitem(last=False)


_session: _DeviceSession


def open_device(setup: Setup) -> None:
    """The first call in a new process."""
    global _session
    with suppress(OSError):  # if memory runs out after all, Linux should end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    _session = _DeviceSession(setup)


def prepare(subject: Subject, timed: bool) -> str | None:
    """Make the reference and the known kernels, so that no candidate fails for them.

    If there is too little memory for the workload, this gives the reason instead.
    """
    try:
        _session.correctness(subject)
    except TooLargeError as error:
        return error.cause
    if timed:
        with _session.backend.checking():
            _session.backend.sensor()
    return None


def check(subject: Subject, bundle: bytes) -> Checked | Failure:
    correctness, exact = _session.correctness(subject), _is_exact(subject, bundle)
    with _session.backend.checking():
        start = time.perf_counter()
        try:
            kernel = warptune.load(bundle)
            if cause := _why_no_room(correctness.workspace_bytes(kernel)):
                return Failure(status="invalid", message=cause, damaged=False)
            error = correctness.check(kernel, exact)
        except WrongResult as wrong:
            return Failure(
                status="wrong_result",
                message=str(wrong),
                error=wrong.error,
                seconds=time.perf_counter() - start,
                damaged=not wrong.harmless,
            )
        except DeviceError as fault:
            return Failure(status="fault", message=str(fault), seconds=time.perf_counter() - start)
    exact = exact and subject.workload.is_exact_on_integers
    return Checked(error=error, exact=exact, seconds=time.perf_counter() - start)


def time_bundles(request: TimingRequest) -> Timed:
    backend, correctness = _session.backend, _session.correctness(request.subject)
    method = backend.methods.final if request.final else backend.methods.trial
    with backend.timing():
        start = time.perf_counter()
        timing = time_quietly(
            backend.sensor(),
            [correctness.samplers(warptune.load(bundle)) for bundle in request.bundles],
            method,
            request.patience_s,
            best_us=request.best_us,
            allowed_s=math.inf if request.allowed_s is None else request.allowed_s,
        )
        seconds = time.perf_counter() - start
    bucket = request.subject.bucket
    places = {backend.timed_from(bucket.workload.with_sizes(size)) for size in bucket.timed}
    return Timed(timing=timing, timed_from=joint_timed_from(places), seconds=seconds)


def measure_limits(subject: Subject) -> Limits | None:
    """None where the device is disturbed."""
    backend = _session.backend
    with backend.timing():
        meanwhile = backend.sensor().watch()
        limits = backend.limits(subject.workload)
        return None if meanwhile() or backend.sensor().probe() else limits


def _why_no_room(workspace_bytes: int) -> str | None:
    """A workspace depends on the schedule, so no estimate for the workload can cover them all."""
    if not _session.device.uses_host_memory or workspace_bytes <= (free := free_host_bytes()) / 2:
        return None
    return f"its workspace takes {byte_size(workspace_bytes)}, and {byte_size(free)} are free"


def _is_exact(subject: Subject, bundle: bytes) -> bool:
    schedules = Bundle.read(bundle).manifest.schedules
    schedule = Schedule.from_json(schedules[subject.index if len(schedules) > 1 else 0])
    return is_exact(subject.bucket.workload, _session.device.target, schedule)
