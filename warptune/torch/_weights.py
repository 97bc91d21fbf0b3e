"""How a layer's weights are computed from a model's parameters, apart from any graph.

A prompt's graph and a decoding step's have equal recipes, and so share the packed weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Parameter:
    position: int  # among the graph's inputs


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] | None = None


WeightExpression = Parameter | Call


def weight_expressions(
    graph: torch.fx.Graph, parameters: Sequence[int]
) -> dict[Node, WeightExpression]:
    """For each node that follows from the inputs at these positions alone."""
    inputs = graph.find_nodes(op="placeholder")
    recipes: dict[Node, WeightExpression] = {inputs[i]: Parameter(i) for i in parameters}
    for node in graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_known = all(each in recipes for each in node.all_input_nodes)
        if node.op == "call_function" and is_known and not is_random:
            arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), recipes.__getitem__)
            recipes[node] = Call(node.target, arguments, keywords)
    return recipes


def compute(recipe: Any, inputs: Sequence[Any]) -> Any:
    """Also takes a list or dict of recipes, and leaves other values as they are."""

    def one(each: WeightExpression) -> Any:
        if isinstance(each, Parameter):
            return inputs[each.position].detach()
        return each.function(
            *compute(each.arguments, inputs), **compute(each.keywords or {}, inputs)
        )

    return tree_map_only((Parameter, Call), one, recipe)


def positions(recipe: Any) -> Iterator[int]:
    """Of the inputs that it reads."""
    for each in tree_leaves(recipe):
        if isinstance(each, Parameter):
            yield each.position
        elif isinstance(each, Call):
            yield from positions((each.arguments, each.keywords))


def outline(recipe: Any) -> str:
    """The same text for recipes that differ only in their inputs' positions."""

    def one(each: WeightExpression) -> str:
        if isinstance(each, Parameter):
            return "input"
        return f"{each.function}{outline((each.arguments, each.keywords))}"

    return str(tree_map_only((Parameter, Call), one, recipe)).replace("\\", "")


# What recipes are made of, besides the graph's own operators. Output channels come first.


def scaled(values: torch.Tensor, factors: torch.Tensor | float) -> torch.Tensor:
    factors = torch.as_tensor(factors, dtype=torch.float32, device=values.device)
    return values.float() * factors.reshape(-1, *[1] * (values.ndim - 1))


def shifted(bias: torch.Tensor | None, amounts: torch.Tensor, channels: int) -> torch.Tensor:
    amounts = amounts.float().reshape(-1).expand(channels)
    return amounts if bias is None else bias.float() + amounts


def norm_scale(gain: torch.Tensor | None, variance: torch.Tensor, epsilon: float) -> torch.Tensor:
    scale = torch.rsqrt(variance.float() + epsilon)
    return scale if gain is None else scale * gain


def joined(parts: list[torch.Tensor | None], like: list[torch.Tensor]) -> torch.Tensor:
    """A part that is missing is zeros, with as many channels as its `like` has."""
    filled = [w.new_zeros(len(w)) if p is None else p for p, w in zip(parts, like, strict=True)]
    return filled[0] if len(filled) == 1 else torch.cat([each.float() for each in filled])
