"""Winners, with their bundles."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from warptune import api
from warptune.operators.matching import Offer, breadth, serves
from warptune.operators.workload import KernelTraits
from warptune.workloads import Workload, parse_workload
from warptune_service.errors import NotFound
from warptune_service.store import keys
from warptune_service.store.database import Row, now, upsert
from warptune_service.store.paging import Paging, moment
from warptune_service.store.tables import bundles, devices, records

ALL = sa.select(records, devices.c.emulated).join(devices)
CURRENT = ALL.where(~records.c.superseded)
_BY_KEYS = CURRENT.where(
    records.c.lookup_key.in_(sa.bindparam("keys", expanding=True)),
    records.c.device == sa.bindparam("device"),
)
_FAMILY_CONSIDERED = 500


def workload_of(row: Row) -> Workload:
    return _parsed(json.dumps(row.workload))


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Workload:
    return parse_workload(json.loads(text))


def keep_bundle(connection: sa.Connection, data: bytes) -> str:
    name = hashlib.sha256(data).hexdigest()
    connection.execute(
        upsert(connection, bundles).values(sha256=name, data=data).on_conflict_do_nothing()
    )
    return name


def bundle_data(connection: sa.Connection, name: str) -> bytes:
    data = connection.scalar(sa.select(bundles.c.data).where(bundles.c.sha256 == name))
    if data is None:
        raise NotFound("there is no such bundle")
    return bytes(data)


def add(connection: sa.Connection, workload: Workload, bundle: bytes, **fields: Any) -> None:
    """A task's earlier records stay, since someone may hold their addresses."""
    if fields.get("task_id") is not None:
        withdraw(connection, fields["task_id"])
    filed = {
        "workload": workload.to_json(),
        "lookup_key": keys.lookup_key(workload),
        "family": workload.family,
    }
    values = {"created_at": now(), **fields, **filed, "bundle": keep_bundle(connection, bundle)}
    connection.execute(records.insert().values(values))


def withdraw(connection: sa.Connection, task_id: int) -> None:
    connection.execute(records.update().where(records.c.task_id == task_id).values(superseded=True))


def find(connection: sa.Connection, workload: Workload, device: str) -> api.Lookup | None:
    """The record with the narrowest range, if it must have one, and then the fastest."""
    rows = connection.execute(_BY_KEYS, {"keys": keys.lookup_keys(workload), "device": device})
    fit = [row for row in rows if serves(offer_of(row), workload)]
    if not fit:
        return None
    record = view(min(fit, key=lambda row: (breadth(workload_of(row)), row.latency_us, row.id)))
    exact = record.workload.dynamic == workload.dynamic
    return api.Lookup(
        match="exact" if exact else "range",
        verified=True,
        record=record,
        bundle_url=record.bundle_url,
    )


def nearest(connection: sa.Connection, workload: Workload, device: str, count: int) -> list[Row]:
    query = CURRENT.where(records.c.family == workload.family, records.c.device == device)
    rows = connection.execute(query.order_by(records.c.id.desc()).limit(_FAMILY_CONSIDERED))
    return sorted(
        rows, key=lambda row: (keys.distance(workload, workload_of(row)), row.latency_us)
    )[:count]


def get(connection: sa.Connection, id: int) -> Row:
    row = connection.execute(ALL.where(records.c.id == id)).first()
    if row is None:
        raise NotFound(f"there is no record {id}")
    return row


def of_tasks(connection: sa.Connection, ids: Collection[int]) -> dict[int, api.Record]:
    return {
        row.task_id: view(row)
        for row in connection.execute(CURRENT.where(records.c.task_id.in_(ids)))
    }


def page(
    connection: sa.Connection, paging: Paging, device: str | None, op: str | None, dtype: str | None
) -> api.Page[api.Record]:
    query = CURRENT if device is None else CURRENT.where(records.c.device == device)
    if op is not None:
        query = query.where(records.c.family.startswith(f"{op} ", autoescape=True))
    if dtype is not None:
        query = query.where(records.c.family.contains(f" {dtype}", autoescape=True))
    rows, cursor = paging.fetch(connection, query, records.c.id)
    return api.Page(items=[view(row) for row in rows], next=cursor)


def view(row: Row) -> api.Record:
    workload = workload_of(row)
    derived = {
        "workload": workload,
        "description": workload.describe(),
        "flops": None if workload.dynamic else workload.flops,
        "bytes_moved": None if workload.dynamic else workload.bytes_moved,
        "bundle_url": f"/v1/records/{row.id}/bundle",
        "created_at": moment(row.created_at),
    }
    return api.Record(**row._asdict() | derived)


def offer_of(row: Row) -> Offer:
    return Offer(workload_of(row), KernelTraits(row.error, row.algorithm, row.tf32))
