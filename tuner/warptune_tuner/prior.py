"""What is expected of a space's schedules before, and apart from, its own trials."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from warptune_compiler.space import ESTIMATE, Schedule, Space, nearest_schedule
from warptune_tuner.device_model import DeviceModel, log_estimates
from warptune_tuner.encoding import Encoder, Matrix
from warptune_tuner.genes import Genes
from warptune_tuner.model import Scores
from warptune_tuner.trials import Traits

NEIGHBOURS = 64
"""How many workloads' winners are worth ranking."""


@dataclass(frozen=True)
class Related:
    """What a device's earlier searches offer to one workload."""

    winners: Sequence[Schedule] = ()  # of similar workloads, nearest first
    model: DeviceModel | None = None
    traits: Traits = field(default_factory=dict)  # of the workload itself


class Prior:
    """The templates' estimates, corrected by the device's model if it knows these templates."""

    def __init__(self, genes: Genes, encoder: Encoder, related: Related) -> None:
        space, self._encoder, self._traits = genes.space, encoder, related.traits
        names = {family.name for family in space.families}
        self._model = related.model if related.model and related.model.templates & names else None
        moved = (nearest_schedule(space, each) for each in dict.fromkeys(related.winners))
        self.winners = genes.of_all(each for each in moved if each)
        self.picks = self.winners  # the best to try first
        default = genes.of_all([space.default])
        if self.learned:
            candidates = list(dict.fromkeys(self.winners + default))
            order = np.argsort(self._log_times(encoder.rows(candidates)), kind="stable")
            self.picks = [candidates[i] for i in order]
        self._reference = self._log_times(encoder.rows(self.picks if self.learned else default))[0]

    @property
    def learned(self) -> bool:
        return self._model is not None

    @property
    def informed(self) -> bool:
        return self.learned or ESTIMATE in self._encoder.columns

    def score(self, rows: Matrix) -> Scores | None:
        """About 1 for the promising and 0 for the hopeless; None if there is nothing to go by."""
        if not self.informed:
            return None
        slowdowns: Scores = np.exp(self._log_times(rows) - self._reference)
        # The reference is a likely winner if learned, and otherwise only the default.
        return 2 / (1 + slowdowns**6) if self.learned else 1 / (1 + slowdowns**3)

    def _log_times(self, rows: Matrix) -> Scores:
        columns = self._encoder.columns
        estimates = log_estimates(columns, rows)
        if self._model is None:
            return estimates
        return estimates + self._model.corrections(columns, rows, self._traits)


def first_pick(space: Space, related: Related) -> Schedule | None:
    """The schedule to use with no trials at all; None if no neighbour's winner carries over."""
    genes = Genes(space)
    prior = Prior(genes, Encoder(genes), related)
    return genes.schedule(prior.picks[0]) if prior.winners else None
