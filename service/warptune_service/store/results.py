"""Keeps what a batch has found: its trials, and the records and verdicts that follow."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from warptune.errors import InputError
from warptune_service.store import records, searching, work
from warptune_service.store.database import now
from warptune_service.store.rows import BatchRow, stored_workload
from warptune_service.store.states import SearchState, TaskState
from warptune_service.store.tables import tasks, trial_counts, trials
from warptune_workers.node.protocol import BatchResult, TrialResult, Winner
from warptune_workers.outcome import Outcome, joint_timed_from, rank

_SECONDS = ("build_s", "check_s", "measure_s")
_FAILED_AGAIN = "it failed its second check, as a finalist"


@cache
def _inserts(dialect: str) -> tuple[Any, Any]:
    """Built once, since every trial goes through them."""
    insert: Any = sqlite.insert if dialect == "sqlite" else postgresql.insert
    trial = (
        insert(trials)
        .values(created_at=now())
        .on_conflict_do_nothing()
        .returning(trials.c.position)
    )
    count = insert(trial_counts)
    sums = {name: trial_counts.c[name] + count.excluded[name] for name in ("trials", *_SECONDS)}
    return trial, count.on_conflict_do_update(index_elements=["task_id", "status"], set_=sums)


def add_trials(connection: sa.Connection, batch: BatchRow, results: Sequence[TrialResult]) -> None:
    """Once for each position of a batch, however often it is reported."""
    if not results:
        return
    insert_trials, insert_counts = _inserts(connection.dialect.name)
    added = set(connection.scalars(insert_trials, [_trial_row(batch, each) for each in results]))
    fresh = {each.position: each for each in results if each.position in added}.values()
    for status in sorted({each.outcome.status for each in fresh}):
        alike = [each.outcome for each in fresh if each.outcome.status == status]
        sums = {name: sum(getattr(each, name) for each in alike) for name in _SECONDS}
        connection.execute(
            insert_counts,
            {"task_id": batch.task_id, "status": status, "trials": len(alike), **sums},
        )
    for each in fresh:
        # The default comes first, before the model can predict anything.
        may_be_default = each.position == 0 and batch.predictions[0] is None
        if each.outcome.ok and (each.winner or may_be_default):
            _note_time(connection, batch, each)


def _trial_row(batch: BatchRow, result: TrialResult) -> dict[str, Any]:
    position, outcome = result.position, result.outcome
    if position >= len(batch.schedules) or batch.kind != "trials":
        raise InputError("position", f"batch {batch.id} has no trial {position}")
    if outcome.ok and (outcome.latency_us is None or outcome.error is None):
        raise InputError("outcome", "a trial that passed has a time and an error")
    return {
        **outcome.model_dump(exclude={"exact"}),
        "task_id": batch.task_id,
        "bucket": batch.bucket,
        "device": batch.device,
        "worker_id": batch.worker_id,
        "batch_id": batch.id,
        "position": position,
        "schedule": batch.schedules[position],
        "predicted_us": batch.predictions[position],
    }


def _note_time(connection: sa.Connection, batch: BatchRow, result: TrialResult) -> None:
    key, outcome = (batch.task_id, batch.bucket), result.outcome
    schedule, search = batch.schedules[result.position], searching.locked(connection, key)
    if search.state is not SearchState.OPEN:
        return
    if schedule == search.default_schedule:
        searching.update(
            connection, key, default_us=outcome.latency_us, default_disturbed=outcome.disturbed
        )
    ours = rank(outcome.latency_us or 0.0, outcome.disturbed)
    if result.winner and (
        search.best_us is None or ours < rank(search.best_us, search.best_disturbed)
    ):
        searching.update(connection, key, **_as_best(outcome), best_schedule=schedule)
        _add_record(connection, batch, result.winner)


def conclude(connection: sa.Connection, batch: BatchRow, result: BatchResult) -> None:
    """A batch has closed for good: done, or failed for a reason that another try would not mend."""
    if batch.kind == "trials" and result.verdict == "done":
        return
    spent = tasks.c.finalists_s + result.seconds
    connection.execute(tasks.update().where(tasks.c.id == batch.task_id).values(finalists_s=spent))
    winner = result.winner if result.verdict == "done" else None
    if batch.kind == "finalists" and (winner or result.latencies_us):
        _conclude_finalists(connection, batch, result.latencies_us, winner)
    if winner is None:
        _fail(connection, batch, result.message)
    elif batch.kind == "assembly":
        _conclude_assembly(connection, batch, result.latencies_us, winner)


def give_up(connection: sa.Connection, batch: BatchRow, why: str) -> None:
    """No worker gets through this batch."""
    if batch.kind == "trials":
        lost = Outcome(schedule={}, status="fault", message=why)
        add_trials(
            connection,
            batch,
            [TrialResult(position=i, outcome=lost) for i in range(len(batch.schedules))],
        )
    elif batch.kind == "finalists":  # the best trial stands
        searching.finish(connection, (batch.task_id, batch.bucket))
    else:
        _fail(connection, batch, why)


def _conclude_finalists(
    connection: sa.Connection,
    batch: BatchRow,
    latencies_us: Sequence[float | None],
    winner: Winner | None,
) -> None:
    key = (batch.task_id, batch.bucket)
    search = searching.locked(connection, key)
    if search.state is not SearchState.OPEN:
        return
    timed = list(zip(batch.schedules, latencies_us, strict=False))
    failed = [schedule for schedule, latency_us in timed if latency_us is None]
    if winner is None:  # they passed once and not twice, so nothing of this task may be served
        records.set_kernels_withdrawn(connection, batch.task_id, None, _FAILED_AGAIN)
        searching.forget_winners(connection, batch.task_id)
        return
    if failed:
        records.set_kernels_withdrawn(connection, batch.task_id, failed, _FAILED_AGAIN)
    outcome = winner.outcome
    quiet_best = search.best_us is not None and not search.best_disturbed
    searching.finish(connection, key)
    if outcome.disturbed and quiet_best and search.best_schedule not in failed:
        return  # the best trial stands
    values = {"best_schedule": outcome.schedule, **_as_best(outcome)}
    for schedule, latency_us in timed:
        if schedule == search.default_schedule and latency_us is not None:
            values |= {"default_us": latency_us, "default_disturbed": outcome.disturbed}
    searching.update(connection, key, **values)
    _add_record(connection, batch, winner)


def _conclude_assembly(
    connection: sa.Connection, batch: BatchRow, latencies_us: Sequence[float | None], winner: Winner
) -> None:
    """The times are those of the defaults that stand in for buckets without a winner."""
    outcome = winner.outcome
    for bucket, latency_us in enumerate(latencies_us):
        if latency_us is not None:
            values = _as_best(outcome) | {"best_us": latency_us}
            values |= {"default_us": latency_us, "default_disturbed": outcome.disturbed}
            searching.update(connection, (batch.task_id, bucket), **values)
    _add_record(connection, batch, winner)
    work.end_task(connection, batch.task_id, TaskState.DONE)


def _fail(connection: sa.Connection, batch: BatchRow, why: str) -> None:
    if (
        batch.kind == "assembly"
    ):  # its task may have ended already, and must say why it has no record
        cause = sa.func.coalesce(tasks.c.reason + "; ", "") + f"no record was assembled: {why}"
        connection.execute(tasks.update().where(tasks.c.id == batch.task_id).values(reason=cause))
    work.end_task(connection, batch.task_id, TaskState.FAILED, why)


def _as_best(outcome: Outcome) -> dict[str, Any]:
    return {
        "best_us": outcome.latency_us,
        "best_disturbed": outcome.disturbed,
        "timed_from": outcome.timed_from,
    }


def _add_record(connection: sa.Connection, batch: BatchRow, winner: Winner) -> None:
    """Only for the whole of the task's workload: one bucket's winner is not yet a record."""
    workload = stored_workload(batch.workload)
    of_task = sa.select(tasks.c.workload).where(tasks.c.id == batch.task_id)
    if workload != stored_workload(connection.execute(of_task).scalar_one()):
        return
    parts = searching.of_tasks(connection, [batch.task_id])
    latency_us = _mean_of(each.best_us for each in parts)
    if winner.outcome.error is None or latency_us is None:
        raise InputError("winner", "lacks a measured error or time")
    disturbed = any(each.best_disturbed for each in parts)
    # A gain is only ever worked out from two quiet times.
    comparable = not disturbed and not any(each.default_disturbed for each in parts)
    records.add(
        connection,
        workload,
        winner.bundle,
        **winner.model_dump(include={"algorithm", "tf32", "limit_us", "limited_by"}),
        **winner.outcome.model_dump(include={"schedule", "error", "exact"}),
        task_id=batch.task_id,
        device=batch.device,
        latency_us=latency_us,
        default_latency_us=_mean_of(each.default_us for each in parts) if comparable else None,
        disturbed=disturbed,
        timed_from=joint_timed_from(each.timed_from for each in parts),
    )


def _mean_of(times: Iterable[float | None]) -> float | None:
    """None unless all are known."""
    listed = list(times)
    return None if None in listed else statistics.fmean(time or 0.0 for time in listed)
