"""The search over one space: ask for schedules, tell their times."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from random import Random

from warptune_compiler.space import Schedule, Space
from warptune_tuner.trials import Observation, Related

__all__ = ["BATCH", "Observation", "Related", "Search"]

BATCH = 8


class Search:
    def __init__(
        self,
        space: Space,
        seed: int,
        *,
        history: Sequence[Observation] = (),
        related: Sequence[Related] = (),
        pending: Sequence[Schedule] = (),
    ) -> None:
        self._space = space
        self._rng = Random(seed)
        self._seen = {*pending, *(trial.schedule for trial in history)}

    def ask(self, count: int) -> list[Schedule]:
        drawn = [self._space.sample(self._rng) for _ in range(20 * count)]
        fresh = [s for s in dict.fromkeys(self._space.defaults + drawn) if s not in self._seen]
        self._seen.update(fresh[:count])
        return fresh[:count]

    def tell(self, observations: Iterable[Observation]) -> None:
        self._seen.update(trial.schedule for trial in observations)

    def predict(self, schedule: Schedule) -> float | None:
        return None

    @property
    def converged(self) -> bool:
        return False
