"""Puts calls of our kernels into a graph, in place of the nodes that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from warptune._arguments import sizes_in
from warptune._kernel import Kernel
from warptune.fusion.aten import VIEWS, is_view
from warptune.torch._attention import AnyLayer, AttentionLayer
from warptune.torch._layers import Branch, Layer, hint
from warptune.torch._lowering import LAYER
from warptune.torch._patches import PatchLayer, patches

aten = torch.ops.aten


def rewrite(module: torch.fx.GraphModule, kernels: Mapping[AnyLayer, Kernel]) -> list[int]:
    """Returns the positions of the inputs that the graph still takes. The table follows them."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        table = graph.placeholder("warptune_table")
    _keep_output_strides(graph, {each for layer in kernels for each in layer.results})
    replacements: dict[Node, Node] = {}
    joined: dict[tuple[Node, ...], Node] = {}  # each layer's call, by the results that it gives
    for index, (layer, kernel) in enumerate(kernels.items()):  # attention comes last
        call = partial(_call, kernel, index)
        if isinstance(layer, AttentionLayer):
            replacements[layer.result] = layer.insert(graph, call, table, joined)
            continue
        joined[layer.results], own = _insert(graph, layer, _layer_function(layer, call), table)
        replacements |= own
    for old, new in replacements.items():  # only now, as one layer's result is another's input
        old.replace_all_uses_with(new)
    for node in graph.nodes:
        if node.target in VIEWS:  # strides have changed, so some views must now copy
            node.target = aten.reshape.default
    graph.eliminate_dead_code()
    unused = _unused(inputs)
    for node in unused:
        graph.erase_node(node)
    for node in inputs:  # or the C++ wrapper takes this for an exported graph, and drops its sizes
        node.meta.pop("val", None)
    module.recompile()
    return [i for i, each in enumerate(inputs) if each not in unused]


def _insert(
    graph: torch.fx.Graph, layer: Layer, function: Callable[..., torch.Tensor], table: Node
) -> tuple[Node, dict[Node, Node]]:
    """Gives the call, and what is to replace each of the layer's results."""
    first, is_joined = layer.first, len(layer.branches) > 1 and not layer.is_gated
    operands = [first.input, layer.residual] if layer.residual else [first.input]
    with graph.inserting_before(first.product if is_joined else first.result.next):
        result = graph.call_function(function, (table, *operands))
        if not is_joined:
            return result, {first.result: _shaped(graph, result, first)}
    replacements, ends = {}, accumulate(each.channels for each in layer.branches)
    for branch, end in zip(layer.branches, ends, strict=True):
        with graph.inserting_before(branch.result.next):
            own = graph.call_function(aten.slice.Tensor, (result, 1, end - branch.channels, end))
            replacements[branch.result] = _shaped(graph, own, branch)
    return result, replacements


def _shaped(graph: torch.fx.Graph, rows: Node, branch: Branch) -> Node:
    if branch.shape is None:
        return rows
    return graph.call_function(aten.reshape.default, (rows, branch.shape))


def _call(kernel: Kernel, index: int, table: torch.Tensor, inputs: list[torch.Tensor]) -> Any:
    """Runs the table's layer of that number, on inputs that are as its kernel takes them."""
    signature = kernel.signature
    names = [name for name in kernel.inputs if name not in signature.constants]
    shapes = {name: each.shape for name, each in zip(names, inputs, strict=True)}
    sizes = sizes_in(signature, shapes)
    in_order = [sizes[name] for name in signature.dynamic]
    return LAYER(table, index, inputs, in_order, kernel.result_shape(shapes))


def _layer_function(layer: Layer, call: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """A function of the table and the layer's operands, which are as the graph has them."""

    def multiply(table: torch.Tensor, *operands: torch.Tensor) -> Any:
        return call(table, [each.reshape(-1, each.shape[-1]) for each in operands])

    def convolve(table: torch.Tensor, *images: torch.Tensor) -> Any:
        """Images stay channels-last in memory, so between two layers these moves cost nothing."""
        is_flat = images[0].ndim == 3
        inputs = [(x.unsqueeze(2) if is_flat else x).permute(0, 2, 3, 1) for x in images]
        result = call(table, inputs).permute(0, 3, 1, 2)
        return result.squeeze(2) if is_flat else result

    def multiply_patches(table: torch.Tensor, image: torch.Tensor, *residual: torch.Tensor) -> Any:
        rows = patches(image, windows)
        result = multiply(table, rows, *(each.movedim(1, -1) for each in residual))
        return result.reshape(*rows.shape[:-1], result.shape[-1]).movedim(-1, 1)

    if isinstance(layer, PatchLayer):
        windows = layer.windows
        return multiply_patches
    return convolve if layer.first.is_convolution else multiply


def _keep_output_strides(graph: torch.fx.Graph, results: Collection[Node]) -> None:
    """Gives every tensor that the outputs are views of its axes' order in eager mode."""
    bases = {_base(each, results) for each in graph.output_node().all_input_nodes}
    for node in sorted(bases):
        value = node.meta.get("val")
        if node.op != "call_function" or not isinstance(value, torch.Tensor) or value.ndim < 2:
            continue
        with graph.inserting_after(node):
            ordered = graph.call_function(_in_order, (node, _axis_order(value)))
        for user in list(node.users):
            if user.op == "output" or is_view(user):
                user.replace_input_with(node, ordered)


def _base(node: Node, results: Collection[Node]) -> Node:
    while node not in results and is_view(node):
        node = node.args[0]
    return node


def _axis_order(value: torch.Tensor) -> list[int]:
    """From the outermost in memory to the innermost."""
    axes = list(range(value.ndim))
    if free_unbacked_symbols(value):
        return axes
    return sorted(axes, key=lambda axis: (-hint(value.stride(axis)), hint(value.size(axis)) == 1))


def _in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(order).contiguous().permute(back)


def _unused(inputs: list[Node]) -> list[Node]:
    """Those that no node reads, and that Inductor does not need for a symbolic size."""
    values = {each: each.meta.get("val") for each in inputs}
    tensors = [x for each, x in values.items() if each.users and isinstance(x, torch.Tensor)]
    known = {str(size) for each in tensors for size in each.shape}
    needed = {str(symbol) for symbol in free_symbols(tensors)} - known

    def is_needed(value: Any) -> bool:
        if isinstance(value, torch.SymInt):
            return str(value) in needed
        return not isinstance(value, torch.Tensor) or bool(free_symbols(value))

    return [each for each in inputs if not each.users and not is_needed(values[each])]
