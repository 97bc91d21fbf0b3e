"""What a model comes down to: workloads with their counts, and what was left out and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warptune.errors import InputError
from warptune.workloads import Workload, parse_workload

Batch = int | Mapping[str, int]


@dataclass
class Extraction:
    counts: Counter[Workload] = field(default_factory=Counter)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, what: str, fields: Mapping[str, Any], count: int = 1) -> None:
        try:
            self.counts[parse_workload(fields)] += count
        except InputError as error:
            self.skip(what, str(error), count)

    def skip(self, what: str, reason: str, count: int = 1) -> None:
        self.skipped[what, reason] += count

    def to_json(self) -> dict[str, Any]:
        return {
            "items": [{"workload": each.to_json(), "count": n} for each, n in self.counts.items()],
            "skipped": [
                {"op": op, "reason": why, "count": n} for (op, why), n in self.skipped.items()
            ],
        }
