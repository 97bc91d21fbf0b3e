"""Times GPU work by events around replays of a graph. Candidates and peers both go this way."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence

from warptune.api import TimedFrom
from warptune.internal.cuda.driver import check, cu
from warptune.internal.cuda.memory import Handle
from warptune.internal.integers import cdiv
from warptune.workloads import Workload
from warptune_workers.timing import Sampler

_MOST_SETS = 256  # each costs allocations and a binding, in every trial
_MOST_REPLAYS = 200
_LEAST_CALLS = 16
_GRAPH_FLOPS = 2e11


def least_calls(workload: Workload) -> int:
    """In a graph, so that its own launch counts for little. Slow calls need fewer."""
    return min(_LEAST_CALLS, math.ceil(_GRAPH_FLOPS / workload.flops))


def set_count(bytes_each: int, l2_bytes: int) -> int:
    """How many sets of tensors to rotate through, so that none is still in L2 at its next use.

    Where that would take too many there is one, so that the time is plainly that from L2.
    """
    return 1 if timed_from(bytes_each, l2_bytes) == "cache" else _sets_needed(bytes_each, l2_bytes)


def timed_from(bytes_each: int, l2_bytes: int) -> TimedFrom:
    return "memory" if _sets_needed(bytes_each, l2_bytes) <= _MOST_SETS else "cache"


def _sets_needed(bytes_each: int, l2_bytes: int) -> int:
    """Between two uses of a set, twice as many other bytes as L2 holds go through it."""
    return 1 if bytes_each >= 2 * l2_bytes else 1 + cdiv(2 * l2_bytes, bytes_each)


def capture(device: int, stream: int, calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
    """Record calls that launch on `stream`. Returns what replays them there."""
    check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        for call in calls:
            call()
    finally:
        ended = cu.cuStreamEndCapture(stream)
    graph = check(ended)
    executable = Handle(device, check(cu.cuGraphInstantiate(graph, 0)), cu.cuGraphExecDestroy)
    check(cu.cuGraphDestroy(graph))

    def replay(held: object = calls) -> None:  # the graph points into what the calls hold
        check(cu.cuGraphLaunch(executable.value, stream))

    return replay


def replay_sampler(device: int, stream: int, replay: Callable[[], object], calls: int) -> Sampler:
    """`replay` launches a graph of `calls` calls on `stream`."""
    start, end = (Handle(device, check(cu.cuEventCreate(0)), cu.cuEventDestroy) for _ in range(2))

    def timed(replays: int, lead: bool) -> float:
        if lead:  # keeps the GPU busy while the timed replays are queued
            replay()
        check(cu.cuEventRecord(start.value, stream))
        for _ in range(replays):
            replay()
        check(cu.cuEventRecord(end.value, stream))
        check(cu.cuEventSynchronize(end.value))
        return float(check(cu.cuEventElapsedTime(start.value, end.value))) / 1000 / replays

    def sample(seconds: float) -> float:
        each = timed(1, lead=False)
        if each < seconds:
            replays = min(1 + int(seconds / 3 / max(each, 1e-6)), _MOST_REPLAYS)
            each = statistics.median(timed(replays, lead=True) for _ in range(3))
        return each * 1e6 / calls

    return sample
