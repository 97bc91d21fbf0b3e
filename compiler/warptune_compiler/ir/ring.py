"""Drives a ring's protocol from a builder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, select
from warptune_compiler.ir.memory import Index, Ref, Ring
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
        cls,
        b: Builder,
        stages: int,
        stage_bytes: int,
        consumer_warps: int,
        cluster: int = 1,
        alternates: bool = False,
    ) -> Pipeline:
        """One thread of a role fills the slots by TMA, and the warps of another role use them.

        If it `alternates`, two roles of `consumer_warps` each use the slots of alternate tiles.
        """
        name = b.fresh("ring")
        barriers = b.shared(f"{name}_barriers", U64, [2 * stages], align=8).buffer
        return cls(
            b, Ring(name, stages, barriers, stage_bytes, consumer_warps, cluster, alternates)
        )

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

    @contextmanager
    def consuming(self, consumer: int, slots: Index, first: Expr, last: Expr) -> Iterator[None]:
        """The waits for one tile, by consumer 0 or 1, after the other's for the tile before.

        Every tile takes `slots` slots. `first` and `last` say where it is among the block's tiles.
        """
        skipped = select(first, 0, slots)
        self._b.add(RingStep(self.ring, Step.TAKE_OVER, consumer=consumer, value=skipped))
        yield
        self._b.add(RingStep(self.ring, Step.HAND_OVER, consumer=consumer, value=~last))

    def drain(self) -> None:
        self._step(Step.DRAIN)

    def _step(self, step: Step, pending: int = 0) -> None:
        self._b.add(RingStep(self.ring, step, pending))
