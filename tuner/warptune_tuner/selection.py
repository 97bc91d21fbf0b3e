"""Turns scored candidates into a batch that is promising, uncertain and not all alike.

Trees give no uncertainty. A Gaussian process does, and it knows how much of that uncertainty each
earlier pick of the batch will remove. Picks maximise an upper confidence bound.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from warptune_tuner.encoding import Encoder
from warptune_tuner.gaussian_process import Inputs, Posterior
from warptune_tuner.genes import Gene, Genes
from warptune_tuner.model import Scores
from warptune_tuner.trials import thinned

MOST_KNOWN = 96
PROCESS_SHARE = 0.5  # of the process's mean in a score, beside the trees'
EXPLORATION = 3.0  # standard deviations

# The inverse length scales of each group of inputs together, before any fitting.
KNOBS_RELEVANCE = 1.5
FEATURES_RELEVANCE = 1.0
_FAMILY_RELEVANCE = 15.0  # families have nothing in common


def choose(
    pool: Mapping[Gene, float],
    measured: Sequence[Gene],
    measured_scores: Scores,
    genes: Genes,
    encoder: Encoder,
    prior_weight: float,
) -> Iterator[Gene]:
    """Best first, as `measured` is too. `prior_weight` is the prior's share in the scores."""
    listed = list(pool)
    if not listed:
        return
    kept = thinned(range(len(measured)), MOST_KNOWN)
    inputs = _inputs([*(measured[i] for i in kept), *listed], genes, encoder)
    posterior = Posterior(inputs, measured_scores[kept])
    scores = np.array([pool[gene] for gene in listed])
    if kept:
        scores += PROCESS_SHARE * (1 - prior_weight) * (posterior.mean - scores)
    exploration = EXPLORATION * (1 - 0.9 * prior_weight)
    for _ in listed:
        best = int(np.argmax(scores + exploration * posterior.deviation))
        yield listed[best]
        scores[best] = -np.inf
        posterior.assume_measured(best)


def _inputs(listed: Sequence[Gene], genes: Genes, encoder: Encoder) -> Inputs:
    """The family, each knob's position, which sizes are no power of two, and the features."""
    knobs = max(map(len, genes.sizes))
    family = np.array([gene[:1] for gene in listed])
    positions, irregular = np.zeros((2, len(listed), knobs))
    for index, each in enumerate(genes.space.families):
        members = [i for i, gene in enumerate(listed) if gene[0] == index]
        table = np.array([listed[i] for i in members], np.int64).reshape(-1, 1 + len(each.knobs))
        for at, knob in enumerate(each.knobs):
            places = table[:, at + 1]
            positions[members, at] = np.divide(places, max(len(knob.values) - 1, 2))
            if knob.is_size:
                irregular[members, at] = np.bitwise_count(np.array(knob.values)[places]) > 1
    features = _log_scaled(encoder.rows(listed)[:, encoder.feature_columns])
    return Inputs.of(
        (family, _FAMILY_RELEVANCE, True),
        (positions, KNOBS_RELEVANCE / max(knobs, 1), True),
        (irregular, KNOBS_RELEVANCE / max(knobs, 1), True),
        (features, FEATURES_RELEVANCE / max(features.shape[1], 1), False),
    )


def _log_scaled(columns: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each column's logarithm, over its range."""
    logs = np.log(np.maximum(np.nan_to_num(columns), 0.01))
    scaled: NDArray[np.float32] = logs / np.maximum(np.ptp(logs, axis=0), 1)
    return scaled
