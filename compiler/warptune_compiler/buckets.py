"""Splits the ranges of dynamic dimensions into a few buckets, each with its own schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass

from warptune.operators.workload import RangeRule
from warptune.workloads import Range, Workload

MAX_BUCKETS = 6
_ALIGNED = 16  # every fast path is open to a multiple of this

Sizes = dict[str, int]
_Box = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Bucket:
    workload: Workload  # narrowed to the bucket
    ranges: _Box  # of every dynamic dimension, also of those that the bucket fixes
    timed: list[Sizes]
    checked: list[Sizes]


def buckets(workload: Workload) -> list[Bucket]:
    """Disjoint, in rising order, and covering every size. A fixed workload has one."""
    boxes = [{name: (span.min, span.max) for name, span in workload.dynamic.items()}]
    if workload.usual_sizes:
        return [_around_usual_sizes(workload, boxes[0])]
    while len(boxes) < MAX_BUCKETS:
        candidates = [
            (_spread(workload, name, box), name, i) for i, box in enumerate(boxes) for name in box
        ]
        spread, name, i = max(candidates, default=(0.0, "", 0))
        if spread <= 2:
            break
        boxes[i : i + 1] = _split(boxes[i], name, workload.range_rules[name])
    return [_bucket(workload, box) for box in boxes]


def _spread(workload: Workload, name: str, box: _Box) -> float:
    """How far apart the ends are, as a ratio. Where 1 is a case of its own, 1..2 counts as 4."""
    low, high = box[name]
    if low == high:
        return 1.0
    rule = workload.range_rules[name]
    if rule.one_is_alone and low == 1:
        return math.inf
    return high / max(low - 1, 0.499 if rule.one_is_apart else rule.smallest_tile)


def _split(box: _Box, name: str, rule: RangeRule) -> list[_Box]:
    """Two boxes that meet at the power of two nearest the geometric middle, where tiles end too."""
    low, high = box[name]
    middle = math.sqrt(max(low - 1, rule.smallest_tile / 2) * high)
    if rule.one_is_alone and low == 1:
        middle = 1
    last = min(max(2 ** round(math.log2(middle)), low), high - 1)
    return [{**box, name: (low, last)}, {**box, name: (last + 1, high)}]


def _bucket(workload: Workload, box: _Box) -> Bucket:
    narrowed = workload.with_sizes(
        {
            name: low if low == high else Range(min=low, max=high)
            for name, (low, high) in box.items()
        }
    )
    spans = {name: box[name] for name in narrowed.dynamic}
    ends = {name: _ends(*span) for name, span in spans.items()}
    timed = _points(ends, "high", "middle")
    checked = _points(ends, "high", "low", "odd", "aligned", "middle")
    # Opposite corners too: each dimension at its least while the others are at their most.
    checked += [{**checked[0], name: low} for name, (low, _) in spans.items()]
    return Bucket(narrowed, box, timed, _distinct(checked))


def _around_usual_sizes(workload: Workload, box: _Box) -> Bucket:
    """Timed at the usual sizes. Checked below them too, and beyond them in each dimension."""
    usual = dict(workload.usual_sizes)
    small = {name: _ends(low, max(low, usual[name] // 2))["odd"] for name, (low, _) in box.items()}
    checked = [usual, {name: low for name, (low, _) in box.items()}]
    for name, (low, high) in box.items():
        checked += [{**small, name: size} for size in (low, min(2 * usual[name] + 1, high))]
    return Bucket(workload, box, [usual], _distinct(checked))


def _ends(low: int, high: int) -> dict[str, int]:
    middle = (low + high) // 2
    aligned = high // _ALIGNED * _ALIGNED
    inside = (middle + _ALIGNED - 1) // _ALIGNED * _ALIGNED
    return {
        "low": low,
        "high": high,
        "odd": min(middle | 1, high),
        "aligned": aligned if aligned >= low else high,
        "middle": inside if inside < high else middle,
    }


def _points(ends: dict[str, dict[str, int]], *kinds: str) -> list[Sizes]:
    return _distinct([{name: end[kind] for name, end in ends.items()} for kind in kinds])


def _distinct(points: list[Sizes]) -> list[Sizes]:
    return [dict(items) for items in dict.fromkeys(tuple(point.items()) for point in points)]
