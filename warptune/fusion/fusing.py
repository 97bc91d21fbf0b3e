"""Fuses into each product what follows it, wherever no other node reads the values in between."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from warptune.fusion.activations import find_activation
from warptune.fusion.formulas import LARGEST_NUMBER, is_moderate
from warptune.fusion.graph import Node, Product, is_fixed
from warptune.fusion.layers import Branch, Layer, Step

_LARGEST_JOINED_FACTOR = 16  # it goes into the weights, and float16 ones have little range


def fuse(products: Sequence[Product], join: bool = True) -> list[Layer]:
    """The layers of these products, which are given in the order in which they run.

    With `join`, products of one input become one layer: a gate with the product that it
    multiplies, and plain projections such as q, k and v.
    """
    layers = [Layer([_scaled_and_shifted(each)]) for each in products]
    for layer in layers:
        _fold_activation(layer)
    if join:
        layers = _join_gates(layers)
    taken = {node for layer in layers for node in layer.first.nodes}
    # Of two layers that feed one addition, the later must take it: only then is the other ready.
    for layer in reversed(layers):
        _fold_residual(layer, taken)
    return _join_projections(layers) if join else layers


def _next_node(branch: Branch) -> Node | None:
    """The one node that reads the result. Copies, and reshapes that keep the rows, are fused."""
    while len(branch.result.users) == 1:
        (node,) = branch.result.users
        if not _keeps_rows(branch, node):
            return node
        branch.nodes.append(node)
    return None


def _keeps_rows(branch: Branch, node: Node) -> bool:
    result = branch.result
    if node.op == "reshape" and branch.product.channel_axis == -1 and node.inputs[0] is result:
        return bool(node.shape and result.shape and node.shape[-1] == result.shape[-1])
    return node.op == "copy" and node.has_type_of(result)


# Batch norms, scales and biases


def _scaled_and_shifted(product: Product) -> Branch:
    branch, biases = Branch(product), product.inputs[2:]
    branch.steps += [("add", (each,)) for each in biases]
    if product.channel_axis is not None and all(map(is_fixed, biases)):
        while (node := _next_node(branch)) and (step := _channel_step(branch, node)):
            branch.nodes.append(node)
            branch.steps.append(step)
    return branch


def _channel_step(branch: Branch, node: Node) -> Step | None:
    """The step that this node is, if the weights, the bias and `alpha` can take it."""
    if not node.has_type_of(branch.result):
        return None
    is_swapped = node.op in ("add", "mul") and node.inputs[0] is not branch.result
    first, *others = reversed(node.inputs) if is_swapped else node.inputs
    if first is not branch.result or not all(map(is_fixed, others)):
        return None
    if node.op == "batch_norm":
        can_fold = _has_fixed_weights(branch) and _channel_axis(branch) == 1
    elif node.op in ("add", "sub"):
        can_fold = _can_shift(branch, others[0])
    else:
        can_fold = node.op in ("mul", "div") and _can_scale(branch, node.op, others[0])
    return (node.op, tuple(others)) if can_fold else None


def _can_shift(branch: Branch, amount: Node | float) -> bool:
    if isinstance(amount, Node):
        return _is_per_channel(branch, amount)
    return abs(amount) <= LARGEST_NUMBER


def _can_scale(branch: Branch, op: str, factor: Node | float) -> bool:
    if isinstance(factor, Node):
        # Layer scales go down to 1e-6, and float16 weights would underflow.
        has_range = branch.product.dtype != "float16"
        return has_range and _has_fixed_weights(branch) and _is_per_channel(branch, factor)
    if not is_moderate(factor):
        return False
    return is_moderate(branch.factor * factor if op == "mul" else branch.factor / factor)


def _has_fixed_weights(branch: Branch) -> bool:
    return is_fixed(branch.product.inputs[1])


def _channel_axis(branch: Branch) -> int:
    """Its position among the axes of the result."""
    assert branch.result.shape is not None and branch.product.channel_axis is not None
    return len(branch.result.shape) + branch.product.channel_axis


def _is_per_channel(branch: Branch, operand: Node) -> bool:
    """Whether it broadcasts along every axis of the result but that of the channels."""
    if operand.shape is None:
        return False
    sizes = enumerate(operand.shape, start=-len(operand.shape))
    return all(size == 1 for axis, size in sizes if axis != branch.product.channel_axis)


# Activations and residuals


def _fold_activation(layer: Layer) -> bool:
    if match := find_activation(layer.first.result):
        layer.activation = match.activation
        layer.first.nodes += match.nodes
    return match is not None


def _fold_residual(layer: Layer, taken: set[Node]) -> None:
    node = _next_node(layer.first)
    if node is None or node.op != "add" or node in taken:
        return
    if (other := _other_operand(layer.first, node)) is None:
        return
    taken.add(node)
    layer.first.nodes.append(node)
    layer.residual = other
    is_before = layer.activation == "none" and _fold_activation(layer)
    layer.residual_position = "before_activation" if is_before else "after_activation"


def _other_operand(branch: Branch, node: Node) -> Node | None:
    """What a sum or a product combines the result with, if that is a tensor of the same type."""
    others = [each for each in node.inputs if each is not branch.result]
    if len(others) != 1 or not isinstance(other := others[0], Node):
        return None
    return other if other.has_type_of(branch.result) and other.has_type_of(node) else None


# Products of one input


def _join_gates(layers: list[Layer]) -> list[Layer]:
    """activation(x A) * (x B) is one gated layer."""
    plain = {each.first.result: each for each in layers if each.is_plain}
    joined = set()
    for gate in layers:
        key, node = _join_key(gate), _next_node(gate.first)
        if gate.is_plain or key is None or node is None or node.op != "mul":
            continue
        other = _other_operand(gate.first, node)
        if other in plain and len(other.users) == 1 and _join_key(plain[other]) == key:
            gate.first.nodes.append(node)
            gate.branches.append(plain[other].first)
            gate.is_gated = True
            joined.add(plain[other])
    return [each for each in layers if each not in joined]


def _join_projections(layers: list[Layer]) -> list[Layer]:
    """Plain products of one input, such as q, k and v, are one wider product."""
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        key = _join_key(layer) if layer.is_plain else None
        groups[key or layer].append(layer)
    return [
        group[0] if len(group) == 1 else Layer([each.first for each in group])
        for group in groups.values()
    ]


def _join_key(layer: Layer) -> Hashable | None:
    """It is the same for layers that read the same rows, and whose weights can be joined."""
    product = layer.first.product
    is_joinable = product.join_key is not None and all(map(is_fixed, product.inputs[1:]))
    if not is_joinable or not is_moderate(layer.first.factor, _LARGEST_JOINED_FACTOR):
        return None
    rows = product.inputs[0]
    while isinstance(rows, Node) and rows.op in ("reshape", "copy"):
        rows = rows.inputs[0]
    return rows, product.join_key
