"""The four checkpoint formats of 4-bit weights: their tensors, and how they are decoded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.internal.integers import cdiv
from warptune.operators.quant import Quant
from warptune.operators.signature import TensorSpec
from warptune.operators.workload import Exact, Tensors

_IN_ORDER = tuple(range(8))
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the element that each nibble holds
MLC_ZERO = 7


@dataclass(frozen=True)
class Int4Matrix:
    """Weights of `n` columns and `k` rows, in a checkpoint's tensors."""

    quant: Quant
    n: int
    k: int
    group_size: int
    layout: str

    def specs(self, dtype: str) -> list[TensorSpec]:
        n, k, groups = self.n, self.k, cdiv(self.k, self.group_size)
        if self.quant.format == "mlc":
            order = 1 if self.layout == "nt" else -1
            return [
                TensorSpec("qweight", "int32", (n, groups * self.group_size // 8)[::order]),
                TensorSpec("scales", dtype, (n, groups)[::order]),
            ]
        words = (k, n // 8) if self.quant.format == "awq" else (k // 8, n)
        specs = [
            TensorSpec("qweight", "int32", words),
            TensorSpec("scales", dtype, (groups, n)),
            TensorSpec("qzeros", "int32", (groups, n // 8)),
        ]
        if self.quant.act_order:
            specs.append(TensorSpec("g_idx", "int32", (k,)))
        return specs

    def dequantize(self, tensors: Tensors, columns: slice) -> Exact:
        """The weights of some columns, as [column, k]. The first is at a multiple of 8."""
        codes, zeros, scales = self.decode(tensors, columns)
        group = tensors["g_idx"] if self.quant.act_order else np.arange(self.k) // self.group_size
        weights: Exact = scales.astype(np.float64).take(group, axis=1)
        weights *= codes - zeros.take(group, axis=1)
        return weights

    def decode(
        self, tensors: Tensors, columns: slice
    ) -> tuple[NDArray[np.int8], NDArray[np.int8], NDArray[Any]]:
        """Codes as [column, k]; zero points and scales as [column, group]."""
        form, qweight, scales = self.quant.format, tensors["qweight"], tensors["scales"]
        if form == "mlc":
            if self.layout == "nn":
                qweight, scales = qweight.T, scales.T
            codes, scales = _unpack(qweight[columns])[:, : self.k], scales[columns]
            return codes, np.full(scales.shape, MLC_ZERO, np.int8), scales
        words = slice(columns.start // 8, cdiv(columns.stop, 8))
        if form == "awq":
            codes = _unpack(qweight[:, words], _AWQ_ORDER).T
            zeros = _unpack(tensors["qzeros"][:, words], _AWQ_ORDER).T
        else:
            codes = _unpack(qweight[:, columns].T)
            zeros = _unpack(tensors["qzeros"][:, words]).T
        return codes, (zeros + 1) % 16 if form == "gptq" else zeros, scales[:, columns].T


def _unpack(words: NDArray[Any], order: Sequence[int] = _IN_ORDER) -> NDArray[np.int8]:
    """Expand each word of the last axis into its eight elements, as 0..15."""
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    elements = np.empty((*words.shape, 8), np.int8)
    for nibble, element in enumerate(order):
        elements[..., element] = (octets[..., nibble // 2] >> 4 * (nibble % 2)) & 15
    return elements.reshape(*words.shape[:-1], -1)
