"""Builds in a pool of processes, so that a compiler that crashes or hangs costs one trial."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import Any, NamedTuple

from warptune.internal.host import host_cpu
from warptune.workloads import Workload, parse_workload
from warptune_compiler.errors import CompileError, VerifyError
from warptune_compiler.space import Schedule, ScheduleError
from warptune_compiler.targets import Target, parse_target
from warptune_workers.child import Child, ChildError, ChildHung, Interrupted, deadline
from warptune_workers.locks import cpu_work
from warptune_workers.outcome import Outcome, Status, shorten

Choice = Schedule | Sequence[Schedule] | None
"""One schedule for every size, one for each bucket, or the defaults."""

_LIMIT_S = 300.0
_FAILURES: dict[type[Exception], Status] = {
    ScheduleError: "invalid",
    VerifyError: "rejected",
    CompileError: "build_error",
}


class Candidate(NamedTuple):
    """An outcome so far, with the bundle unless it has failed."""

    outcome: Outcome
    bundle: bytes | None


class BuildPool:
    """One process a core, each started when first needed. Evaluators may share a pool."""

    def __init__(self, limit_s: float = _LIMIT_S) -> None:
        self._limit_s = limit_s
        self._children = [Child({"OPENBLAS_NUM_THREADS": "1"}) for _ in range(host_cpu().threads)]
        self._idle: LifoQueue[Child] = LifoQueue()
        for child in self._children:
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(len(self._children), thread_name_prefix="build")

    def submit(self, workload: Workload, target: Target, choice: Choice) -> Future[Candidate]:
        try:
            return self._threads.submit(self._build, workload, target, choice)
        except RuntimeError as error:
            raise Interrupted("the build pool has been closed") from error

    def close(self) -> None:
        for child in self._children:
            child.interrupt()
        self._threads.shutdown()
        for child in self._children:
            child.close()

    def _build(self, workload: Workload, target: Target, choice: Choice) -> Candidate:
        schedule = choice_to_json(choice)
        arguments = (workload.to_json(), target.to_json(), schedule, self._limit_s)
        child = self._idle.get()
        try:
            fields, bundle = child.call(build_here, *arguments)
        except ChildError as error:
            status = "timeout" if isinstance(error, ChildHung) else "build_error"
            fields, bundle = {"status": status, "message": shorten(f"the build: {error}")}, None
        finally:
            child.renew_if_worn()
            self._idle.put(child)
        return Candidate(Outcome(**{"schedule": schedule, **fields}), bundle)


def choice_to_json(choice: Choice) -> dict[str, Any]:
    if choice is None:
        return {}
    if isinstance(choice, Schedule):
        return choice.to_json()
    return {"buckets": [schedule.to_json() for schedule in choice]}


def _choice_from_json(data: dict[str, Any]) -> Choice:
    if "buckets" in data:
        return [Schedule.from_json(schedule) for schedule in data["buckets"]]
    return Schedule.from_json(data) if data else None


def build_here(
    workload: object, target: dict[str, Any], schedule: dict[str, Any], limit_s: float
) -> tuple[dict[str, Any], bytes | None]:
    """In a child: the fields of an outcome, and the bundle."""
    from warptune_compiler.build import build  # only children load the compiler and NVRTC

    with cpu_work(), deadline(limit_s):
        start = time.perf_counter()
        try:
            made = build(
                parse_workload(workload), parse_target(target), _choice_from_json(schedule)
            )
        except (ScheduleError, VerifyError, CompileError) as error:
            status = next(name for kind, name in _FAILURES.items() if isinstance(error, kind))
            fields, bundle = {"status": status, "message": shorten(str(error))}, None
        else:
            origin = {name: made.manifest.provenance[name] for name in ("source_hash", "toolchain")}
            fields, bundle = {"status": "ok", **origin}, made.to_bytes()
        return {**fields, "build_s": time.perf_counter() - start}, bundle
