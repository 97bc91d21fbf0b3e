"""Places buffers in one allocation. Templates' limit checks and the emitted code both use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from warptune.internal.integers import round_up

BASE_ALIGN = 16  # of dynamic shared memory, as the hardware gives it

Request = tuple[int, int]
"""A buffer's bytes and alignment."""


class Placement(NamedTuple):
    offsets: tuple[int, ...]
    align: int
    bytes: int  # to ask for at launch, with the room to round the base up to `align`


def place(requests: Sequence[Request], live_together: Callable[[int, int], bool]) -> Placement:
    """First fit, strictest alignment first. `live_together` takes two requests' positions."""
    everyone = range(len(requests))
    conflicts = [[j for j in everyone if j != i and live_together(i, j)] for i in everyone]
    offsets: dict[int, int] = {}
    for i in sorted(everyone, key=lambda i: (-requests[i][1], -len(conflicts[i]), -requests[i][0])):
        taken = [(offsets[j], offsets[j] + requests[j][0]) for j in conflicts[i] if j in offsets]
        offsets[i] = _first_gap(*requests[i], taken)
    align = max([BASE_ALIGN, *(align for _, align in requests)])
    end = max((offsets[i] + requests[i][0] for i in everyone), default=0)
    return Placement(tuple(offsets[i] for i in everyone), align, end + align - BASE_ALIGN)


def shared_bytes(phases: Iterable[Iterable[Request]], always: Iterable[Request] = ()) -> int:
    """What a kernel's launch will ask for.

    The buffers of one phase are live together, and the `always` ones throughout. A ring's buffer
    counts all of its slots, each rounded up to the alignment.
    """
    tagged: list[tuple[int | None, Request]] = [(None, request) for request in always]
    tagged += [(i, request) for i, phase in enumerate(phases) for request in phase]
    return _bytes_of(tuple((phase, request) for phase, request in tagged if request[0]))


@lru_cache(maxsize=4096)  # a search asks for each of many schedules, and most are alike
def _bytes_of(tagged: tuple[tuple[int | None, Request], ...]) -> int:
    def live_together(i: int, j: int) -> bool:
        a, b = tagged[i][0], tagged[j][0]
        return a is None or b is None or a == b

    return place([request for _, request in tagged], live_together).bytes


def _first_gap(size: int, align: int, taken: list[tuple[int, int]]) -> int:
    offset = 0
    for start, end in sorted(taken):
        if offset + size <= start:
            break
        offset = max(offset, round_up(end, align))
    return offset
