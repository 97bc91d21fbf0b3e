"""Builds in a pool of processes, so that a compiler that crashes or hangs costs one trial."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from queue import LifoQueue
from typing import Any, NamedTuple, TypeVar

from warptune.errors import CompileError
from warptune.internal.bundle import Bundle
from warptune.internal.host import host_cpu
from warptune.workloads import Workload
from warptune_compiler.errors import VerifyError
from warptune_compiler.space import Schedule, ScheduleError
from warptune_compiler.targets import Target
from warptune_workers.child import Child, ChildError, ChildHung, Interrupted, deadline
from warptune_workers.locks import cpu_work
from warptune_workers.messages import Message
from warptune_workers.outcome import Outcome, Status, shorten

Choice = Schedule | Sequence[Schedule] | None
"""One schedule for every size, one for each bucket, or the defaults."""

_LIMIT_S = 300.0
_WAIT_S = 900.0  # for a child to start, and for timings on the CPU to make way
_FAILURES: dict[type[Exception], Status] = {
    ScheduleError: "invalid",
    VerifyError: "rejected",
    CompileError: "build_error",
}


_Result = TypeVar("_Result")


class BuildRequest(Message):
    workload: Workload
    target: Target
    schedule: dict[str, Any]  # a `Choice`, as an outcome has it
    limit_s: float


class Built(Message):
    outcome: Outcome
    bundle: bytes | None


class Parts(Message):
    workload: Workload
    bundles: list[bytes]  # one for each bucket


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
        schedule = choice_to_json(choice)
        request = BuildRequest(
            workload=workload, target=target, schedule=schedule, limit_s=self._limit_s
        )
        return self._submit(lambda: self._build(request))

    def combine(self, workload: Workload, bundles: list[bytes]) -> Future[bytes]:
        """Join the bundles of a workload's buckets."""
        return self._submit(lambda: self._combine(Parts(workload=workload, bundles=bundles)))

    def close(self) -> None:
        for child in self._children:
            child.interrupt()
        self._threads.shutdown()
        for child in self._children:
            child.close()

    def _submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        try:
            return self._threads.submit(copy_context().run, work)  # so that a cancel reaches it
        except RuntimeError as error:
            raise Interrupted("the build pool has been closed") from error

    def _build(self, request: BuildRequest) -> Candidate:
        try:
            with self._idle_child() as child:
                built = child.call(build_here, request, limit_s=_WAIT_S)
        except ChildError as error:
            status: Status = "timeout" if isinstance(error, ChildHung) else "build_error"
            message = shorten(f"the build: {error}")
            return Candidate(
                Outcome(schedule=request.schedule, status=status, message=message), None
            )
        return Candidate(built.outcome, built.bundle)

    def _combine(self, parts: Parts) -> bytes:
        with self._idle_child() as child:
            return child.call(combine_here, parts, limit_s=_WAIT_S)

    @contextmanager
    def _idle_child(self) -> Iterator[Child]:
        child = self._idle.get()
        try:
            yield child
        finally:
            child.renew_if_worn()
            self._idle.put(child)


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


def build_here(request: BuildRequest) -> Built:
    """In a child. Only children load the compiler and NVRTC."""
    with cpu_work(), deadline(request.limit_s):
        from warptune_compiler.build import build

        start = time.perf_counter()
        try:
            made = build(request.workload, request.target, _choice_from_json(request.schedule))
        except (ScheduleError, VerifyError, CompileError) as error:
            status = next(name for kind, name in _FAILURES.items() if isinstance(error, kind))
            outcome = Outcome(schedule=request.schedule, status=status, message=shorten(str(error)))
            bundle = None
        else:
            outcome = Outcome(
                schedule=request.schedule,
                status="ok",
                source_hash=made.manifest.provenance["source_hash"],
                toolchain=made.manifest.provenance["toolchain"],
            )
            bundle = made.to_bytes()
        return Built(outcome=outcome.amended(build_s=time.perf_counter() - start), bundle=bundle)


def combine_here(parts: Parts) -> bytes:
    """In a child."""
    from warptune_compiler.build import combine

    return combine(parts.workload, [Bundle.read(each) for each in parts.bundles]).to_bytes()
