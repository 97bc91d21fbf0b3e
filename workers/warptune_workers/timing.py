"""How times are taken and summed up. Candidates, finalists and benchmark peers all go this way."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Sampler = Callable[[float], float]
"""Runs a kernel for about that many seconds, and gives its median time a call in microseconds."""

_CLEAR_LOSS = 1.5  # times the best so far
_STEADY = 1.03  # the median round over the lower-quartile round
_SHORTEST_SAMPLE_S = 1e-4
_WARM_UP_SHARE = 0.3
_SHORTEST_ROUND, _FEWEST_ROUNDS = 0.25, 3  # under a time limit; the first is a share of the usual


@dataclass(frozen=True)
class Method:
    """Timing goes in short rounds, so that a disturbance spoils some of them and not the result."""

    round_s: float
    least_rounds: int
    most_rounds: int  # taken only while the rounds disagree
    loser_rounds: int
    quantile: float


@dataclass(frozen=True)
class Methods:
    trial: Method
    final: Method


# Another tenant of a CPU can only add time, so a low quantile is the stable figure there.
CPU = Methods(Method(0.012, 6, 18, 3, 0.25), Method(0.020, 12, 30, 12, 0.25))
GPU = Methods(Method(0.004, 3, 8, 1, 0.5), Method(0.015, 10, 20, 10, 0.5))
# The emulator's clock is a function of its counts, so one launch says it all.
EMULATED = Methods(Method(0.0, 1, 1, 1, 0.5), Method(0.0, 1, 1, 1, 0.5))


def time_interleaved(
    runners: Sequence[Sequence[Sampler]], method: Method, best_us: float | None = None
) -> list[float]:
    """Time runners in interleaved rounds. One that has several sizes gets their geometric mean."""
    return summarize(take_rounds(runners, method, best_us), method)


def take_rounds(
    runners: Sequence[Sequence[Sampler]],
    method: Method,
    best_us: float | None = None,
    allowed_s: float = math.inf,
) -> list[list[float]]:
    """Each runner's time in each round. `allowed_s` makes the rounds shorter, and then fewer."""
    rounds: list[list[float]] = [[] for _ in runners]
    samplers = sum(map(len, runners))
    fitting_s = allowed_s / (method.least_rounds * samplers)
    round_s = min(method.round_s, max(fitting_s, _SHORTEST_ROUND * method.round_s))
    usual_s = 2 * method.most_rounds * round_s * samplers
    start = time.perf_counter()
    for done in range(1, method.most_rounds + 1):
        for place in range(len(runners)):
            index = (place + done - 1) % len(runners)  # nobody always follows the same pause
            rounds[index].append(_geometric_mean([run(round_s) for run in runners[index]]))
        losing = best_us is not None and min(map(min, rounds)) > _CLEAR_LOSS * best_us
        if losing and done >= method.loser_rounds:
            break
        if done >= method.least_rounds and all(map(_steady, rounds)):
            break
        spent_s = time.perf_counter() - start
        if 2 * done >= method.least_rounds and spent_s > usual_s:
            break  # single calls outlast a round
        if done >= _FEWEST_ROUNDS and spent_s * (done + 1) / done > allowed_s:
            break
    return rounds


def summarize(rounds: Sequence[Sequence[float]], method: Method) -> list[float]:
    return [float(np.quantile(times, method.quantile)) for times in rounds]


def _steady(times: Sequence[float]) -> bool:
    low, middle = np.quantile(times, [0.25, 0.5])
    return bool(middle <= _STEADY * low)


def _geometric_mean(times: Sequence[float]) -> float:
    return times[0] if len(times) == 1 or min(times) <= 0 else statistics.geometric_mean(times)


def wall_clock(call: Callable[[], object]) -> Sampler:
    """A sampler for a synchronous call."""

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    def sample(seconds: float) -> float:
        # The first calls wake the threads and fill the caches, unless one fills the whole round.
        start = time.perf_counter()
        latest = seconds_each(1)
        if latest > 5 * seconds:
            return latest * 1e6
        while time.perf_counter() - start < _WARM_UP_SHARE * seconds:
            latest = seconds_each(1)
        count = 1 + int(_SHORTEST_SAMPLE_S / max(latest, 1e-7))
        times = [seconds_each(count)]
        while time.perf_counter() - start < seconds:
            times.append(seconds_each(count))
        return statistics.median(times) * 1e6

    return sample


def wait_for_spinning_threads(limit_s: float = 0.5) -> None:
    """OpenMP and BLAS threads spin for a while after a call. Return once this process is idle."""
    step_s = 0.005  # CPU time of other threads is booked once a scheduler tick
    for _ in range(round(limit_s / step_s)):
        before = time.process_time()
        time.sleep(step_s)
        if time.process_time() - before < 0.2 * step_s:
            return
