"""The shared-memory accesses that no barrier has yet followed, and which of them clash."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from warptune_compiler.ir.expr import Binary, Const, Expr
from warptune_compiler.ir.intrinsic import Queue
from warptune_compiler.ir.memory import Buffer, Ring
from warptune_compiler.passes.accesses import Access


@dataclass(frozen=True)
class Touch:
    buffer: Buffer
    writes: bool
    start: int  # bytes, within the buffer
    end: int
    pattern: Expr | None  # the index, less its constant term
    queue: Queue | None

    @staticmethod
    def of(access: Access) -> Touch:
        buffer, index, element = access.ref.buffer, access.ref.index, access.ref.type.bytes
        start, end = 0, buffer.bytes
        if index.facts is not None and access.bytes is not None:
            start, end = index.facts.low * element, index.facts.high * element + access.bytes
        if isinstance(index, Binary) and index.op == "+" and isinstance(index.right, Const):
            index = index.left
        return Touch(buffer, access.writes, start, end, index, access.queue)


def clash(a: Touch, b: Touch, offsets: Mapping[Buffer, int]) -> bool:
    if not (a.writes or b.writes):
        return False
    if a.buffer is not b.buffer:
        first, second = offsets[a.buffer], offsets[b.buffer]
        return first < second + b.buffer.bytes and second < first + a.buffer.bytes
    if a.buffer.ring is not None:
        return False  # its protocol decides
    # Writes of one pattern are taken to fill different elements. The verifier holds them to that.
    if a.writes and b.writes and a.pattern == b.pattern:
        return False
    return a.start < b.end and b.start < a.end


@dataclass(frozen=True)
class Slots:
    """Of a cp.async ring."""

    ring: Ring
    free: int  # all threads are known to have released them
    released: int = 0  # since the last barrier
    landing: bool = False  # waited for since the last barrier: only the thread's own part is there


@dataclass(frozen=True)
class Hazards:
    pending: frozenset[Touch] = frozenset()
    issued: frozenset[Touch] = frozenset()  # asynchronous: each wait makes them pending again
    rings: tuple[Slots, ...] = ()

    def after_barrier(self) -> Hazards:
        rings = tuple(Slots(each.ring, each.free + each.released) for each in self.rings)
        return Hazards(frozenset(), self.issued, rings)

    def touched(self, touches: Iterable[Touch]) -> Hazards:
        new = frozenset(touches)
        return Hazards(self.pending | new, self.issued | {t for t in new if t.queue}, self.rings)

    def completed(self, queue: Queue) -> Hazards:
        return replace(self, pending=self.pending | {t for t in self.issued if t.queue is queue})

    def slots(self, ring: Ring | None) -> Slots | None:
        return next((each for each in self.rings if each.ring is ring), None)

    def with_slots(self, slots: Slots) -> Hazards:
        others = (each for each in self.rings if each.ring is not slots.ring)
        return replace(self, rings=tuple(sorted((*others, slots), key=lambda each: each.ring.name)))

    def merged(self, other: Hazards) -> Hazards:
        """What may hold after either of two paths."""
        result = Hazards(self.pending | other.pending, self.issued | other.issued, self.rings)
        for theirs in other.rings:
            ours = self.slots(theirs.ring) or theirs
            free = min(ours.free, theirs.free)
            total = min(ours.free + ours.released, theirs.free + theirs.released)
            result = result.with_slots(
                Slots(ours.ring, free, total - free, ours.landing or theirs.landing)
            )
        return result
