"""What all CPU templates share: the knobs for their threads, and the cost model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from warptune.operators.fused import FusedWorkload
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.gating import Gating
from warptune_compiler.parts.template import Template, W
from warptune_compiler.space import Config, Knob, Value
from warptune_compiler.targets import CpuTarget

_LONGEST_SHARE_US = 250  # with more work than this for each thread, more threads always win

F = TypeVar("F", bound=FusedWorkload)


class ThreadedTemplate(Template[W, CpuTarget]):
    """A template whose knobs are its `choices`, and then `balanced` and `threads`."""

    @cached_property
    def knobs(self) -> Sequence[Knob]:
        choices = {**self.choices(), "balanced": (False, True), "threads": self._thread_counts()}
        return tuple(Knob(name, tuple(values)) for name, values in choices.items())

    @abstractmethod
    def work(self, config: Config) -> cost.Work: ...

    @abstractmethod
    def registers(self, config: Config) -> int:
        """How many vector registers the innermost loop needs."""

    def why_invalid(self, config: Config) -> str | None:
        needed, present = self.registers(config), Vectors(self.target).registers
        if needed > present:
            return f"the tile needs {needed} vector registers, of {present}"
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        target, balanced = self.simd(config).target, bool(config["balanced"])
        size = self.workload.bytes_moved
        return cost.features(target, self.work(config), self.flops(config), size, balanced)

    def fastest(self, **candidates: Iterable[Value]) -> Config:
        shared = {"balanced": (False, True), "threads": (self.target.threads, 1)}
        return super().fastest(**{**shared, **candidates})

    def simd(self, config: Config, kind: type[Vectors] = Vectors) -> Vectors:
        """The vectors of the target, limited to the schedule's threads."""
        return kind(replace(self.target, threads=int(config["threads"])))

    def _thread_counts(self) -> tuple[int, ...]:
        """All of the target's and, for a small kernel, the powers of two below."""
        most = self.target.threads
        alone_us = cost.roofline_us(self.target, self.workload.flops, self.workload.bytes_moved)
        fewer = (1 << power for power in range((most - 1).bit_length()))
        return (*(count for count in fewer if alone_us / count <= _LONGEST_SHARE_US), most)


class CpuTemplate(ThreadedTemplate[F]):
    """A template for products or convolutions."""

    @cached_property
    def gating(self) -> Gating:
        return Gating.of(self.workload)

    def simd(self, config: Config, kind: type[Vectors] = Vectors) -> Vectors:
        return replace(super().simd(config, kind), packs_alone=self.workload.pack_once)
