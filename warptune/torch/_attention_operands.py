"""Looks through the views and copies that a graph makes of attention's operands.

Every test here is of what is known for all of the graph's calls, so none makes a guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from warptune.fusion.aten import VIEWS, all_arguments, is_view
from warptune.torch._layers import Layer, value_of

aten = torch.ops.aten


def same(a: Any, b: Any) -> bool:
    return bool(statically_known_true(a == b))


def are_alike(q: Node, k: Node, v: Node) -> bool:
    """Whether they have one batch and one `head_dim`, and k and v one shape. This makes guards."""
    queries, keys, values = (value_of(each).shape for each in (q, k, v))
    return keys == values and (queries[0], queries[3]) == (keys[0], keys[3])


def plain_mask(mask: Node | None) -> Node | None:
    """PyTorch turns a mask of booleans into zeros and minus infinities. This is the one before."""
    source = mask
    while source is not None and source.target == aten.expand.default:
        source = source.args[0]
    if source is None or source.target != aten.where.self:
        return mask
    condition, *sides = source.args
    numbers = [each.args[0] for each in sides if each.target == aten.scalar_tensor.default]
    return condition if numbers == [0, -math.inf] else mask


def unrepeated(k: Node, v: Node) -> tuple[Node, Node]:
    """The tensors before `repeat_kv` or `repeat_interleave` copied each of their heads."""
    own_k, own_v = _unrepeated(k), _unrepeated(v)
    return (own_k, own_v) if own_k and own_v and _same_shape(own_k, own_v) else (k, v)


def whole_cache(k: Node, v: Node) -> tuple[Node, Node] | None:
    """The tensors of which these are the first positions, if there are such."""
    whole_k, whole_v = _whole(k), _whole(v)
    return (whole_k, whole_v) if whole_k and whole_v and _same_shape(whole_k, whole_v) else None


def packed(q: Node, k: Node, v: Node, layers: Sequence[Layer]) -> tuple[Node, ...]:
    """One tensor, or the results of one joined layer, whose rows are those of q, k and v."""
    if not all(same(value_of(each).shape[2], value_of(q).shape[2]) for each in (k, v)):
        return ()
    widths = [value_of(each).shape[1] * value_of(each).shape[3] for each in (q, k, v)]
    starts = 0, widths[0], widths[0] + widths[1]
    for base in _bases(q):
        columns = zip((q, k, v), starts, strict=True)
        if all(_is_part(each, base, start, sum(widths)) for each, start in columns):
            return (base,)
    for layer in layers:
        parts = zip((q, k, v), layer.results, widths, strict=False)
        if len(layer.results) == 3 and all(_is_part(x, own, 0, width) for x, own, width in parts):
            return layer.results
    return ()


def _unrepeated(node: Node) -> Node | None:
    """From [batch, heads, length, head_dim], by way of a broadcast axis after the heads."""
    if node.target not in VIEWS:
        return None
    source = node.args[0]
    source = source.args[0] if source.target == aten.clone.default else source
    if source.target != aten.expand.default:
        return None
    with_axis = _before_idle_views(source.args[0])
    if with_axis.target != aten.unsqueeze.default or with_axis.args[1] not in (2, -3):
        return None
    own, spread = with_axis.args[0], value_of(source).shape
    if value_of(own).ndim != 4 or len(spread) != 5:
        return None
    batch, heads, length, head_dim = value_of(own).shape
    is_kept = all(map(same, spread, (batch, heads, spread[2], length, head_dim)))
    is_merged = all(map(same, value_of(node).shape, (batch, heads * spread[2], length, head_dim)))
    return own if is_kept and is_merged else None


def _whole(node: Node) -> Node | None:
    node = _before_idle_views(node)
    if node.target != aten.slice.Tensor:
        return None
    whole, axis, start, _, step = all_arguments(node)
    is_dense = value_of(whole).is_contiguous() or value_of(whole).transpose(1, 2).is_contiguous()
    return whole if axis in (2, -2) and start in (None, 0) and step == 1 and is_dense else None


def _before_idle_views(node: Node) -> Node:
    """Indexing leaves slices that take all of an axis."""
    while node.target in (aten.slice.Tensor, aten.alias.default) and _same_shape(
        node, node.args[0]
    ):
        node = node.args[0]
    return node


def _same_shape(a: Node, b: Node) -> bool:
    return all(map(same, value_of(a).shape, value_of(b).shape))


def _bases(node: Node) -> Iterator[Node]:
    """The tensors that a node is a view of, the nearest first."""
    while is_view(node):
        node = node.args[0]
        if isinstance(value_of(node), torch.Tensor):
            yield node


def _is_part(heads: Node, base: Node, start: Any, width: Any) -> bool:
    """Whether they lie from the column `start` on, in `base` as [batch, length, width]."""
    if base not in _bases(heads):
        return False
    part, whole = value_of(heads), value_of(base)
    batch, _, length, head_dim = part.shape
    dense = [math.prod(whole.shape[axis + 1 :]) for axis in range(whole.ndim)]
    return (
        part.dtype == whole.dtype
        and same(whole.numel(), batch * length * width)
        and same(part.storage_offset(), whole.storage_offset() + start)
        and _has_strides(whole, dense)
        and _has_strides(part, (length * width, head_dim, width, 1))
    )


def _has_strides(tensor: torch.Tensor, strides: Sequence[Any]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(same(size, 1) or same(own, wanted) for size, own, wanted in axes)
