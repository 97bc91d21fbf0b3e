"""All that one path through a kernel has done to shared memory, and what it may do next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir.intrinsic import Intrinsic, Queue
from warptune_compiler.ir.memory import Buffer, Ring, Scope
from warptune_compiler.ir.stmt import RingStep, Step
from warptune_compiler.verify.races import Record, check_interval, overlap
from warptune_compiler.verify.rings import Stages

Offsets = Mapping[Buffer, int]
Threads = int
"""A set of threads, one bit each."""

_OLDEST = 16  # ages stop here, so that a loop's histories come to repeat


@dataclass(frozen=True)
class Flight:
    """An asynchronous access that no wait has completed."""

    record: Record
    queue: Queue
    issuers: Threads
    commits: int = 0  # since it was issued
    slots: int = 0  # its ring's waits since it was issued


@dataclass(frozen=True)
class History:
    recent: frozenset[Record] = frozenset()  # since the last barrier
    flights: frozenset[Flight] = frozenset()
    rings: frozenset[Stages] = frozenset()
    live: frozenset[Buffer] = frozenset()  # written since they were declared
    lost: frozenset[tuple[Buffer, Buffer]] = frozenset()  # the first, to a write of the second
    undrained: frozenset[Buffer] = frozenset()
    unfenced: frozenset[Buffer | Ring] = frozenset()  # written, with no proxy fence since
    fenced: frozenset[Buffer | Ring] = frozenset()  # fenced, with no barrier since
    unpublished: frozenset[Buffer] = frozenset()  # written since the last cluster barrier
    visited: frozenset[Buffer] = frozenset()  # read by other blocks since then

    def declared(self, buffer: Buffer) -> History:
        lost = frozenset(pair for pair in self.lost if pair[0] is not buffer)
        return replace(self, live=self.live - {buffer}, lost=lost)

    def accessed(
        self, record: Record, how: Intrinsic | None, issuers: Threads, offsets: Offsets
    ) -> History:
        buffer, queue = record.buffer, how.issues if how else None
        flights = self.flights
        if queue is not None and not (buffer.ring and record.writes):
            flights |= {Flight(record, queue, issuers)}
        if buffer.scope is Scope.LOCAL:
            if queue is None and any(each.record.buffer is buffer for each in flights):
                raise VerifyError(
                    f"{buffer.name} is touched before the wait for the wgmma that uses it"
                )
            return replace(self, flights=flights)
        by_proxy = how is not None and how.async_proxy
        if (
            by_proxy
            and not record.writes
            and (buffer.ring or buffer) in self.unfenced | self.fenced
        ):
            raise VerifyError(
                f"{buffer.name} is read asynchronously with no proxy fence and barrier before"
            )
        now = replace(self._occupied(record, offsets), flights=flights)
        if buffer.ring is not None:
            delivered = record.size * how.blocks if how and queue is Queue.MBARRIER else 0
            now = now._with(now._stages(buffer.ring).access(record, delivered))
            whole = Record.whole(buffer, record.writes)
            return replace(now, recent=now.recent | {whole}, undrained=now.undrained | {buffer})
        if record.writes:
            now = replace(now, unfenced=now.unfenced | {buffer})
        return now if queue else replace(now, recent=now.recent | {record})

    def exchanged(self, buffer: Buffer, writes: bool, offsets: Offsets) -> History:
        """After a write, or another block's read. The blocks of a cluster all run the same code."""
        for other in self.visited if writes else self.unpublished:
            if overlap(buffer, other, offsets):
                read, written = (other, buffer) if writes else (buffer, other)
                raise VerifyError(
                    f"no cluster barrier separates a write of {written.name} "
                    f"from another block's read of {read.name}"
                )
        if writes:
            return replace(self, unpublished=self.unpublished | {buffer})
        return replace(self, visited=self.visited | {buffer})

    def controlled(
        self, how: Intrinsic, threads: Threads, everyone: bool, offsets: Offsets
    ) -> History:
        """After a commit, a wait or a fence that `threads` are sure to run."""
        if how.fences_proxy and everyone:
            flying = {each.record.buffer for each in self.flights if each.record.writes}
            return replace(
                self, unfenced=self.unfenced & flying, fenced=self.fenced | self.unfenced
            )
        theirs = {each for each in self.flights if not each.issuers & ~threads}
        if how.commits:
            aged = {
                replace(f, commits=min(f.commits + 1, _OLDEST)) if f.queue is how.commits else f
                for f in theirs
            }
            return replace(self, flights=self.flights - theirs | aged)
        done = {each for each in theirs if each.queue is how.waits and each.commits > how.pending}
        if done:
            self.check(offsets)
        landed = {each.record for each in done if each.record.buffer.scope is Scope.SHARED}
        return replace(self, flights=self.flights - done, recent=self.recent | landed)

    def stepped(self, stmt: RingStep, threads: int) -> History:
        ring = stmt.ring
        if stmt.step is Step.OPEN:
            return self._with(Stages(ring, opening=ring.barriers is not None))
        stages = self._stages(ring)
        reading = {each for each in self.flights if each.record.buffer.ring is ring}
        now = self._with(stages.step(stmt, threads))
        for each in reading:
            if stmt.step is Step.DRAIN or (
                stmt.step is Step.RELEASE and each.slots >= stages.held - 1
            ):
                raise VerifyError(
                    f"{each.record.buffer.name} is given up before the wait for its reader"
                )
        if stmt.step is Step.WAIT:
            older = {replace(each, slots=min(each.slots + 1, _OLDEST)) for each in reading}
            unfenced = now.unfenced if ring.barriers else now.unfenced | {ring}
            return replace(now, flights=now.flights - reading | older, unfenced=unfenced)
        if stmt.step is Step.DRAIN:
            drained = {buffer for buffer in now.undrained if buffer.ring is ring}
            landing = {Record.whole(buffer, True) for buffer in drained if ring.barriers is None}
            return replace(now, undrained=now.undrained - drained, recent=now.recent | landing)
        return now

    def synchronised(self, cluster: bool, offsets: Offsets) -> History:
        self.check(offsets)
        rings = frozenset(each.after_barrier(cluster) for each in self.rings)
        now = replace(self, recent=frozenset(), fenced=frozenset(), rings=rings)
        return replace(now, unpublished=frozenset(), visited=frozenset()) if cluster else now

    def check(self, offsets: Offsets) -> None:
        flying = (each.record for each in self.flights if each.record.buffer.scope is Scope.SHARED)
        check_interval([*self.recent, *(record.by_anyone() for record in flying)], offsets)

    def check_exit(self, offsets: Offsets) -> None:
        self.check(offsets)
        for each in self.flights:
            if not each.record.writes:
                raise VerifyError(
                    f"it ends before the wait for a read of {each.record.buffer.name}"
                )
        for buffer in self.visited:
            raise VerifyError(f"it ends while other blocks may read {buffer.name}")
        for stages in self.rings:
            if stages.signalled:
                raise VerifyError(f"it ends while other blocks may signal {stages.ring.name}")

    def _occupied(self, record: Record, offsets: Offsets) -> History:
        buffer = record.buffer
        displaced = {
            other for other in self.live if other is not buffer and overlap(other, buffer, offsets)
        }
        taken = [by for loser, by in self.lost if loser is buffer]
        mbarriers = (each.ring.barriers for each in self.rings if each.ring.barriers in offsets)
        taken += [each for each in mbarriers if each and overlap(each, buffer, offsets)]
        taken += displaced & self.undrained
        if taken:
            raise VerifyError(
                f"{buffer.name} and {taken[0].name} are live together, and they overlap"
            )
        if not record.writes:
            return self
        return replace(
            self, live=self.live | {buffer}, lost=self.lost | {(r, buffer) for r in displaced}
        )

    def _stages(self, ring: Ring) -> Stages:
        for each in self.rings:
            if each.ring is ring:
                return each
        raise VerifyError(f"{ring.name} is used before it is opened")

    def _with(self, stages: Stages) -> History:
        others = {each for each in self.rings if each.ring is not stages.ring}
        return replace(self, rings=frozenset({*others, stages}))
