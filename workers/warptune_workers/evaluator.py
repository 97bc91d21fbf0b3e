"""Turns schedules into outcomes on one device. No candidate can harm the caller, or the next."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from typing import Self

from warptune.errors import DeviceError, WarptuneError
from warptune.internal.bundle import Bundle
from warptune.workloads import Workload, parse_workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule
from warptune_workers.building import BuildPool, Candidate, Choice, choice_to_json
from warptune_workers.capacity import footprint, require_fits
from warptune_workers.device_process import DeviceBroken, DeviceProcess
from warptune_workers.devices import Device
from warptune_workers.limits import Limits
from warptune_workers.measuring import Failure, Subject
from warptune_workers.outcome import Outcome, shorten

_TRIAL_SEED, _FINAL_SEED = 0, 1
_REMEMBERED = 256  # bundles, so that few finalists are built twice
_KNOWN_GOOD = {"op": "batch_matmul", "m": 32, "n": 32, "k": 32, "dtype": "float32"}


class Evaluator:
    """Safe from several threads: their builds overlap, and they use the device one at a time.

    `hang_s` replaces the time limit of a launch, which otherwise grows with the workload.
    """

    def __init__(
        self, device: Device, builders: BuildPool | None = None, *, hang_s: float | None = None
    ) -> None:
        self.device = device
        self._builders = builders or BuildPool()
        self._owns_builders = builders is None
        self._process = DeviceProcess(device, hang_s)
        self._recent: deque[tuple[str, Candidate]] = deque(maxlen=_REMEMBERED)
        self._limits: dict[str, Limits] = {}  # by workload

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process. From another thread, this makes calls raise `Interrupted`."""
        self._process.interrupt()
        if self._owns_builders:
            self._builders.close()
        self._process.close()

    def evaluate(
        self,
        workload: Workload,
        schedules: Sequence[Schedule | None],
        *,
        best_us: float | None = None,
    ) -> Generator[Outcome, None, None]:
        """Build, check and time each schedule, in order. The iterator may be abandoned.

        The workload is fixed, or one bucket's. Whatever is far slower than `best_us` is timed
        only briefly.
        """
        subject = Subject(workload=workload, index=0, seed=_TRIAL_SEED)
        with closing(self._build(workload, schedules)) as candidates:
            for built in candidates:
                candidate = self._check(workload, built, _TRIAL_SEED)
                if candidate.outcome.ok:
                    (candidate,) = self._time(subject, [candidate], final=False, best_us=best_us)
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
                yield self._check(workload, built, _TRIAL_SEED)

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
        return self._check(workload, Candidate(outcome, bundle), None).outcome

    def assemble(self, workload: Workload, schedules: Sequence[Schedule | None]) -> Candidate:
        """Join a schedule for each bucket, None for its default, in one bundle, and check that."""
        pairs = zip(buckets(workload), schedules, strict=True)
        futures = [self._recall_or_submit(bucket.workload, each) for bucket, each in pairs]
        parts = []
        for outcome, bundle in [future.result() for future in futures]:
            if bundle is None:
                return Candidate(outcome, None)
            parts.append(bundle)
        joined = self._builders.combine(workload, parts).result()
        outcome = self.check(workload, joined)
        return Candidate(outcome, joined if outcome.ok else None)

    def finalists(
        self, workload: Workload, schedules: Sequence[Schedule], allowed_s: float | None = None
    ) -> list[Candidate]:
        """Check these again on fresh data, and time them at length in interleaved rounds.

        All are checked. The timing is cut short to end within `allowed_s`. Those that memory
        cannot hold together are timed one group after another.
        """
        start = time.perf_counter()
        futures = [self._recall_or_submit(workload, each) for each in schedules]
        built = [future.result() for future in futures]
        checked = [self._check(workload, each, _FINAL_SEED) for each in built]
        if allowed_s is not None:
            allowed_s = max(allowed_s - (time.perf_counter() - start), 0.0)
        subject = Subject(workload=workload, index=0, seed=_FINAL_SEED)
        passed = [each for each in checked if each.outcome.ok]
        together = footprint(subject.bucket, self.device).timed_together
        groups = [passed[i : i + together] for i in range(0, len(passed), together)]
        each_s = allowed_s and allowed_s / max(len(groups), 1)
        timed = (
            candidate
            for group in groups
            for candidate in self._time(subject, group, final=True, allowed_s=each_s)
        )
        return [next(timed) if each.outcome.ok else each for each in checked]

    def limits(self, workload: Workload, *, again: bool = False) -> Limits | None:
        """The highest that were measured for this workload. A range and the emulator have none."""
        if self.device.emulated or workload.dynamic:
            return None
        known = self._limits.get(workload.key)
        if known is None or again:
            subject = Subject(workload=workload, index=0, seed=_TRIAL_SEED)
            if measured := self._process.limits(subject):
                known = self._limits[workload.key] = measured.highest(known or measured)
        return known

    def why_unhealthy(self) -> str | None:
        """None if a kernel that is known to be right passes. Raises `DeviceBroken`."""
        try:
            ((outcome, _),) = self.verify(parse_workload(_KNOWN_GOOD), [None])
        except DeviceBroken:
            raise
        except DeviceError as error:
            return str(error)
        return None if outcome.ok else f"{outcome.status}: {outcome.message}"

    def _recall(self, workload: Workload, schedule: Schedule | None) -> Candidate | None:
        wanted = (workload.key, choice_to_json(schedule))
        recent = reversed(self._recent.copy())
        return next((each for key, each in recent if (key, each.outcome.schedule) == wanted), None)

    def _recall_or_submit(self, workload: Workload, schedule: Schedule | None) -> Future[Candidate]:
        if (candidate := self._recall(workload, schedule)) is None:
            require_fits(workload, self.device)
            return self._builders.submit(workload, self.device.target, schedule)
        recalled: Future[Candidate] = Future()
        recalled.set_result(candidate)
        return recalled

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

    def _check(self, workload: Workload, built: Candidate, seed: int | None) -> Candidate:
        outcome = built.outcome.as_built(self.device.driver)
        if built.bundle is None:
            return Candidate(outcome, None)
        passed = []
        for index in range(len(buckets(workload))):
            subject = Subject(workload=workload, index=index, seed=seed)
            reply = self._process.check(subject, built.bundle)
            if isinstance(reply, Failure):
                return _failed(outcome.amended(check_s=reply.seconds), reply)
            passed.append(reply)
        outcome = outcome.amended(
            error=max(each.error for each in passed),
            exact=all(each.exact for each in passed),
            check_s=sum(each.seconds for each in passed),
        )
        return Candidate(outcome, built.bundle)

    def _time(
        self,
        subject: Subject,
        candidates: Sequence[Candidate],
        *,
        final: bool,
        best_us: float | None = None,
        allowed_s: float | None = None,
    ) -> list[Candidate]:
        if not candidates:
            return []
        bundles = [each.bundle for each in candidates if each.bundle]
        reply = self._process.measure(
            subject, bundles, final=final, best_us=best_us, allowed_s=allowed_s
        )
        if isinstance(reply, Failure):
            if len(candidates) == 1:
                return [_failed(candidates[0].outcome, reply)]
            # One of them fails only now and then. Alone, it takes no other with it.
            each_s = allowed_s and allowed_s / len(candidates)
            alone = (self._time(subject, [c], final=final, allowed_s=each_s) for c in candidates)
            return [timed for (timed,) in alone]
        disturbance = reply.timing.disturbance
        return [
            Candidate(
                outcome.amended(
                    latency_us=latency_us,
                    disturbed=disturbance is not None,
                    message=disturbance or "",
                    timed_from=reply.timed_from,
                    measure_s=reply.seconds / len(candidates),
                ),
                bundle,
            )
            for (outcome, bundle), latency_us in zip(
                candidates, reply.timing.latencies_us, strict=True
            )
        ]


def _failed(outcome: Outcome, failure: Failure) -> Candidate:
    message = shorten(failure.message)
    return Candidate(
        outcome.amended(status=failure.status, message=message, error=failure.error, exact=None),
        None,
    )
