"""Quantized weights apart from any layout, and their packing into a kernel's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.errors import InputError
from warptune.internal.dtypes import numpy_dtype
from warptune.operators.int4 import MLC_ZERO
from warptune.operators.product import ProductWorkload
from warptune.operators.quant import BYTE_TYPES

Array = NDArray[Any]


@dataclass(frozen=True)
class QuantizedWeights:
    """The weight of column i at step j is `(codes[i, j] - zeros[i, g]) * scales[i, g]`.

    Here g is j's group. Codes of 4 bits, and their zero points, run from 0 to 15.
    """

    codes: Array  # [n, k]
    scales: Array  # [n, groups]
    zeros: Array  # [n, groups]
    group_indices: Array | None = None  # each step's group, if the groups are not runs of k

    @staticmethod
    def of(codes: Array, scales: Array, zeros: Array | int = 0) -> QuantizedWeights:
        """One row of scales or of zero points may stand for all of the columns."""
        scales = np.broadcast_to(scales, (len(codes), scales.shape[1]))
        return QuantizedWeights(codes, scales, np.broadcast_to(zeros, scales.shape))

    @staticmethod
    def joined(parts: Sequence[QuantizedWeights]) -> QuantizedWeights:
        """The columns of several layers that have the same groups, such as a gate's and an up's."""
        arrays = zip(*((each.codes, each.scales, each.zeros) for each in parts), strict=True)
        codes, scales, zeros = map(np.concatenate, arrays)
        return QuantizedWeights(codes, scales, zeros, parts[0].group_indices)

    def scaled(self, factors: Array | float) -> QuantizedWeights:
        """With each column multiplied by its factor."""
        return replace(self, scales=self.scales * np.reshape(factors, (-1, 1)))

    def dense(self, group_size: int) -> Array:
        """As float32 [n, k]."""
        groups = self.group_indices
        if groups is None:
            groups = np.arange(self.codes.shape[1]) // group_size
        weights: Array = self.codes.astype(np.float32)
        weights -= self.zeros.take(groups, axis=1)
        weights *= self.scales.astype(np.float32).take(groups, axis=1)
        return weights

    def inputs_for(self, workload: ProductWorkload) -> dict[str, Array]:
        """The workload's `qweight` and `scales`, and its `qzeros` and `g_idx` if it has them."""
        self._check_fit(workload)
        assert workload.quant is not None
        if workload.quant.bits == 8:
            inputs = self._as_bytes(BYTE_TYPES[workload.quant.format])
        elif workload.quant.format == "mlc" and workload.layout == "nt":
            inputs = self._as_mlc(workload.groups * workload.group_size)
        elif workload.quant.format == "gptq_v2":
            inputs = self._as_gptq_v2()
        else:
            raise InputError("quant.format", "must be int8, fp8, gptq_v2, or mlc in layout nt")
        types = {spec.name: numpy_dtype(spec.dtype) for spec in workload.inputs}
        return {name: np.ascontiguousarray(each, types[name]) for name, each in inputs.items()}

    def _check_fit(self, workload: ProductWorkload) -> None:
        if workload.quant is None:
            raise InputError("quant", "is required, since these weights are quantized")
        wanted = (workload.columns, workload.terms, workload.groups)
        if (given := (*self.codes.shape, self.scales.shape[1])) != wanted:
            raise InputError("weights", f"must have n, k and groups of {wanted}, not {given}")
        if workload.quant.act_order != (self.group_indices is not None):
            raise InputError("quant.act_order", "must be true only for weights with a g_idx")
        is_fp8 = self.codes.dtype.name == BYTE_TYPES["fp8"]
        if is_fp8 != (workload.quant.format == "fp8"):
            raise InputError("quant.format", f"does not fit codes of {self.codes.dtype.name}")

    def _as_bytes(self, dtype: str) -> dict[str, Array]:
        zero = self._only_zero(128 if self.codes.dtype == np.uint8 else 0)
        codes = (self.codes ^ np.uint8(zero)).view(dtype) if zero else self.codes
        return {"qweight": codes, "scales": self.scales}

    def _as_mlc(self, padded_k: int) -> dict[str, Array]:
        """Other formats' fixed zero point is 8, and (c - 8) s equals ((15 - c) - 7) (-s)."""
        codes, scales = self.codes, self.scales
        if self._only_zero(MLC_ZERO, 15 - MLC_ZERO) != MLC_ZERO:
            codes, scales = 15 - codes, -scales
        padding = (0, 0), (0, padded_k - codes.shape[1])
        return {"qweight": _packed(np.pad(codes, padding)), "scales": scales}

    def _as_gptq_v2(self) -> dict[str, Array]:
        inputs = {
            "qweight": _packed(self.codes).T,
            "scales": self.scales.T,
            "qzeros": _packed(self.zeros.T),
        }
        return inputs if self.group_indices is None else inputs | {"g_idx": self.group_indices}

    def _only_zero(self, *allowed: int) -> int:
        for zero in allowed:
            if (self.zeros == zero).all():
                return zero
        raise InputError("weights", "have zero points that this format cannot hold")


def _packed(codes: Array) -> Array:
    """Eight codes of the last axis to an int32, the first in its lowest bits."""
    if codes.min() < 0 or codes.max() > 15:
        raise InputError("weights", "have codes that do not fit in 4 bits")
    nibbles = np.ascontiguousarray(codes, np.uint8)
    words: Array = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)
    return words
