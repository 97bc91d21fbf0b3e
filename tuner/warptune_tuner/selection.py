"""Turns scored candidates into a batch that is promising, uncertain and not all alike.

Trees say nothing of their own doubt. A Gaussian process over the knobs does, and it knows how much
of that doubt each earlier pick of the batch will remove.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from warptune_tuner.genes import Gene, Genes
from warptune_tuner.model import Scores

Floats = NDArray[np.float64]

SHORTLIST = 256
MOST_KNOWN = 128
SMOOTH_SHARE = 0.5  # of the process's mean in a score, beside the trees'
OPTIMISM = 2.0  # standard deviations
NOISE = 0.03
RELEVANCE = 1.5  # of all knobs together, before any fitting
FITTING_STEPS = 12


def choose(
    pool: Mapping[Gene, float], measured: Sequence[Gene], merits: Scores, genes: Genes, trust: float
) -> Iterator[Gene]:
    """Best first. `measured` comes best first too. `trust` is the prior's share in the scores."""
    listed = sorted(pool, key=pool.__getitem__, reverse=True)[:SHORTLIST]
    if not listed:
        return
    half = MOST_KNOWN // 2
    kept = np.r_[
        : min(half, len(measured)),
        half : len(measured) : max(1, -(-(len(measured) - half) // half)),
    ]
    points, known = _points(listed, genes), _points([measured[i] for i in kept], genes)
    scores = np.array([pool[gene] for gene in listed])
    smooth, doubt, spread = _posterior(points, known, merits[kept])
    if len(kept):
        scores += SMOOTH_SHARE * (1 - trust) * (smooth - scores)
    optimism = OPTIMISM * spread * (1 - 0.8 * trust)
    for _ in listed:
        best = int(np.argmax(scores + optimism * np.sqrt(np.maximum(doubt.diagonal(), 0))))
        yield listed[best]
        scores[best] = -np.inf
        doubt = doubt - np.outer(doubt[best], doubt[best]) / (doubt[best, best] + NOISE)


def _points(listed: Sequence[Gene], genes: Genes) -> Floats:
    """Each knob's position, as a share of its range. The family comes first."""
    points = np.zeros((len(listed), 1 + max(map(len, genes.sizes))))
    for row, (family, *places) in zip(points, listed, strict=True):
        row[: 1 + len(places)] = (
            family,
            *(at / max(size - 1, 2) for at, size in zip(places, genes.sizes[family], strict=True)),
        )
    return points


def _gaps(first: Floats, second: Floats) -> Floats:
    """For each pair and knob: a half for differing at all, and more for differing by much."""
    apart = np.abs(first[:, None] - second[None])
    gaps: Floats = apart + 0.5 * (apart > 0)
    gaps[:, :, 0] *= 100  # families have nothing in common
    return gaps


def _posterior(points: Floats, known: Floats, merits: Scores) -> tuple[Floats, Floats, float]:
    """The mean and covariance at `points`, and the scale of the merits."""
    mean, spread = (float(merits.mean()), float(merits.std())) if len(merits) > 1 else (0.5, 0.3)
    gaps = _gaps(known, known)
    weights = _relevance(gaps, (merits - mean) / (spread or 1))
    toward = np.exp(-_gaps(points, known) @ weights)
    shares = toward @ np.linalg.inv(np.exp(-gaps @ weights) + NOISE * np.eye(len(known)))
    return (
        mean + shares @ (merits - mean),
        np.exp(-_gaps(points, points) @ weights) - shares @ toward.T,
        spread,
    )


def _relevance(gaps: Floats, values: Floats) -> Floats:
    """How much each knob matters: a few steps up the likelihood, held back by a normal prior."""
    count, _, knobs = gaps.shape
    start = logs = np.full(knobs, np.log(RELEVANCE / knobs))
    for _ in range(FITTING_STEPS if count >= 8 else 0):
        likeness = np.exp(-gaps @ np.exp(logs))
        inverse = np.linalg.inv(likeness + NOISE * np.eye(count))
        pull = (np.outer(fitted := inverse @ values, fitted) - inverse) * likeness
        slope = -0.5 * np.tensordot(pull, gaps, 2) * np.exp(logs) - (logs - start)
        logs = logs + 0.35 * np.tanh(slope / 3)
    weights: Floats = np.exp(logs)
    return weights
