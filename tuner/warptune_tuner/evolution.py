"""Generates candidates by mutation and crossover of the best schedules so far, under a score."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from random import Random

from warptune_tuner.genes import Gene, Genes, with_value
from warptune_tuner.model import Scores

PARENTS = 12
GENERATIONS = 2
FIRST_GENERATIONS = 5  # with few parents, the score alone must lead far from them
OFFSPRING = 128  # in each generation
EXPLORED_PARENTS = 2  # every change of one knob in these is a candidate
REPAIRS = 4  # of such changes that break a constraint


def evolve(
    genes: Genes,
    parents: Sequence[Gene],
    sample: Sequence[Gene],
    taken: Container[Gene],
    score: Callable[[Sequence[Gene]], Scores],
    rng: Random,
) -> dict[Gene, float]:
    """Valid genes that are not `taken`, with their scores.

    `parents` come best first. `sample` has random genes, which keep the pool diverse.
    """
    pool: dict[Gene, float] = {}

    def add(candidates: Iterable[Gene]) -> None:
        unseen = (g for g in dict.fromkeys(candidates) if g not in pool and g not in taken)
        if fresh := [gene for gene in unseen if genes.valid(gene)]:
            pool.update(zip(fresh, score(fresh), strict=True))

    elite = list(parents[:PARENTS])
    neighbours = [near for parent in elite[:EXPLORED_PARENTS] for near in genes.neighbours(parent)]
    repaired = _repaired_neighbours(genes, elite[0], sample, rng) if elite else []
    add([*neighbours, *repaired, *sample])
    for generation in range(GENERATIONS if len(parents) > PARENTS else FIRST_GENERATIONS):
        best_scored = sorted(pool, key=pool.__getitem__, reverse=True)[: PARENTS * generation]
        if population := best_scored + elite:
            add(offspring(genes, population, rng) for _ in range(OFFSPRING))
    return pool


def _repaired_neighbours(
    genes: Genes, parent: Gene, sample: Sequence[Gene], rng: Random
) -> list[Gene]:
    """A few genes near `parent`, each with a value that it cannot take by one change."""
    donors = {
        (at, donor[at]): donor
        for donor in sample
        if donor[0] == parent[0]
        for at in range(1, len(parent))
    }
    blocked = [move for move in donors if not genes.valid(with_value(parent, *move))]
    chosen = rng.sample(blocked, min(REPAIRS, len(blocked)))
    return [genes.repaired(parent, donors[at, value], at) for at, value in chosen]


def offspring(genes: Genes, parents: Sequence[Gene], rng: Random) -> Gene:
    """Earlier parents are chosen more often. The child may be invalid."""
    first, second = (parents[int(rng.random() ** 2 * len(parents))] for _ in range(2))
    child = genes.cross(first, second, rng) if rng.random() < 0.5 else first
    return genes.mutate(child, rng) if child == first or rng.random() < 0.5 else child
