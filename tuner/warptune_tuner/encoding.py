"""Schedules as rows of numbers for the cost model."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warptune_compiler.space import ESTIMATE, Config, Family, Space, Value
from warptune_tuner.genes import MOST_REMEMBERED, Gene, Genes

Matrix = NDArray[np.float32]

_RELATIVE = (ESTIMATE, "roofline_us", "traffic_bytes")  # these grow with the workload


class Encoder:
    """Columns are named, so another workload's schedules can be laid out like this one's."""

    def __init__(self, genes: Genes, columns: Sequence[str] | None = None) -> None:
        self._genes, space = genes, genes.space
        self._scale = space.families[0].features(space.default.knobs)
        self.columns = list(columns or self._all_columns(space))
        self._rows: dict[Gene, list[float]] = {}

    def rows(self, genes: Sequence[Gene]) -> Matrix:
        if len(self._rows) > MOST_REMEMBERED:
            self._rows.clear()
        for gene in genes:
            if gene not in self._rows:
                named = self._describe(
                    self._genes.space.families[gene[0]], self._genes.config(gene)
                )
                self._rows[gene] = [named.get(name, math.nan) for name in self.columns]
        return np.array([self._rows[g] for g in genes], np.float32).reshape(-1, len(self.columns))

    def estimates(self, rows: Matrix) -> Matrix | None:
        """The templates' own guesses of the times, if they make any."""
        return rows[:, self.columns.index(ESTIMATE)] if ESTIMATE in self.columns else None

    def _all_columns(self, space: Space) -> dict[str, None]:
        described = (self._describe(family, family.default()) for family in space.families)
        return dict.fromkeys(name for named in described for name in named)

    def _describe(self, family: Family, config: Config) -> dict[str, float]:
        features = family.features(config)
        named = {"template": _number(family.name), **features}
        for name in _RELATIVE:
            if name in features:
                named[name] /= self._scale.get(name) or 1
        named |= {f"knob {name}": _number(value) for name, value in config.items()}
        return named if features else named | _guesses(family, config)


def _number(value: Value) -> float:
    return zlib.crc32(value.encode()) % 4096 if isinstance(value, str) else float(value)


def _guesses(family: Family, config: Config) -> dict[str, float]:
    """For a family that explains nothing: sizes tend to matter in pairs, and as powers of two."""
    sizes = {
        knob.name: int(config[knob.name])
        for knob in family.knobs
        if all(type(value) is int and value > 0 for value in knob.values)
    }
    named = {f"{name} odd part": size / (size & -size) for name, size in sizes.items()}
    for (first, a), (second, b) in itertools.combinations(sizes.items(), 2):
        named[f"{first} x {second}"] = a * b
    return named
