"""What runs in a device's child process. Only here is a candidate's code ever loaded."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from functools import cached_property

import warptune
from warptune.api import TimedFrom
from warptune.errors import DeviceError
from warptune.internal.bundle import Bundle
from warptune.workloads import Workload
from warptune_compiler.buckets import Bucket, buckets
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import is_exact
from warptune_workers.backends.opening import open_backend
from warptune_workers.capacity import needed_bytes, require_memory
from warptune_workers.correctness import CorrectnessCheck, WrongResult
from warptune_workers.devices import Device, host_memory_bytes
from warptune_workers.disturbance import Timing, time_quietly
from warptune_workers.limits import Limits
from warptune_workers.messages import Message
from warptune_workers.outcome import Status, joint_timed_from

_MOST_CHECKS = 48
_KEPT_SHARE = 0.25  # of the memory, for the references of tasks that may come back


class Setup(Message):
    device: Device
    hang_s: float | None


class Subject(Message):
    """One bucket of a workload, with the seed of its inputs."""

    workload: Workload
    index: int
    seed: int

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


class _DeviceSession:
    """A device, and the correctness checks of the tasks that have lately used it."""

    def __init__(self, setup: Setup) -> None:
        self.device, self._hang_s = setup.device, setup.hang_s
        self.backend = open_backend(setup.device)
        self._checks: OrderedDict[tuple[str, int], tuple[CorrectnessCheck, int]] = OrderedDict()

    def correctness(self, subject: Subject) -> CorrectnessCheck:
        bucket = subject.bucket
        key = (bucket.workload.key, subject.seed)
        if key not in self._checks:
            require_memory(bucket.workload, host_memory_bytes(), "the worker's host")
            needed = needed_bytes(bucket)
            self._make_room(needed)
            with self.backend.checking():
                made = CorrectnessCheck(self.backend, bucket, subject.seed, self._hang_s)
            self._checks[key] = (made, needed)
        self._checks.move_to_end(key)
        return self._checks[key][0]

    def _make_room(self, needed: int) -> None:
        room = _KEPT_SHARE * min(self.device.memory_bytes, host_memory_bytes()) - needed
        while self._checks and (
            len(self._checks) >= _MOST_CHECKS
            or sum(size for _, size in self._checks.values()) > room
        ):
            self._checks.popitem(last=False)


_session: _DeviceSession


def open_device(setup: Setup) -> None:
    """The first call in a new process."""
    global _session
    _session = _DeviceSession(setup)


def prepare(subject: Subject, timed: bool) -> None:
    """Make the reference and the known kernels, so that no candidate fails for them."""
    _session.correctness(subject)
    if timed:
        with _session.backend.checking():
            _session.backend.sensor()


def check(subject: Subject, bundle: bytes) -> Checked | Failure:
    correctness, exact = _session.correctness(subject), _is_exact(subject, bundle)
    with _session.backend.checking():
        start = time.perf_counter()
        try:
            error = correctness.check(warptune.load(bundle), exact)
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


def _is_exact(subject: Subject, bundle: bytes) -> bool:
    schedules = Bundle.read(bundle).manifest.schedules
    schedule = Schedule.from_json(schedules[subject.index if len(schedules) > 1 else 0])
    return is_exact(subject.bucket.workload, _session.device.target, schedule)
