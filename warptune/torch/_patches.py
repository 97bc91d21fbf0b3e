"""A convolution whose height or width varies, as a product of its input's patches.

A convolution's kernel is for one height and width, but a product takes any number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from warptune.operators.product import product_workload
from warptune.torch._layers import Layer, hint, value_of
from warptune.torch._weights import Call, WeightExpression
from warptune.workloads import Range, Workload


class PatchLayer(Layer):
    """Each row is the patch under the filter at one pixel of the result, with its channels last."""

    @property
    def size(self) -> Any:
        images, _, *sides = value_of(self.first.product).shape
        return math.prod(sides, start=images)

    @property
    def size_field(self) -> str:
        return "m"

    @property
    def constants(self) -> list[WeightExpression]:
        weight, *bias = super().constants
        return [Call(_as_rows, (weight,)), *bias]

    def workload(self, size: int | Range, pack_once: bool = False) -> Workload:
        common = {"dtype": str(self.input.dtype), "bias": self.has_bias, "pack_once": pack_once}
        terms = math.prod(map(hint, value_of(self.first.product.args[1]).shape[1:]))
        sizes = {"m": size, "n": self.first.channels, "k": terms}
        return product_workload({**common, **self.fields, **sizes})

    @property
    def windows(self) -> list[tuple[int, ...]]:
        """For each side of the image: the taps, the stride, the padding and the dilation."""
        _, weight, _, *geometry = self.first.product.args[:6]
        taps = list(map(hint, value_of(weight).shape[2:]))
        each_axis = (list(values) * (len(taps) // len(values)) for values in geometry)
        return list(zip(taps, *each_axis, strict=True))


def patches(image: torch.Tensor, windows: Sequence[tuple[int, ...]]) -> torch.Tensor:
    """From [images, channels, *sides] to [images, *the result's sides, terms]."""
    margins = [padding for _, _, padding, _ in reversed(windows) for _ in range(2)]
    values = (torch.nn.functional.pad(image, margins) if any(margins) else image).movedim(1, -1)
    for axis, (taps, stride, _, dilation) in enumerate(windows, start=1):
        values = values.unfold(axis, dilation * (taps - 1) + 1, stride)[..., ::dilation]
    return values.movedim(1 + len(windows), -1).flatten(1 + len(windows))


def for_any_image_size(layers: Sequence[Layer]) -> tuple[list[Layer], dict[Node, str]]:
    """The layers, as products where a side is symbolic; and those that cannot be, with why."""
    kept, others = [], {}
    for layer in layers:
        if all(isinstance(side, int) for side in layer.input.shape[2:]):
            kept.append(layer)
        elif layer.first.product.args[-1] == 1:
            kept.append(PatchLayer(layer.branches, layer.fields, layer.residual))
        else:
            others[layer.first.product] = "it is grouped, and the size of its input varies"
    return kept, others


def _as_rows(weight: torch.Tensor) -> torch.Tensor:
    return weight.movedim(1, -1).flatten(1)
