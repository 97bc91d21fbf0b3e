"""Reads the nodes that compute attention in one step: ONNX's own, and ONNX Runtime's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import TensorProto

from warptune.errors import InputError
from warptune.fusion.graph import Unsupported
from warptune.workloads import Workload, parse_workload
from warptune_service.importers.onnx_model.graph import ONE, Extent, Graph, Shape
from warptune_service.importers.onnx_model.loading import attributes, input_at, operator
from warptune_service.importers.onnx_model.products import Fields


def attention_workload(graph: Graph, node: Any, dtype: str | None) -> Workload:
    """Of a node that is in `READERS`. Raises `Unsupported`."""
    stated = attributes(node)
    if stated.get("softcap") or stated.get("smooth_softmax", -1) == 1:
        raise Unsupported("its softmax is capped or smoothed")
    if (dtype := dtype or graph.dtype(node.input[0])) is None:
        raise Unsupported("its type is not float32, float16 or bfloat16")
    fields = READERS[operator(node)](graph, node)
    scale = stated.get("scale") or None  # ONNX Runtime writes its default as 0
    try:
        return parse_workload({"op": "attention", "dtype": dtype, "scale": scale, **fields})
    except InputError as error:
        raise Unsupported(str(error)) from None


def _standard(graph: Graph, node: Any) -> Fields:
    stated, (q, k, v) = attributes(node), map(graph.shape, node.input[:3])
    is_bhld = len(q) == 4
    heads = q[1].high if is_bhld else stated["q_num_heads"]
    shared = k[1].high if is_bhld else stated["kv_num_heads"]
    if stated.get("is_causal") and q[-2] != k[-2]:
        raise Unsupported("it is causal, with new keys and queries of different lengths")
    _require_one_head_size(k[-1].high, v[-1].high)
    fields = _sizes(q[0], heads, shared, q[-2], q[3].high if is_bhld else q[2].high // heads)
    fields |= {"layout": "bhld" if is_bhld else "blhd", "causal": bool(stated.get("is_causal"))}
    fields |= _keys(graph, k[-2], input_at(node, 4)) | {"lengths": bool(input_at(node, 6))}
    return fields | _mask(graph, None, input_at(node, 3))


def _projecting(graph: Graph, node: Any) -> Fields:
    """ONNX Runtime's Attention, after its own projection to q, k and v."""
    stated, x = attributes(node), graph.shape(node.input[0])
    widths = stated.get("qkv_hidden_sizes", [graph.shape(node.input[1])[1].high // 3])
    _require_one_head_size(widths[0], widths[-1])
    heads = stated["num_heads"]
    fields = _sizes(x[0], heads, heads, x[1], widths[0] // heads)
    fields["causal"] = bool(stated.get("unidirectional"))
    past = input_at(node, 4)
    fields |= _keys(graph, x[1], past) if past else {"layout": "packed"}
    return fields | _mask(graph, input_at(node, 3), input_at(node, 5))


def _multi_head(graph: Graph, node: Any) -> Fields:
    if not input_at(node, 2):
        raise Unsupported("it interleaves its keys and values by head")
    stated, (q, k, v) = attributes(node), map(graph.shape, node.input[:3])
    _require_one_head_size(k[-1].high, v[-1].high)
    heads = stated["num_heads"]
    fields = _sizes(q[0], heads, heads, q[1], q[2].high // heads)
    fields["causal"] = bool(stated.get("unidirectional"))
    fields["kv_layout"] = "bhld" if len(k) == 4 else "blhd"
    fields |= _keys(graph, k[-2], input_at(node, 6))
    return fields | _mask(graph, input_at(node, 4), input_at(node, 5))


def _group_query(graph: Graph, node: Any) -> Fields:
    if input_at(node, 11):
        raise Unsupported("its heads have sinks")
    stated, q = attributes(node), graph.shape(node.input[0])
    heads, shared = stated["num_heads"], stated["kv_num_heads"]
    head_dim = q[2].high // (heads if input_at(node, 1) else heads + 2 * shared)
    fields = _sizes(q[0], heads, shared, q[1], head_dim) | _keys(graph, q[1], input_at(node, 3))
    fields |= {"kv_layout": "bhld", "lengths": True, "causal": True}
    if (window := stated.get("local_window_size", -1)) > 0:
        fields["window"] = window
    return fields | _mask(graph, None, input_at(node, 10))


READERS: dict[str, Callable[[Graph, Any], Fields]] = {
    "Attention": _standard,
    "com.microsoft.Attention": _projecting,
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.GroupQueryAttention": _group_query,
}


def _sizes(batch: Extent, heads: int, kv_heads: int, queries: Extent, head_dim: int) -> Fields:
    sizes = {"batch": batch.size, "q_length": queries.size, "head_dim": head_dim}
    return {**sizes, "heads": heads, "kv_heads": kv_heads, "layout": "blhd"}


def _keys(graph: Graph, new: Extent, past: str | None) -> Fields:
    """The new keys, after those of a cache if there is one."""
    if not past:
        return {"kv_length": new.size}
    old = graph.shape(past)[-2]
    return {"kv_length": Extent(old.low + new.low, old.high + new.high).size, "kv_layout": "bhld"}


def _mask(graph: Graph, padding: str | None, bias: str | None) -> Fields:
    """`padding` is ONNX Runtime's mask of integers: each item's length, or ones for seen keys."""
    fields: Fields = {}
    shapes: list[Shape] = [graph.shape(bias)] if bias else []
    if padding and len(shape := graph.shape(padding)) == 1:
        fields["lengths"] = True
    elif padding:
        shapes.append((shape[0], *[ONE] * (4 - len(shape)), *shape[1:]))
    if not shapes:
        return fields
    pairs = (pair for each in shapes for pair in zip("qhb", each[-2::-1], strict=False))
    axes = {axis for axis, size in pairs if size != ONE}
    is_additive = bias and graph.element_type(bias) != TensorProto.BOOL
    fields["mask"] = "additive" if is_additive else "bool"
    return fields | {"mask_axes": "".join(axis for axis in "bhq" if axis in axes) + "k"}


def _require_one_head_size(of_keys: int, of_values: int) -> None:
    if of_keys != of_values:
        raise Unsupported("its keys and values have different head sizes")
