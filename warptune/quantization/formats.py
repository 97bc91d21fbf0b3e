"""Reads the quantized weights of other libraries' files. Arguments have the files' own names."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from warptune.internal.integers import cdiv
from warptune.quantization.weights import Array, QuantizedWeights


def from_bytes(weight: Array, weight_scale: Array, block_rows: int = 1) -> QuantizedWeights:
    """int8 or fp8 [n, k], with a scale for the tensor, each column, each group or each block.

    These are compressed-tensors' `int-quantized` and `float-quantized`, and block fp8, whose
    scale is named `weight_scale_inv`. `block_rows` is the first of a block's two sizes.
    """
    scales = weight_scale.reshape(-1, 1) if weight_scale.ndim < 2 else weight_scale
    return QuantizedWeights.of(weight, scales.repeat(block_rows, axis=0)[: len(weight)])


def from_pack_quantized(
    weight_packed: Array,
    weight_scale: Array,
    weight_shape: Array,
    weight_zero_point: Array | None = None,
    weight_g_idx: Array | None = None,
    bits: int = 4,
) -> QuantizedWeights:
    """compressed-tensors' `pack-quantized`, at 4 or 8 bits. Its zero points are packed along n."""
    n, k = map(int, weight_shape)
    zeros: Array | int = 1 << bits - 1
    if weight_zero_point is not None:
        zeros = _unpacked(weight_zero_point.T, bits)[:, :n].T
    codes, scales = _unpacked(weight_packed, bits)[:, :k], np.atleast_2d(weight_scale)
    return replace(QuantizedWeights.of(codes, scales, zeros), group_indices=weight_g_idx)


def from_matmul_nbits(
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    *,
    n: int,
    k: int,
    bits: int,
    block_size: int,
) -> QuantizedWeights:
    """ONNX Runtime's MatMulNBits, at 4 or 8 bits. Its zero points must be integers."""
    groups = cdiv(k, block_size)
    zeros: Array | int = 1 << bits - 1
    if zero_points is not None:
        zeros = _unpacked(zero_points.reshape(n, -1), bits)[:, :groups]
    codes = _unpacked(b.reshape(n, -1), bits)[:, :k]
    weights = QuantizedWeights.of(codes, scales.reshape(n, groups), zeros)
    return replace(weights, group_indices=None if g_idx is None else g_idx[:k])


def from_matmul_integer(
    b: Array, b_scale: Array, b_zero_point: Array | None = None
) -> QuantizedWeights:
    """The [k, n] weights of MatMulInteger, MatMulIntegerToFloat and DynamicQuantizeMatMul."""
    zeros = 0 if b_zero_point is None else b_zero_point.reshape(-1, 1)
    return QuantizedWeights.of(b.T, b_scale.reshape(-1, 1), zeros)


def _unpacked(words: Array, bits: int) -> Array:
    """The unsigned codes of each row, the lowest bits first."""
    octets: Array = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    return np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(words), -1)
