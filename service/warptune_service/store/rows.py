"""The rows of the tables, as typed values. `tables.py` says what the columns mean.

A query that adds columns has a subclass of its own, beside the query.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeVar

import sqlalchemy as sa

from warptune.api import LimitedBy, TimedFrom
from warptune.workloads import Workload, parse_workload
from warptune_service.store.states import BatchState, SearchState, TaskState
from warptune_workers.node.protocol import Kind, WorkerState
from warptune_workers.outcome import Status

Json = dict[str, Any]
Row = TypeVar("Row")


def read_all(
    connection: sa.Connection,
    kind: type[Row],
    statement: sa.Executable,
    parameters: Mapping[str, object] | None = None,
) -> list[Row]:
    """A statement's rows. Its columns must be exactly the fields of `kind`."""
    result = connection.execute(statement, parameters)
    names = tuple(result.keys())
    return [kind(**dict(zip(names, values, strict=True))) for values in result.all()]


def read_first(
    connection: sa.Connection,
    kind: type[Row],
    statement: sa.Executable,
    parameters: Mapping[str, object] | None = None,
) -> Row | None:
    """The row of a statement that gives at most one."""
    return next(iter(read_all(connection, kind, statement, parameters)), None)


def stored_workload(data: Json) -> Workload:
    """The workload in a row's `workload` column. Recent ones are not parsed again."""
    return _parsed(json.dumps(data))


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Workload:
    return parse_workload(json.loads(text))


@dataclass
class DeviceRow:
    key: str
    name: str
    kind: Literal["cpu", "cuda"]
    emulated: bool
    target: Json
    memory_bytes: int


@dataclass
class WorkerRow:
    id: int
    device: str
    name: str
    driver: str
    version: str
    state: WorkerState
    owner: str | None
    reason: str | None
    slots: int
    operators: list[str]
    started_at: float
    seen_at: float
    busy_s: float


@dataclass
class JobRow:
    id: int
    device: str | None
    state: TaskState
    listed: bool
    name: str | None
    reason: str | None
    target: str | None
    idempotency_key: str | None
    request_hash: str | None
    owner: str | None
    trials: int | None
    time_limit_s: float | None
    seed: int
    elapsed_s: float
    created_at: float
    seen_at: float


@dataclass
class TaskRow:
    id: int
    job_id: int
    workload: Json
    family: str
    state: TaskState
    reason: str | None
    weight: float
    search_s: float
    finalists_s: float


@dataclass
class SearchRow:
    task_id: int
    bucket: int
    label: str
    state: SearchState
    default_schedule: Json | None
    best_schedule: Json | None
    default_us: float | None
    best_us: float | None
    default_disturbed: bool
    best_disturbed: bool
    timed_from: TimedFrom | None


@dataclass
class BatchRow:
    id: int
    task_id: int
    device: str
    bucket: int
    kind: Kind
    state: BatchState
    workload: Json
    schedules: list[Json]
    predictions: list[float | None]
    stopping: bool
    attempt: int
    lost_attempts: int
    publications: int
    worker_id: int | None
    published_at: float | None
    heartbeat_at: float | None
    allowed_s: float | None


@dataclass
class TrialRow:
    id: int
    task_id: int
    batch_id: int
    bucket: int
    position: int
    schedule: Json
    device: str
    status: Status
    message: str
    source_hash: str
    toolchain: str
    driver: str
    latency_us: float | None
    predicted_us: float | None
    error: float | None
    disturbed: bool
    timed_from: TimedFrom | None
    worker_id: int | None
    build_s: float
    check_s: float
    measure_s: float
    created_at: float


@dataclass
class TrialCountRow:
    task_id: int
    status: Status
    trials: int
    build_s: float
    check_s: float
    measure_s: float


@dataclass
class RecordRow:
    id: int
    task_id: int | None
    device: str
    bundle: str
    workload: Json
    schedule: Json
    lookup_key: str
    family: str
    algorithm: str | None
    tf32: bool
    superseded: bool
    latency_us: float
    error: float
    created_at: float
    default_latency_us: float | None
    limit_us: float | None
    disturbed: bool
    exact: bool | None
    timed_from: TimedFrom | None
    limited_by: LimitedBy | None
    withdrawn: str | None
    emulated: bool  # its device's


@dataclass
class FallbackRow:
    key: str
    match: Literal["nearest", "default"]
    bundle: str


@dataclass
class LeaderRow:
    id: int
    holder: str
    seen_at: float
    database_trouble: str | None
    broker_trouble: str | None
