"""Quick times of a few calls side by side, taken again if something else disturbed them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from warptune.internal.stalls import watch_for_stalls
from warptune.torch._cuda_graphs import capture

Call = Callable[[], object]

_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5
_ROUND_S = 0.003
_LONG_CALL_S = 0.2  # which needs no warming up
_LONG_TIMING_S = 4.0
_CALLS_IN_A_GRAPH = 10
_PATIENCE_S, _PAUSE_S = 2.0, 0.1


class Timing(NamedTuple):
    times_us: list[float]
    disturbance: str | None  # why these times cannot be trusted


class Timer:
    """It waits for a quiet CPU, but no longer than a few seconds over all of its timings."""

    def __init__(self) -> None:
        self._patience_s = _PATIENCE_S

    def time(
        self,
        calls: Sequence[Call],
        device: torch.device,
        round_s: float = _ROUND_S,
        *,
        without_python: bool = False,
    ) -> Timing:
        """`without_python` leaves out the cost of launching on a GPU, by replaying graphs."""
        if device.type == "cuda" and without_python:
            graphs = [capture(_repeated(each), device)[0] for each in calls]
            times = times_us([each.replay for each in graphs], device, round_s)
            return Timing([each / _CALLS_IN_A_GRAPH for each in times], None)
        while True:
            start, stalled = time.perf_counter(), watch_for_stalls()
            timing = Timing(times_us(calls, device, round_s), stalled())
            again_s = time.perf_counter() - start + _PAUSE_S
            if timing.disturbance is None or again_s > self._patience_s:
                return timing
            self._patience_s -= again_s
            time.sleep(_PAUSE_S)


def times_us(calls: Sequence[Call], device: torch.device, round_s: float) -> list[float]:
    """The best of a few interleaved rounds, since a disturbance can only add time."""
    best, start = [math.inf] * len(calls), time.perf_counter()
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _LONG_TIMING_S:
            break
        for i, call in enumerate(calls):
            first_s = _seconds_each(call, device, 0)
            later_s = first_s if first_s > _LONG_CALL_S else _seconds_each(call, device, round_s)
            best[i] = min(best[i], 1e6 * later_s)
    return best


def _seconds_each(call: Call, device: torch.device, round_s: float) -> float:
    count, start = 0, _now(device)
    while count == 0 or time.perf_counter() - start < round_s:
        call()
        count += 1
    return (_now(device) - start) / count


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _repeated(call: Call) -> Call:
    def repeated() -> None:
        for _ in range(_CALLS_IN_A_GRAPH):
            call()

    return repeated
