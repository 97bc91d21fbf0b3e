"""Measures how quantizing changes a model's outputs, and finds the layers that change them most."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from warptune.quantization.weights import Array

Key = TypeVar("Key", bound=Hashable)

_SMALL_ERROR = 0.05  # a cosine of 0.999, at which no further layer is left alone
_LEAST_SHARE = 0.05  # of the squared error, for a layer to be worth leaving alone
_LEAST_EXCESS = 2  # of a layer's squared error for each weight, over that of the other layers
_MOST_LEFT = 0.1  # of the weights, unless a layer causes more error than all the others
_MASKED = 6e4  # outputs that are this far below zero are masks, not values
_LOST = 1e3  # the error of outputs that are no longer finite


class Change(NamedTuple):
    """Of the output that changed most."""

    error: float  # the norm of the difference, over that of the original
    cosine: float

    def __str__(self) -> str:
        return f"{self.error:.2%} (cosine {self.cosine:.5f})"


def output_change(got: Iterable[Array], expected: Iterable[Array]) -> Change:
    """Pass the outputs that are real numbers."""
    changes = (_change(*pair) for pair in zip(got, expected, strict=True))
    return max(changes, default=Change(0.0, 1.0))


def _change(got: Array, expected: Array) -> Change:
    counted = np.isfinite(expected) & (expected > np.float32(-_MASKED))
    ours, theirs = got[counted].astype(np.float64), expected[counted].astype(np.float64)
    if np.array_equal(ours, theirs):
        return Change(0.0, 1.0)
    our_norm, their_norm = float(np.linalg.norm(ours)), float(np.linalg.norm(theirs))
    if not math.isfinite(our_norm):
        return Change(_LOST, 0.0)
    error = float(np.linalg.norm(ours - theirs)) / (their_norm or our_norm)
    return Change(error, float(ours @ theirs) / (our_norm * their_norm or 1))


@dataclass(frozen=True)
class Choice(Generic[Key]):
    left_alone: dict[Key, Change]  # with what quantizing only that layer did; the worst first
    with_all: Change  # when every layer is quantized
    with_rest: Change  # when those are left alone


def choose_layers(sizes: Mapping[Key, int], measure: Callable[[list[Key]], Change]) -> Choice[Key]:
    """Finds the layers whose part of the error is out of proportion to their weights.

    `sizes` has each layer's count of weights, and `measure` runs the model with only the given
    layers quantized. Layers' squared errors roughly add up, so halving the worst set of layers
    again and again finds the worst layer in a few runs.
    """
    with_all = measure(list(sizes))
    unsettled: dict[Sequence[Key], Change] = {tuple(sizes): with_all}
    left_alone: dict[Key, Change] = {}
    kept_squares, total = 0.0, sum(sizes.values())
    while unsettled:
        squares = kept_squares + sum(each.error**2 for each in unsettled.values())
        layers = max(unsettled, key=unsettled.__getitem__)
        change = unsettled.pop(layers)
        own, middle = change.error**2, len(layers) // 2
        if squares <= _SMALL_ERROR**2 or own < _LEAST_SHARE * squares:
            break
        if len(layers) > 1:
            unsettled |= {each: measure(list(each)) for each in (layers[:middle], layers[middle:])}
            continue
        size, left = sizes[layers[0]], sum(sizes[each] for each in left_alone)
        others, others_size = squares - own, total - left - size
        is_excessive = others_size > 0 and own * others_size >= _LEAST_EXCESS * others * size
        if is_excessive and (left + size <= _MOST_LEFT * total or own > others):
            left_alone[layers[0]] = change
        else:
            kept_squares += own
    rest = [each for each in sizes if each not in left_alone]
    return Choice(left_alone, with_all, measure(rest) if left_alone else with_all)
