"""Turns scored candidates into a batch that is promising and not all alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from warptune_tuner.genes import Gene

SHORTLIST = 256
NOVELTY = 0.3
CROWDING = 0.2
REACH = 1.5  # knobs
FADE = 1000


def choose(pool: Mapping[Gene, float], measured: Sequence[Gene], trials: int) -> Iterator[Gene]:
    """Best first. A candidate gains by being far from what is measured, or has just been chosen."""
    listed = sorted(pool, key=pool.__getitem__, reverse=True)[:SHORTLIST]
    if not listed:
        return
    width = max(map(len, (*listed, *measured)))
    points, scores = _padded(listed, width), np.array([pool[gene] for gene in listed])
    known = _likeness(points, _padded(measured, width)).max(axis=1, initial=0)
    scores -= NOVELTY * FADE / (FADE + trials) * known
    crowded = np.zeros(len(listed))
    for _ in listed:
        best = int(np.argmax(scores - CROWDING * crowded))
        yield listed[best]
        scores[best] = -np.inf
        crowded = np.maximum(crowded, _likeness(points, points[best : best + 1])[:, 0])


def _padded(genes: Sequence[Gene], width: int) -> NDArray[np.int16]:
    rows = [(*gene, *[0] * (width - len(gene))) for gene in genes]
    return np.array(rows, np.int16).reshape(-1, width)


def _likeness(first: NDArray[np.int16], second: NDArray[np.int16]) -> NDArray[np.float64]:
    """For each pair: 1 if equal, falling with each knob that differs, and 0 between families."""
    differs = first[:, None] != second[None]
    return np.where(differs[:, :, 0], 0.0, np.exp(-differs.sum(axis=2) / REACH))
