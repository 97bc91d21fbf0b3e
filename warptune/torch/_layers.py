"""A layer of a traced graph: one or several products of one input, and what is fused after them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch.fx import Node

from warptune.fusion.graph import Unsupported
from warptune.operators.product import product_workload
from warptune.torch._weights import Call, WeightExpression, joined
from warptune.workloads import Range, Workload, parse_workload

aten = torch.ops.aten


@dataclass(eq=False)
class Branch:
    """One product or convolution. Scales and shifts of its channels go into its weight and bias."""

    product: Node
    input: Node
    weight: WeightExpression  # as Linear and Conv2d have it
    bias: WeightExpression | None
    result: Node  # the last node that it stands for
    shape: Any = None  # the sizes of the last view of its rows, as that node states them

    @property
    def is_convolution(self) -> bool:
        return bool(self.product.target == aten.convolution.default)

    @property
    def channels(self) -> int:
        return int(value_of(self.product).shape[1])


@dataclass(eq=False)
class Layer:
    """One call of a kernel."""

    branches: list[Branch]  # several are joined along their channels
    fields: dict[str, Any] = field(default_factory=dict)  # of its workload's epilogue
    residual: Node | None = None

    why_ours: ClassVar[str | None] = None  # why its kernel runs whatever the times say

    @property
    def first(self) -> Branch:
        return self.branches[0]

    @property
    def results(self) -> tuple[Node, ...]:
        return tuple(each.result for each in self.branches)

    @property
    def is_gated(self) -> bool:
        return "gated" in self.fields

    @property
    def has_bias(self) -> bool:
        return any(each.bias for each in self.branches)

    @property
    def input(self) -> torch.Tensor:
        return value_of(self.first.input)

    @property
    def size(self) -> Any:
        """Its rows, or its images. It may be symbolic."""
        return self.input.shape[0]

    @property
    def size_field(self) -> str:
        return "batch" if self.first.is_convolution else "m"

    @property
    def constants(self) -> list[WeightExpression]:
        """The weight, and the bias if there is one."""
        weights = [each.weight for each in self.branches]
        constants: list[WeightExpression] = [Call(joined, (weights, weights))]
        if self.has_bias:
            constants.append(Call(joined, ([each.bias for each in self.branches], weights)))
        return constants

    def workload(self, size: int | Range, pack_once: bool = False) -> Workload:
        """Its workload at this size. A type or a size that warptune lacks is an `InputError`."""
        common = {"dtype": str(self.input.dtype), "bias": self.has_bias, "pack_once": pack_once}
        fields = {**common, **self.fields, self.size_field: size}
        if self.first.is_convolution:
            return parse_workload(fields | self._convolution())
        n = self.first.channels if self.is_gated else sum(each.channels for each in self.branches)
        return product_workload(fields | {"n": n, "k": hint(self.input.shape[1])})

    def _convolution(self) -> dict[str, Any]:
        _, weight, _, stride, padding, dilation, _, _, groups = self.first.product.args
        channels, *sides = map(hint, self.input.shape[1:])
        rank = len(sides)

        def both_axes(values: Any, one_row: int) -> list[int]:
            """A 1-D convolution is one over an image of one row."""
            each = list(values) * (rank // len(values))
            return [one_row, *each][-2:]

        height, width = both_axes(sides, 1)
        return {
            "op": "conv2d",
            "height": height,
            "width": width,
            "in_channels": channels,
            "out_channels": self.first.channels,
            "kernel": both_axes(list(map(hint, value_of(weight).shape[2:])), 1),
            "stride": both_axes(stride, 1),
            "padding": both_axes(padding, 0),
            "dilation": both_axes(dilation, 1),
            "groups": groups,
        }


def value_of(node: Node) -> Any:
    """The fake tensor that a node gives."""
    return node.meta["val"]


def hint(size: Any) -> int:
    """A size's value in the call that is being compiled. Asking does not specialise the graph."""
    known = size if isinstance(size, int) else size.node.hint
    if known is None:
        raise Unsupported("its size depends on the data")
    return int(known)


def name_of(node: Node) -> str:
    """The path of the module that runs it, such as `encoder.layers.0.fc1`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", paths[-1])[2:] if paths else []  # after L['self']
    path = ".".join(word for word in words if word not in ("_modules", "__self__"))
    return path or str(node.name)
