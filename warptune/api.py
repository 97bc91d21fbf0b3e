"""What goes to and from the service's HTTP routes."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from warptune.workloads import Workload

__all__ = [
    "Code",
    "Device",
    "Imported",
    "Job",
    "JobItem",
    "JobRequest",
    "JobSummary",
    "KernelUse",
    "Lookup",
    "LookupRequest",
    "MatchRequest",
    "Page",
    "Problem",
    "Record",
    "SharedBuffer",
    "State",
    "Task",
    "TaskRequest",
    "TimeSpent",
    "Trial",
    "Withdrawal",
    "Worker",
]

MAX_TRIALS = 100_000
MAX_TIME_LIMIT_S = 7 * 24 * 3600
MAX_JOB_ITEMS = 1000
MAX_PAGE = 1000
RECORD_COUNT_HEADER = "Warptune-Records"  # of an export
MISSING_COUNT_HEADER = "Warptune-Missing"  # of a job's bundles
MISSING_BUNDLES_FILE = "MISSING.txt"
MAX_ARCHIVE_BYTES = 256 << 20

State = Literal["queued", "running", "done", "failed", "cancelled"]
UNFINISHED: tuple[State, ...] = ("queued", "running")

TimedFrom = Literal["cache", "memory"]
"""Where a kernel's tensors were while it was timed. A GPU's cache is its L2."""
LimitedBy = Literal["bandwidth", "arithmetic"]

_Item = TypeVar("_Item")


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


_NUMBER = BeforeValidator(_no_boolean)
_Text = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")]


class _Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class _Answer(BaseModel):
    """Unknown fields are ignored, so that a client can read a newer service."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class _Budget(_Request):
    target: _Text | None = None
    """By default the GPU if there is one, else the CPU."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), _NUMBER] | None = None
    """Without a count, a search ends when it has converged."""
    time_limit_s: Annotated[float, Field(gt=0, le=MAX_TIME_LIMIT_S), _NUMBER] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**53), _NUMBER] | None = None


class TaskRequest(_Budget):
    workload: Workload


class JobItem(_Request):
    workload: Workload
    weight: Annotated[float, Field(gt=0, le=1e9), _NUMBER] = Field(
        default=1.0, validation_alias=AliasChoices("weight", "count")
    )
    """How often the workload runs."""


class JobRequest(_Budget):
    items: list[JobItem] = Field(min_length=1, max_length=MAX_JOB_ITEMS)
    name: _Text | None = None


class LookupRequest(_Request):
    workload: Workload
    target: _Text | None = None
    fallback: bool = False


class MatchRequest(_Request):
    workload: Workload
    all: bool = False
    """Superseded and withdrawn records too."""
    device: _Text | None = None
    """Only the records of this key, or of every real `cpu` or `cuda` device."""


class Withdrawal(_Request):
    reason: Annotated[
        str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*[^\s\x00][^\x00]*$")
    ]


class Page(_Answer, Generic[_Item]):
    items: list[_Item]
    next: str | None = None
    total: int | None = None
    """How many match, over all pages. Only the list of records counts them."""


class Record(_Answer):
    """A winner, kept with its bundle. Over a range, its time is the mean of the buckets'."""

    id: int
    task_id: int | None
    """None for a record that was imported."""
    workload: Workload
    description: str
    device: str
    emulated: bool
    schedule: dict[str, Any]
    latency_us: float
    default_latency_us: float | None
    """None if either time was disturbed."""
    error: float
    flops: int | None
    bytes_moved: int | None
    bundle_url: str
    created_at: datetime
    file_name: str
    """What its bundle is called when it is downloaded."""
    error_bound: float
    exact: bool | None
    """Whether it had to give the exact result on small integers, and did. None if unknown."""
    disturbed: bool
    """Whether its time could not be taken on a quiet device."""
    timed_from: TimedFrom | None
    limit_share: float | None
    """Its real operations' or bytes' share of the device's measured limit, if that is known."""
    limited_by: LimitedBy | None
    withdrawn: str | None
    """The reason, if it was withdrawn."""
    superseded: bool
    """Whether a later record of its task stands in its place."""
    preferred: bool
    """Whether a lookup of its own workload gives it."""


class Imported(_Answer):
    added: int
    present: int
    """The records that were there already."""


class Trial(_Answer):
    id: int
    bucket: int
    schedule: dict[str, Any]
    status: str
    latency_us: float | None
    predicted_us: float | None
    error: float | None
    message: str
    source_hash: str
    toolchain: str
    driver: str
    worker_id: int | None
    build_s: float
    check_s: float
    measure_s: float
    created_at: datetime
    disturbed: bool
    timed_from: TimedFrom | None


class TimeSpent(_Answer):
    """Seconds of work. Builds run side by side, so the sum can exceed the time on the clock."""

    search_s: float
    build_s: float
    check_s: float
    measure_s: float
    finalists_s: float


class _Progress(_Answer):
    id: int
    state: State
    reason: str | None
    """Why it waits, or why it failed."""
    target: str | None
    device: str | None
    """None until a worker offers the target."""
    emulated: bool
    trials: int | None
    time_limit_s: float | None
    seed: int
    trials_done: int
    elapsed_s: float
    time_spent: TimeSpent
    created_at: datetime
    disturbed: bool
    """Whether one of the best times so far was taken on a disturbed device."""
    assembling: bool
    """Whether the best of each bucket is still to be checked as one bundle, and recorded."""

    @property
    def finished(self) -> bool:
        return self.state not in UNFINISHED and not self.assembling


class Task(_Progress):
    """In a job, `trials`, `time_limit_s` and `elapsed_s` are those of the whole job."""

    job_id: int | None
    workload: Workload
    stated_workload: dict[str, Any]
    """The workload without the fields that are at their defaults, as one would type it."""
    description: str
    weight: float
    buckets: list[str]
    """What each bucket covers; a trial's `bucket` is an index into this."""
    trials_by_status: dict[str, int]
    latency_us: float | None
    """That of `best`. Over a range, the best so far is known before there is a record."""
    default_latency_us: float | None
    """None if either time was disturbed."""
    best: Record | None
    why_no_record: str | None
    winner_withdrawn: bool
    """Whether its winner was withdrawn, so that `best` is the next best, or None."""
    phase: Literal["search", "finalists", "assembly"] | None
    """What workers are doing for it."""


class JobSummary(_Progress):
    """A job without its tasks."""

    name: str | None
    total_us: float | None
    """The weighted sum of the best times, once every task has one."""
    default_total_us: float | None
    timed_tasks: int
    """How many tasks have a time and have not failed. The next two sums cover only those."""
    timed_us: float | None
    timed_default_us: float | None
    """Here a task with no `default_latency_us` counts its own time, and so shows no gain."""
    tasks_by_state: dict[State, int]


class Job(JobSummary):
    tasks: list[Task]

    def summary(self) -> JobSummary:
        return JobSummary.model_validate(self.model_dump(exclude={"tasks"}))


class Lookup(_Answer):
    match: Literal["exact", "range", "nearest", "default"]
    verified: bool
    record: Record | None
    bundle_url: str
    note: str | None = None
    """Says so if the record is of the same CPU at another thread count."""


class SharedBuffer(_Answer):
    name: str
    offset: int
    bytes: int


class KernelUse(_Answer):
    """One kernel's launch, and what it takes of the device."""

    module: str
    kernel: str
    threads: int
    blocks: str
    shared_bytes: int = 0
    unmerged_bytes: int | None = None
    """The shared memory that it would take if no buffer reused another's bytes."""
    shared_limit: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    shared_map: list[SharedBuffer] = []


class Code(_Answer):
    toolchain: str
    sources: dict[str, str]
    """Generated source, by file name."""
    kernels: list[KernelUse]
    inputs: list[str]
    """The tensors that a call takes, by name."""
    constants: list[str]
    """Those among them that may be bound once."""


class Device(_Answer):
    key: str
    name: str
    kind: Literal["cpu", "cuda"]
    emulated: bool
    limits: dict[str, Any]
    memory_bytes: int
    workers: int


class Worker(_Answer):
    id: int
    name: str
    device: str
    emulated: bool
    state: Literal["idle", "busy", "draining", "set_aside"]
    reason: str | None
    operators: list[str]
    """Those that its installation has templates for."""
    driver: str
    version: str
    utilisation: float
    """The share of its life so far that it has spent on batches."""
    seen_at: datetime


class Access(_Answer):
    """What the caller's token allows."""

    roles: list[Literal["read", "submit"]]
    tokens_required: bool


class Problem(_Answer):
    """An error, as in RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    field: str | None = None
    cause: str
