"""Divides a job's time limit between searching, the finalists, and assembling ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence

from warptune_service.coordinator.bucket_search import BucketSearch

_MOST_FOR_FINALISTS, _MOST_FOR_ASSEMBLY = 0.25, 0.5  # shares of the limit that are held back
# A job aims to end a little early, since starting the command takes time too. The extra second
# spares a short search the choice between trials and finalists.
_AIM_SHARE, _EXTRA_S = 0.95, 1.0


class TimeLimit:
    """With no limit, everything fits and nothing is cut short."""

    def __init__(self, limit_s: float | None) -> None:
        self._limit_s = limit_s
        self.searching_is_over = False
        self._left_s = self._searching_s = math.inf  # the first, less what assembly will take
        self._finalists_s = 0.0

    def update(
        self, elapsed_s: float, searching: Sequence[BucketSearch], in_ranges: Sequence[BucketSearch]
    ) -> None:
        if self._limit_s is None:
            return
        assembly_s = sum(each.history.costs.assembly_s for each in in_ranges)
        undecided = [each for each in searching if each.history.is_undecided]
        self._finalists_s = sum(each.history.costs.finalists_s for each in undecided)
        left_s = _AIM_SHARE * self._limit_s + _EXTRA_S - elapsed_s
        self._left_s = left_s - min(assembly_s, _MOST_FOR_ASSEMBLY * self._limit_s)
        held_s = min(self._finalists_s, _MOST_FOR_FINALISTS * self._limit_s)
        self._searching_s = min(self._limit_s - elapsed_s, self._left_s - held_s)
        self.searching_is_over |= self._searching_s <= 0

    @property
    def for_trials_s(self) -> float | None:
        return None if self._limit_s is None else max(self._searching_s, 0.0)

    def trials_that_fit(self, search: BucketSearch, wanted: int) -> int:
        """At least one, since the estimate is rough."""
        trial_s = search.history.costs.trial_s
        if wanted * trial_s <= self._searching_s:
            return wanted
        return max(1, int(self._searching_s / trial_s))

    def finalists_fit(self, search: BucketSearch) -> bool:
        """A worker can cut their timing to about half of the estimate."""
        return search.history.costs.finalists_s / 2 <= self._left_s

    def for_finalists_s(self, search: BucketSearch) -> float | None:
        """Its part of what is left, or as much as it needs while that lasts."""
        if self._limit_s is None:
            return None
        own_s = search.history.costs.finalists_s
        share = own_s / self._finalists_s if self._finalists_s > own_s else 1.0
        return max(share * self._left_s, min(own_s, self._left_s))
