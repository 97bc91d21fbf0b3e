"""Keeps what a batch has found: its trials, and the records and verdicts that follow."""

from __future__ import annotations

from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from warptune.errors import InputError
from warptune_service.store import records, work
from warptune_service.store.database import Row, now
from warptune_service.store.progress import mean_of
from warptune_service.store.tables import searches, tallies, tasks, trials
from warptune_workers.node.protocol import Closing, Winner
from warptune_workers.outcome import Outcome

_SECONDS = ("build_s", "check_s", "measure_s")


@cache
def _inserts(dialect: str) -> tuple[Any, Any]:
    """Built once, since every trial goes through them."""
    insert: Any = sqlite.insert if dialect == "sqlite" else postgresql.insert
    trial = insert(trials).values(created_at=now()).on_conflict_do_nothing().returning(trials.c.id)
    tally = insert(tallies)
    sums = {name: tallies.c[name] + tally.excluded[name] for name in ("trials", *_SECONDS)}
    return trial, tally.on_conflict_do_update(index_elements=["task_id", "status"], set_=sums)


def add_trial(
    connection: sa.Connection, batch: Row, position: int, outcome: Outcome, winner: Winner | None
) -> None:
    """Once for each position of a batch, however often it is reported."""
    if position >= len(batch.schedules) or batch.kind != "trials":
        raise InputError("position", f"batch {batch.id} has no trial {position}")
    if outcome.ok and (outcome.latency_us is None or outcome.error is None):
        raise InputError("outcome", "a trial that passed has a time and an error")
    insert_trial, insert_tally = _inserts(connection.dialect.name)
    schedule, fields = batch.schedules[position], outcome.model_dump()
    fields |= {name: getattr(batch, name) for name in ("task_id", "bucket", "device", "worker_id")}
    fields |= {"batch_id": batch.id, "position": position, "schedule": schedule}
    if (
        connection.scalar(insert_trial, {**fields, "predicted_us": batch.predictions[position]})
        is None
    ):
        return
    counted = {name: fields[name] for name in ("task_id", "status", *_SECONDS)}
    connection.execute(insert_tally, {**counted, "trials": 1})
    # The default comes first, before the model can predict anything.
    may_be_default = position == 0 and batch.predictions[0] is None
    if outcome.latency_us is not None and (winner or may_be_default):
        _note_time(connection, batch, schedule, outcome.latency_us, winner)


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


def conclude(connection: sa.Connection, batch: Row, closing: Closing) -> None:
    """A batch has closed for good: done, or failed for a reason that another try would not mend."""
    if batch.kind == "trials" and closing.verdict == "done":
        return
    spent = tasks.c.finalists_s + closing.seconds
    connection.execute(tasks.update().where(tasks.c.id == batch.task_id).values(finalists_s=spent))
    winner = closing.winner
    if closing.verdict == "failed" or (batch.kind != "trials" and winner is None):
        if batch.kind == "finalists":  # they passed once and not twice, so none may be served
            records.withdraw(connection, batch.task_id)
        work.end_task(connection, batch.task_id, "failed", closing.message)
    elif batch.kind == "finalists" and winner:
        default = _locked_search(connection, batch).default_schedule
        timed = zip(batch.schedules, closing.latencies_us, strict=False)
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
        for position, schedule in enumerate(batch.schedules):
            add_trial(
                connection,
                batch,
                position,
                Outcome(schedule=schedule, status="fault", message=why),
                None,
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
