"""What became of one candidate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from warptune.api import TimedFrom

Status = Literal["ok", "invalid", "rejected", "build_error", "wrong_result", "fault", "timeout"]
"""`invalid`: outside the search space. `rejected`: by the verifier. `fault`: it crashed."""

MAX_MESSAGE = 4000


class Outcome(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    schedule: dict[str, Any]
    status: Status
    latency_us: float | None = Field(default=None, ge=0)
    disturbed: bool = False  # the time could not be taken on a quiet device
    timed_from: TimedFrom | None = None
    error: float | None = Field(default=None, ge=0)  # relative to the float64 reference
    exact: bool | None = None  # small integers had to give the exact result, and did
    message: str = Field(default="", max_length=MAX_MESSAGE)  # why it failed, or was disturbed
    source_hash: str = ""
    toolchain: str = ""
    driver: str = ""
    build_s: float = Field(default=0.0, ge=0)
    check_s: float = Field(default=0.0, ge=0)
    measure_s: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _only_a_right_kernel_has_a_time(self) -> Self:
        if not self.ok and self.latency_us is not None:
            raise ValueError(f"latency_us: a trial with status {self.status} has no time")
        return self

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def amended(self, **fields: object) -> Outcome:
        """A copy with these fields changed. Unlike `model_copy`, it is validated."""
        return Outcome.model_validate(dict(self) | fields)

    def as_built(self, driver: str) -> Outcome:
        """A copy for a new run under this driver, with nothing that an earlier run has found."""
        return Outcome(
            schedule=self.schedule,
            status=self.status,
            message="" if self.ok else self.message,
            source_hash=self.source_hash,
            toolchain=self.toolchain,
            driver=driver,
            build_s=self.build_s,
        )


def rank(latency_us: float, disturbed: bool) -> tuple[bool, float]:
    """The order of times, best first. No disturbed time comes before a quiet one."""
    return disturbed, latency_us


def joint_timed_from(parts: Iterable[TimedFrom | None]) -> TimedFrom | None:
    """For a mean of times: the cache, if any of them came from there."""
    known = set(parts) - {None}
    if not known:
        return None
    return "cache" if "cache" in known else "memory"


def shorten(message: str) -> str:
    """Fit a compiler's or a dying process's output into a trial, keeping both its ends."""
    message = message.replace("\0", "").strip()  # PostgreSQL stores no NUL
    if len(message) <= MAX_MESSAGE:
        return message
    gap = "\n[...]\n"
    half = (MAX_MESSAGE - len(gap)) // 2
    return message[:half] + gap + message[-half:]
