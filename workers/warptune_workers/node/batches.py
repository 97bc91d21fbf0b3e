"""Runs one batch on an evaluator."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import closing

from warptune.internal.bundle import Bundle, Manifest
from warptune.workloads import Workload, parse_workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import template_of
from warptune_workers.device_process import DeviceBroken
from warptune_workers.evaluator import Evaluator
from warptune_workers.limits import Limits
from warptune_workers.node.outbox import Outbox
from warptune_workers.node.protocol import (
    Batch,
    BatchResult,
    Report,
    ReportResponse,
    TrialResult,
    Winner,
)
from warptune_workers.outcome import Outcome, joint_timed_from, rank, shorten

__all__ = ["DeviceBroken", "require_health", "run_batch"]

_NO_DEVICE_NEEDED = ("ok", "invalid", "rejected")

_Decision = tuple[list[Outcome | None], Winner | None]
"""What became of each of a batch's schedules that was run, and the bundle to record."""


def run_batch(
    batch: Batch, evaluator: Evaluator, deliver: Callable[[Report], ReportResponse]
) -> BatchResult:
    workload = parse_workload(batch.workload)
    if batch.kind == "trials":
        with Outbox(batch.lease, deliver) as outbox:
            _run_trials(batch, workload, evaluator, outbox)
        return BatchResult(lease=batch.lease, verdict="done")
    start = time.perf_counter()
    decide = _time_finalists if batch.kind == "finalists" else _assemble
    outcomes, winner = decide(batch, workload, evaluator)
    failure = next((each for each in outcomes if each and not each.ok), None)
    if failure:
        require_health(evaluator)
    return BatchResult(
        lease=batch.lease,
        verdict="done" if winner else "failed",
        message=shorten(f"{failure.status}: {failure.message}") if failure else "",
        winner=winner,
        latencies_us=[outcome.latency_us if outcome else None for outcome in outcomes],
        seconds=time.perf_counter() - start,
    )


def require_health(evaluator: Evaluator) -> None:
    if evaluator.why_unhealthy() and (cause := evaluator.why_unhealthy()):
        key = evaluator.device.key
        raise DeviceBroken(f"{key} keeps failing a kernel that is known to be right: {cause}")


def _schedules(batch: Batch) -> list[Schedule]:
    return [Schedule.from_json(schedule) for schedule in batch.schedules.values()]


def _run_trials(batch: Batch, workload: Workload, evaluator: Evaluator, outbox: Outbox) -> None:
    """A failure is held back until the device has shown that it works."""
    end_at = time.monotonic() + (math.inf if batch.allowed_s is None else batch.allowed_s)
    best = None if batch.best_us is None else rank(batch.best_us, batch.best_disturbed)
    schedules = _schedules(batch)
    held: list[TrialResult] = []
    with closing(evaluator.evaluate(workload, schedules, best_us=batch.best_us)) as outcomes:
        for position, schedule, outcome in zip(batch.schedules, schedules, outcomes, strict=True):
            winner = None
            if outcome.ok and (best is None or _rank(outcome) < best):
                best = _rank(outcome)
                limits = None if outcome.disturbed else evaluator.limits(workload)
                winner = _winner(outcome, evaluator.bundle(workload, schedule), limits)
            held.append(TrialResult(position=position, outcome=outcome, winner=winner))
            sure = outcome.ok or all(each.outcome.status in _NO_DEVICE_NEEDED for each in held)
            if sure and not _flush(held, outbox):
                return
            if best is not None and time.monotonic() > end_at:
                break
    if held:
        require_health(evaluator)
        _flush(held, outbox)


def _flush(held: list[TrialResult], outbox: Outbox) -> bool:
    proceed = outbox.put(*held)
    held.clear()
    return proceed


def _time_finalists(batch: Batch, workload: Workload, evaluator: Evaluator) -> _Decision:
    candidates = evaluator.finalists(workload, _schedules(batch), batch.allowed_s)
    outcomes: list[Outcome | None] = [outcome for outcome, _ in candidates]
    passed = [(outcome, bundle) for outcome, bundle in candidates if bundle is not None]
    if not passed:
        return outcomes, None
    outcome, bundle = min(passed, key=lambda pair: _rank(pair[0]))
    limits = None if outcome.disturbed else evaluator.limits(workload, again=True)
    return outcomes, _winner(outcome, bundle, limits)


def _assemble(batch: Batch, workload: Workload, evaluator: Evaluator) -> _Decision:
    """A bucket that has no winner gets its default, and that needs a time."""
    chosen = [Schedule.from_json(each) if each else None for each in batch.schedules.values()]
    outcomes: list[Outcome | None] = []
    for bucket, schedule in zip(buckets(workload), chosen, strict=True):
        (default,) = [None] if schedule else evaluator.evaluate(bucket.workload, [None])
        if default and not default.ok:
            return [default], None
        outcomes.append(default)
    joined, bundle = evaluator.assemble(workload, chosen)
    if bundle is None:
        return [joined], None
    timed = [each for each in outcomes if each]
    joined = joined.amended(
        disturbed=any(each.disturbed for each in timed),
        timed_from=joint_timed_from(each.timed_from for each in timed),
    )
    return outcomes, _winner(joined, bundle, None)


def _rank(outcome: Outcome) -> tuple[bool, float]:
    return rank(outcome.latency_us or 0.0, outcome.disturbed)


def _winner(outcome: Outcome, bundle: bytes, limits: Limits | None) -> Winner:
    checked = Bundle.read(bundle).with_error(outcome.error)
    workload, traits = checked.manifest.offer
    flops = _flops_of(checked.manifest) if limits else None
    return Winner(
        outcome=outcome,
        algorithm=traits.algorithm,
        tf32=traits.tf32,
        bundle=checked.to_bytes(),
        limit_us=limits.least_us(workload, flops) if limits else None,
        limited_by=limits.limited_by(workload, flops) if limits else None,
    )


def _flops_of(manifest: Manifest) -> int:
    """The operations that a fixed workload's kernel really does. Winograd does fewer."""
    schedule = Schedule.from_json(manifest.schedules[0])
    template = template_of(manifest.workload, parse_target(manifest.target), schedule.template)
    return template.flops(schedule.knobs)
