"""What a worker and the service say to each other about a batch."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from warptune.api import LimitedBy
from warptune.errors import WarptuneError
from warptune_workers.outcome import MAX_MESSAGE, Outcome

VERSION_HEADER = "Warptune-Version"

Id = Annotated[int, Field(ge=0, lt=2**31)]
Amount = Annotated[float, Field(ge=0, le=1e15)]
Name = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f]*$")]
Message = Annotated[str, Field(max_length=MAX_MESSAGE, pattern=r"^[^\x00]*$")]

Kind = Literal["trials", "finalists", "assembly"]
"""`finalists`: time a search's best again. `assembly`: check the buckets' winners as one bundle.

In an `assembly` batch, an empty schedule stands for a bucket's default, which is timed as well.
"""

WorkerState = Literal["on", "draining", "set_aside", "gone"]


class Unreachable(WarptuneError):
    """The service or its database is away. The same call may be made again."""


class Refused(WarptuneError):
    """The service will not deal with this worker, whose token or version is wrong."""


class _Data(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class Registration(_Data):
    name: Name
    version: Name
    device: dict[str, Any]
    slots: int = Field(ge=1, le=8)  # batches that it takes at once
    operators: list[Name] = Field(max_length=256)  # those that it has templates for


class RegisterResponse(_Data):
    worker_id: Id
    heartbeat_s: float


class Lease(_Data):
    """The right to report on a batch. A later attempt voids it."""

    batch_id: Id
    attempt: Id


class Heartbeat(_Data):
    worker_id: Id
    state: WorkerState
    leases: list[Lease] = Field(max_length=8)
    busy_s: Amount
    reason: Message = ""  # why it is set aside


class HeartbeatResponse(_Data):
    revoked: list[Lease]  # their tasks have ended, or their batches have been taken back


class Claim(_Data):
    worker_id: Id
    batch_id: Id


class Batch(_Data):
    lease: Lease
    kind: Kind
    workload: dict[str, Any]
    schedules: dict[int, dict[str, Any]]  # by position; an earlier attempt's trials are left out
    best_us: float | None
    best_disturbed: bool = False
    allowed_s: float | None = None  # its part of the job's time limit


class Winner(_Data):
    outcome: Outcome
    algorithm: Name | None
    tf32: bool
    bundle: bytes
    limit_us: Amount | None = None  # the least time that the device's measured limits allow
    limited_by: LimitedBy | None = None


class TrialResult(_Data):
    position: Id
    outcome: Outcome
    winner: Winner | None = None  # if the trial beats all before it


class Report(_Data):
    lease: Lease
    results: list[TrialResult] = Field(max_length=64)


class ReportResponse(_Data):
    proceed: bool


class BatchResult(_Data):
    """`released`: through no fault of the batch. `crashed`: perhaps through its fault."""

    lease: Lease
    verdict: Literal["done", "released", "crashed", "failed"]
    message: Message = ""
    winner: Winner | None = None
    latencies_us: list[Amount | None] = []  # of the finalists or the defaults, by position
    seconds: Amount = 0.0


class WorkQueue(Protocol):
    """The service, as a worker sees it. Repeating a call that went unanswered does no harm."""

    def register(self, registration: Registration) -> RegisterResponse: ...

    def heartbeat(self, beat: Heartbeat) -> HeartbeatResponse: ...

    def claim(self, claim: Claim) -> Batch | None:
        """None if the batch is taken or no longer wanted."""

    def report(self, report: Report) -> ReportResponse: ...

    def close(self, result: BatchResult) -> None: ...


def compatible(ours: str, theirs: str) -> bool:
    """Search spaces and messages change only between minor releases."""
    return ours.split(".")[:2] == theirs.split(".")[:2]
