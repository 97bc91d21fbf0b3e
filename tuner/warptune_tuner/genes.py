"""Schedules as tuples of small integers, and the ways to vary them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from random import Random

from warptune_compiler.space import Config, Schedule, ScheduleError, Space

Gene = tuple[int, ...]
"""A family's position in its space, then the position of each knob's value."""

MOST_CACHED = 8192  # so that a long search stays small
_ATTEMPTS = 200
_NEARBY = 0.6  # how often a mutation takes an adjacent value rather than any


def with_value(gene: Gene, at: int, value: int) -> Gene:
    return (*gene[:at], value, *gene[at + 1 :])


class Genes:
    """The genes of one space."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.sizes = [[len(knob.values) for knob in family.knobs] for family in space.families]
        self._free = [[i + 1 for i, size in enumerate(row) if size > 1] for row in self.sizes]
        self._valid: dict[Gene, bool] = {}
        self._by_key: dict[str, Gene] = {}  # these come back with their times

    def config(self, gene: Gene) -> Config:
        knobs = self.space.families[gene[0]].knobs
        return {knob.name: knob.values[i] for knob, i in zip(knobs, gene[1:], strict=True)}

    def schedule(self, gene: Gene) -> Schedule:
        schedule = Schedule(self.space.families[gene[0]].name, self.config(gene))
        if len(self._by_key) > MOST_CACHED // 4:
            self._by_key.clear()
        self._by_key[schedule.key] = gene
        return schedule

    def of(self, schedule: Schedule) -> Gene | None:
        """None if this space has no such schedule."""
        if (gene := self._by_key.get(schedule.key)) and self.valid(gene):
            return gene
        try:
            knobs = self.space.complete(schedule).knobs
        except ScheduleError:
            return None
        family = self.space.family(schedule.template)
        places = (knob.values.index(knobs[knob.name]) for knob in family.knobs)
        return (self.space.families.index(family), *places)

    def of_all(self, schedules: Iterable[Schedule]) -> list[Gene]:
        """The distinct genes of those schedules that this space has, in order."""
        return list(dict.fromkeys(gene for each in schedules if (gene := self.of(each))))

    def valid(self, gene: Gene) -> bool:
        if gene not in self._valid:
            if len(self._valid) > MOST_CACHED:
                self._valid.clear()
            self._valid[gene] = self.space.families[gene[0]].why_invalid(self.config(gene)) is None
        return self._valid[gene]

    def random(self, rng: Random) -> Gene | None:
        family = rng.randrange(len(self.sizes))
        for _ in range(_ATTEMPTS):
            gene = (family, *(int(rng.random() * size) for size in self.sizes[family]))
            if self.valid(gene):
                return gene
        return None

    def everything(self) -> Iterator[Gene]:
        for family, sizes in enumerate(self.sizes):
            for places in itertools.product(*map(range, sizes)):
                yield (family, *places)

    def neighbours(self, gene: Gene) -> Iterator[Gene]:
        """Those that differ in one knob, valid or not."""
        for at in self._free[gene[0]]:
            for value in range(self.sizes[gene[0]][at - 1]):
                if value != gene[at]:
                    yield with_value(gene, at, value)

    def repaired(self, gene: Gene, donor: Gene, at: int) -> Gene:
        """A valid gene with the valid `donor`'s value at `at`, and as like `gene` as can be.

        Constraints tie knobs together, so some values are out of reach of any one change.
        """
        result = donor
        for place in self._free[gene[0]] * 2:  # a later change may allow an earlier one
            if place != at and result[place] != gene[place]:
                closer = with_value(result, place, gene[place])
                result = closer if self.valid(closer) else result
        return result

    def mutate(self, gene: Gene, rng: Random) -> Gene:
        """Change one knob or more. The result may be invalid."""
        changed, free = list(gene), self._free[gene[0]]
        while free:
            at = rng.choice(free)
            size = self.sizes[gene[0]][at - 1]
            step = rng.choice((-1, 1)) if rng.random() < _NEARBY else rng.randrange(1, size)
            changed[at] = (changed[at] + step) % size
            if rng.random() < 0.5:
                break
        return tuple(changed)

    def cross(self, first: Gene, second: Gene, rng: Random) -> Gene:
        """Each knob from either parent; the first parent, if their families differ."""
        if first[0] != second[0]:
            return first
        return tuple(a if rng.random() < 0.5 else b for a, b in zip(first, second, strict=True))
