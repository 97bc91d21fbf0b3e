"""Devices, and the workers that offer them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from warptune import api
from warptune_service.store.database import Query, now, upsert
from warptune_service.store.leases import lease_s
from warptune_service.store.paging import Paging, moment
from warptune_service.store.rows import DeviceRow, WorkerRow, read_all
from warptune_service.store.states import BatchState
from warptune_service.store.tables import batches, devices, workers
from warptune_workers.devices import Device
from warptune_workers.node.protocol import Registration

NOT_RECEIVING = (
    "idle workers are not receiving batches from the broker: "
    "give them the service's broker URL, with the same database number or virtual host"
)
_DELIVERY_S = 1.0  # more than a message takes to reach an idle worker


@dataclass
class KnownDevice(DeviceRow):
    workers: int  # that are live


@dataclass
class LiveWorker(WorkerRow):
    responsive: bool  # it has missed no heartbeat; one that has just died is live, but not this


@dataclass
class _ListedWorker(LiveWorker):
    emulated: bool
    busy: bool


def is_live() -> sa.ColumnElement[bool]:
    return (workers.c.seen_at > now() - lease_s()) & (workers.c.state != "gone")


def _responsive() -> sa.Label[bool]:
    return (workers.c.seen_at > now() - lease_s() / 2).label("responsive")


def operator_of(table: sa.Table) -> sa.ColumnElement[str]:
    """The `op` of a row's workload."""
    return sa.type_coerce(table.c.workload["op"].as_string(), sa.Text)


def is_undelivered() -> sa.ColumnElement[bool]:
    """Whether a batch was published again for an idle worker, and was not claimed then either."""
    overdue = (batches.c.publications == 2) & (batches.c.published_at < now() - _DELIVERY_S)
    return (batches.c.state == BatchState.WAITING) & (overdue | (batches.c.publications > 2))


def device_row(device: Device) -> dict[str, Any]:
    described = device.to_json()
    return {name: described[name] for name in devices.c.keys()}  # noqa: SIM118


def note_device(connection: sa.Connection, row: Mapping[str, Any], refresh: bool = True) -> None:
    insert = upsert(connection, devices).values(row)
    if refresh:
        connection.execute(insert.on_conflict_do_update(index_elements=["key"], set_=dict(row)))
    else:
        connection.execute(insert.on_conflict_do_nothing())


def register_worker(
    connection: sa.Connection, registration: Registration, device: Device, owner: str | None
) -> int:
    note_device(connection, device_row(device))
    insert = workers.insert().values(
        **registration.model_dump(include={"name", "version", "slots", "operators"}),
        device=device.key,
        driver=device.driver,
        state="on",
        owner=owner,
        started_at=now(),
        seen_at=now(),
    )
    return int(connection.execute(insert.returning(workers.c.id)).scalar_one())


def known_devices(connection: sa.Connection) -> list[KnownDevice]:
    return read_all(connection, KnownDevice, _devices().order_by(devices.c.key))


def live_workers(connection: sa.Connection, owner: str | None) -> list[LiveWorker]:
    own = workers.c.owner.is_not_distinct_from(owner)
    query = sa.select(workers, _responsive()).where(is_live(), own)
    return read_all(connection, LiveWorker, query.order_by(workers.c.id))


def sign_off_workers(connection: sa.Connection) -> None:
    """Mark the service's workers as gone, without waiting for their leases to run out."""
    present = workers.update().where(workers.c.owner.is_(None), workers.c.state != "gone")
    connection.execute(present.values(state="gone"))


def list_devices(connection: sa.Connection, paging: Paging) -> api.Page[api.Device]:
    rows, cursor = paging.fetch(connection, KnownDevice, _devices(), devices.c.key)
    return api.Page(items=[api.Device(**vars(row), limits=row.target) for row in rows], next=cursor)


def list_workers(connection: sa.Connection, paging: Paging) -> api.Page[api.Worker]:
    busy = sa.exists().where(
        batches.c.state == BatchState.RUNNING, batches.c.worker_id == workers.c.id
    )
    columns = (workers, devices.c.emulated, busy.label("busy"), _responsive())
    query = sa.select(*columns).join(devices).where(is_live())
    rows, cursor = paging.fetch(connection, _ListedWorker, query, workers.c.id)
    queues = sa.select(batches.c.device, operator_of(batches)).where(is_undelivered())
    undelivered = {(device, op) for device, op in connection.execute(queues)}
    return api.Page(items=[_worker(row, undelivered) for row in rows], next=cursor)


def _devices() -> Query:
    count = sa.select(sa.func.count()).where(workers.c.device == devices.c.key, is_live())
    return sa.select(devices, count.scalar_subquery().label("workers"))


def _worker(row: _ListedWorker, undelivered: set[tuple[str, str]]) -> api.Worker:
    state = row.state if row.state != "on" else "busy" if row.busy else "idle"
    is_ready = state == "idle" and row.responsive
    missed = is_ready and any((row.device, op) in undelivered for op in row.operators)
    derived = {
        "state": state,
        "reason": NOT_RECEIVING if missed else row.reason,
        "utilisation": min(1.0, row.busy_s / max(row.seen_at - row.started_at, 1e-3)),
        "seen_at": moment(row.seen_at),
    }
    return api.Worker(**vars(row) | derived)
