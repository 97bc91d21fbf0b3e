"""Breeds candidates from the best schedules so far, under a score."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from random import Random

from warptune_tuner.genes import Gene, Genes
from warptune_tuner.model import Scores

PARENTS = 12
GENERATIONS = 3
BROOD = 200
IMMIGRANTS = 64
EXPLORED_PARENTS = 2


def breed(
    genes: Genes,
    parents: Sequence[Gene],
    taken: Container[Gene],
    score: Callable[[Sequence[Gene]], Scores],
    rng: Random,
) -> dict[Gene, float]:
    """Valid genes that are not `taken`, with their scores. `parents` come best first."""
    pool: dict[Gene, float] = {}

    def admit(candidates: Iterable[Gene | None]) -> None:
        unseen = (g for g in dict.fromkeys(candidates) if g and g not in pool and g not in taken)
        if fresh := [gene for gene in unseen if genes.valid(gene)]:
            pool.update(zip(fresh, score(fresh), strict=True))

    elite = list(parents[:PARENTS])
    admit(
        [
            *(near for parent in elite[:EXPLORED_PARENTS] for near in genes.neighbours(parent)),
            *(genes.random(rng) for _ in range(IMMIGRANTS)),
        ]
    )
    for generation in range(GENERATIONS):
        hopefuls = sorted(pool, key=pool.__getitem__, reverse=True)[: PARENTS * generation]
        if mates := hopefuls + elite:
            admit(offspring(genes, mates, rng) for _ in range(BROOD))
    return pool


def offspring(genes: Genes, mates: Sequence[Gene], rng: Random) -> Gene:
    """Earlier mates are chosen more often. The child may be invalid."""
    first, second = (mates[int(rng.random() ** 2 * len(mates))] for _ in range(2))
    child = genes.cross(first, second, rng) if rng.random() < 0.5 else first
    return genes.mutate(child, rng) if child == first or rng.random() < 0.5 else child
