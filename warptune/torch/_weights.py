"""How a layer's weights are computed from a model's parameters, apart from any graph.

A prompt's graph and a decoding step's have equal expressions, and so share the packed weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from warptune.errors import WarptuneError
from warptune.fusion.layers import Step, scale_and_shift


@dataclass(frozen=True)
class Parameter:
    """One of the graph's inputs."""

    position: int


@dataclass(frozen=True)
class Call:
    """A function of other expressions, and of plain values."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] | None = None


WeightExpression = Parameter | Call


def expression_of(node: Node, inputs: Mapping[Node, int]) -> WeightExpression:
    """Of a node that needs only parameters. `inputs` has the position of each graph input."""
    if node in inputs:
        return Parameter(inputs[node])
    arguments, keywords = torch.fx.map_arg(
        (node.args, node.kwargs), lambda each: expression_of(each, inputs)
    )
    return Call(node.target, arguments, keywords)


def compute(expression: Any, inputs: Sequence[Any]) -> Any:
    """The value of an expression, or of each one in a list or a dict."""

    def one(each: WeightExpression) -> Any:
        if isinstance(each, Parameter):
            return inputs[each.position].detach()
        return each.function(
            *compute(each.arguments, inputs), **compute(each.keywords or {}, inputs)
        )

    return tree_map_only((Parameter, Call), one, expression)


def positions(expression: Any) -> Iterator[int]:
    """The position of each input that an expression reads, once, in the order of first use."""
    found: dict[int, None] = {}
    for each in tree_leaves(expression):
        if isinstance(each, Parameter):
            found[each.position] = None
        elif isinstance(each, Call):
            found |= dict.fromkeys(positions((each.arguments, each.keywords)))
    return iter(found)


def outline(expression: Any) -> str:
    """A text that is the same for expressions that differ only in their inputs' positions."""
    order = list(positions(expression))

    def text(value: Any) -> str:
        return str(tree_map_only((Parameter, Call), one, value)).replace("\\", "")

    def one(each: WeightExpression) -> str:
        if isinstance(each, Parameter):
            return f"input {order.index(each.position)}"
        return f"{each.function}{text((each.arguments, each.keywords))}"

    return text(expression)


# What expressions call, besides the graph's own operators. Output channels come first.


def folded_weight(weight: torch.Tensor, steps: list[Step], alpha: float) -> torch.Tensor:
    """The weights with the scales of these steps, but for the kernel's own `alpha`."""
    scale = _scale_and_shift(steps, weight.device)[0] / alpha
    if isinstance(scale, float):
        return weight if scale == 1 else weight.float() * scale
    if not scale.isfinite().all():  # the sum of such weights would be NaN, where PyTorch's is not
        raise WarptuneError("a scale that follows a layer is infinite or NaN")
    return weight.float() * scale.reshape(-1, *[1] * (weight.ndim - 1))


def folded_bias(weight: torch.Tensor, steps: list[Step]) -> torch.Tensor:
    """What these steps add to each channel."""
    zeros = torch.zeros(len(weight), dtype=torch.float32, device=weight.device)
    return zeros + _scale_and_shift(steps, weight.device)[1]


def _scale_and_shift(steps: list[Step], device: torch.device) -> tuple[Any, Any]:
    def vector(operand: torch.Tensor) -> torch.Tensor:
        return operand.to(device, torch.float32).reshape(-1)

    return scale_and_shift(tree_map_only(torch.Tensor, vector, steps))


def joined(parts: list[torch.Tensor | None], like: list[torch.Tensor]) -> torch.Tensor:
    """The parts end to end. A missing one is zeros, with as many channels as its `like` has."""
    filled = [w.new_zeros(len(w)) if p is None else p for p, w in zip(parts, like, strict=True)]
    return filled[0] if len(filled) == 1 else torch.cat([each.float() for each in filled])
