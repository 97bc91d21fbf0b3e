"""How workloads are matched with one another: for lookups, and for learning from neighbours."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Collection, Iterator
from typing import Any

from warptune.workloads import Range, Workload

_CONSTRAINTS = ("algorithm", "allow_tf32", "max_error")
_MAY_BE_RANGES = ("batch", "m", "n", "k")


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def lookup_key(workload: Workload) -> str:
    """What a record is filed under: no constraints, and no ends to its ranges."""
    return _blanked(workload.to_json(), workload.dynamic)


def lookup_keys(workload: Workload) -> list[str]:
    """The keys of every record that might cover a workload."""
    data, ranged = workload.to_json(), workload.dynamic
    fixed = [name for name in _MAY_BE_RANGES if name in data and name not in ranged]
    choices = (c for n in range(len(fixed) + 1) for c in itertools.combinations(fixed, n))
    return [_blanked(data, (*ranged, *choice)) for choice in choices]


def covers(ranged: Workload, workload: Workload) -> bool:
    """For workloads whose keys match."""
    ends = ((span, _ends(getattr(workload, name))) for name, span in ranged.dynamic.items())
    return all(span.min <= low and high <= span.max for span, (low, high) in ends)


def breadth(workload: Workload) -> float:
    return math.prod(span.max / span.min for span in workload.dynamic.values())


def family(workload: Workload) -> str:
    """Workloads of one family have the same templates, so their schedules carry over."""
    return f"{workload.op} {workload.dtype}{' int4' * bool(getattr(workload, 'quant', None))}"


def distance(first: Workload, second: Workload) -> float:
    """Between workloads of one family: doublings of the sizes, and one for each other difference."""
    return sum(_differences(dict(first), dict(second)))


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Iterator[float]:
    for name, ours in first.items():
        if isinstance(ours, int | Range) and not isinstance(ours, bool):
            yield abs(math.log2(_ends(ours)[1] / _ends(second[name])[1]))
        else:
            yield (ours != second[name]) * (3 if name in ("layout", "kernel") else 1)


def _ends(size: int | Range) -> tuple[int, int]:
    return (size.min, size.max) if isinstance(size, Range) else (size, size)


def _blanked(data: dict[str, Any], ranged: Collection[str]) -> str:
    return digest({k: "*" if k in ranged else v for k, v in data.items() if k not in _CONSTRAINTS})
