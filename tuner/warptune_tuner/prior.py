"""What is believed of a space before, and apart from, its own trials."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from warptune_compiler.space import ESTIMATE, nearest_schedule
from warptune_tuner.encoding import Encoder, Matrix
from warptune_tuner.genes import Gene, Genes
from warptune_tuner.model import CostModel, Scores, merits
from warptune_tuner.trials import Observation, Related

_ROWS_EACH = 192
_WINNERS_EACH = 3
_FADING = 0.75  # of the weight, from one neighbour to the next
_LEARNED_SHARE = 0.8


class Prior:
    """The templates' estimates, and a model of the related workloads' trials, nearest first."""

    def __init__(
        self, genes: Genes, encoder: Encoder, related: Sequence[Related], seed: int
    ) -> None:
        self._encoder = encoder
        names = {family.name for family in genes.space.families}
        lessons = [(each, usable) for each in related if (usable := _usable(each, names))]
        self.winners = _winners(genes, [trials for _, trials in lessons])
        parts = [_encoded(each, trials, encoder) for each, trials in lessons]
        self._model = None
        if any(len(rows) for rows, _ in parts):
            rows, scores = (np.concatenate(column) for column in zip(*parts, strict=True))
            weights = np.concatenate(
                [np.full(len(s), _FADING**i) for i, (_, s) in enumerate(parts)]
            )
            self._model = CostModel(rows, scores, seed, weights)

    @property
    def learned(self) -> bool:
        return self._model is not None

    @property
    def informed(self) -> bool:
        return self.learned or ESTIMATE in self._encoder.columns

    def score(self, rows: Matrix) -> Scores | None:
        """About 1 for the promising and 0 for the hopeless; None if there is nothing to go by."""
        estimates = self._encoder.estimates(rows)
        # Estimates are relative to the default's.
        analytic = None if estimates is None else 1 / (1 + estimates.astype(np.float64) ** 3)
        if self._model is None:
            return analytic
        learned = self._model.score(rows)
        return learned if analytic is None else analytic + _LEARNED_SHARE * (learned - analytic)


def _usable(related: Related, templates: set[str]) -> list[Observation]:
    """The best and a spread of the rest, fastest first."""
    trials = [each for each in related.observations if each.schedule.template in templates]
    trials.sort(key=lambda each: np.inf if each.latency_us is None else each.latency_us)
    half = _ROWS_EACH // 2
    return trials[:half] + trials[half :: max(1, -(-(len(trials) - half) // half))]


def _encoded(
    related: Related, trials: Sequence[Observation], like: Encoder
) -> tuple[Matrix, Scores]:
    genes = Genes(related.space)
    known = {gene: each.latency_us for each in trials if (gene := genes.of(each.schedule))}
    return Encoder(genes, like.columns).rows(list(known)), merits(list(known.values()))


def _winners(genes: Genes, lessons: Sequence[Sequence[Observation]]) -> list[Gene]:
    """Every neighbour's best, then every neighbour's second, and so on, as they apply here."""
    tops = (
        trials[place] for place in range(_WINNERS_EACH) for trials in lessons if place < len(trials)
    )
    moved = (
        nearest_schedule(genes.space, top.schedule) for top in tops if top.latency_us is not None
    )
    return list(dict.fromkeys(gene for each in moved if each and (gene := genes.of(each))))
