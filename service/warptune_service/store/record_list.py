"""Lists records: filtered, searched and sorted, a page at a time."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import sqlalchemy as sa

from warptune import api
from warptune.errors import InputError
from warptune.internal.dtypes import ALIASES
from warptune.workloads import parse_workload
from warptune_service.store.database import Query
from warptune_service.store.fleet import operator_of
from warptune_service.store.paging import Paging
from warptune_service.store.records import ALL, listed, views
from warptune_service.store.rows import RecordRow, read_all
from warptune_service.store.tables import records

Sort = Literal["id", "latency", "gain", "description"]


@dataclass(frozen=True)
class Selection:
    device: str | None = None  # a key, `cpu` or `cuda`
    op: str | None = None
    dtype: str | None = None
    words: str | None = None  # each must occur in the description
    everything: bool = False  # superseded and withdrawn records too
    sort: Sort = "id"


@dataclass
class _Sortable:
    id: int
    latency_us: float
    default_latency_us: float | None
    disturbed: bool
    workload: str  # as JSON text


def page(connection: sa.Connection, paging: Paging, selection: Selection) -> api.Page[api.Record]:
    query = _filtered(selection)
    if selection.sort == "id" and not selection.words:
        rows, cursor = paging.fetch(connection, RecordRow, query, records.c.id)
        total = connection.scalar(query.with_only_columns(sa.func.count(records.c.id)))
    else:
        ids = _matching_ids(connection, query, selection, paging.newest_first)
        start, total = _offset(paging.cursor), len(ids)
        shown = ids[start : start + paging.limit]
        rows = read_all(connection, RecordRow, ALL.where(records.c.id.in_(shown)))
        rows.sort(key=lambda row: shown.index(row.id))
        cursor = str(start + paging.limit) if start + paging.limit < total else None
    return api.Page(items=views(connection, rows), next=cursor, total=total)


def _filtered(selection: Selection) -> Query:
    query = listed(selection.everything, selection.device)
    if selection.op is not None:
        query = query.where(operator_of(records) == selection.op)
    if selection.dtype is not None:
        dtype = selection.dtype.casefold()
        query = query.where(records.c.workload["dtype"].as_string() == ALIASES.get(dtype, dtype))
    return query


def _matching_ids(
    connection: sa.Connection, query: Query, selection: Selection, descending: bool
) -> list[int]:
    """Descriptions come from the operators' code, so the database cannot search or sort them."""
    columns = records.c["id", "latency_us", "default_latency_us", "disturbed"]
    query = query.with_only_columns(
        *columns, sa.cast(records.c.workload, sa.Text).label("workload")
    )
    patterns = [_pattern(word) for word in (selection.words or "").casefold().split()]
    rows = [
        row
        for row in read_all(connection, _Sortable, query)
        if all(pattern.search(_description(row.workload)) for pattern in patterns)
    ]
    rows.sort(key=lambda row: (_sort_key(row, selection.sort), row.id), reverse=descending)
    return [row.id for row in rows]


def _pattern(word: str) -> re.Pattern[str]:
    """Matches numbers whole, and names from their start. A type may go by any of its names."""
    word = ALIASES.get(word, word).replace("\N{MULTIPLICATION SIGN}", "x")
    start = "(?<![0-9a-wyz])" if word[0].isdigit() else "(?<![a-z])" if word[0].isalpha() else ""
    end = "(?![0-9])" if word[-1].isdigit() else ""
    return re.compile(start + re.escape(word) + end)


def _sort_key(row: _Sortable, sort: Sort) -> Any:
    if sort == "description":
        return _description(row.workload)
    if sort == "gain":
        has_gain = row.latency_us and not row.disturbed
        return (row.default_latency_us or 0.0) / row.latency_us if has_gain else 0.0
    return row.latency_us if sort == "latency" else row.id


@lru_cache(maxsize=1 << 16)
def _description(workload: str) -> str:
    return parse_workload(json.loads(workload)).describe().casefold()


def _offset(cursor: str | None) -> int:
    if cursor is None:
        return 0
    if not (cursor.isascii() and cursor.isdigit()):
        raise InputError("cursor", "is not one that this list gave")
    return int(cursor)
