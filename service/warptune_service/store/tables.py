"""The schema. A change here needs a revision in warptune_migrations. Times are Unix seconds."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
)

from warptune_service.store.states import BatchState, SearchState, StateColumn, TaskState

metadata = MetaData()


def _id() -> Column[int]:
    return Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


def _required(type: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, type, nullable=False) for name in names]


def _optional(type: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, type) for name in names]


def _counter(type: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, type, nullable=False, default=0) for name in names]


def _flags(*names: str) -> list[Column[Any]]:
    return [Column(name, Boolean, nullable=False, server_default=false()) for name in names]


def _state(first: StrEnum) -> Column[StrEnum]:
    return Column("state", StateColumn(type(first)), nullable=False, default=first)


def _link(name: str, to: str, type: Any = BigInteger, **options: bool) -> Column[Any]:
    return Column(name, type, ForeignKey(to), **{"nullable": False, **options})  # type: ignore[arg-type]


devices = Table(
    "devices",
    metadata,
    Column("key", Text, primary_key=True),
    *_required(Text, "name", "kind"),
    *_required(Boolean, "emulated"),
    *_required(JSON, "target"),
    *_required(BigInteger, "memory_bytes"),
)

workers = Table(
    "workers",
    metadata,
    _id(),
    _link("device", "devices.key", Text),
    *_required(Text, "name", "driver", "version", "state"),
    *_optional(Text, "owner"),  # as in jobs
    *_optional(Text, "reason"),  # why it is set aside
    *_required(Integer, "slots"),
    *_optional(JSON(none_as_null=True), "operators"),  # the names of those that it serves
    *_required(Double, "started_at", "seen_at"),
    *_counter(Double, "busy_s"),
    Index("workers_by_sighting", "seen_at"),
)

# One row: the lease of the service that coordinates.
leader = Table(
    "leader",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    *_required(Text, "holder"),
    *_required(Double, "seen_at"),
    *_optional(Text, "database_trouble", "broker_trouble"),  # as its coordinator finds them
)

# A budget. A task that was submitted alone has an unlisted job to itself.
jobs = Table(
    "jobs",
    metadata,
    _id(),
    _link("device", "devices.key", Text, nullable=True),
    _state(TaskState.QUEUED),
    *_required(Boolean, "listed"),
    *_optional(Text, "name", "reason", "target", "idempotency_key", "request_hash"),
    *_optional(Text, "owner"),  # a `warptune tune` that runs it, in place of the service
    *_optional(Integer, "trials"),
    *_optional(Double, "time_limit_s"),
    *_required(BigInteger, "seed"),
    *_counter(Double, "elapsed_s"),
    *_required(Double, "created_at", "seen_at"),
    UniqueConstraint("idempotency_key", name="jobs_once"),
    Index("jobs_by_state", "state"),
)

tasks = Table(
    "tasks",
    metadata,
    _id(),
    _link("job_id", "jobs.id"),
    *_required(JSON, "workload"),
    *_required(Text, "family"),
    _state(TaskState.QUEUED),
    *_optional(Text, "reason"),
    *_required(Double, "weight"),
    *_counter(Double, "search_s", "finalists_s"),
    Index("tasks_by_job", "job_id"),
    Index("tasks_by_family", "family", "id"),
    Index("tasks_by_state", "state", "id"),
)

# One for each of a task's buckets.
searches = Table(
    "searches",
    metadata,
    _link("task_id", "tasks.id", primary_key=True),
    Column("bucket", Integer, primary_key=True),
    *_required(Text, "label"),
    _state(SearchState.OPEN),
    *_optional(JSON(none_as_null=True), "default_schedule", "best_schedule"),
    *_optional(Double, "default_us", "best_us"),
    *_flags("default_disturbed", "best_disturbed"),
    *_optional(Text, "timed_from"),  # of the best: cache or memory
)

batches = Table(
    "batches",
    metadata,
    _id(),
    _link("task_id", "tasks.id"),
    _link("device", "devices.key", Text),
    *_required(Integer, "bucket"),
    *_required(Text, "kind"),
    _state(BatchState.WAITING),
    *_required(JSON, "workload", "schedules", "predictions"),
    Column("stopping", Boolean, nullable=False, default=False),
    *_counter(Integer, "attempt", "lost_attempts", "publications"),
    *_optional(BigInteger, "worker_id"),
    *_optional(Double, "published_at", "heartbeat_at"),
    *_optional(Double, "allowed_s"),  # its part of the job's time limit
    Index("batches_by_state", "state", "task_id"),
)

trials = Table(
    "trials",
    metadata,
    _id(),
    _link("task_id", "tasks.id"),
    *_required(BigInteger, "batch_id"),  # no link, since a finished batch may be pruned
    *_required(Integer, "bucket", "position"),
    *_required(JSON, "schedule"),
    *_required(Text, "device", "status", "message", "source_hash", "toolchain", "driver"),
    *_optional(Double, "latency_us", "predicted_us", "error"),
    *_flags("disturbed"),
    *_optional(Text, "timed_from"),
    *_optional(BigInteger, "worker_id"),
    *_required(Double, "build_s", "check_s", "measure_s", "created_at"),
    UniqueConstraint("batch_id", "position", name="trials_once"),
    Index("trials_by_task", "task_id", "id"),
)

# Running sums over trials, so that progress and metrics need not read them.
trial_counts = Table(
    "trial_counts",
    metadata,
    _link("task_id", "tasks.id", primary_key=True),
    Column("status", Text, primary_key=True),
    *_required(Integer, "trials"),
    *_required(Double, "build_s", "check_s", "measure_s"),
)

bundles = Table(
    "bundles",
    metadata,
    Column("sha256", Text, primary_key=True),
    *_required(LargeBinary, "data"),
)

records = Table(
    "records",
    metadata,
    _id(),
    _link("task_id", "tasks.id", nullable=True),
    _link("device", "devices.key", Text),
    _link("bundle", "bundles.sha256", Text),
    *_required(JSON, "workload", "schedule"),
    *_required(Text, "lookup_key", "family"),
    *_optional(Text, "algorithm"),
    *_required(Boolean, "tf32"),
    Column("superseded", Boolean, nullable=False, default=False),  # by its own task's later winner
    *_required(Double, "latency_us", "error", "created_at"),
    *_optional(Double, "default_latency_us", "limit_us"),
    *_flags("disturbed"),
    *_optional(Boolean, "exact"),
    *_optional(Text, "timed_from", "limited_by", "withdrawn"),
    Index("records_by_bundle", "bundle"),
    Index("records_by_key", "lookup_key", "device"),
    Index("records_by_family", "family", "device", "id"),
    Index("records_by_task", "task_id"),
)

fallbacks = Table(
    "fallbacks",
    metadata,
    Column("key", Text, primary_key=True),
    *_required(Text, "match"),
    _link("bundle", "bundles.sha256", Text),
)
