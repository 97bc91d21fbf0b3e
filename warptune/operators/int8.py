"""Operands in 8 bits, as int8 or fp8: the weights' tensors, and the rounding of activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.internal.dtypes import numpy_dtype
from warptune.internal.integers import cdiv
from warptune.operators.quant import BYTE_TYPES, LARGEST, Quant
from warptune.operators.signature import TensorSpec
from warptune.operators.workload import Exact, Tensors


@dataclass(frozen=True)
class ByteMatrix:
    """Weights of `n` columns and `k` rows, with a byte for each and a scale for each group."""

    quant: Quant
    n: int
    k: int
    group_size: int

    def specs(self, dtype: str) -> list[TensorSpec]:
        return [
            TensorSpec("qweight", BYTE_TYPES[self.quant.format], (self.n, self.k)),
            TensorSpec("scales", "float32", (self.n, cdiv(self.k, self.group_size))),
        ]

    def dequantize(self, tensors: Tensors, columns: slice) -> Exact:
        """The weights of some columns, as [column, k]."""
        weights: Exact = tensors["qweight"][columns].astype(np.float64)
        weights *= tensors["scales"][columns].take(np.arange(self.k) // self.group_size, axis=1)
        return weights


def round_activations(a: NDArray[Any], group: NDArray[Any], format: str) -> Exact:
    """What [row, k] activations stand for in 8 bits. `group` gives the group of each k.

    Both divisions are in float32, as in a kernel, or values near a tie would round the other way.
    """
    values, largest = a.astype(np.float32), np.float32(LARGEST[format])
    order = np.argsort(group, kind="stable")
    starts = np.flatnonzero(np.diff(group[order], prepend=-1))
    scales = (np.maximum.reduceat(np.abs(values)[:, order], starts, axis=1) / largest)[:, group]
    scaled = np.clip(values / np.where(scales == 0, np.float32(1), scales), -largest, largest)
    codes = np.rint(scaled) if format == "int8" else scaled.astype(numpy_dtype(BYTE_TYPES[format]))
    rounded: Exact = codes.astype(np.float64) * scales
    return rounded
