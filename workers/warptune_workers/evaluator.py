"""Turns schedules into outcomes on one device. No candidate can harm the caller, or the next."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import wait
from contextlib import closing
from typing import Any, Self

from warptune.errors import DeviceError, WarptuneError
from warptune.internal.bundle import Bundle
from warptune.workloads import Workload, parse_workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule
from warptune_workers import measuring
from warptune_workers.building import BuildPool, Candidate, Choice
from warptune_workers.capacity import require_fits
from warptune_workers.child import Child, ChildError, ChildHung
from warptune_workers.devices import Device
from warptune_workers.outcome import Outcome, shorten

_TRIAL_SEED, _FINAL_SEED = 0, 1
_REMEMBERED = 64  # bundles, which covers the batches in flight
_KNOWN_GOOD = {"op": "batch_matmul", "m": 32, "n": 32, "k": 32, "dtype": "float32"}


class Evaluator:
    """Safe from several threads: their builds overlap, and they take turns on the device.

    `hang_s` replaces the time limit of a launch, which otherwise grows with the workload.
    """

    def __init__(
        self, device: Device, builders: BuildPool | None = None, *, hang_s: float | None = None
    ) -> None:
        self.device = device
        self._setting = {"device": device.to_json(), "hang_s": hang_s}
        self._builders = builders or BuildPool()
        self._owns_builders = builders is None
        self._child = Child(_measuring_environment())
        self._turn = threading.Lock()
        self._recent: deque[tuple[str, Candidate]] = deque(maxlen=_REMEMBERED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process. From another thread, this makes calls raise `Interrupted`."""
        self._child.interrupt()
        if self._owns_builders:
            self._builders.close()
        with self._turn:
            self._child.close()

    def evaluate(
        self, workload: Workload, schedules: Sequence[Schedule], *, best_us: float | None = None
    ) -> Generator[Outcome, None, None]:
        """Build, check and time each schedule, in order. The iterator may be abandoned.

        The workload is fixed, or one bucket's. Whatever is far slower than `best_us` is timed
        only briefly.
        """
        with closing(self._build(workload, schedules)) as candidates:
            for built in candidates:
                candidate = self._examine(workload, built, _TRIAL_SEED, timed=True, best_us=best_us)
                if (latency := candidate.outcome.latency_us) is not None:
                    best_us = latency if best_us is None else min(best_us, latency)
                    self._recent.append((workload.key, candidate))
                yield candidate.outcome

    def bundle(self, workload: Workload, schedule: Schedule) -> bytes:
        """The checked bundle of a schedule; at no cost if `evaluate` has just yielded it."""
        outcome, bundle = self._recall(workload, schedule) or next(
            self.verify(workload, [schedule])
        )
        if bundle is None:
            raise WarptuneError(f"the schedule has no bundle: {outcome.status}: {outcome.message}")
        return bundle

    def verify(
        self, workload: Workload, choices: Sequence[Choice]
    ) -> Generator[Candidate, None, None]:
        """Build and check, at every bucket's sizes, with no timing."""
        with closing(self._build(workload, choices)) as candidates:
            for built in candidates:
                yield self._examine(workload, built, _TRIAL_SEED)

    def check(self, workload: Workload, bundle: bytes) -> Outcome:
        """Check a whole bundle, with no timing."""
        require_fits(workload, self.device)
        manifest = Bundle.read(bundle).manifest
        schedules = manifest.schedules
        outcome = Outcome(
            schedule=schedules[0] if len(schedules) == 1 else {"buckets": schedules},
            status="ok",
            source_hash=manifest.provenance["source_hash"],
            toolchain=manifest.provenance["toolchain"],
        )
        return self._examine(workload, Candidate(outcome, bundle), _TRIAL_SEED).outcome

    def finalists(self, workload: Workload, schedules: Sequence[Schedule]) -> list[Candidate]:
        """Check these again on fresh data, and time them at length in interleaved rounds."""
        known = {schedule: self._recall(workload, schedule) for schedule in schedules}
        missing = [schedule for schedule, candidate in known.items() if candidate is None]
        built = dict(zip(missing, self._build(workload, missing), strict=True))
        field = [self._examine(workload, known[s] or built[s], _FINAL_SEED) for s in schedules]
        timed = iter(self._time_finalists(workload, [each for each in field if each.outcome.ok]))
        return [next(timed) if each.outcome.ok else each for each in field]

    def healthy(self) -> bool:
        """Whether a kernel that is known to be right passes on this device."""
        try:
            (candidate,) = self.verify(parse_workload(_KNOWN_GOOD), [None])
        except DeviceError:
            return False
        return candidate.outcome.ok

    def _recall(self, workload: Workload, schedule: Schedule) -> Candidate | None:
        wanted = (workload.key, schedule.to_json())
        recent = reversed(self._recent.copy())
        return next((each for key, each in recent if (key, each.outcome.schedule) == wanted), None)

    def _build(
        self, workload: Workload, choices: Sequence[Choice]
    ) -> Generator[Candidate, None, None]:
        require_fits(workload, self.device)
        futures = [self._builders.submit(workload, self.device.target, each) for each in choices]
        try:
            # On a GPU the later builds run while the first are measured. On the CPU the lock
            # would keep the two apart, at the cost of a stall for each candidate.
            wait(futures if self.device.kind == "cpu" else ())
            for future in futures:
                yield future.result()
        finally:
            for future in futures:
                future.cancel()

    def _examine(
        self,
        workload: Workload,
        candidate: Candidate,
        seed: int,
        *,
        timed: bool = False,
        best_us: float | None = None,
    ) -> Candidate:
        candidate = self._amend(candidate, driver=self.device.driver, latency_us=None, error=None)
        for index in range(len(buckets(workload))):
            if candidate.bundle is None:
                break
            task = {"workload": workload.to_json(), "bucket": index, "seed": seed}
            found = self._on_device(task, measuring.examine, candidate.bundle, timed, best_us)
            if found["status"] == "ok" and (earlier := candidate.outcome.error) is not None:
                found["error"] = max(found["error"], earlier)
                found["check_s"] += candidate.outcome.check_s
            candidate = self._amend(candidate, **{"error": None, **found})
        return candidate

    def _time_finalists(self, workload: Workload, field: Sequence[Candidate]) -> list[Candidate]:
        if not field:
            return []
        start = time.perf_counter()
        task = {"workload": workload.to_json(), "bucket": 0, "seed": _FINAL_SEED}
        found = self._on_device(task, measuring.time_bundles, [each.bundle for each in field])
        if found["status"] == "ok":
            share = (time.perf_counter() - start) / len(field)
            timed = zip(field, found["latencies_us"], strict=True)
            return [self._amend(each, latency_us=us, measure_s=share) for each, us in timed]
        if len(field) == 1:
            return [self._amend(field[0], **found)]
        # One of them fails only now and then. Alone, it takes no other with it.
        return [self._time_finalists(workload, [each])[0] for each in field]

    def _on_device(
        self, task: dict[str, Any], function: Callable[..., Any], *arguments: Any
    ) -> dict[str, Any]:
        """Fields of an outcome. What goes wrong before the candidate runs is not its fault."""
        with self._turn:
            self._child.renew_if_worn()
            try:
                self._child.call(measuring.prepare, self._setting, task)
            except ChildError as error:
                self._child.close()
                raise DeviceError(f"{self.device.key} could not be set up: {error}") from error
            try:
                found, spoiled = self._child.call(function, self._setting, task, *arguments)
            except ChildError as error:
                status = "timeout" if isinstance(error, ChildHung) else "fault"
                found, spoiled = {"status": status, "message": str(error)}, True
            if spoiled:
                self._child.close()
        return {**found, "message": shorten(found.get("message", ""))}

    @staticmethod
    def _amend(candidate: Candidate, **fields: Any) -> Candidate:
        outcome = Outcome(**{**candidate.outcome.model_dump(), **fields})
        return Candidate(outcome, candidate.bundle if outcome.ok else None)


def _measuring_environment() -> dict[str, str]:
    # After a reference, BLAS's threads would spin for 30 ms on the cores that the kernel needs.
    environment = {"OPENBLAS_THREAD_TIMEOUT": "4", "GOMP_SPINCOUNT": "300000"}
    # OpenMP's default spin is what users get. A longer one would steal a core from the builds.
    if os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive":
        del environment["GOMP_SPINCOUNT"]
    return environment
