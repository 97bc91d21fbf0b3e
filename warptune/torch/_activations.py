"""Finds the nodes of an activation by what they compute, however the model spells it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from warptune.operators.fused import Activation
from warptune.operators.recognizing import SAMPLES, recognize_activation

aten = torch.ops.aten

_TOLERANCE = 1e-5
_UNTAGGED = (
    aten.hardswish.default,
    aten.hardtanh.default,
    aten.hardsigmoid.default,
    aten.gelu.default,
)


class Match(NamedTuple):
    activation: Activation
    result: Node


def find_activation(source: Node) -> Match | None:
    """The most nodes that compute an activation of `source`, which no other node then needs."""
    with unset_fake_temporarily():
        values = _evaluate_from(source)
        nodes = list(values)
        for count in range(len(nodes), 1, -1):
            *inside, last = nodes[:count]
            name = recognize_activation(values[last].numpy(), _TOLERANCE)
            if name and all(user in (*inside, last) for each in inside for user in each.users):
                return Match(name, last)
    return None


def _evaluate_from(source: Node) -> dict[Node, torch.Tensor]:
    """Runs the pointwise nodes that need only `source` and numbers, on the samples."""
    values, nodes = {source: torch.from_numpy(SAMPLES).double()}, [source]
    for each in nodes:  # which grows
        for node in each.users:
            is_ready = all(needed in values for needed in node.all_input_nodes)
            if node not in values and is_ready and _is_pointwise(node, source):
                arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*arguments, **keywords)
                nodes.append(node)
    return values


def _is_pointwise(node: Node, source: Node) -> bool:
    if node.target not in _UNTAGGED and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return False
    return bool(getattr(node.meta["val"], "dtype", None) == source.meta["val"].dtype)
