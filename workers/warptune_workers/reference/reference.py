"""Each operator in float64. Operands are widened a piece at a time, which bounds the memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.internal.integers import cdiv
from warptune.workloads import BatchMatmul, Conv2d, Gemv, Workload
from warptune_workers.reference.int4 import dequantize

Tensors = Mapping[str, NDArray[Any]]
Exact = NDArray[np.float64]

_PIECE = 1 << 21  # elements

_ACTIVATIONS: dict[str, Callable[[Exact], Exact]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(x / 2)),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}


def reference(workload: Workload, tensors: Tensors) -> Exact:
    """The result for these inputs, which have the shapes of `workload.inputs`."""
    channels_first = isinstance(workload, Conv2d) and workload.layout == "nchw"
    if isinstance(workload, Conv2d):
        result = _convolve(workload, tensors["x"], tensors["w"])
    elif isinstance(workload, Gemv) and workload.quant:
        result = _multiply_int4(workload, tensors)
    else:
        result = _multiply(workload, tensors["a"], tensors["b"])
    if workload.bias:
        result += tensors["bias"].astype(np.float64)
    flat = result.reshape(-1)
    for piece in _pieces(flat.size, 1):
        flat[piece] = _ACTIVATIONS[workload.activation](flat[piece])
    return np.ascontiguousarray(result.transpose(0, 3, 1, 2)) if channels_first else result


def _pieces(extent: int, elements_each: int, multiple: int = 1) -> Iterator[slice]:
    step = max(1, _PIECE // (elements_each * multiple)) * multiple
    return (slice(start, min(start + step, extent)) for start in range(0, extent, step))


def _multiply(workload: BatchMatmul | Gemv, a: NDArray[Any], b: NDArray[Any]) -> Exact:
    a, b = (
        x.swapaxes(1, 2) if t == "t" else x for x, t in zip((a, b), workload.layout, strict=True)
    )
    (batch, m, k), n = a.shape, b.shape[2]
    result = np.empty((batch, m, n))
    for items in _pieces(batch, (m + n) * k):
        for rows in _pieces(m, cdiv(k, 8)):  # larger pieces: b is widened again for each
            wide = a[items, rows].astype(np.float64)
            for columns in _pieces(n, k):
                result[items, rows, columns] = wide @ b[items, :, columns].astype(np.float64)
    return result


def _multiply_int4(workload: Gemv, tensors: Tensors) -> Exact:
    assert isinstance(workload.n, int)
    a = tensors["a"].astype(np.float64)
    result = np.empty((*a.shape[:-1], workload.n))
    for columns in _pieces(workload.n, a.shape[-1], multiple=8):
        result[..., columns] = a @ dequantize(workload, tensors, columns).T
    return result


def _convolve(workload: Conv2d, x: NDArray[Any], w: NDArray[Any]) -> Exact:
    """A sum of one matrix product per filter tap. The result has its channels last."""
    if workload.layout == "nchw":
        x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
    result = np.zeros((len(x), workload.out_height, workload.out_width, w.shape[3]))
    for images in _pieces(len(x), max(x[0].size, result[0].size)):
        wide = x[images].astype(np.float64)
        for i, j in np.ndindex(w.shape[:2]):
            rows, from_rows = _inside(workload, 0, i)
            columns, from_columns = _inside(workload, 1, j)
            window = wide[:, from_rows, from_columns]
            result[images, rows, columns] += np.tensordot(window, w[i, j].astype(np.float64), 1)
    return result


def _inside(workload: Conv2d, axis: int, tap: int) -> tuple[slice, slice]:
    """The outputs for which this tap falls inside the image, and the pixels that it falls on."""
    size = (workload.height, workload.width)[axis]
    outputs = (workload.out_height, workload.out_width)[axis]
    stride, shift = workload.stride[axis], tap * workload.dilation[axis] - workload.padding[axis]
    first = max(0, -(shift // stride))
    count = max(0, min(outputs, (size - 1 - shift) // stride + 1) - first)
    start = first * stride + shift
    return slice(first, first + count), slice(start, start + count * stride, stride)
