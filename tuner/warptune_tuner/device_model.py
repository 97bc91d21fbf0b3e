"""One device's model: boosted trees that correct the templates' estimates, for any workload.

Only differences within a workload are fitted. So a search that stopped early teaches as well as a
long one, and times taken in different ways need no common scale.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xgboost
from numpy.typing import NDArray

from warptune_compiler.space import ESTIMATE, Config, Family
from warptune_tuner.encoding import Matrix, describe, row
from warptune_tuner.model import Scores
from warptune_tuner.trials import PastSearch, Traits, best_latency

MOST_SEARCHES = 1000

_TRIALS = 4000  # of all searches together, unless that leaves each too few
_LEAST_TRIALS_EACH, _MOST_TRIALS_EACH = 16, 256
_FAILURE_SLOWDOWN = 4.0  # the time that a failure counts as, over the best
_FOCUS = 4  # a trial's weight falls as this power of its slowdown
_LEAST_WEIGHT = 0.05
_ROUNDS = 120
_PARAMETERS = {
    "tree_method": "hist",
    "max_bin": 64,
    "max_depth": 10,
    "eta": 0.12,
    "colsample_bynode": 0.3,
    "min_child_weight": 0.3,
    "base_score": 0,
    "nthread": 1,  # more would spin on the cores that kernels are timed on
    "verbosity": 0,
}


@dataclass(frozen=True)
class _Example:
    template: str
    named: dict[str, float]
    slowdown: float  # over the best of its search


@dataclass(frozen=True)
class DeviceModel:
    templates: frozenset[str]  # those that it has seen
    _columns: Sequence[str]
    _trees: xgboost.Booster

    def corrections(self, columns: Sequence[str], rows: Matrix, traits: Traits) -> Scores:
        """What to add to each row's log estimate. Only their differences have a meaning."""
        ours = np.tile(np.array(row(traits, self._columns), np.float32), (len(rows), 1))
        for place, name in enumerate(self._columns):
            if name in columns:
                ours[:, place] = rows[:, columns.index(name)]
        return np.asarray(self._trees.inplace_predict(ours), np.float64)


def trials_each(searches: int) -> int:
    """How many trials of each search to learn from: fewer, the more searches there are.

    Describing a trial is most of the cost of learning, and a new workload teaches more than
    another trial of a known one.
    """
    return min(max(_TRIALS // max(searches, 1), _LEAST_TRIALS_EACH), _MOST_TRIALS_EACH)


def log_estimates(columns: Sequence[str], rows: Matrix) -> Scores:
    """Zero where a template makes no estimate."""
    if ESTIMATE not in columns:
        return np.zeros(len(rows))
    estimates = np.nan_to_num(rows[:, columns.index(ESTIMATE)], nan=1.0)
    return np.log(np.maximum(estimates, 1e-9), dtype=np.float64)


def learn(searches: Iterable[PastSearch]) -> DeviceModel | None:
    """None if no search has two schedules to compare."""
    groups = [group for search in searches if len(group := list(_examples(search))) > 1]
    if not groups:
        return None
    examples = [example for group in groups for example in group]
    columns = list(dict.fromkeys(name for example in examples for name in example.named))
    rows = np.array([row(example.named, columns) for example in examples], np.float32)
    slowdowns = np.array([example.slowdown for example in examples])
    targets = np.log(slowdowns) - log_estimates(columns, rows)
    # Each split looks at a sample of the columns, so constant ones would crowd out the rest.
    varied = np.flatnonzero(np.ptp(np.nan_to_num(rows, nan=-1), axis=0))
    if not len(varied):
        return None
    trees = _train(
        rows[:, varied],
        targets,
        weights=np.maximum(slowdowns**-_FOCUS, _LEAST_WEIGHT),
        groups=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
    )
    templates = frozenset(example.template for example in examples)
    return DeviceModel(templates, [columns[i] for i in varied], trees)


def _train(
    rows: Matrix, targets: Scores, weights: Scores, groups: NDArray[np.int64]
) -> xgboost.Booster:
    def objective(predicted: NDArray[np.float32], _: xgboost.DMatrix) -> tuple[Scores, Scores]:
        errors = predicted - targets
        errors -= (np.bincount(groups, weights * errors) / np.bincount(groups, weights))[groups]
        return weights * errors, weights

    return xgboost.train(_PARAMETERS, xgboost.DMatrix(rows, nthread=1), _ROUNDS, obj=objective)


def _examples(search: PastSearch) -> Iterator[_Example]:
    """The trials that this version's templates can still describe."""
    best = best_latency(each.latency_us for each in search.observations)
    if not best:
        return
    families = {family.name: family for family in search.space.families}
    for each in search.observations:
        family = families.get(each.schedule.template)
        if family and (config := _filled(family, each.schedule.knobs)):
            slowdown = _FAILURE_SLOWDOWN if each.latency_us is None else each.latency_us / best
            yield _Example(family.name, {**search.traits, **describe(family, config)}, slowdown)


def _filled(family: Family, knobs: Config) -> Config | None:
    """Knobs newer than the trial take their first values: a default is slow to work out."""
    config = {knob.name: knobs.get(knob.name, knob.values[0]) for knob in family.knobs}
    if any(config[knob.name] not in knob.values for knob in family.knobs):
        return None
    # One with today's knobs was valid when it was tried.
    return config if config == knobs or family.why_invalid(config) is None else None
