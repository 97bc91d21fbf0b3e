"""What runs in a device's child process. Only here is a candidate's code ever loaded."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import warptune
from warptune.errors import DeviceError
from warptune.internal.bundle import Bundle
from warptune.workloads import parse_workload
from warptune_compiler.buckets import Bucket, buckets
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import is_exact
from warptune_workers.backends.opening import open_backend
from warptune_workers.capacity import needed_bytes, require_memory
from warptune_workers.correctness import CorrectnessCheck, WrongResult
from warptune_workers.devices import Device, host_memory_bytes
from warptune_workers.timing import time_interleaved

Json = Mapping[str, Any]
TrialResult = tuple[dict[str, Any], bool]
"""Fields of an outcome, and whether this process may have been damaged and must be replaced."""

_MOST_CHECKS = 48
_KEPT_SHARE = 0.25  # of the memory, for the references of tasks that may come back


class _DeviceSession:
    """A device, and the exams of the tasks that have lately used it."""

    def __init__(self, device: Device, hang_s: float | None) -> None:
        self.device, self.backend, self._hang_s = device, open_backend(device), hang_s
        self._checks: OrderedDict[tuple[str, int], tuple[CorrectnessCheck, int]] = OrderedDict()

    def correctness(self, bucket: Bucket, seed: int) -> CorrectnessCheck:
        key = (bucket.workload.key, seed)
        if key not in self._checks:
            require_memory(bucket.workload, host_memory_bytes(), "the worker's host")
            needed = needed_bytes(bucket)
            self._make_room(needed)
            with self.backend.checking():
                self._checks[key] = (
                    CorrectnessCheck(self.backend, bucket, seed, self._hang_s),
                    needed,
                )
        self._checks.move_to_end(key)
        return self._checks[key][0]

    def _make_room(self, needed: int) -> None:
        room = _KEPT_SHARE * min(self.device.memory_bytes, host_memory_bytes()) - needed
        while self._checks and (
            len(self._checks) >= _MOST_CHECKS
            or sum(size for _, size in self._checks.values()) > room
        ):
            self._checks.popitem(last=False)


_session: _DeviceSession | None = None


def _open(setting: Json, task: Json) -> tuple[_DeviceSession, Bucket, CorrectnessCheck]:
    global _session
    _session = _session or _DeviceSession(Device.from_json(setting["device"]), setting["hang_s"])
    bucket = buckets(parse_workload(task["workload"]))[task["bucket"]]
    return _session, bucket, _session.correctness(bucket, task["seed"])


def prepare(setting: Json, task: Json) -> None:
    """Open the device and make the reference, before any candidate can be blamed."""
    _open(setting, task)


def examine(
    setting: Json, task: Json, bundle: bytes, timed: bool, best_us: float | None
) -> TrialResult:
    session, bucket, correctness = _open(setting, task)
    backend, found = session.backend, dict[str, Any](status="ok")
    exact = _is_exact(bundle, bucket, task["bucket"], session.device)
    try:
        with backend.checking():
            start = time.perf_counter()
            try:
                kernel = warptune.load(bundle)
                found["error"] = correctness.check(kernel, exact)
            finally:
                found["check_s"] = time.perf_counter() - start
        if timed:
            with backend.timing():
                start = time.perf_counter()
                (found["latency_us"],) = time_interleaved(
                    [correctness.samplers(kernel)], backend.methods.trial, best_us
                )
                found["measure_s"] = time.perf_counter() - start
    except WrongResult as wrong:
        found |= {"status": "wrong_result", "message": str(wrong), "error": wrong.error}
        return found, not wrong.harmless
    except DeviceError as error:
        return found | {"status": "fault", "message": str(error), "error": None}, True
    return found, False


def time_bundles(setting: Json, task: Json, bundles: Sequence[bytes]) -> TrialResult:
    session, _, correctness = _open(setting, task)
    with session.backend.timing():
        runners = [correctness.samplers(warptune.load(bundle)) for bundle in bundles]
        return {
            "status": "ok",
            "latencies_us": time_interleaved(runners, session.backend.methods.final),
        }, False


def _is_exact(bundle: bytes, bucket: Bucket, index: int, device: Device) -> bool:
    schedules = Bundle.read(bundle).manifest.schedules
    schedule = Schedule.from_json(schedules[index if len(schedules) > 1 else 0])
    return is_exact(bucket.workload, device.target, schedule)
