"""The four checkpoint formats of 4-bit weights, decoded the plain way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.internal.integers import cdiv
from warptune.workloads import Gemv

_IN_ORDER = tuple(range(8))
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the element that each nibble holds
_MLC_ZERO = 7


def unpack(words: NDArray[Any], order: Sequence[int] = _IN_ORDER) -> NDArray[np.int8]:
    """Expand each word of the last axis into its eight elements, as 0..15."""
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    elements = np.empty((*words.shape, 8), np.int8)
    for nibble, element in enumerate(order):
        elements[..., element] = (octets[..., nibble // 2] >> 4 * (nibble % 2)) & 15
    return elements.reshape(*words.shape[:-1], -1)


def decode(
    workload: Gemv, tensors: Mapping[str, NDArray[Any]], columns: slice
) -> tuple[NDArray[np.int8], NDArray[np.int8], NDArray[Any]]:
    """Codes [n, k], zero points [n, G] and scales [n, G] for some columns of the result.

    `columns` starts at a multiple of 8, since some formats pack along n.
    """
    assert workload.quant and isinstance(workload.k, int)
    form, qweight, scales = workload.quant.format, tensors["qweight"], tensors["scales"]
    if form == "mlc":
        if workload.layout == "nn":
            qweight, scales = qweight.T, scales.T
        codes, scales = unpack(qweight[columns])[:, : workload.k], scales[columns]
        return codes, np.full(scales.shape, _MLC_ZERO, np.int8), scales
    words = slice(columns.start // 8, cdiv(columns.stop, 8))
    if form == "awq":
        codes = unpack(qweight[:, words], _AWQ_ORDER).T
        zeros = unpack(tensors["qzeros"][:, words], _AWQ_ORDER).T
    else:
        codes = unpack(qweight[:, columns].T)
        zeros = unpack(tensors["qzeros"][:, words]).T
    return codes, (zeros + 1) % 16 if form == "gptq" else zeros, scales[:, columns].T


def dequantize(
    workload: Gemv, tensors: Mapping[str, NDArray[Any]], columns: slice
) -> NDArray[np.float64]:
    """The weights of some columns of the result, as [n, k]."""
    codes, zeros, scales = decode(workload, tensors, columns)
    size = min(workload.group_size, codes.shape[1])
    whole = codes.shape[1] // size
    weights = np.empty((*zeros.shape, size))
    weights[:, :whole] = codes[:, : whole * size].reshape(-1, whole, size) - zeros[:, :whole, None]
    if rest := codes.shape[1] - whole * size:
        weights[:, whole] = 0
        weights[:, whole, :rest] = codes[:, -rest:] - zeros[:, whole, None]
    weights *= scales.astype(np.float64)[:, :, None]
    return weights.reshape(len(codes), -1)[:, : codes.shape[1]]
