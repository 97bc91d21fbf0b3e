"""Replaces a model's Linear and Conv2d layers by tuned kernels, one layer at a time."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch

from warptune._client import Client
from warptune._kernel import Kernel
from warptune.errors import WarptuneError
from warptune.internal.sources import Source, open_source
from warptune.torch._modules import Layer, other_products, survey
from warptune.torch._tuned_modules import tuned_module
from warptune.workloads import Workload


class MissingKernelError(WarptuneError):
    """With `strict`, a layer has no kernel. Nothing has been swapped."""


@dataclass(frozen=True)
class SwapReport:
    swapped: dict[str, Workload]
    """By the layer's name."""
    left: dict[str, str]
    """Why each other layer that multiplies was left as it is."""

    def __str__(self) -> str:
        lines = [f"swapped {name}: {each.describe()}" for name, each in self.swapped.items()]
        return "\n".join([*lines, *(f"left {name}: {why}" for name, why in self.left.items())])


def layer_workloads(
    module: torch.nn.Module, *example_inputs: Any, **example_keywords: Any
) -> list[Workload]:
    """What to tune for `swap_layers`: a workload for each layer that can have one."""
    layers = survey(module, example_inputs, example_keywords)
    return [each.wanted[0] for each in layers if each.wanted]


def swap_layers(
    module: torch.nn.Module,
    source: Client | str | os.PathLike[str],
    *example_inputs: Any,
    target: str | None = None,
    strict: bool = False,
    **example_keywords: Any,
) -> SwapReport:
    """Replace layers, in place, by tuned kernels from a folder of bundles or from a service.

    The example is run once, to learn each layer's input. At a size that no kernel covers, a swapped
    layer runs PyTorch's kernel; or, with `strict`, raises. Move the module to its device first.
    """
    with open_source(source, target) as opened:
        layers = survey(module, example_inputs, example_keywords)
        found = [(layer, _kernels_for(layer, opened)) for layer in layers]
    left = {layer.name: _why_left(layer) for layer, kernels in found if not kernels}
    if strict and left:
        raise MissingKernelError("; ".join(f"{name}: {why}" for name, why in left.items()))
    tuned = {
        layer.module: tuned_module(layer.module, kernels, strict)
        for layer, kernels in found
        if kernels
    }
    for parent in list(module.modules()):
        for name, child in list(parent._modules.items()):
            if child in tuned:
                setattr(parent, name, tuned[child])
    swapped = {layer.name: kernels[0].workload for layer, kernels in found if kernels}
    return SwapReport(swapped, left | other_products(module))


def _kernels_for(layer: Layer, source: Source) -> list[Kernel]:
    """The one for the example first, then those for other sizes."""
    kind = layer.module.weight.device.type
    best = next(filter(None, (source.best(each, kind) for each in layer.wanted)), None)
    if best is None:
        return []
    return [best, *(kernel for each in layer.wanted for kernel in source.ranged(each, kind))]


def _why_left(layer: Layer) -> str:
    return layer.why_not or f"nothing is tuned for {layer.wanted[0].describe()}"
