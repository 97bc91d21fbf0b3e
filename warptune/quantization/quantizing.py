"""Rounds dense weights to 8 or 4 bits, for `quantize="int8"` and `"int4"`."""

from __future__ import annotations

from typing import Any, Literal, cast, get_args

import numpy as np

from warptune.errors import InputError
from warptune.operators.fused import chunks
from warptune.operators.int4 import MLC_ZERO
from warptune.operators.product import ProductWorkload, product_workload
from warptune.operators.quant import Quant
from warptune.operators.workload import Workload
from warptune.quantization.weights import Array, QuantizedWeights

Precision = Literal["int8", "int4"]

_INT8_GROUPS = (128, 192, 96, 64)  # the first that divides k is used, so that none is padded
_INT4_GROUP = 32
# What a 4-bit group's largest weight is tried at. Past 8 it is clipped, for finer steps.
_INT4_PEAKS = (8.0, 7.0, 7.5, 8.5, 9.0)


def checked_precision(name: Any) -> Precision | None:
    if name is not None and name not in get_args(Precision):
        raise InputError("quantize", f"must be int8 or int4, not {name!r}")
    return cast(Precision | None, name)


def quant_for(precision: Precision, k: int) -> Quant:
    """The `quant` of a layer with this many inputs. Its workload's layout is `nt`."""
    if precision == "int4":
        return Quant(format="mlc", group_size=_INT4_GROUP, activations="int8")
    group_size = next((each for each in _INT8_GROUPS if k % each == 0), _INT8_GROUPS[0])
    return Quant(format="int8", group_size=group_size, activations="int8")


def quantized_workload(workload: Workload, precision: Precision) -> Workload:
    """What runs a layer under `quantize`. Weights that are quantized already keep their format.

    A convolution, or a product without one matrix of constant weights, stays as it is.
    """
    if not isinstance(workload, ProductWorkload):
        return workload
    fields = workload.model_dump(exclude={"op", "constants"})
    if quant := workload.quant:
        if quant.format == "fp8":
            return workload
        return product_workload(fields | {"quant": quant.model_dump() | {"activations": "int8"}})
    is_linear = workload.batch == 1 and workload.layout[0] == "n" and "b" in workload.constants
    if not is_linear or workload.dynamic.keys() - {"m"}:
        return workload
    return product_workload(
        fields | {"layout": "nt", "quant": quant_for(precision, workload.terms)}
    )


def quantize(weights: Array, quant: Quant) -> QuantizedWeights:
    """Dense [n, k] weights, rounded to nearest. `quant.format` is int8 or mlc."""
    n, k = weights.shape
    size = k if quant.group_size == -1 else quant.group_size
    parts = []
    for columns in chunks(n, 16 * k):  # small enough to stay in cache
        part = np.pad(weights[columns].astype(np.float32), ((0, 0), (0, -k % size)))
        if not np.isfinite(part).all():
            raise InputError("weights", "cannot be quantized, since some are infinite or NaN")
        groups = part.reshape(len(part), -1, size)
        codes, scales = _in_8_bits(groups) if quant.bits == 8 else _in_4_bits(groups)
        zero = 0 if quant.bits == 8 else MLC_ZERO
        codes = (codes + zero).astype(np.int8).reshape(len(part), -1)[:, :k]
        parts.append(QuantizedWeights.of(codes, scales[..., 0], np.array(zero, np.int8)))
    return QuantizedWeights.joined(parts)


def _in_8_bits(groups: Array) -> tuple[Array, Array]:
    scales = np.abs(groups).max(axis=-1, keepdims=True) / np.float32(127)
    return np.rint(_divided(groups, scales)).clip(-127, 127), scales


def _in_4_bits(groups: Array) -> tuple[Array, Array]:
    """Codes from -7 to 8. A scale may be negative, so that the largest weight gets the 8.

    Each candidate's codes get their least-squares scale, and the least error wins.
    """
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1, keepdims=True), axis=-1)
    relative = _divided(groups, peaks)

    def codes_at(peak: Any) -> Array:
        codes: Array = np.rint(relative * peak).clip(-MLC_ZERO, 15 - MLC_ZERO)
        return codes

    def fit(codes: Array) -> tuple[Array, Array]:
        """The best scale of `relative`, and how much of its square that explains."""
        overlap = np.vecdot(codes, relative)[..., None]
        scales = _divided(overlap, np.vecdot(codes, codes)[..., None])
        return scales, scales * overlap

    best = np.argmax([fit(codes_at(each))[1] for each in _INT4_PEAKS], axis=0)
    codes = codes_at(np.array(_INT4_PEAKS, np.float32)[best])
    return codes, fit(codes)[0] * peaks


def _divided(values: Array, by: Array) -> Array:
    """A group of zeros stays zeros."""
    return values / np.where(by == 0, np.float32(1), by)
