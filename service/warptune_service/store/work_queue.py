"""The service's side of the workers' protocol. Attempt numbers decide whose report counts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from warptune import __version__
from warptune.errors import InputError
from warptune_service.errors import DatabaseAway
from warptune_service.store import fleet, results, searching
from warptune_service.store.database import Database, now
from warptune_service.store.leases import lease_s
from warptune_service.store.rows import BatchRow, read_first
from warptune_service.store.states import UNFINISHED, BatchState, transition
from warptune_service.store.tables import batches, tasks, workers
from warptune_workers.devices import Device
from warptune_workers.node import protocol as p

MOST_LOST_ATTEMPTS = 3
_BEATS_PER_LEASE = 5

# Every batch goes through these, so they are built once.
_WORKER = sa.bindparam("worker", type_=sa.BigInteger)
_OFFER = sa.select(workers.c.device, workers.c.operators).where(workers.c.id == _WORKER)
_IS_THIS_BATCH = batches.c.id == sa.bindparam("batch")
_CLOSE = transition(batches, BatchState.CLOSED).where(_IS_THIS_BATCH)
_CLAIM = (
    transition(batches, BatchState.RUNNING)
    .where(_IS_THIS_BATCH)
    .where(batches.c.device == sa.bindparam("offered"))
    .where(fleet.operator_of(batches).in_(sa.bindparam("served", expanding=True)))
    .values(attempt=batches.c.attempt + 1, worker_id=_WORKER, heartbeat_at=now())
    .returning(batches)
)
_LEASED = (
    sa.select(batches)
    .where(
        _IS_THIS_BATCH,
        batches.c.attempt == sa.bindparam("number"),
        batches.c.state == BatchState.RUNNING,
    )
    .with_for_update(key_share=True)
)


class SqlWorkQueue:
    def __init__(self, database: Database, owner: str | None = None) -> None:
        self._database, self._owner = database, owner

    def register(self, registration: p.Registration) -> p.RegisterResponse:
        require_compatible(registration.version)
        with self._writing() as connection:
            worker_id = fleet.register_worker(
                connection, registration, _device(registration), self._owner
            )
        return p.RegisterResponse(worker_id=worker_id, heartbeat_s=lease_s() / _BEATS_PER_LEASE)

    def heartbeat(self, beat: p.Heartbeat) -> p.HeartbeatResponse:
        with self._writing() as connection:
            seen = workers.update().where(workers.c.id == beat.worker_id)
            news = {"state": beat.state, "reason": beat.reason or None, "busy_s": beat.busy_s}
            connection.execute(seen.values(**news, seen_at=now()))
            leases = sorted(beat.leases, key=lambda lease: lease.batch_id)
            revoked = [lease for lease in leases if not _renew(connection, lease)]
        return p.HeartbeatResponse(revoked=revoked)

    def claim(self, claim: p.Claim) -> p.Batch | None:
        with self._writing() as connection:
            asked = {"batch": claim.batch_id, "worker": claim.worker_id}
            if (worker := connection.execute(_OFFER, asked).first()) is None:
                return None
            device, operators = worker
            offer = {"offered": device, "served": operators}
            batch = read_first(connection, BatchRow, _CLAIM, asked | offer)
            return searching.as_claimed(connection, batch) if batch else None

    def report(self, report: p.Report) -> p.ReportResponse:
        with self._writing() as connection:
            if batch := _leased(connection, report.lease):
                results.add_trials(connection, batch, report.results)
            return p.ReportResponse(proceed=batch is not None and not batch.stopping)

    def close(self, result: p.BatchResult) -> None:
        with self._writing() as connection:
            if (batch := _leased(connection, result.lease)) is None:
                return
            if result.verdict in ("released", "crashed"):
                take_back(
                    connection, batch, result.message if result.verdict == "crashed" else None
                )
                return
            connection.execute(_CLOSE, {"batch": batch.id})
            results.conclude(connection, batch, result)

    @contextmanager
    def _writing(self) -> Iterator[sa.Connection]:
        try:
            with self._database.writing() as connection:
                yield connection
        except DatabaseAway as error:
            raise p.Unreachable(str(error)) from error


def require_compatible(version: str) -> None:
    if not p.compatible(__version__, version):
        raise p.Refused(
            f"the worker is warptune {version[:40]}, and the service is {__version__}: "
            "install the service's release"
        )


def take_back(connection: sa.Connection, batch: BatchRow, failure: str | None) -> None:
    """Offer a batch again. After a `failure` that it may have caused, the attempt is lost."""
    lost_attempts = batch.lost_attempts + (failure is not None)
    exhausted = lost_attempts >= MOST_LOST_ATTEMPTS
    state = BatchState.CLOSED if exhausted or batch.stopping else BatchState.WAITING
    change = transition(batches, state).where(batches.c.id == batch.id)
    connection.execute(
        change.values(lost_attempts=lost_attempts, published_at=None, publications=0)
    )
    if exhausted and not batch.stopping:
        results.give_up(
            connection,
            batch,
            f"its batch was given up after {lost_attempts} attempts; the last: {failure}"[:1000],
        )


def _renew(connection: sa.Connection, lease: p.Lease) -> bool:
    """Whether the batch is still wanted. One that a time limit stops may finish its trial."""
    held = batches.update().where(
        batches.c.id == lease.batch_id,
        batches.c.attempt == lease.attempt,
        batches.c.state == BatchState.RUNNING,
    )
    renewal = held.values(heartbeat_at=now()).returning(batches.c.task_id, batches.c.stopping)
    for task_id, is_stopping in connection.execute(renewal).all():
        state = sa.select(tasks.c.state).where(tasks.c.id == task_id)
        return not is_stopping or connection.scalar(state) in UNFINISHED
    return False


def _leased(connection: sa.Connection, lease: p.Lease) -> BatchRow | None:
    asked = {"batch": lease.batch_id, "number": lease.attempt}
    return read_first(connection, BatchRow, _LEASED, asked)


def _device(registration: p.Registration) -> Device:
    try:
        device = Device.from_json(registration.device)
    except (TypeError, KeyError, ValueError) as error:
        raise InputError("device", f"is not a device's description: {error}") from None
    texts = (device.key, device.name, device.driver)
    sound = all(isinstance(text, str) and text.isprintable() and len(text) <= 200 for text in texts)
    sound = (
        sound and type(device.emulated) is bool and device.kind == device.target.to_json()["kind"]
    )
    sound = sound and type(device.memory_bytes) is int and 0 < device.memory_bytes < 2**62
    if not sound or not re.fullmatch(r"[a-z0-9:_-]+", device.key):
        raise InputError("device", "has a malformed key, name, kind or size")
    if device.emulated != device.key.startswith("emulator:"):
        raise InputError("device", "only an emulator's key starts with emulator:")
    return device
