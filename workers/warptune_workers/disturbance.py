"""Notices a timing that something else disturbed, and takes it again within a bound."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from warptune_workers.messages import Message
from warptune_workers.timing import Method, Sampler, summarize, take_rounds

_PAUSE_S = 0.1
_MOST_SPREAD = 2.0  # a result over its fastest round; a noisy virtual machine stays below this
_FIRST_CREDIT_S, _MOST_CREDIT_S = 2.0, 10.0
_EARNED_SHARE = 0.1  # of the time that passes


class Sensor(Protocol):
    """Tells whether a device is quiet. Each answer is None, or else what disturbs it."""

    def probe(self) -> str | None:
        """How the device is now, by a known kernel."""

    def watch(self) -> Callable[[], str | None]:
        """Begin to watch. What is returned tells how the device has been since."""


class AlwaysQuiet:
    """The emulator's sensor. Its times are a function of its counts."""

    def probe(self) -> None:
        return None

    def watch(self) -> Callable[[], None]:
        return self.probe


class Timing(Message):
    latencies_us: list[float]
    disturbance: str | None  # why these times cannot be trusted
    waited_s: float  # on waiting, and on timings that were thrown away


class Patience:
    """The time that may go on waiting for quiet: two seconds, and a tenth of what passes.

    So a short disturbance is waited out, and one that never ends slows tuning by a tenth.
    """

    def __init__(self) -> None:
        self._credit_s, self._counted_at = _FIRST_CREDIT_S, time.monotonic()

    def available_s(self) -> float:
        before, self._counted_at = self._counted_at, time.monotonic()
        earned_s = _EARNED_SHARE * (self._counted_at - before)
        self._credit_s = min(self._credit_s + earned_s, _MOST_CREDIT_S)
        return max(self._credit_s, 0.0)

    def spend(self, seconds: float) -> None:
        self._credit_s -= seconds


def time_quietly(
    sensor: Sensor,
    runners: Sequence[Sequence[Sampler]],
    method: Method,
    patience_s: float,
    *,
    best_us: float | None = None,
    allowed_s: float = math.inf,
) -> Timing:
    """Time runners as `time_interleaved` does, on a quiet device if `patience_s` brings one.

    `allowed_s` cuts each attempt short.
    """
    began = time.perf_counter()
    while True:
        while time.perf_counter() + _PAUSE_S < began + patience_s and sensor.probe():
            time.sleep(_PAUSE_S)
        waited_s, meanwhile = time.perf_counter() - began, sensor.watch()
        rounds = take_rounds(runners, method, best_us, allowed_s)
        latencies_us = summarize(rounds, method)
        disturbance = meanwhile() or _spread(latencies_us, rounds) or sensor.probe()
        if disturbance is None or time.perf_counter() > began + patience_s:
            return Timing(latencies_us=latencies_us, disturbance=disturbance, waited_s=waited_s)


def _spread(latencies_us: Sequence[float], rounds: Sequence[Sequence[float]]) -> str | None:
    for latency_us, times in zip(latencies_us, rounds, strict=True):
        if latency_us > _MOST_SPREAD * min(times) > 0:
            return f"most rounds took {latency_us / min(times):.1f} times as long as the fastest"
    return None
