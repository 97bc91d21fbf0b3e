"""Winners, with their bundles.

Of a task's records, the newest that is not withdrawn stands, and supersedes those before it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from warptune import api
from warptune.operators.matching import Offer, breadth, serves
from warptune.operators.workload import KernelTraits
from warptune.workloads import Workload
from warptune_service.errors import NotFound
from warptune_service.store import bundles, keys
from warptune_service.store.bundles import DamagedBundle, keep_bundle
from warptune_service.store.database import Query, now
from warptune_service.store.paging import chunks, moment
from warptune_service.store.rows import RecordRow, read_all, read_first, stored_workload
from warptune_service.store.tables import devices, records
from warptune_workers.devices import answering_keys, closeness, split_threads

ALL = sa.select(records, devices.c.emulated).join(devices)
CURRENT = ALL.where(~records.c.superseded, records.c.withdrawn.is_(None))
"""The records that may answer a lookup."""
_BY_KEYS = CURRENT.where(records.c.lookup_key.in_(sa.bindparam("keys", expanding=True)))
_FAMILY_CONSIDERED = 500


def listed(everything: bool, device: str | None) -> Query:
    """The current records or all, of a device's key, or of every real `cpu` or `cuda` device."""
    query = ALL if everything else CURRENT
    if device in ("cpu", "cuda"):
        return query.where(devices.c.kind == device, ~devices.c.emulated)
    return query if device is None else query.where(records.c.device == device)


def bundle_of(connection: sa.Connection, row: RecordRow) -> bytes:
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
        "family": workload.canonical.family,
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
) -> list[RecordRow]:
    own = ALL.where(records.c.task_id == task_id).order_by(records.c.id)
    rows = read_all(connection, RecordRow, own.with_for_update(of=records))
    return [row for row in rows if schedules is None or row.schedule in schedules]


def _mark_superseded(connection: sa.Connection, task_id: int) -> None:
    own = records.c.task_id == task_id
    newest = sa.select(sa.func.max(records.c.id)).where(own, records.c.withdrawn.is_(None))
    is_earlier = records.c.id < (connection.scalar(newest) or 0)
    changed = records.update().where(own, records.c.superseded != is_earlier)
    connection.execute(changed.values(superseded=is_earlier))


def find(connection: sa.Connection, workload: Workload, device: str) -> api.Lookup | None:
    """The best record of the device, or else of the same CPU at another thread count."""
    by_closeness = defaultdict(list)
    for row in read_all(connection, RecordRow, _BY_KEYS, {"keys": keys.lookup_keys(workload)}):
        if (rank := closeness(row.device, device)) is not None:
            by_closeness[rank].append(row)
    for _, rows in sorted(by_closeness.items()):
        if best := _best(rows, workload):
            record = _view(best, rows)
            return api.Lookup(
                match="exact" if record.workload.dynamic == workload.dynamic else "range",
                verified=True,
                record=record,
                bundle_url=record.bundle_url,
                note=_thread_note(best.device, device),
            )
    return None


def _thread_note(recorded: str, wanted: str) -> str | None:
    tuned, allowed = split_threads(recorded)[1], split_threads(wanted)[1]
    if tuned == allowed:
        return None
    return (
        f"It was tuned and timed on {_threads(tuned)}, and here runs on "
        f"{_threads(min(tuned, allowed))}. Tuning for {_threads(allowed)} may find a faster kernel."
    )


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def answering(connection: sa.Connection, workload: Workload, among: Query) -> list[api.Record]:
    """The records that serve a workload, by device, and in the order that a lookup prefers."""
    filed = records.c.lookup_key.in_(keys.lookup_keys(workload))
    rows = read_all(connection, RecordRow, among.where(filed))
    fit = [row for row in rows if serves(offer_of(row), workload)]
    return views(connection, sorted(fit, key=lambda row: (row.device, _preference(workload, row))))


def _best(rows: Iterable[RecordRow], workload: Workload) -> RecordRow | None:
    fit = (row for row in rows if serves(offer_of(row), workload))
    return min(fit, key=partial(_preference, workload), default=None)


def _preference(wanted: Workload, row: RecordRow) -> tuple[float, bool, bool, float, int]:
    """The narrowest range, if it must have one. Then a quiet time, and then the fastest.

    A hot time is never compared with a cold one: the kind that is wanted comes first.
    """
    made_for = stored_workload(row.workload)
    is_other_kind = made_for.cold_weights != wanted.cold_weights
    return breadth(made_for), row.disturbed, is_other_kind, row.latency_us, row.id


def nearest(
    connection: sa.Connection, workload: Workload, device: str, count: int
) -> list[RecordRow]:
    """Records of similar workloads, with the disturbed ones last."""
    query = CURRENT.where(
        records.c.family == workload.canonical.family, records.c.device.in_(answering_keys(device))
    )
    latest = query.order_by(records.c.id.desc()).limit(_FAMILY_CONSIDERED)
    rows = read_all(connection, RecordRow, latest)
    return sorted(
        rows,
        key=lambda row: (
            row.disturbed,
            keys.distance(workload, stored_workload(row.workload)),
            row.latency_us,
        ),
    )[:count]


def get(connection: sa.Connection, id: int) -> RecordRow:
    row = read_first(connection, RecordRow, ALL.where(records.c.id == id))
    if row is None:
        raise NotFound(f"there is no record {id}")
    return row


def of_tasks(connection: sa.Connection, ids: Collection[int]) -> dict[int | None, api.Record]:
    rows = read_all(connection, RecordRow, CURRENT.where(records.c.task_id.in_(ids)))
    return {record.task_id: record for record in views(connection, rows)}


def views(connection: sa.Connection, rows: Sequence[RecordRow]) -> list[api.Record]:
    """The records as the API shows them."""
    shown = []
    for some in chunks(rows):
        alike = defaultdict(list)
        filed = {"keys": list({row.lookup_key for row in some})}
        for row in read_all(connection, RecordRow, _BY_KEYS, filed):
            alike[row.lookup_key, row.device].append(row)
        shown += [_view(row, alike[row.lookup_key, row.device]) for row in some]
    return shown


def file_name(row: RecordRow) -> str:
    words = re.findall(r"[A-Za-z0-9]+", stored_workload(row.workload).describe())
    return f"{'_'.join(words)}_r{row.id}.wtk"


def _view(row: RecordRow, alike: Iterable[RecordRow]) -> api.Record:
    """`alike` has at least the device's current records that are filed under the same key."""
    workload = stored_workload(row.workload)
    best = _best(alike, workload)
    derived = {
        "workload": workload,
        "description": workload.describe(),
        "flops": None if workload.dynamic else workload.flops,
        "bytes_moved": None if workload.dynamic else workload.bytes_moved,
        "default_latency_us": None if row.disturbed else row.default_latency_us,
        "bundle_url": f"/v1/records/{row.id}/bundle",
        "file_name": file_name(row),
        "error_bound": workload.error_bound,
        "limit_share": row.limit_us / row.latency_us if row.limit_us and row.latency_us else None,
        "preferred": best is not None and best.id == row.id,
        "created_at": moment(row.created_at),
    }
    return api.Record(**vars(row) | derived)


def offer_of(row: RecordRow) -> Offer:
    return Offer(stored_workload(row.workload), KernelTraits(row.error, row.algorithm, row.tf32))
