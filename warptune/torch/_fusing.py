"""Finds the products and convolutions of a functional ATen graph, and has the fuser fuse them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from warptune.fusion import layers as fused
from warptune.fusion.fusing import fuse
from warptune.fusion.graph import Node as ViewedNode
from warptune.torch._graph import product_operands, view_products
from warptune.torch._layers import Branch, Layer, value_of
from warptune.torch._weights import (
    Call,
    WeightExpression,
    folded_bias,
    folded_weight,
    positions,
    weight_expressions,
)

aten = torch.ops.aten

Expressions = Mapping[Node, WeightExpression]

_MULTIPLIES = re.compile(r"(^|_)(b?mm|addmm|baddbmm|mv|addmv|linear|convolution|rnn)(_|$)")
_ATTENTION = re.compile(r"attention|transformer")


def find_layers(
    graph: torch.fx.Graph, parameters: Sequence[int]
) -> tuple[list[Layer], dict[Node, str]]:
    """The layers; and each other node that multiplies, with why it is no layer.

    `parameters` are the positions of the graph's inputs that are the same in every call.
    """
    expressions = weight_expressions(graph, parameters)
    products, others = set(), {}
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if _ATTENTION.search(name):
            others[node] = "attention stays Inductor's"
        elif not _MULTIPLIES.search(name):
            continue
        elif reason := _why_no_layer(node, expressions):
            others[node] = reason
        else:
            products.add(node)
    found = fuse(view_products(graph, products, expressions.keys()))
    return [_layer(each, expressions) for each in found], others


def _why_no_layer(node: Node, expressions: Expressions) -> str | None:
    if node.target == aten.convolution.default:
        if node.args[6] or value_of(node).ndim > 4:
            return "it is a transposed or three-dimensional convolution"
    elif node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return "it is not a product of an input and one matrix of weights"
    elif node.target == aten.addmm.default and value_of(node.args[0]).ndim > 1:
        return "it adds a matrix"
    _, x, *constants = product_operands(node)
    is_fixed = all(each in expressions for each in constants)
    if not is_fixed or not list(positions(expressions[constants[0]])):
        return "its weights are not the model's parameters"
    return "it multiplies parameters alone" if x in expressions else None


def _layer(layer: fused.Layer, expressions: Expressions) -> Layer:
    branches = [_branch(each, layer.alpha, expressions) for each in layer.branches]
    return Layer(branches, layer.epilogue, layer.residual.source if layer.residual else None)


def _branch(branch: fused.Branch, alpha: float, expressions: Expressions) -> Branch:
    def expression(operand: ViewedNode | float) -> WeightExpression | float:
        return expressions[operand.source] if isinstance(operand, ViewedNode) else operand

    product = branch.product.source
    _, x, weight, *_ = product_operands(product)
    stored = expressions[weight]
    if product.target != aten.convolution.default:
        stored = Call(torch.t, (stored,))
    steps = [(op, tuple(map(expression, operands))) for op, operands in branch.steps]
    views = [each.source for each in branch.nodes if each.op == "reshape"]
    return Branch(
        product,
        x,
        weight=Call(folded_weight, (stored, steps, alpha)),
        bias=Call(folded_bias, (stored, steps)) if branch.has_bias else None,
        result=branch.result.source,
        shape=views[-1].args[1] if views else None,
    )
