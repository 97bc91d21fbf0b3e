"""A workload's inputs in the forms that peers take, and NumPy as a peer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warptune.operators.int4 import Int4Matrix
from warptune_workers.backends.cpu import aligned_copy


class PeerCall(NamedTuple):
    """`function(*tensors)` gives the result. A GPU's timing rotates through copies of `tensors`."""

    function: Callable
    tensors: tuple = ()


class Int4Weights(NamedTuple):
    codes: np.ndarray  # [n, k], sorted by group
    zeros: np.ndarray  # [n, groups]
    scales: np.ndarray  # [n, groups]
    order: np.ndarray | None  # with act_order, the column of `a` that goes with each code


def int4_weights(workload, inputs):
    codes, zeros, scales = _int4_matrix(workload).decode(inputs, slice(0, workload.columns))
    order = np.argsort(inputs["g_idx"], kind="stable") if workload.quant.act_order else None
    if order is not None:
        codes = codes[:, order]
    return Int4Weights(*map(np.ascontiguousarray, (codes, zeros, scales)), order)


def matrices(workload, inputs):
    """Views of a as [batch, m, k] and of b as [batch, k, n], less a batch axis of one.

    Int4 weights are decoded in full.
    """
    a = inputs["a"].swapaxes(1, 2) if workload.layout[0] == "t" else inputs["a"]
    if workload.quant:
        weights = _int4_matrix(workload).dequantize(inputs, slice(0, workload.columns))
        b = aligned_copy(weights.astype(a.dtype))[None].swapaxes(1, 2)
    else:
        b = inputs["b"].swapaxes(1, 2) if workload.layout[1] == "t" else inputs["b"]
    return (a[0], b[0]) if workload.batch == 1 else (a, b)


def addends(workload, inputs):
    """The bias and the residual, or None for either, shaped to go with `matrices`."""
    residual = inputs.get("residual")
    if residual is not None and workload.batch == 1:
        residual = residual[0]
    return inputs.get("bias"), residual


def attention_mask(workload, inputs):
    """One mask that also says what causality and the window hide. None if nothing is hidden."""
    (_, queries, keys), mask = workload.sizes, inputs.get("mask")
    if not workload.causal or queries == 1:
        return mask
    first, end = (each[:, None] for each in workload.seen(np.arange(queries), keys))
    seen = ((first <= np.arange(keys)) & (np.arange(keys) < end))[None, None]
    if workload.mask == "additive":
        return np.where(seen, mask, -np.inf).astype(mask.dtype)
    return seen if mask is None else seen & mask


def numpy_product(workload, inputs, device):
    a, b = matrices(workload, inputs)
    extras = [each for each in addends(workload, inputs) if each is not None]
    out, alpha = aligned_copy(np.zeros((*a.shape[:-1], workload.n), a.dtype)), workload.alpha

    def multiply():
        np.matmul(a, b, out=out)
        if alpha != 1:
            np.multiply(out, alpha, out=out)
        for extra in extras:
            np.add(out, extra, out=out)
        return out

    return PeerCall(multiply)


def _int4_matrix(workload):
    sizes = workload.columns, workload.k, workload.group_size
    return Int4Matrix(workload.quant, *sizes, workload.layout)
