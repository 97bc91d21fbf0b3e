"""A Gaussian process with an exponential kernel, and a length scale fitted for each input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

NOISE = 0.02  # a variance, as a share of the values'
_FITTING_STEPS, _STEP = 8, 0.5
_LEAST_TO_FIT = 8
_DISCRETE_GAP = 0.5  # added for any difference at all in a discrete input


@dataclass(frozen=True)
class Inputs:
    """Points, with a column for each input."""

    points: Floats
    relevance: Floats  # each input's inverse length scale, before fitting
    jumps: Floats  # each input's distance for differing at all

    @staticmethod
    def of(*groups: tuple[NDArray[Any], float, bool]) -> Inputs:
        """From columns, the relevance of each, and whether they are discrete."""
        widths = [columns.shape[1] for columns, _, _ in groups]
        points = np.hstack([columns for columns, _, _ in groups], dtype=np.float32)
        relevance = np.repeat([relevance for _, relevance, _ in groups], widths)
        jumps = np.repeat([_DISCRETE_GAP * discrete for _, _, discrete in groups], widths)
        varied = np.ptp(points, axis=0) > 0
        return Inputs(points[:, varied], relevance[varied], jumps[varied].astype(np.float32))

    def gaps(self, first: slice, second: slice) -> Floats:
        """The distance along each input, for each pair of points."""
        apart = np.abs(self.points[first, None] - self.points[None, second])
        gaps: Floats = apart + self.jumps * (apart > 0)
        return gaps


class Posterior:
    """The first points have these `values`. The mean and deviation are of the other points."""

    def __init__(self, inputs: Inputs, values: Floats) -> None:
        self._inputs, self._known = inputs, len(values)
        known, others = slice(self._known), slice(self._known, None)
        centre, self._scale = 0.5, 0.3  # about those of rank scores
        if len(values) > 1:
            centre, self._scale = float(values.mean()), float(values.std())
        gaps = inputs.gaps(known, known)
        self._relevance = _fitted(gaps, (values - centre) / (self._scale or 1), inputs.relevance)
        self._to_known = self._kernel(others, known)
        self._weights = self._to_known @ _noisy_inverse(np.exp(-(gaps @ self._relevance)))
        self.mean: Floats = centre + self._weights @ (values - centre)
        self._variance = 1 - (self._weights * self._to_known).sum(axis=1)
        self._updates: list[Floats] = []  # the covariance has lost each one's outer product

    @property
    def deviation(self) -> Floats:
        deviation: Floats = self._scale * np.sqrt(np.maximum(self._variance, 0))
        return deviation

    def assume_measured(self, index: int) -> None:
        """Remove the uncertainty that a value at this point would, whatever that value is."""
        at = self._known + index
        covariance = self._kernel(slice(self._known, None), slice(at, at + 1))[:, 0]
        covariance = covariance - self._weights @ self._to_known[index]
        for update in self._updates:
            covariance -= update * update[index]
        self._updates.append(covariance / np.sqrt(max(covariance[index], 0) + NOISE))
        self._variance -= self._updates[-1] ** 2

    def _kernel(self, first: slice, second: slice) -> Floats:
        return np.exp(-(self._inputs.gaps(first, second) @ self._relevance))


def _noisy_inverse(kernel: Floats) -> Floats:
    return np.linalg.inv(kernel + NOISE * np.eye(len(kernel)))


def _fitted(gaps: Floats, values: Floats, relevance: Floats) -> Floats:
    """A few steps up the likelihood, held near `relevance` by a log-normal prior."""
    start = logs = np.log(relevance)
    for _ in range(_FITTING_STEPS if len(values) >= _LEAST_TO_FIT else 0):
        kernel = np.exp(-(gaps @ np.exp(logs, dtype=np.float32)))
        inverse = _noisy_inverse(kernel)
        solved = inverse @ values
        sensitivity = ((np.outer(solved, solved) - inverse) * kernel).astype(np.float32)
        gradient = -0.5 * np.tensordot(sensitivity, gaps, 2) * np.exp(logs) - (logs - start)
        logs = logs + _STEP * np.tanh(gradient / 3)
    fitted: Floats = np.exp(logs, dtype=np.float32)
    return fitted
