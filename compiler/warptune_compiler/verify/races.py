"""Looks for a race among the shared accesses between two barriers, byte by byte."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir.memory import Buffer

ANYONE = -2  # an asynchronous unit, or a thread that is not known
_NOBODY = -1


@dataclass(frozen=True)
class Record:
    """One instruction's accesses. The arrays are kept as bytes, so that equal records are one."""

    buffer: Buffer
    writes: bool
    size: int
    starts: bytes  # within the buffer, as int64
    threads: bytes

    @staticmethod
    def whole(buffer: Buffer, writes: bool) -> Record:
        return Record(
            buffer, writes, buffer.bytes, np.int64(0).tobytes(), np.int64(ANYONE).tobytes()
        )

    def by_anyone(self) -> Record:
        anyone = np.full(len(self.threads) // 8, ANYONE, np.int64).tobytes()
        return Record(self.buffer, self.writes, self.size, self.starts, anyone)


def overlap(a: Buffer, b: Buffer, offsets: Mapping[Buffer, int]) -> bool:
    return max(offsets[a], offsets[b]) < min(offsets[a] + a.bytes, offsets[b] + b.bytes)


def check_interval(records: Collection[Record], offsets: Mapping[Buffer, int]) -> None:
    by_buffer: dict[Buffer, list[Record]] = defaultdict(list)
    for record in records:
        by_buffer[record.buffer].append(record)
    written = {record.buffer for record in records if record.writes}
    for a, b in itertools.combinations(sorted(by_buffer, key=lambda each: each.name), 2):
        if overlap(a, b, offsets) and written & {a, b}:
            raise VerifyError(
                f"{a.name} and {b.name} share bytes, and no barrier or wait separates their uses"
            )
    for buffer in written:
        if buffer.ring is None:
            check_buffer(buffer, by_buffer[buffer])


def check_buffer(buffer: Buffer, records: Collection[Record]) -> None:
    unit = int(np.gcd.reduce([np.gcd.reduce(_ints(r.starts), initial=r.size) for r in records]))
    owner = np.full(buffer.bytes // unit + 1, _NOBODY)
    for record in sorted(records, key=lambda record: not record.writes):
        cells = _ints(record.starts)[:, None] // unit + np.arange(record.size // unit)
        threads = _ints(record.threads)[:, None]
        before = owner[cells]
        clashes = (before != _NOBODY) & ((before != threads) | (threads == ANYONE))
        if record.writes and not clashes.any():
            owner[cells] = threads
            clashes = (before := owner[cells]) != threads
        if clashes.any():
            at = tuple(np.argwhere(clashes)[0])
            raise VerifyError(
                f"byte {cells[at] * unit} of {buffer.name} is written by {_who(before[at])} and "
                f"{'written' if record.writes else 'read'} by {_who(threads[at[0], 0])}, "
                "with no barrier or wait between"
            )


def _ints(data: bytes) -> NDArray[np.int64]:
    return np.frombuffer(data, np.int64)


def _who(thread: int) -> str:
    return "an asynchronous or unknown thread" if thread == ANYONE else f"thread {thread}"
