"""The search over one space: ask for schedules, tell their times."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from random import Random

import numpy as np
from threadpoolctl import ThreadpoolController

from warptune_compiler.space import Schedule, Space
from warptune_tuner.encoding import Encoder
from warptune_tuner.evolution import evolve
from warptune_tuner.genes import Gene, Genes
from warptune_tuner.model import CostModel, Scores, rank_correlation, rank_scores
from warptune_tuner.prior import Prior, Related
from warptune_tuner.selection import choose
from warptune_tuner.trials import Observation, best_latency, failures_last, thinned

__all__ = ["BATCH", "Observation", "Related", "Search", "batch_size"]

BATCH = 8
_EARLY = 64

LEAST_TO_LEARN = 6
RANDOM_SHARE = 1 / 32
_FIRST_PICKS = 5
_SAMPLE, _LEAST_SAMPLE, _RENEWED = 128, 64, 8  # random candidates: kept, at first, new each plan
_REPLAN_AT = 1.1  # later on, the models are refitted only when the trials have grown this much
_MOST_ROWS = 512
_PRIOR_WORTH = {False: 8, True: 32}  # in trials; more with the device's model
_MOST_ENUMERATED = 500_000
_PATIENCE, _PROGRESS = 48, 0.99  # converged: that many trials left this share of the time
_CONVERGED_AT = 512  # trials, in any case

_BLAS = ThreadpoolController()  # its threads would spin on the cores that kernels are timed on


def batch_size(trials: int) -> int:
    """Small at first, when each result changes the model the most."""
    return BATCH // 2 if trials < _EARLY else BATCH


class Search:
    """The same seed and the same times give the same proposals."""

    def __init__(
        self,
        space: Space,
        seed: int,
        *,
        history: Sequence[Observation] = (),
        related: Related | None = None,
        pending: Sequence[Schedule] = (),
        try_defaults: bool = True,
    ) -> None:
        """`history` has this search's own earlier trials, and `pending` those under way."""
        self._genes = Genes(space)
        self._encoder = Encoder(self._genes)
        self._rng = Random(f"{seed}/{len(history)}")
        self._prior = Prior(self._genes, self._encoder, related or Related())
        self._defaults = self._genes.of_all(space.defaults) if try_defaults else []
        self._taken = set(self._genes.of_all(pending))
        self._times: dict[Gene, float | None] = {}
        self._sample: deque[Gene] = deque(maxlen=_SAMPLE)
        self._model: CostModel | None = None
        self._learned: list[Gene] = []  # best first
        self._prior_weight = 1.0
        self._stale = False
        self._plan: Iterator[Gene] = iter(())
        self._planned_at = 0  # how many schedules were taken then
        self.tell(history)

    def ask(self, count: int) -> list[Schedule]:
        """Schedules never asked for before; fewer than `count` only if the space has run out."""
        if count < 1:
            return []
        with _BLAS.limit(limits=1):
            return self._ask(count)

    def _ask(self, count: int) -> list[Schedule]:
        chosen: list[Gene] = []
        proposals = self._proposals(count)
        while len(chosen) < count and (gene := next(proposals, None)):
            if gene not in self._taken:
                self._taken.add(gene)
                chosen.append(gene)
        return [self._genes.schedule(gene) for gene in chosen]

    def tell(self, observations: Iterable[Observation]) -> None:
        for each in observations:
            if gene := self._genes.of(each.schedule):
                self._taken.add(gene)
                self._times[gene], self._stale = each.latency_us, True

    def predict(self, schedules: Sequence[Schedule]) -> list[float | None]:
        """The times of the trials that the model scores alike; None before it has learned."""
        genes = [gene for each in schedules if (gene := self._genes.of(each))]
        timed = [time for each in self._learned if (time := self._times[each]) is not None]
        if self._model is None or len(genes) != len(schedules) or not timed or not genes:
            return [None] * len(schedules)
        known = rank_scores([self._times[each] for each in self._learned])[: len(timed)]
        scores = self._model.score(self._encoder.rows(genes))
        return [float(time) for time in np.interp(scores, known[::-1], timed[::-1])]

    @property
    def converged(self) -> bool:
        """Whether the later trials have brought next to nothing."""
        times = list(self._times.values())
        earlier = times[: -max(_PATIENCE, len(times) // 3)]
        before, now = best_latency(earlier), best_latency(times)
        if len(times) >= _CONVERGED_AT:
            return True
        return len(earlier) >= 2 * BATCH and (
            now is None or now >= _PROGRESS * (before or math.inf)
        )

    def _proposals(self, count: int) -> Iterator[Gene]:
        """In the order of preference, repeats included."""
        yield from self._defaults
        yield from self._prior.picks[:_FIRST_PICKS]
        yield from self._prior.winners[:1]  # whatever the model says of the nearest
        for _ in range(count):
            if self._rng.random() < RANDOM_SHARE and (gene := self._genes.random(self._rng)):
                yield gene
        if len(self._taken) <= _EARLY or len(self._taken) >= _REPLAN_AT * self._planned_at:
            self._plan = iter(())
        yield from self._rest_of_plan()
        self._planned_at, self._plan = len(self._taken), self._new_plan()
        yield from self._rest_of_plan()
        # The space is nearly used up, or its valid schedules are too rare to hit.
        yield from filter(
            self._genes.valid, itertools.islice(self._genes.everything(), _MOST_ENUMERATED)
        )

    def _rest_of_plan(self) -> Iterator[Gene]:
        """Closing this leaves the plan open for the next ask."""
        while gene := next(self._plan, None):
            yield gene

    def _new_plan(self) -> Iterator[Gene]:
        """Candidates in the order to try them, by all that is known now."""
        self._learn()
        self._renew_sample()
        parents = [gene for gene in self._learned if self._times[gene] is not None]
        parents = parents or [*self._prior.picks, *sorted(self._taken)]
        return choose(
            evolve(self._genes, parents, self._sample, self._taken, self._score, self._rng),
            self._learned,
            rank_scores([self._times[gene] for gene in self._learned]),
            self._genes,
            self._encoder,
            self._prior_weight * self._prior.informed,
        )

    def _renew_sample(self) -> None:
        """Valid random schedules are slow to find and describe, so each serves several plans."""
        count = _RENEWED if self._sample else _LEAST_SAMPLE
        self._sample.extend(filter(None, (self._genes.random(self._rng) for _ in range(count))))

    def _learn(self) -> None:
        if not self._stale:
            return
        self._stale = False
        order = sorted(self._times, key=lambda gene: failures_last(self._times[gene]))
        self._learned = thinned(order, _MOST_ROWS)
        scores = rank_scores([self._times[gene] for gene in self._learned])
        if len(order) < LEAST_TO_LEARN or not scores.std():
            return
        rows = self._encoder.rows(self._learned)
        self._model = CostModel(rows, scores, self._rng.getrandbits(31))
        if (expected := self._prior.score(rows)) is not None:
            # The prior fades as trials come in, and the faster the more they contradict it.
            worth = _PRIOR_WORTH[self._prior.learned] * np.clip(
                0.5 + rank_correlation(expected, scores), 0, 1
            )
            self._prior_weight = float(worth / (worth + len(order)))

    def _score(self, genes: Sequence[Gene]) -> Scores:
        rows = self._encoder.rows(genes)
        expected = self._prior.score(rows)
        if self._model is None:
            return np.array([self._rng.random() for _ in genes]) if expected is None else expected
        learned = self._model.score(rows)
        return learned if expected is None else learned + self._prior_weight * (expected - learned)
