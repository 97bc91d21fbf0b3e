"""Drives a ring's protocol from a builder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import const
from warptune_compiler.ir.memory import Ref, Ring
from warptune_compiler.ir.stmt import RingStep, Step
from warptune_compiler.ir.types import U64


class Pipeline:
    """Owns a ring's stages, phases and barriers. Give `ring` to the buffers that it rotates."""

    def __init__(self, b: Builder, ring: Ring) -> None:
        self._b = b
        self.ring = ring
        self._step(Step.OPEN)

    @classmethod
    def of_copies(cls, b: Builder, stages: int) -> Pipeline:
        """Every thread fills the slots, by cp.async or by stores, and every thread uses them."""
        return cls(b, Ring(b.fresh("ring"), stages))

    @classmethod
    def of_boxes(
        cls, b: Builder, stages: int, stage_bytes: int, consumer_warps: int, cluster: int = 1
    ) -> Pipeline:
        """One thread of a role fills the slots by TMA, and the warps of another role use them."""
        name = b.fresh("ring")
        barriers = b.shared(f"{name}_barriers", U64, [2 * stages], align=8).buffer
        return cls(b, Ring(name, stages, barriers, stage_bytes, consumer_warps, cluster))

    @property
    def full_barrier(self) -> Ref:
        """For a TMA load: stands for the barrier of the slot being filled."""
        assert self.ring.barriers is not None
        return Ref(U64, self.ring.barriers, const(0))

    def acquire(self) -> None:
        self._step(Step.ACQUIRE)

    def commit(self) -> None:
        self._step(Step.COMMIT)

    @contextmanager
    def filling(self) -> Iterator[None]:
        self.acquire()
        yield
        self.commit()

    def wait(self, pending: int = 0) -> None:
        self._step(Step.WAIT, pending)

    def release(self) -> None:
        self._step(Step.RELEASE)

    def drain(self) -> None:
        self._step(Step.DRAIN)

    def _step(self, step: Step, pending: int = 0) -> None:
        self._b.add(RingStep(self.ring, step, pending))
