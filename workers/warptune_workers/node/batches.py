"""Runs one batch on an evaluator."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing

from warptune.errors import WarptuneError
from warptune.internal.bundle import Bundle
from warptune.workloads import Workload, parse_workload
from warptune_compiler.space import Schedule
from warptune_workers.evaluator import Evaluator
from warptune_workers.node.outbox import Outbox
from warptune_workers.node.protocol import (
    Batch,
    BatchResult,
    Report,
    ReportResponse,
    TrialResult,
    Winner,
)
from warptune_workers.outcome import Outcome, shorten

_NO_DEVICE_NEEDED = ("ok", "invalid", "rejected")


class DeviceBroken(WarptuneError):
    """A kernel that is known to be right fails, so other failures mean nothing."""


def run_batch(
    batch: Batch, evaluator: Evaluator, deliver: Callable[[Report], ReportResponse]
) -> BatchResult:
    workload = parse_workload(batch.workload)
    schedules = [Schedule.from_json(schedule) for schedule in batch.schedules.values()]
    if batch.kind == "trials":
        with Outbox(batch.lease, deliver) as outbox:
            _run_trials(batch, workload, schedules, evaluator, outbox)
        return BatchResult(lease=batch.lease, verdict="done")
    start = time.perf_counter()
    decide = _time_finalists if batch.kind == "finalists" else _check_whole
    outcomes, winner = decide(workload, schedules, evaluator)
    if not all(outcome.ok for outcome in outcomes):
        require_health(evaluator)
    return BatchResult(
        lease=batch.lease,
        verdict="done" if winner else "failed",
        message="" if winner else shorten(f"{outcomes[0].status}: {outcomes[0].message}"),
        winner=winner,
        latencies_us=[outcome.latency_us for outcome in outcomes],
        seconds=time.perf_counter() - start,
    )


def require_health(evaluator: Evaluator) -> None:
    if not (evaluator.healthy() or evaluator.healthy()):
        raise DeviceBroken(
            f"{evaluator.device.key} keeps failing a kernel that is known to be right"
        )


def _run_trials(
    batch: Batch,
    workload: Workload,
    schedules: Sequence[Schedule],
    evaluator: Evaluator,
    outbox: Outbox,
) -> None:
    """A failure is held back until the device has shown that it works."""
    best_us = batch.best_us
    held: list[TrialResult] = []
    with closing(evaluator.evaluate(workload, schedules, best_us=best_us)) as outcomes:
        for position, schedule, outcome in zip(batch.schedules, schedules, outcomes, strict=True):
            winner = None
            if outcome.latency_us is not None and (best_us is None or outcome.latency_us < best_us):
                best_us = outcome.latency_us
                bundle = evaluator.bundle(workload, schedule)
                winner = _winner(outcome, bundle)
            held.append(TrialResult(position=position, outcome=outcome, winner=winner))
            sure = outcome.ok or all(each.outcome.status in _NO_DEVICE_NEEDED for each in held)
            if sure and not _flush(held, outbox):
                return
    if held:
        require_health(evaluator)
        _flush(held, outbox)


def _flush(held: list[TrialResult], outbox: Outbox) -> bool:
    proceed = outbox.put(*held)
    held.clear()
    return proceed


def _time_finalists(
    workload: Workload, schedules: Sequence[Schedule], evaluator: Evaluator
) -> tuple[list[Outcome], Winner | None]:
    field = evaluator.finalists(workload, schedules)
    passed = [_winner(outcome, bundle) for outcome, bundle in field if bundle is not None]
    fastest = min(passed, key=lambda winner: winner.outcome.latency_us or 0.0, default=None)
    return [outcome for outcome, _ in field], fastest


def _check_whole(
    workload: Workload, schedules: Sequence[Schedule], evaluator: Evaluator
) -> tuple[list[Outcome], Winner | None]:
    ((outcome, bundle),) = evaluator.verify(workload, [schedules])
    return [outcome], _winner(outcome, bundle) if bundle else None


def _winner(outcome: Outcome, bundle: bytes) -> Winner:
    checked = Bundle.read(bundle).with_error(outcome.error)
    traits = checked.manifest.traits
    return Winner(
        outcome=outcome, algorithm=traits.algorithm, tf32=traits.tf32, bundle=checked.to_bytes()
    )
