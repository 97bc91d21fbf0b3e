"""What runs in a device's child process. Only here is a candidate's code ever loaded."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import warptune
from warptune._bundle import Bundle
from warptune.errors import DeviceError
from warptune.workloads import parse_workload
from warptune_compiler.buckets import Bucket, buckets
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import is_exact
from warptune_workers.capacity import needed_bytes, require_memory
from warptune_workers.devices import Device, host_memory_bytes
from warptune_workers.exam import Exam, WrongResult
from warptune_workers.rigs.opening import open_rig
from warptune_workers.timing import race

Json = Mapping[str, Any]
Finding = tuple[dict[str, Any], bool]
"""Fields of an outcome, and whether this process may have been damaged and must be replaced."""

_MOST_EXAMS = 48
_KEPT_SHARE = 0.25  # of the memory, for the references of tasks that may come back


class _Station:
    """A device, and the exams of the tasks that have lately used it."""

    def __init__(self, device: Device, hang_s: float | None) -> None:
        self.device, self.rig, self._hang_s = device, open_rig(device), hang_s
        self._exams: OrderedDict[tuple[str, int], tuple[Exam, int]] = OrderedDict()

    def exam(self, bucket: Bucket, seed: int) -> Exam:
        key = (bucket.workload.key, seed)
        if key not in self._exams:
            require_memory(bucket.workload, host_memory_bytes(), "the worker's host")
            needed = needed_bytes(bucket)
            self._make_room(needed)
            with self.rig.checking():
                self._exams[key] = Exam(self.rig, bucket, seed, self._hang_s), needed
        self._exams.move_to_end(key)
        return self._exams[key][0]

    def _make_room(self, needed: int) -> None:
        room = _KEPT_SHARE * min(self.device.memory_bytes, host_memory_bytes()) - needed
        while self._exams and (
            len(self._exams) >= _MOST_EXAMS or sum(size for _, size in self._exams.values()) > room
        ):
            self._exams.popitem(last=False)


_station: _Station | None = None


def _open(setting: Json, task: Json) -> tuple[_Station, Bucket, Exam]:
    global _station
    _station = _station or _Station(Device.from_json(setting["device"]), setting["hang_s"])
    bucket = buckets(parse_workload(task["workload"]))[task["bucket"]]
    return _station, bucket, _station.exam(bucket, task["seed"])


def prepare(setting: Json, task: Json) -> None:
    """Open the device and make the reference, before any candidate can be blamed."""
    _open(setting, task)


def examine(
    setting: Json, task: Json, bundle: bytes, timed: bool, best_us: float | None
) -> Finding:
    station, bucket, exam = _open(setting, task)
    rig, found = station.rig, dict[str, Any](status="ok")
    exact = _is_exact(bundle, bucket, task["bucket"], station.device)
    try:
        with rig.checking():
            start = time.perf_counter()
            try:
                kernel = warptune.load(bundle)
                found["error"] = exam.mark(kernel, exact)
            finally:
                found["check_s"] = time.perf_counter() - start
        if timed:
            with rig.timing():
                start = time.perf_counter()
                (found["latency_us"],) = race([exam.samplers(kernel)], rig.methods.trial, best_us)
                found["measure_s"] = time.perf_counter() - start
    except WrongResult as wrong:
        found |= {"status": "wrong_result", "message": str(wrong), "error": wrong.error}
        return found, not wrong.harmless
    except DeviceError as error:
        return found | {"status": "fault", "message": str(error), "error": None}, True
    return found, False


def race_bundles(setting: Json, task: Json, bundles: Sequence[bytes]) -> Finding:
    station, _, exam = _open(setting, task)
    with station.rig.timing():
        runners = [exam.samplers(warptune.load(bundle)) for bundle in bundles]
        return {"status": "ok", "latencies_us": race(runners, station.rig.methods.final)}, False


def _is_exact(bundle: bytes, bucket: Bucket, index: int, device: Device) -> bool:
    schedules = Bundle.read(bundle).manifest.schedules
    schedule = Schedule.from_json(schedules[index if len(schedules) > 1 else 0])
    return is_exact(bucket.workload, device.target, schedule)
