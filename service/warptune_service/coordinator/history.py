"""One search's finished trials: which to learn from, which to time again, and what they cost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

from warptune_compiler.space import Schedule
from warptune_service.store.rows import TrialRow
from warptune_tuner.search import Observation
from warptune_workers.capacity import MOST_FINALISTS

_DISTURBED_FINALISTS = 2  # beside quiet ones; a disturbed time says only that it is no slower
_FINALISTS = MOST_FINALISTS - _DISTURBED_FINALISTS - 1  # the default comes too
_CLOSE_ENOUGH = 1.15
_RECENT = 32  # trials, from which costs are estimated


@dataclass(frozen=True)
class Trial:
    """What a search keeps of a trial."""

    schedule: Schedule
    latency_us: float | None
    disturbed: bool
    build_s: float
    check_s: float  # the first on a worker includes making the reference
    measure_s: float

    @staticmethod
    def of(row: TrialRow) -> Trial:
        seconds = row.build_s, row.check_s, row.measure_s
        return Trial(Schedule.from_json(row.schedule), row.latency_us, row.disturbed, *seconds)


class Costs(NamedTuple):
    """Estimates, in seconds."""

    trial_s: float = 0.0
    finalists_s: float = 0.0
    assembly_s: float = 0.0  # this bucket's part of checking a range's bundle


class History:
    def __init__(self) -> None:
        self.trials: list[Trial] = []
        self.passed: list[Trial] = []
        self.costs = Costs()

    @property
    def best_us(self) -> float:
        return min((each.latency_us or 0.0 for each in self.passed), default=0.0)

    @property
    def mostly_disturbed(self) -> bool:
        return 2 * sum(each.disturbed for each in self.passed) > len(self.passed)

    @property
    def is_undecided(self) -> bool:
        """Whether finalists could change its record: there is a choice, or no quiet time."""
        return len(self.passed) > 1 or self.mostly_disturbed

    def add(self, rows: Iterable[TrialRow]) -> list[Trial]:
        added = [Trial.of(row) for row in rows]
        self.trials += added
        self.passed += [each for each in added if each.latency_us is not None]
        if self.passed:
            self.costs = self._estimate_costs()
        return added

    def observations(self, trials: Sequence[Trial]) -> list[Observation]:
        """What the search may learn from. Disturbed times count only where there is little else."""
        keep_all = self.mostly_disturbed
        usable = (each for each in trials if keep_all or not each.disturbed)
        return [Observation(each.schedule, each.latency_us) for each in usable]

    def finalists(self) -> list[Schedule]:
        """The first trial, the default, runs with them: the gain then comes from one run."""
        ranked = sorted(self.passed, key=attrgetter("latency_us"))
        quiet = [each for each in ranked if not each.disturbed][:_FINALISTS]
        disturbed = [each for each in ranked if each.disturbed]
        bound_us = _CLOSE_ENOUGH * (quiet[0].latency_us or 0.0) if quiet else 0.0
        chosen = [each for each in quiet if (each.latency_us or 0.0) <= bound_us]
        chosen += disturbed[: max(_DISTURBED_FINALISTS, _FINALISTS - len(chosen))]
        return list(dict.fromkeys(each.schedule for each in [*chosen, self.passed[0]]))

    def _estimate_costs(self) -> Costs:
        recent = self.passed[-_RECENT:]
        build_s = fmean(each.build_s for each in recent)
        measure_s = median(each.measure_s for each in recent)
        check_s = min(each.check_s for each in recent)
        reference_s = max(each.check_s for each in (self.passed[0], *recent)) - check_s
        return Costs(
            trial_s=build_s + check_s + measure_s,
            finalists_s=reference_s + len(self.finalists()) * (check_s + 2 * measure_s),
            assembly_s=reference_s + check_s,
        )
