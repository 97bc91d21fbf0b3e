"""A ring's protocol, as one thread goes through it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir.memory import Buffer, Ring
from warptune_compiler.ir.stmt import RingStep, Step
from warptune_compiler.verify.races import Record, check_buffer


@dataclass(frozen=True)
class Stages:
    ring: Ring
    opening: bool  # its mbarriers are set up, and no barrier has told the others
    filling: frozenset[Record] | None = None
    delivered: int = 0  # bytes that TMA brings to the slot being filled
    queued: int = 0  # committed, and not waited for
    held: int = 0
    released: int = 0  # since the last barrier
    unseen: bool = False  # waited for since the last barrier
    signalled: bool = False  # other blocks may still touch this one's memory
    consuming: bool = False  # between a take-over and a hand-over

    def after_barrier(self, cluster: bool) -> Stages:
        everyone = cluster or self.ring.cluster == 1
        return replace(
            self,
            opening=self.opening and not everyone,
            signalled=self.signalled and not everyone,
            released=0,
            unseen=False,
        )

    def step(self, stmt: RingStep, threads: int) -> Stages:
        self._require(
            not self.opening, "is used before a barrier follows the set-up of its mbarriers"
        )
        by_tma = self.ring.barriers is not None
        stages = replace(self, signalled=self.ring.cluster > 1)
        if stmt.step is Step.ACQUIRE:
            self._require(self.filling is None, "acquires a slot before committing the last")
            self._require(not by_tma or threads == 1, f"is filled by {threads} threads, not one")
            busy = self.queued + self.held + self.released
            self._require(
                busy < self.ring.stages, "refills a slot with no release and barrier after its use"
            )
            return replace(stages, filling=frozenset())
        if stmt.step is Step.COMMIT:
            self._check_fill()
            return replace(stages, filling=None, delivered=0, queued=self.queued + (not by_tma))
        if stmt.step is Step.DRAIN:
            self._require(self.filling is None, "drains with a slot uncommitted")
            return replace(self, queued=0, held=0)
        users = 32 * self.ring.consumer_warps
        self._require(
            not by_tma or threads == users, f"counts {users} consumers, but has {threads}"
        )
        if stmt.step in (Step.TAKE_OVER, Step.HAND_OVER):
            return stages._alternated(stmt.step is Step.TAKE_OVER)
        if stmt.step is Step.WAIT:
            self._require(
                self.consuming or not self.ring.alternates,
                "is waited for by a consumer that has not taken over",
            )
            self._require(
                by_tma or self.queued > stmt.pending,
                "waits, but leaves the slot's copies in flight",
            )
            self._require(self.held < self.ring.stages, "waits while holding every slot")
            return replace(
                stages, queued=self.queued - (not by_tma), held=self.held + 1, unseen=not by_tma
            )
        self._require(self.held > 0, "releases a slot that it has not waited for")
        return replace(stages, held=self.held - 1, released=self.released + (not by_tma))

    def access(self, record: Record, delivered: int) -> Stages:
        name = record.buffer.name
        if record.writes:
            if self.filling is None:
                raise VerifyError(
                    f"{name} is written outside an acquire and commit of {self.ring.name}"
                )
            return replace(
                self, filling=self.filling | {record}, delivered=self.delivered + delivered
            )
        self._require(self.held > 0, f"has no wait before a read of {name}")
        self._require(not self.unseen, f"has no barrier between its wait and a read of {name}")
        return self

    def _alternated(self, takes: bool) -> Stages:
        self._require(self.ring.alternates, "has one consumer, with nobody to alternate with")
        self._require(self.consuming != takes, "must be taken over and handed over alternately")
        self._require(not (takes and self.held), "is taken over with a slot not yet released")
        return replace(self, consuming=takes)

    def _check_fill(self) -> None:
        if self.filling is None:
            raise VerifyError(f"{self.ring.name} commits a slot that it has not acquired")
        buffers: set[Buffer] = {record.buffer for record in self.filling}
        for buffer in buffers:
            check_buffer(buffer, [record for record in self.filling if record.buffer is buffer])
        expected = self.ring.stage_bytes
        self._require(
            self.delivered == expected,
            f"expects {expected} bytes a slot, but gets {self.delivered}",
        )

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise VerifyError(f"{self.ring.name} {problem}")
