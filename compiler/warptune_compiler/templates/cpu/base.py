"""What all CPU templates share: the knob that says how many threads a kernel uses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, TypeVar

from warptune.operators.fused import FusedWorkload
from warptune_compiler.parts.template import Template
from warptune_compiler.space import Config, Knob, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu import cost
from warptune_compiler.templates.cpu.vectors import Vectors

_LONGEST_SHARE_US = 250  # with more work than this for each thread, more threads always win

W = TypeVar("W", bound=FusedWorkload)


class CpuTemplate(Template[W, CpuTarget]):
    """A template whose knobs are its `choices`, and `threads`."""

    vector_kind: ClassVar[type[Vectors]] = Vectors

    @cached_property
    def knobs(self) -> Sequence[Knob]:
        own = (Knob(name, tuple(values)) for name, values in self.choices().items())
        return (*own, Knob("threads", self._thread_counts()))

    def fastest(self, **default_candidates: Iterable[Value]) -> Config:
        return super().fastest(**{"threads": (self.target.threads, 1), **default_candidates})

    def simd(self, config: Config) -> Vectors:
        """The vectors of the target, which is cut down to the schedule's threads."""
        target = replace(self.target, threads=int(config["threads"]))
        return self.vector_kind(target, packs_alone=self.workload.pack_once)

    def _thread_counts(self) -> tuple[int, ...]:
        """All of the target's and, for a small kernel, the powers of two below."""
        most = self.target.threads
        alone_us = cost.roofline_us(self.target, self.workload.flops, self.workload.bytes_moved)
        fewer = (1 << power for power in range((most - 1).bit_length()))
        return (*(count for count in fewer if alone_us / count <= _LONGEST_SHARE_US), most)
