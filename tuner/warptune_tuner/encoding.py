"""Schedules as rows of numbers for the models."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from warptune_compiler.space import ESTIMATE, Config, Family, Value
from warptune_tuner.genes import MOST_CACHED, Gene, Genes

Matrix = NDArray[np.float32]

_ROOFLINE = "roofline_us"


class Encoder:
    """The rows of one space's schedules, with a column for each name that `describe` gives."""

    def __init__(self, genes: Genes) -> None:
        self._genes = genes
        families = genes.space.families
        described = [describe(family, family.default()) for family in families]
        self.columns = list(dict.fromkeys(name for named in described for name in named))
        self.feature_columns = [
            i for i, name in enumerate(self.columns) if not name.startswith(("knob ", "template"))
        ]
        self._rows: dict[Gene, list[float]] = {}

    def rows(self, genes: Sequence[Gene]) -> Matrix:
        if len(self._rows) > MOST_CACHED:
            self._rows.clear()
        for gene in genes:
            if gene not in self._rows:
                named = describe(self._genes.space.families[gene[0]], self._genes.config(gene))
                self._rows[gene] = row(named, self.columns)
        return np.array([self._rows[g] for g in genes], np.float32).reshape(-1, len(self.columns))


def describe(family: Family, config: Config) -> dict[str, float]:
    """A schedule's template, knobs and features."""
    features = family.features(config)
    named = {"template": number(family.name), **(features or _size_features(family, config))}
    if ESTIMATE in features and features.get(_ROOFLINE):
        named["over_roofline"] = features[ESTIMATE] / features[_ROOFLINE]
    return named | {f"knob {name}": number(value) for name, value in config.items()}


def row(named: Mapping[str, float], columns: Sequence[str]) -> list[float]:
    return [named.get(name, math.nan) for name in columns]


@lru_cache(maxsize=1024)
def number(value: Value) -> float:
    """Text becomes a code that is the same in every process."""
    return zlib.crc32(value.encode()) % 4096 if isinstance(value, str) else float(value)


def _size_features(family: Family, config: Config) -> dict[str, float]:
    """For a family with no features: sizes tend to matter in pairs, and as powers of two."""
    sizes = {knob.name: int(config[knob.name]) for knob in family.knobs if knob.is_size}
    named = {f"odd part {name}": size / (size & -size) for name, size in sizes.items()}
    for (first, a), (second, b) in itertools.combinations(sizes.items(), 2):
        named[f"{first} x {second}"] = a * b
    return named
