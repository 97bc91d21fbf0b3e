"""Keeps what a batch has found: its trials, and the records and verdicts that follow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from warptune.errors import InputError
from warptune_service.store import records, work
from warptune_service.store.database import Row, now
from warptune_service.store.progress import mean_of
from warptune_service.store.tables import searches, tasks, trial_counts, trials
from warptune_workers.node.protocol import BatchResult, TrialResult, Winner
from warptune_workers.outcome import Outcome

_SECONDS = ("build_s", "check_s", "measure_s")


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


def add_trials(connection: sa.Connection, batch: Row, results: Sequence[TrialResult]) -> None:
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
        if (latency_us := each.outcome.latency_us) is not None and (each.winner or may_be_default):
            _note_time(connection, batch, batch.schedules[each.position], latency_us, each.winner)


def _trial_row(batch: Row, result: TrialResult) -> dict[str, Any]:
    position, outcome = result.position, result.outcome
    if position >= len(batch.schedules) or batch.kind != "trials":
        raise InputError("position", f"batch {batch.id} has no trial {position}")
    if outcome.ok and (outcome.latency_us is None or outcome.error is None):
        raise InputError("outcome", "a trial that passed has a time and an error")
    return {
        **dict(outcome),
        **{name: getattr(batch, name) for name in ("task_id", "bucket", "device", "worker_id")},
        "batch_id": batch.id,
        "position": position,
        "schedule": batch.schedules[position],
        "predicted_us": batch.predictions[position],
    }


def _note_time(
    connection: sa.Connection, batch: Row, schedule: Any, latency_us: float, winner: Winner | None
) -> None:
    search = _locked_search(connection, batch)
    if schedule == search.default_schedule:
        _update_search(connection, batch, default_us=latency_us)
    if (
        winner
        and search.state == "open"
        and (search.best_us is None or latency_us < search.best_us)
    ):
        _update_search(connection, batch, best_us=latency_us, best_schedule=schedule)
        _add_record(connection, batch, winner)


def conclude(connection: sa.Connection, batch: Row, result: BatchResult) -> None:
    """A batch has closed for good: done, or failed for a reason that another try would not mend."""
    if batch.kind == "trials" and result.verdict == "done":
        return
    spent = tasks.c.finalists_s + result.seconds
    connection.execute(tasks.update().where(tasks.c.id == batch.task_id).values(finalists_s=spent))
    winner = result.winner
    if result.verdict == "failed" or (batch.kind != "trials" and winner is None):
        if batch.kind == "finalists":  # they passed once and not twice, so none may be served
            records.withdraw(connection, batch.task_id)
        work.end_task(connection, batch.task_id, "failed", result.message)
    elif batch.kind == "finalists" and winner:
        default = _locked_search(connection, batch).default_schedule
        timed = zip(batch.schedules, result.latencies_us, strict=False)
        again = next(({"default_us": us} for each, us in timed if each == default and us), {})
        best = {"best_us": winner.outcome.latency_us, "best_schedule": winner.outcome.schedule}
        _update_search(connection, batch, state="done", **best, **again)
        _add_record(connection, batch, winner)
    elif winner and batch.kind == "whole":
        _add_record(connection, batch, winner)
        work.end_task(connection, batch.task_id, "done")


def give_up(connection: sa.Connection, batch: Row, why: str) -> None:
    """No worker gets through this batch."""
    if batch.kind == "trials":
        lost = Outcome(schedule={}, status="fault", message=why)
        add_trials(
            connection,
            batch,
            [TrialResult(position=i, outcome=lost) for i in range(len(batch.schedules))],
        )
    elif batch.kind == "finalists":
        _update_search(connection, batch, state="done")  # the best trial stands
    else:
        work.end_task(connection, batch.task_id, "failed", why)


def _locked_search(connection: sa.Connection, batch: Row) -> Row:
    return connection.execute(sa.select(searches).where(_of(batch)).with_for_update()).one()


def _update_search(connection: sa.Connection, batch: Row, **values: Any) -> None:
    connection.execute(searches.update().where(_of(batch)).values(values))


def _of(batch: Row) -> sa.ColumnElement[bool]:
    return (searches.c.task_id == batch.task_id) & (searches.c.bucket == batch.bucket)  # type: ignore[no-any-return]


def _add_record(connection: sa.Connection, batch: Row, winner: Winner) -> None:
    """Only for the whole of the task's workload: one bucket's winner is not yet a record."""
    task = connection.execute(sa.select(tasks.c.workload).where(tasks.c.id == batch.task_id)).one()
    if task.workload != batch.workload:
        return
    if winner.outcome.error is None:
        raise InputError("winner", "has no measured error")
    searched = connection.execute(
        sa.select(searches).where(searches.c.task_id == batch.task_id)
    ).all()
    records.add(
        connection,
        records.workload_of(task),
        winner.bundle,
        task_id=batch.task_id,
        device=batch.device,
        schedule=winner.outcome.schedule,
        algorithm=winner.algorithm,
        tf32=winner.tf32,
        error=winner.outcome.error,
        latency_us=mean_of(each.best_us for each in searched),
        default_latency_us=mean_of(each.default_us for each in searched),
    )
