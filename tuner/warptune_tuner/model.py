"""One search's cost model: boosted trees that score schedules, higher for faster."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xgboost
from numpy.typing import NDArray

from warptune_tuner.encoding import Matrix

Scores = NDArray[np.float64]

SHARPNESS = 1.3
ROUNDS = 30
PARAMETERS = {
    "objective": "reg:squarederror",
    "tree_method": "exact",
    "max_depth": 4,
    "eta": 0.2,
    "subsample": 0.9,
    "colsample_bylevel": 0.4,
    "min_child_weight": 1,
    "lambda": 1.0,
    "nthread": 1,  # more would spin on the cores that kernels are timed on
    "verbosity": 0,
}


def rank_scores(latencies_us: Sequence[float | None]) -> Scores:
    """From 0 for a failure to 1 for the best, by rank, and stretched among the best.

    Ranks need no scale, so they survive zeros and outliers.
    """
    times = np.array([np.inf if time is None else time for time in latencies_us])
    slower = len(times) - np.searchsorted(np.sort(times), times, side="left")
    return np.where(np.isfinite(times), (slower / len(times)) ** SHARPNESS, 0.0)


def _ranks(values: NDArray[np.floating]) -> Scores:
    """From 0 for the least to 1 for the greatest."""
    return np.searchsorted(np.sort(values), values) / max(len(values) - 1, 1)


def rank_correlation(first: NDArray[np.floating], second: NDArray[np.floating]) -> float:
    """0 where either side is constant."""
    a, b = _ranks(first), _ranks(second)
    return float(np.corrcoef(a, b)[0, 1]) if a.std() and b.std() else 0.0


class CostModel:
    def __init__(self, rows: Matrix, scores: Scores, seed: int) -> None:
        data = xgboost.DMatrix(rows, scores, nthread=1)
        self._trees = xgboost.train({**PARAMETERS, "seed": seed}, data, ROUNDS)

    def score(self, rows: Matrix) -> Scores:
        return np.asarray(self._trees.inplace_predict(rows), np.float64)
