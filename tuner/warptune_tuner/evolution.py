"""Generates candidates by mutation and crossover of the best schedules so far, under a score."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from random import Random

from warptune_tuner.genes import Gene, Genes
from warptune_tuner.model import Scores

PARENTS = 12
GENERATIONS = 3
OFFSPRING = 200  # in each generation
RANDOM_CANDIDATES = 64
EXPLORED_PARENTS = 2  # every change of one knob in these is a candidate


def evolve(
    genes: Genes,
    parents: Sequence[Gene],
    taken: Container[Gene],
    score: Callable[[Sequence[Gene]], Scores],
    rng: Random,
) -> dict[Gene, float]:
    """Valid genes that are not `taken`, with their scores. `parents` come best first."""
    pool: dict[Gene, float] = {}

    def add(candidates: Iterable[Gene | None]) -> None:
        unseen = (g for g in dict.fromkeys(candidates) if g and g not in pool and g not in taken)
        if fresh := [gene for gene in unseen if genes.valid(gene)]:
            pool.update(zip(fresh, score(fresh), strict=True))

    elite = list(parents[:PARENTS])
    add(
        [
            *(near for parent in elite[:EXPLORED_PARENTS] for near in genes.neighbours(parent)),
            *(genes.random(rng) for _ in range(RANDOM_CANDIDATES)),
        ]
    )
    for generation in range(GENERATIONS):
        best_scored = sorted(pool, key=pool.__getitem__, reverse=True)[: PARENTS * generation]
        if population := best_scored + elite:
            add(offspring(genes, population, rng) for _ in range(OFFSPRING))
    return pool


def offspring(genes: Genes, parents: Sequence[Gene], rng: Random) -> Gene:
    """Earlier parents are chosen more often. The child may be invalid."""
    first, second = (parents[int(rng.random() ** 2 * len(parents))] for _ in range(2))
    child = genes.cross(first, second, rng) if rng.random() < 0.5 else first
    return genes.mutate(child, rng) if child == first or rng.random() < 0.5 else child
