"""How workloads are matched with one another: for lookups, and for learning from neighbours."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Collection, Iterator
from typing import Any

from warptune.operators.fields import ends
from warptune.workloads import Range, Workload

_MAJOR_DIFFERENCE = 3  # doublings of a size


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def lookup_key(workload: Workload) -> str:
    """What a record is filed under: no defaults, no constraints, and no ends to its ranges.

    Where an operator has several names, as a matmul does, all of them give the same key.
    """
    return _key(_defining_fields(workload), workload.dynamic)


def lookup_keys(workload: Workload) -> list[str]:
    """The keys of every record that might serve a workload."""
    fields, ranged = _defining_fields(workload), workload.dynamic
    fixed = [name for name in workload.canonical.range_rules if name not in ranged]
    choices = (c for n in range(len(fixed) + 1) for c in itertools.combinations(fixed, n))
    return [_key(fields, (*ranged, *choice)) for choice in choices]


def distance(first: Workload, second: Workload) -> float:
    """Within one family: doublings of the sizes, and one for each other difference."""
    return sum(_differences(first.canonical, second.canonical))


def _differences(first: Workload, second: Workload) -> Iterator[float]:
    for name, ours in first:
        theirs = getattr(second, name)
        if isinstance(ours, int | Range) and not isinstance(ours, bool):
            yield abs(math.log2(max(ends(ours)[1], 1) / max(ends(theirs)[1], 1)))
        elif ours != theirs:
            yield _MAJOR_DIFFERENCE if name in first.major_fields else 1


def _defining_fields(workload: Workload) -> dict[str, Any]:
    stated = workload.canonical.stated_fields()
    return {name: stated[name] for name in stated if name not in workload.constraints}


def _key(fields: dict[str, Any], ranged: Collection[str]) -> str:
    return digest(fields | dict.fromkeys(ranged, "*"))
