"""Packs a layer's weights once for all the graphs that run it, and again when they change."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from warptune._kernel import Kernel
from warptune.operators.product import ProductWorkload
from warptune.torch._quantized_layers import quantized_inputs
from warptune.torch._watching import Version, require_originals, snapshot
from warptune.torch._weights import WeightExpression, compute, outline, positions


class BoundLayer:
    """A kernel with its weights packed. It takes rows, or images with their channels last."""

    def __init__(self, kernel: Kernel, constants: Sequence[torch.Tensor]) -> None:
        bound = kernel.bind(**dict(zip(kernel.signature.constants, constants, strict=True)))
        self.call, self.bytes = bound.native_call(), bound.bound_bytes


@dataclass(frozen=True)
class LayerKernel:
    """A layer's kernel, and how its constants follow from a graph's inputs."""

    kernel: Kernel
    constants: list[WeightExpression]
    dense: LayerKernel | None = None  # for the parameters that `quantizes` refuses
    quantizes: Callable[[Sequence[torch.Tensor]], bool] | None = None

    @cached_property
    def positions(self) -> list[int]:
        return list(positions(self.constants))

    @cached_property
    def _identity(self) -> tuple[str, str]:
        return self.kernel.workload.key, outline(self.constants)

    def bind(self, inputs: Sequence[Any], versions: Mapping[int, Version]) -> BoundLayer:
        """`versions` has those of the inputs, by their positions."""
        tensors = [inputs[i] for i in self.positions]
        if self.dense and self.quantizes and not self.quantizes(tensors):
            return self.dense.bind(inputs, versions)
        packed = versions[self.positions[0]].packed
        key = (*self._identity, *(versions[i] for i in self.positions[1:]))
        if (bound := packed.get(key)) is None:
            require_originals(tensors)
            copies = {i: snapshot(inputs[i], versions[i]) for i in self.positions}
            constants = compute(self.constants, [copies.get(i) for i in range(len(inputs))])
            bound = packed[key] = BoundLayer(
                self.kernel, self._stored(constants, tensors[0].device)
            )
        return bound

    def _stored(self, constants: list[Any], device: torch.device) -> list[torch.Tensor]:
        """In the workload's type and layout."""
        workload, (weight, *bias) = self.kernel.workload, constants
        dtype = getattr(torch, workload.dtype)
        bias = [each.to(dtype).contiguous() for each in bias]
        if isinstance(workload, ProductWorkload) and workload.quant:
            return [*quantized_inputs(weight, workload, device), *bias]
        if weight.ndim > 2:  # a convolution's, which may have one row of taps
            weight = weight.reshape(*weight.shape[:2], -1, weight.shape[-1]).permute(2, 3, 1, 0)
        return [weight.to(dtype).contiguous(), *bias]


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(LayerKernel):
    """It has no constants, which would otherwise say on which GPU it runs."""

    device: torch.device

    def bind(self, inputs: Sequence[Any], versions: Mapping[int, Version]) -> BoundLayer:
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            return BoundLayer(self.kernel, [])
