"""What became of one candidate."""

from __future__ import annotations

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
    message: str = Field(default="", max_length=MAX_MESSAGE)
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


def shorten(message: str) -> str:
    """Fit a compiler's or a dying process's output into a trial, keeping both its ends."""
    message = message.replace("\0", "").strip()  # PostgreSQL stores no NUL
    if len(message) <= MAX_MESSAGE:
        return message
    gap = "\n[...]\n"
    half = (MAX_MESSAGE - len(gap)) // 2
    return message[:half] + gap + message[-half:]
