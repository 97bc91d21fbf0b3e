"""The adapter for PyTorch: shows a functional ATen graph to the fuser."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from warptune.fusion.fusing import fuse
from warptune.fusion.graph import Node, Product
from warptune.fusion.layers import Layer

aten = torch.ops.aten

VIEWS = (aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)  # dropout leaves one
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_MULTIPLIES = re.compile(r"(^|_)(b?mm|addmm|baddbmm|mv|addmv|linear|convolution|rnn)(_|$)")
_ATTENTION = re.compile(r"attention|transformer")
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


def fuse_graph(
    graph: fx.Graph, parameters: Iterable[int]
) -> tuple[list[Layer], dict[fx.Node, str]]:
    """The layers; and each other node that multiplies, with why it is no layer.

    `parameters` are the positions of the graph's inputs that are the same in every call.
    """
    fixed = _fixed_nodes(graph, parameters)
    products, others = set(), {}
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if _ATTENTION.search(name):
            others[node] = "it is not a plain scaled_dot_product_attention"
        elif not _MULTIPLIES.search(name):
            continue
        elif reason := _why_no_layer(node, fixed):
            others[node] = reason
        else:
            products.add(node)
    return fuse(_view(graph, products, fixed)), others


def product_operands(node: fx.Node) -> list[fx.Node]:
    """The input, the weights and any bias of a convolution, an `mm` or an `addmm`."""
    is_bias_first = node.target == aten.addmm.default
    operands = (*node.args[1:], node.args[0]) if is_bias_first else node.args[:3]
    return [each for each in operands if each is not None]


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target in VIEWS or bool(getattr(node.target, "is_view", False))


def _fixed_nodes(graph: fx.Graph, parameters: Iterable[int]) -> dict[fx.Node, bool]:
    """The nodes that need no other input than parameters, and whether each one needs those."""
    inputs = graph.find_nodes(op="placeholder")
    fixed = {inputs[i]: True for i in parameters}
    for node in graph.nodes:
        if _is_pure(node) and all(each in fixed for each in node.all_input_nodes):
            fixed[node] = any(fixed[each] for each in node.all_input_nodes)
    return fixed


def _is_pure(node: fx.Node) -> bool:
    """Whether equal inputs give equal results. A model's own operator may keep state."""
    if node.target is operator.getitem:
        return True
    if getattr(node.target, "namespace", None) not in ("aten", "prims", "warptune"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return not is_random and not node.target._schema.is_mutable


def _why_no_layer(node: fx.Node, fixed: Mapping[fx.Node, bool]) -> str | None:
    if node.target == aten.convolution.default:
        if node.args[6] or node.meta["val"].ndim > 4:
            return "it is a transposed or three-dimensional convolution"
    elif node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return "it is not a product of an input and one matrix of weights"
    elif node.target == aten.addmm.default and node.args[0].meta["val"].ndim > 1:
        return "it adds a matrix"
    x, weights, *bias = product_operands(node)
    if not fixed.get(weights) or not all(each in fixed for each in bias):
        return "its weights are not the model's parameters"
    return "it multiplies parameters alone" if x in fixed else None


def _view(
    graph: fx.Graph, products: Collection[fx.Node], fixed: Collection[fx.Node]
) -> list[Product]:
    """The fuser's nodes for these products, which are linked to those of the whole graph."""
    views: dict[fx.Node, Node] = {}
    for node in graph.nodes:
        if node.target is operator.getitem and _is_plain_batch_norm(node.args[0]):
            continue  # the norm stands for it
        result = _used(node)[0] if _is_plain_batch_norm(node) else node
        op, *operands = (
            ("product", *product_operands(node)) if node in products else _operation(node)
        )
        inputs = tuple(views[i] if isinstance(i, fx.Node) else float(i) for i in operands)
        value = result.meta.get("val")
        facts = (result, op, inputs, _shape(value), _dtype(value), node in fixed)
        views[result] = _product(*facts) if node in products else Node(*facts)
    return [each for each in views.values() if isinstance(each, Product)]


def _product(node: fx.Node, *facts: Any) -> Product:
    product = Product(node, *facts)
    if node.target == aten.convolution.default:
        product.channel_axis = 1 - node.meta["val"].ndim
    else:  # two views of one tensor have the same rows if their rows have the same length
        product.join_key = _size(product_operands(node)[0].meta["val"].shape[1])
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
        found = _ELEMENTWISE[node.target](*all_arguments(node))
        if found and all(isinstance(each, fx.Node | int | float) for each in found[1:]):
            return found
    return "other", *node.all_input_nodes


def all_arguments(node: fx.Node) -> list[Any]:
    """In the order of its operator's schema, with the defaults of those that it leaves out."""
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
