"""What a model comes down to: workloads with their counts, and what was left out and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from warptune.workloads import Workload


@dataclass
class Extraction:
    counts: Counter[Workload] = field(default_factory=Counter)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # by name and reason
    folded: Counter[str] = field(default_factory=Counter)  # into workloads, or into constants
    multiply_adds: float = 0  # of the whole model at its largest sizes, less `uncounted`
    uncounted: set[str] = field(default_factory=set)  # the parts whose multiply-adds are not known

    def skip(self, what: str, reason: str, count: int = 1) -> None:
        self.skipped[what, reason] += count

    @property
    def covered(self) -> int:
        """The multiply-adds of the workloads, at their largest sizes."""
        return sum(each.flops // 2 * count for each, count in self.counts.items())

    @property
    def coverage(self) -> float | None:
        """The workloads' share of the model's multiply-adds, if all of those can be counted."""
        if self.uncounted:
            return None
        return self.covered / max(self.multiply_adds, self.covered, 1)

    def skipped_notes(self) -> list[str]:
        """One line for each reason."""
        by_reason = defaultdict(list)
        for (what, why), count in self.skipped.items():
            by_reason[why].append(f"{count} x {what}")
        return [f"skipped {', '.join(parts)}: {why}" for why, parts in by_reason.items()]

    def notes(self) -> list[str]:
        """The lines that every listing ends with."""
        lines = self.skipped_notes()
        if self.folded:
            lines.append(f"folded {', '.join(f'{n} x {op}' for op, n in self.folded.items())}")
        if self.coverage is not None:
            return [*lines, f"covers {self.coverage:.1%} of the model's multiply-adds"]
        unknown = f"those of {', '.join(sorted(self.uncounted))} cannot be counted"
        return [*lines, f"covers an unknown share of the model's multiply-adds: {unknown}"]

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
