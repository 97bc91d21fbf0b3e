"""Shows a functional ATen graph to the fuser."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import fx

from warptune.fusion.graph import Node, Product

aten = torch.ops.aten

VIEWS = (aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)  # dropout leaves one
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_SAME_NAMES = ("erf", "exp", "hardswish", "neg", "reciprocal", "relu", "sigmoid", "silu", "tanh")

Operation = tuple[Any, ...]  # a `Node.op`, and then its inputs


def _clamp(x: Any, low: Any, high: Any) -> Operation:
    return "clamp", x, -math.inf if low is None else low, math.inf if high is None else high


def _named(op: str) -> Callable[..., Operation]:
    return lambda *inputs: (op, *inputs)


# Each takes all the arguments of its operator's schema.
_ELEMENTWISE: dict[Any, Callable[..., Operation | None]] = {
    aten.add.Tensor: lambda a, b, alpha: ("add", a, b) if alpha == 1 else None,
    aten.sub.Tensor: lambda a, b, alpha: ("sub", a, b) if alpha == 1 else None,
    aten.mul.Tensor: _named("mul"),
    aten.div.Tensor: _named("div"),
    aten.pow.Tensor_Scalar: _named("pow"),
    aten.clamp.default: _clamp,
    aten.hardtanh.default: _clamp,
    aten.clamp_min.default: lambda x, low: _clamp(x, low, None),
    aten.clamp_max.default: lambda x, high: _clamp(x, None, high),
    aten.hardsigmoid.default: lambda x: ("hard_sigmoid", x, 1 / 6, 0.5),
    aten.gelu.default: lambda x, approximate: ("gelu" if approximate == "tanh" else "gelu_erf", x),
    **{getattr(aten, name).default: _named(name) for name in _SAME_NAMES},
}


def view_products(
    graph: fx.Graph, products: Collection[fx.Node], parameters: Collection[fx.Node]
) -> list[Product]:
    """The fuser's nodes for these products, which are linked to those of the whole graph."""
    views: dict[fx.Node, Node] = {}
    for node in graph.nodes:
        if node.target is operator.getitem and _is_plain_batch_norm(node.args[0]):
            continue  # the norm stands for it
        result = _used(node)[0] if _is_plain_batch_norm(node) else node
        op, *operands = product_operands(node) if node in products else _operation(node)
        inputs = tuple(
            views[each] if isinstance(each, fx.Node) else float(each) for each in operands
        )
        value = result.meta.get("val")
        facts = (result, op, inputs, _shape(value), _dtype(value), node in parameters)
        views[result] = _product(*facts) if node in products else Node(*facts)
    return [each for each in views.values() if isinstance(each, Product)]


def product_operands(node: fx.Node) -> Operation:
    """Of a convolution, `mm` or `addmm`: "product", the input, the weights, and any bias."""
    if node.target == aten.addmm.default:
        bias, x, weights = node.args
    elif node.target == aten.mm.default:
        (x, weights), bias = node.args, None
    else:
        x, weights, bias = node.args[:3]
    return ("product", x, weights) if bias is None else ("product", x, weights, bias)


def _product(node: fx.Node, *facts: Any) -> Product:
    product = Product(node, *facts)
    if node.target == aten.convolution.default:
        product.channel_axis = 1 - node.meta["val"].ndim
    else:  # two views of one tensor have the same rows if their rows have the same length
        product.join_key = _size(product_operands(node)[1].meta["val"].shape[1])
    return product


def _operation(node: fx.Node) -> Operation:
    if _is_plain_batch_norm(node):
        x, gain, offset, mean, variance, _, epsilon = node.args
        return "batch_norm", x, gain or 1, offset or 0, mean, variance, epsilon
    if node.target in VIEWS:
        return "reshape", *node.all_input_nodes
    if node.target in _COPIES:
        return "copy", *node.all_input_nodes
    if node.target in _ELEMENTWISE:
        found = _ELEMENTWISE[node.target](*_all_arguments(node))
        if found and all(isinstance(each, fx.Node | int | float) for each in found[1:]):
            return found
    return "other", *node.all_input_nodes


def _all_arguments(node: fx.Node) -> list[Any]:
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def _is_plain_batch_norm(node: fx.Node) -> bool:
    """Whether it is a batch norm in inference, of whose results only the first is read."""
    if node.target != _BATCH_NORM:
        return False
    return [(each.target, each.args[1:]) for each in _used(node)] == [(operator.getitem, (0,))]


def _used(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.users if each.users]


def _shape(value: Any) -> tuple[Hashable, ...] | None:
    return tuple(map(_size, value.shape)) if isinstance(value, torch.Tensor) else None


def _size(size: Any) -> Hashable:
    """A number or an expression of symbols. Comparing two adds no guard to the graph."""
    return size if isinstance(size, int) else size.node.expr


def _dtype(value: Any) -> str | None:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else None
