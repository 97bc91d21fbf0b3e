"""What a model comes down to: workloads with their counts, and what was left out and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warptune.errors import InputError
from warptune.workloads import Workload, parse_workload


class Unsupported(Exception):
    """Says why a layer or a node has no workload."""


@dataclass
class Extraction:
    counts: Counter[Workload] = field(default_factory=Counter)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # by name and reason
    folded: Counter[str] = field(default_factory=Counter)  # into workloads, or into constants
    multiply_adds: float = 0  # of the whole model at its largest sizes, where they are known
    uncounted: set[str] = field(default_factory=set)  # what has multiply-adds that are not known

    def add(self, what: str, fields: Mapping[str, Any], count: int = 1) -> bool:
        """Whether the fields are a workload's. If not, it is skipped with the cause."""
        try:
            self.counts[parse_workload(fields)] += count
        except InputError as error:
            self.skip(what, str(error), count)
            return False
        return True

    def skip(self, what: str, reason: str, count: int = 1) -> None:
        self.skipped[what, reason] += count

    @property
    def coverage(self) -> float:
        """The share of the known multiply-adds that the workloads make up."""
        covered = sum(each.flops / 2 * count for each, count in self.counts.items())
        return covered / max(self.multiply_adds, covered, 1)

    def notes(self) -> list[str]:
        """What every listing ends with."""
        lines = [f"skipped {n} x {what}: {why}" for (what, why), n in self.skipped.items()]
        if self.folded:
            lines.append(f"folded {', '.join(f'{n} x {op}' for op, n in self.folded.items())}")
        aside = f", not counting {', '.join(sorted(self.uncounted))}" if self.uncounted else ""
        return [*lines, f"covers {self.coverage:.1%} of the model's multiply-adds{aside}"]

    def to_json(self) -> dict[str, Any]:
        items = [{"workload": each.to_json(), "count": n} for each, n in self.counts.items()]
        return {"items": items, **self.notes_json()}

    def notes_json(self) -> dict[str, Any]:
        return {
            "skipped": [
                {"op": op, "reason": why, "count": n} for (op, why), n in self.skipped.items()
            ],
            "folded": [{"op": op, "count": n} for op, n in self.folded.items()],
            "coverage": self.coverage,
            "multiply_adds": self.multiply_adds,
            "uncounted": sorted(self.uncounted),
        }
