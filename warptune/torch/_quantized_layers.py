"""Layers with quantized weights: rounded from dense ones, or as torchao stores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from warptune.fusion.graph import Unsupported
from warptune.fusion.layers import Step
from warptune.operators.product import ProductWorkload
from warptune.operators.quant import Quant
from warptune.quantization.quantizing import quantize
from warptune.quantization.weights import QuantizedWeights
from warptune.torch._layers import Branch, Layer
from warptune.torch._torchao import DEQUANTIZE, as_array, stored_weights
from warptune.torch._weights import Call, WeightExpression, folded_weight
from warptune.workloads import Range, Workload


@dataclass(eq=False, kw_only=True)
class QuantizedLayer(Layer):
    """One graph may run many blocks. If some leave it unquantized, it has a `dense` twin."""

    quant: Quant
    dense: Layer | None = None

    def workload(self, size: int | Range, pack_once: bool = False) -> Workload:
        fields = self.fields | {"quant": self.quant}
        return Layer(self.branches, fields, self.residual).workload(size, pack_once)


class StoredLayer(QuantizedLayer):
    """The weights of its branches are results of `DEQUANTIZE`."""

    why_ours = "its weights stay as they are stored"

    @property
    def constants(self) -> list[WeightExpression]:
        _, *bias = super().constants
        parts = [
            Call(_folded, (_dequantizing(each), *_arguments(each.weight)[1:]))
            for each in self.branches
        ]
        return [Call(QuantizedWeights.joined, (parts,)), *bias]


class DenseTwin(Layer):
    """It takes the place of a quantized layer's kernel, so it cannot be PyTorch's."""

    why_ours = "some blocks leave it unquantized"


def as_stored(layer: Layer) -> Layer:
    """The layer itself, if its weights are dense. Raises `Unsupported`."""
    quants = {found[4] if (found := _dequantizing(each)) else None for each in layer.branches}
    if len(quants) > 1:
        raise Unsupported("it is fused with a layer whose weights are stored in another format")
    if (quant := quants.pop()) is None:
        return layer
    stated = Quant.model_validate_json(quant)
    return StoredLayer(layer.branches, layer.fields, layer.residual, quant=stated)


def twin_of(layer: object) -> Layer | None:
    return layer.dense if isinstance(layer, QuantizedLayer) else None


def quantized_inputs(
    weights: torch.Tensor | QuantizedWeights, workload: ProductWorkload, device: torch.device
) -> list[torch.Tensor]:
    """The inputs that take the place of a dense workload's `b`, in order."""
    if not isinstance(weights, QuantizedWeights):
        assert workload.quant is not None
        weights = quantize(as_array(weights), workload.quant)
    arrays = weights.inputs_for(workload)
    return [
        torch.tensor(arrays[spec.name].view(np.uint8), device=device).view(
            getattr(torch, spec.dtype)
        )
        for spec in workload.inputs
        if spec.name in arrays
    ]


def _dequantizing(branch: Branch) -> tuple[Any, ...] | None:
    """The arguments of the `DEQUANTIZE` that gives its weights, through `linear`'s transpose."""
    expression = _arguments(branch.weight)[0]
    while isinstance(expression, Call) and expression.function in (
        torch.t,
        torch.ops.aten.t.default,
    ):
        expression = expression.arguments[0]
    is_stored = isinstance(expression, Call) and expression.function is DEQUANTIZE
    return expression.arguments if is_stored else None


def _arguments(weight: WeightExpression) -> tuple[Any, ...]:
    """Those of a branch's `folded_weight`."""
    assert isinstance(weight, Call)
    return weight.arguments


def _folded(arguments: Sequence[Any], steps: list[Step], alpha: float) -> QuantizedWeights:
    weights = stored_weights(arguments)
    scales = torch.tensor(weights.scales, device=arguments[0].device)
    return replace(weights, scales=as_array(folded_weight(scales, steps, alpha)))
