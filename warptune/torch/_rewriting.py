"""Puts calls of our kernels into a graph, in place of the nodes that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch.fx import Node

from warptune.fusion.aten import VIEWS
from warptune.torch._layers import Branch, Layer, hint, value_of
from warptune.torch._lowering import LAYER

aten = torch.ops.aten


def rewrite(module: torch.fx.GraphModule, layers: Sequence[Layer]) -> list[int]:
    """Returns the positions of the inputs that the graph still takes. The table follows them."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        table = graph.placeholder("warptune_table")
    _keep_output_strides(graph)
    replacements: dict[Node, Node] = {}
    for index, layer in enumerate(layers):
        replacements |= _insert(graph, layer, table, index)
    for old, new in replacements.items():  # only now, as one layer's result is another's input
        old.replace_all_uses_with(new)
    for node in graph.nodes:
        if node.target in VIEWS:  # strides have changed, so some views must now copy
            node.target = aten.reshape.default
    graph.eliminate_dead_code()
    unused = [each for each in inputs if not each.users and _is_static_tensor(each)]
    for node in unused:
        graph.erase_node(node)
    for node in inputs:  # or the C++ wrapper takes this for an exported graph, and drops its sizes
        node.meta.pop("val", None)
    module.recompile()
    return [i for i, each in enumerate(inputs) if each not in unused]


def _insert(graph: torch.fx.Graph, layer: Layer, table: Node, index: int) -> dict[Node, Node]:
    first, is_joined = layer.first, len(layer.branches) > 1 and not layer.is_gated
    with graph.inserting_before(first.product if is_joined else first.result.next):
        if first.is_convolution:
            tail = [*map(hint, value_of(first.product).shape[2:]), first.channels]
            arguments = (table, index, first.input, layer.residual, tail)
            return {first.result: graph.call_function(_convolve, arguments)}
        widths = [each.channels for each in layer.branches] if is_joined else [first.channels]
        rows = graph.call_function(
            _multiply, (table, index, first.input, layer.residual, sum(widths))
        )
        if not is_joined:
            return {first.result: _shaped(graph, rows, first)}
    replacements = {}
    for branch, end in zip(layer.branches, accumulate(widths), strict=True):
        with graph.inserting_before(branch.result.next):
            own = graph.call_function(aten.slice.Tensor, (rows, 1, end - branch.channels, end))
            replacements[branch.result] = _shaped(graph, own, branch)
    return replacements


def _shaped(graph: torch.fx.Graph, rows: Node, branch: Branch) -> Node:
    if branch.shape is None:
        return rows
    return graph.call_function(aten.reshape.default, (rows, branch.shape))


def _multiply(
    table: torch.Tensor, index: int, x: torch.Tensor, residual: torch.Tensor | None, n: int
) -> torch.Tensor:
    return LAYER(table, index, x, None if residual is None else residual.reshape(-1, n), [n])


def _convolve(
    table: torch.Tensor, index: int, x: torch.Tensor, residual: torch.Tensor | None, tail: list[int]
) -> torch.Tensor:
    """Images stay channels-last in memory, so between two layers these moves cost nothing."""

    def channels_last(image: torch.Tensor) -> torch.Tensor:
        return (image if image.ndim == 4 else image.unsqueeze(2)).permute(0, 2, 3, 1)

    added = None if residual is None else channels_last(residual)
    result = LAYER(table, index, channels_last(x), added, [1, *tail][-3:]).permute(0, 3, 1, 2)
    return result if x.ndim == 4 else result.squeeze(2)


def _keep_output_strides(graph: torch.fx.Graph) -> None:
    """Callers may view a result that was contiguous."""
    output = graph.output_node()
    for node in output.all_input_nodes:
        value = node.meta.get("val")
        is_computed = node.op == "call_function" and isinstance(value, torch.Tensor)
        if is_computed and torch._prims_common.is_contiguous_or_false(value):
            with graph.inserting_before(output):
                output.replace_input_with(node, graph.call_method("contiguous", (node,)))


def _is_static_tensor(node: Node) -> bool:
    """Other inputs may be where Inductor reads a symbolic size."""
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)
