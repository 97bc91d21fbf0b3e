"""Quick times of a layer and of PyTorch's kernels, to choose between them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from warptune._kernel import Kernel
from warptune.torch._binding import BoundLayer
from warptune.torch._layers import Layer, hint

aten = torch.ops.aten

Call = Callable[[], object]

_ROUNDS = 5
_ROUND_S = 0.003


def times_us(calls: Sequence[Call], device: torch.device, round_s: float = _ROUND_S) -> list[float]:
    """The best of a few interleaved rounds, since a disturbance can only add time."""
    best = [math.inf] * len(calls)
    for _ in range(_ROUNDS):
        for i, call in enumerate(calls):
            count, start = 0, _now(device)
            while count == 0 or time.perf_counter() - start < round_s:
                call()
                count += 1
            best[i] = min(best[i], (_now(device) - start) / count * 1e6)
    return best


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def our_call(layer: Layer, kernel: Kernel) -> Call:
    sizes = {layer.size_field: hint(layer.size)}
    x, *rest, out = (
        _filled(spec.shape_at(sizes), layer.input)
        for spec in (*kernel.workload.inputs, kernel.workload.output)
    )
    residual = rest.pop() if layer.residual else None
    if not layer.first.is_convolution:
        x, out, residual = x[0], out[0], None if residual is None else residual[0]
    return partial(BoundLayer(kernel, rest), x, residual, out)


def pytorch_call(layer: Layer) -> Call:
    """Its products, and the one pass over the result that Inductor would make of the rest."""
    products = [node_call(each.product) for each in layer.branches]

    def call() -> None:
        results: list[Any] = [each() for each in products]
        if layer.fields:
            results[0].relu_()

    return call


def node_call(node: Node) -> Call:
    """One operator on tensors like its own. Images get the layout that Inductor gives them."""

    def like(argument: Node) -> Any:
        value = argument.meta["val"]
        if not isinstance(value, torch.Tensor):
            return hint(value)
        shape = list(map(hint, value.shape))
        if node.target == aten.convolution.default and value.ndim == 4:
            return _filled(shape, value).contiguous(memory_format=torch.channels_last)
        is_transposed = value.ndim == 2 and hint(value.stride(1)) > 1
        return _filled(shape[::-1], value).t() if is_transposed else _filled(shape, value)

    arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), like)
    return partial(node.target, *arguments, **keywords)


def _filled(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Not random, which would move the caller's generator."""
    return torch.full(tuple(shape), 0.01, dtype=like.dtype, device=like.device)
