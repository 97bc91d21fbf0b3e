"""Winners, with their bundles.

Of a task's records, the newest that is not withdrawn stands, and supersedes those before it.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import sqlalchemy as sa

from warptune import api
from warptune.operators.matching import Offer, breadth, serves
from warptune.operators.workload import KernelTraits
from warptune.workloads import Workload, parse_workload
from warptune_service.errors import NotFound
from warptune_service.store import bundles, keys
from warptune_service.store.bundles import DamagedBundle, keep_bundle
from warptune_service.store.database import Row, now
from warptune_service.store.paging import chunks, moment
from warptune_service.store.tables import devices, records
from warptune_workers.devices import answering_keys

ALL = sa.select(records, devices.c.emulated).join(devices)
CURRENT = ALL.where(~records.c.superseded, records.c.withdrawn.is_(None))
"""The records that may answer a lookup."""
_BY_KEYS = CURRENT.where(
    records.c.lookup_key.in_(sa.bindparam("keys", expanding=True)),
    records.c.device.in_(sa.bindparam("devices", expanding=True)),
)
_FAMILY_CONSIDERED = 500


def workload_of(row: Row) -> Workload:
    return _parsed(json.dumps(row.workload))


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Workload:
    return parse_workload(json.loads(text))


def bundle_of(connection: sa.Connection, row: Row) -> bytes:
    try:
        return bundles.read(connection, row.bundle)
    except DamagedBundle as error:
        advice = f"import it again, or let the next best answer: warptune withdraw {row.id}"
        raise DamagedBundle(f"record {row.id}: {error}; {advice}") from None


def add(connection: sa.Connection, workload: Workload, bundle: bytes, **fields: Any) -> None:
    """A kernel that has been withdrawn stays so, when its task times it again."""
    filed: dict[str, Any] = {
        "workload": workload.to_json(),
        "lookup_key": keys.lookup_key(workload),
        "family": workload.family,
        "bundle": keep_bundle(connection, bundle),
    }
    if (task_id := fields.get("task_id")) is not None:
        earlier = _with_schedules(connection, task_id, [fields["schedule"]])
        filed["withdrawn"] = next((row.withdrawn for row in earlier), None)
    connection.execute(records.insert().values({"created_at": now(), **fields, **filed}))
    if task_id is not None:
        _mark_superseded(connection, task_id)


def set_withdrawn(connection: sa.Connection, id: int, reason: str | None) -> None:
    """Withdraw a record, or with no reason restore it."""
    row = get(connection, id)
    if row.task_id is None:
        connection.execute(records.update().where(records.c.id == id).values(withdrawn=reason))
    else:
        set_kernels_withdrawn(connection, row.task_id, [row.schedule], reason)


def set_kernels_withdrawn(
    connection: sa.Connection, task_id: int, schedules: Sequence[Any] | None, reason: str | None
) -> None:
    """A task's records of these schedules, or all of them.

    A kernel is often recorded twice, as a trial and as a finalist. The one must not stand in for
    the other.
    """
    ids = [row.id for row in _with_schedules(connection, task_id, schedules)]
    connection.execute(records.update().where(records.c.id.in_(ids)).values(withdrawn=reason))
    _mark_superseded(connection, task_id)


def _with_schedules(
    connection: sa.Connection, task_id: int, schedules: Sequence[Any] | None
) -> list[Row]:
    query = sa.select(records.c.id, records.c.schedule, records.c.withdrawn)
    own = query.where(records.c.task_id == task_id).order_by(records.c.id).with_for_update()
    return [
        row for row in connection.execute(own) if schedules is None or row.schedule in schedules
    ]


def _mark_superseded(connection: sa.Connection, task_id: int) -> None:
    own = records.c.task_id == task_id
    newest = sa.select(sa.func.max(records.c.id)).where(own, records.c.withdrawn.is_(None))
    is_earlier = records.c.id < (connection.scalar(newest) or 0)
    changed = records.update().where(own, records.c.superseded != is_earlier)
    connection.execute(changed.values(superseded=is_earlier))


def find(connection: sa.Connection, workload: Workload, device: str) -> api.Lookup | None:
    asked = {"keys": keys.lookup_keys(workload), "devices": answering_keys(device)}
    rows = connection.execute(_BY_KEYS, asked).all()
    if (best := _best(rows, workload)) is None:
        return None
    record = _view(best, rows)
    exact = record.workload.dynamic == workload.dynamic
    return api.Lookup(
        match="exact" if exact else "range",
        verified=True,
        record=record,
        bundle_url=record.bundle_url,
    )


def answering(connection: sa.Connection, workload: Workload, everything: bool) -> list[api.Record]:
    """The records that serve a workload, by device, and in the order that a lookup prefers."""
    filed = records.c.lookup_key.in_(keys.lookup_keys(workload))
    rows = connection.execute((ALL if everything else CURRENT).where(filed))
    fit = [row for row in rows if serves(offer_of(row), workload)]
    return views(connection, sorted(fit, key=lambda row: (row.device, _preference(workload, row))))


def _best(rows: Iterable[Row], workload: Workload) -> Row | None:
    fit = (row for row in rows if serves(offer_of(row), workload))
    return min(fit, key=partial(_preference, workload), default=None)


def _preference(wanted: Workload, row: Row) -> tuple[float, bool, bool, float, int]:
    """The narrowest range, if it must have one. Then a quiet time, and then the fastest.

    A hot time is never compared with a cold one: the kind that is wanted comes first.
    """
    made_for = workload_of(row)
    is_other_kind = made_for.cold_weights != wanted.cold_weights
    return breadth(made_for), row.disturbed, is_other_kind, row.latency_us, row.id


def nearest(connection: sa.Connection, workload: Workload, device: str, count: int) -> list[Row]:
    """Records of similar workloads, with the disturbed ones last."""
    query = CURRENT.where(
        records.c.family == workload.family, records.c.device.in_(answering_keys(device))
    )
    rows = connection.execute(query.order_by(records.c.id.desc()).limit(_FAMILY_CONSIDERED))
    return sorted(
        rows,
        key=lambda row: (row.disturbed, keys.distance(workload, workload_of(row)), row.latency_us),
    )[:count]


def get(connection: sa.Connection, id: int) -> Row:
    row = connection.execute(ALL.where(records.c.id == id)).first()
    if row is None:
        raise NotFound(f"there is no record {id}")
    return row


def of_tasks(connection: sa.Connection, ids: Collection[int]) -> dict[int | None, api.Record]:
    rows = connection.execute(CURRENT.where(records.c.task_id.in_(ids))).all()
    return {record.task_id: record for record in views(connection, rows)}


def views(connection: sa.Connection, rows: Sequence[Row]) -> list[api.Record]:
    alike = defaultdict(list)
    for some in chunks(sorted({row.lookup_key for row in rows})):
        for row in connection.execute(CURRENT.where(records.c.lookup_key.in_(some))):
            alike[row.lookup_key, row.device].append(row)
    return [_view(row, alike[row.lookup_key, row.device]) for row in rows]


def file_name(row: Row) -> str:
    words = re.findall(r"[A-Za-z0-9]+", workload_of(row).describe())
    return f"{'_'.join(words)}_r{row.id}.wtk"


def _view(row: Row, alike: Iterable[Row]) -> api.Record:
    """`alike` has at least the device's current records that are filed under the same key."""
    workload = workload_of(row)
    best = _best(alike, workload)
    derived = {
        "workload": workload,
        "description": workload.describe(),
        "flops": None if workload.dynamic else workload.flops,
        "bytes_moved": None if workload.dynamic else workload.bytes_moved,
        "bundle_url": f"/v1/records/{row.id}/bundle",
        "file_name": file_name(row),
        "error_bound": workload.error_bound,
        "limit_share": row.limit_us / row.latency_us if row.limit_us and row.latency_us else None,
        "preferred": best is not None and best.id == row.id,
        "created_at": moment(row.created_at),
    }
    return api.Record(**row._asdict() | derived)


def offer_of(row: Row) -> Offer:
    return Offer(workload_of(row), KernelTraits(row.error, row.algorithm, row.tf32))
