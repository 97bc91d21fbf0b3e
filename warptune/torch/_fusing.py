"""Finds the products and convolutions of a functional ATen graph, and fuses what follows them."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from warptune.torch._activations import find_activation
from warptune.torch._layers import Branch, Layer, Unsupported, value_of
from warptune.torch._weights import (
    Call,
    WeightExpression,
    norm_scale,
    scaled,
    shifted,
    weight_expressions,
)

aten = torch.ops.aten

VIEWS = (aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)  # as dropout leaves one
_MULTIPLIES = re.compile(r"(^|_)(b?mm|addmm|baddbmm|mv|addmv|linear|convolution|rnn)(_|$)")
_ATTENTION = re.compile(r"attention|transformer")


def find_layers(
    graph: torch.fx.Graph, parameters: Sequence[int]
) -> tuple[list[Layer], dict[Node, str]]:
    """The layers; and each other node that multiplies, with why it is none."""
    recipes, branches, others = weight_expressions(graph, parameters), [], {}
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if _ATTENTION.search(name):
            others[node] = "attention stays Inductor's"
        elif _MULTIPLIES.search(name):
            try:
                branches.append(_with_channel_steps(_branch(node, recipes), recipes))
            except Unsupported as reason:
                others[node] = str(reason)
    layers = _join_gates([_with_activation(each) for each in branches])
    taken: set[Node] = set()
    # Of two layers that feed one addition, the later must take it: only then is the other ready.
    for layer in reversed(layers):
        _fold_residual(layer, taken)
    return _join_projections(layers), others


def _branch(node: Node, recipes: Mapping[Node, WeightExpression]) -> Branch:
    if node.target == aten.convolution.default:
        x, weight, bias = node.args[:3]
        if node.args[6] or value_of(x).ndim > 4:
            raise Unsupported("it is a transposed or three-dimensional convolution")
    elif node.target == aten.addmm.default and not node.kwargs:
        bias, x, weight = node.args
        if value_of(bias).ndim > 1:
            raise Unsupported("it adds a matrix")
    elif node.target == aten.mm.default:
        (x, weight), bias = node.args, None
    else:
        raise Unsupported("it is not a product of an input and one matrix of weights")
    if weight not in recipes or (bias is not None and bias not in recipes):
        raise Unsupported("its weights are not the model's parameters")
    is_convolution = node.target == aten.convolution.default
    stored = recipes[weight] if is_convolution else Call(torch.t, (recipes[weight],))
    branch = Branch(node, x, stored, None, node)
    if bias is not None:
        _shift(branch, recipes[bias])
    return branch


def _with_channel_steps(branch: Branch, recipes: Mapping[Node, WeightExpression]) -> Branch:
    """Folds batch norms, scales and biases."""
    while (node := _next_node(branch)) and _fold_channel_step(branch, node, recipes):
        pass
    return branch


def _fold_channel_step(
    branch: Branch, node: Node, recipes: Mapping[Node, WeightExpression]
) -> bool:
    if node.target == aten._native_batch_norm_legit_no_training.default:
        return _fold_batch_norm(branch, node, recipes)
    if len(node.args) != 2 or node.kwargs or not _is_alike(node, branch.result):
        return False
    is_first = node.args[0] is branch.result
    other = node.args[1 if is_first else 0]
    if isinstance(other, int | float):
        operand: Any = Call(torch.tensor, (float(other),), {"device": value_of(node).device})
    elif other in recipes and _is_per_channel(branch, value_of(other)):
        operand = recipes[other]
    else:
        return False
    if node.target == aten.mul.Tensor:
        _scale(branch, operand)
    elif node.target == aten.div.Tensor and is_first:
        _scale(branch, Call(torch.reciprocal, (operand,)))
    elif node.target == aten.add.Tensor:
        _shift(branch, operand)
    else:
        return False
    branch.result = node
    return True


def _fold_batch_norm(branch: Branch, node: Node, recipes: Mapping[Node, WeightExpression]) -> bool:
    used = [each for each in node.users if each.users]
    is_plain = len(used) == 1 and used[0].target is operator.getitem and used[0].args[1] == 0
    is_of_channels = branch.is_convolution or value_of(branch.result).ndim == 2
    if (
        not is_plain
        or not is_of_channels
        or any(each and each not in recipes for each in node.args[1:5])
    ):
        return False
    gain, offset, mean, variance = (each and recipes[each] for each in node.args[1:5])
    _shift(branch, Call(torch.neg, (mean,)))
    _scale(branch, Call(norm_scale, (gain, variance, node.args[6])))
    if offset:
        _shift(branch, offset)
    branch.result = used[0]
    return True


def _scale(branch: Branch, factors: WeightExpression) -> None:
    branch.weight = Call(scaled, (branch.weight, factors))
    branch.bias = branch.bias and Call(scaled, (branch.bias, factors))


def _shift(branch: Branch, amounts: WeightExpression) -> None:
    branch.bias = Call(shifted, (branch.bias, amounts, branch.channels))


def _with_activation(branch: Branch) -> Layer:
    layer = Layer([branch])
    _fold_activation(layer)
    return layer


def _fold_activation(layer: Layer) -> bool:
    if match := find_activation(layer.first.result):
        layer.fields["activation"], layer.first.result = match
    return match is not None


def _join_gates(layers: list[Layer]) -> list[Layer]:
    """activation(x A) * (x B) is one gated layer."""
    ups = {layer.first.result: layer for layer in layers if not layer.fields}
    joined = set()
    for gate in (layer for layer in layers if layer.fields and not layer.first.is_convolution):
        node = _next_node(gate.first)
        if node is None or node.target != aten.mul.Tensor:
            continue
        up = next((ups[each] for each in node.all_input_nodes if each in ups), None)
        if up is None or len(up.first.result.users) > 1 or _source(up) != _source(gate):
            continue
        if _is_alike(up.first.result, gate.first.result) and _is_alike(node, gate.first.result):
            gate.branches.append(up.first)
            gate.fields["gated"], gate.first.result = True, node
            joined.add(up)
    return [layer for layer in layers if layer not in joined]


def _fold_residual(layer: Layer, taken: set[Node]) -> None:
    branch = layer.first
    node = _next_node(branch)
    if node is None or node.target != aten.add.Tensor or node.kwargs or node in taken:
        return
    others = [each for each in node.all_input_nodes if each is not branch.result]
    if len(others) != 1 or not _is_alike(others[0], branch.result):
        return
    taken.add(node)
    layer.residual, branch.result = others[0], node
    is_before = not layer.fields and _fold_activation(layer)
    layer.fields["residual"] = "before_activation" if is_before else "after_activation"


def _join_projections(layers: list[Layer]) -> list[Layer]:
    """Plain products of one input, such as q, k and v, are one wider product."""
    groups: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        is_plain = not layer.fields and not layer.first.is_convolution
        groups[_source(layer) if is_plain else layer].append(layer)
    return [
        group[0] if len(group) == 1 else Layer([each.first for each in group])
        for group in groups.values()
    ]


def _source(layer: Layer) -> tuple[Node, str]:
    """What a product's input is a view of, and the length of its rows."""
    node = layer.first.input
    while node.target in (*VIEWS, *_COPIES):
        node = node.args[0]
    return node, str(layer.input.shape[-1])


def _next_node(branch: Branch) -> Node | None:
    """The one node that reads the result. It moves past copies, and views that keep the rows."""
    while len(branch.result.users) == 1:
        (node,) = branch.result.users
        if node.target in VIEWS and _keeps_channels(branch, node):
            branch.shape = node.args[1]
        elif node.target not in _COPIES:
            return node
        branch.result = node
    return None


def _keeps_channels(branch: Branch, view: Node) -> bool:
    last = value_of(view).shape[-1:]
    return not branch.is_convolution and statically_known_true(
        sym_eq(tuple(last), (branch.channels,))
    )


def _is_alike(first: Node, second: Node) -> bool:
    a, b = first.meta.get("val"), value_of(second)
    if not isinstance(a, torch.Tensor) or (a.dtype, a.device) != (b.dtype, b.device):
        return False
    return bool(statically_known_true(sym_eq(tuple(a.shape), tuple(b.shape))))


def _is_per_channel(branch: Branch, operand: Any) -> bool:
    """Whether it broadcasts along every axis of the result but the channels'."""
    from_end = value_of(branch.result).ndim - 1 if branch.is_convolution else 1
    if not isinstance(operand, torch.Tensor):
        return False
    return bool(operand.numel() == (operand.shape[-from_end] if operand.ndim >= from_end else 1))
