"""Turns the fuser's layers into ones that say how to compute their weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from warptune.fusion import layers as fused
from warptune.fusion.aten import fuse_graph, product_operands
from warptune.fusion.graph import Node as ViewedNode
from warptune.torch._layers import Branch, Layer
from warptune.torch._weights import (
    Call,
    WeightExpression,
    expression_of,
    folded_bias,
    folded_weight,
)


def find_layers(
    graph: torch.fx.Graph, parameters: Sequence[int]
) -> tuple[list[Layer], dict[Node, str]]:
    """As `fuse_graph`, with layers that a kernel can be bound to."""
    inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    found, others = fuse_graph(graph, parameters)
    return [_layer(each, inputs) for each in found], others


def _layer(layer: fused.Layer, inputs: dict[Node, int]) -> Layer:
    branches = [_branch(each, layer.alpha, inputs) for each in layer.branches]
    return Layer(branches, layer.epilogue, layer.residual.source if layer.residual else None)


def _branch(branch: fused.Branch, alpha: float, inputs: dict[Node, int]) -> Branch:
    def expression(operand: ViewedNode | float) -> WeightExpression | float:
        return expression_of(operand.source, inputs) if isinstance(operand, ViewedNode) else operand

    product = branch.product.source
    x, weight, *_ = product_operands(product)
    stored = expression_of(weight, inputs)
    if product.target != torch.ops.aten.convolution.default:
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
