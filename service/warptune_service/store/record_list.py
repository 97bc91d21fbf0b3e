"""Lists records: filtered, searched and sorted, a page at a time."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import sqlalchemy as sa

from warptune import api
from warptune.errors import InputError
from warptune.workloads import parse_workload
from warptune_service.store.database import Query, Row
from warptune_service.store.paging import Paging
from warptune_service.store.records import ALL, CURRENT, views
from warptune_service.store.tables import records

Sort = Literal["id", "latency", "gain", "description"]


@dataclass(frozen=True)
class Selection:
    device: str | None = None
    op: str | None = None
    dtype: str | None = None
    words: str | None = None  # each must occur in the description
    everything: bool = False  # superseded and withdrawn records too
    sort: Sort = "id"


def page(connection: sa.Connection, paging: Paging, selection: Selection) -> api.Page[api.Record]:
    query = _filtered(selection)
    if selection.sort == "id" and not selection.words:
        rows, cursor = paging.fetch(connection, query, records.c.id)
        total = connection.scalar(query.with_only_columns(sa.func.count(records.c.id)))
    else:
        ids = _matching_ids(connection, query, selection, paging.newest_first)
        start, total = _offset(paging.cursor), len(ids)
        shown = ids[start : start + paging.limit]
        found = {row.id: row for row in connection.execute(ALL.where(records.c.id.in_(shown)))}
        rows = [found[id] for id in shown if id in found]
        cursor = str(start + paging.limit) if start + paging.limit < total else None
    return api.Page(items=views(connection, rows), next=cursor, total=total)


def _filtered(selection: Selection) -> Query:
    query = ALL if selection.everything else CURRENT
    if selection.device is not None:
        query = query.where(records.c.device == selection.device)
    if selection.op is not None:
        query = query.where(records.c.family.startswith(f"{selection.op} ", autoescape=True))
    if selection.dtype is not None:
        query = query.where(records.c.family.contains(f" {selection.dtype}", autoescape=True))
    return query


def _matching_ids(
    connection: sa.Connection, query: Query, selection: Selection, descending: bool
) -> list[int]:
    """Descriptions come from the operators' code, so the database cannot search or sort them."""
    spelled = sa.cast(records.c.workload, sa.Text).label("spelled")
    facts = (records.c.id, records.c.latency_us, records.c.default_latency_us, spelled)
    words = (selection.words or "").casefold().split()
    rows = [
        row
        for row in connection.execute(query.with_only_columns(*facts))
        if all(word in _description(row.spelled) for word in words)
    ]
    rows.sort(key=lambda row: (_sort_key(row, selection.sort), row.id), reverse=descending)
    return [row.id for row in rows]


def _sort_key(row: Row, sort: Sort) -> Any:
    if sort == "description":
        return _description(row.spelled)
    if sort == "gain":
        return (row.default_latency_us or 0.0) / row.latency_us if row.latency_us else 0.0
    return row.latency_us if sort == "latency" else row.id


@lru_cache(maxsize=1 << 16)
def _description(spelled: str) -> str:
    return parse_workload(json.loads(spelled)).describe().casefold()


def _offset(cursor: str | None) -> int:
    if cursor is None:
        return 0
    if not (cursor.isascii() and cursor.isdigit()):
        raise InputError("cursor", "is not one that this list gave")
    return int(cursor)
