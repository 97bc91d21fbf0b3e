"""Replaces ONNX Runtime's GroupQueryAttention, with its cache and its rotary embedding."""

from __future__ import annotations

from typing import Any

import numpy as np

from warptune.fusion.graph import Unsupported
from warptune.operators.attention import Attention
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.loading import attributes, input_at
from warptune_service.optimizer.attention import DIMENSIONS, parameters_of
from warptune_service.optimizer.replacement import (
    OUR_DOMAIN,
    Call,
    Names,
    Replacement,
    Tensors,
    Writer,
)

_Q, _K, _V, _PAST_K, _PAST_V, _LAST_POSITIONS, _TOTAL_LENGTH, _COS, _SIN = range(9)
_READ = {
    "num_heads",
    "kv_num_heads",
    "scale",
    "local_window_size",
    "do_rotary",
    "rotary_interleaved",
}
_OFF = (0, -1, b"NONE")  # what any other attribute must be

# The library takes more queries a chunk at a time, and more keys in plain C.
_MOST_QUERIES, _MOST_KEYS = 256, 32768
_EXAMPLE_KEYS = 512


def replace_group_query(graph: Graph, node: Any, names: Names) -> Replacement:
    stated = attributes(node)
    _check(graph, node, stated)
    heads, kv_heads, window = (
        stated["num_heads"],
        stated["kv_num_heads"],
        stated.get("local_window_size", -1),
    )
    _, queries, width = graph.shape(node.output[0])
    most_keys = graph.shape(node.input[_COS])[0].high if stated.get("do_rotary") else _MOST_KEYS
    workload = Attention.model_validate(
        {
            "heads": heads // kv_heads,  # the kernel runs once for each kv head
            "kv_heads": 1,
            "q_length": {"min": 1, "max": min(queries.high, _MOST_QUERIES)},
            "kv_length": {"min": 1, "max": min(most_keys, _MOST_KEYS)},
            "head_dim": width.high // heads,
            "scale": stated.get("scale") or None,
            "causal": True,
            "window": window if window > 0 else None,
            "layout": "blhd",
            "dtype": "float32",
        }
    )
    parameters = parameters_of(workload) | {
        "heads": heads,
        "kv_heads": kv_heads,
        "is_packed": not input_at(node, _K),
        "rotates_pairs": bool(stated.get("rotary_interleaved")),
    }
    write = Writer(names, node.output[0], graph.model.opsets.get("", 1))
    inputs = node.input[: _SIN + 1 if stated.get("do_rotary") else _COS]
    ours = write.add("GroupQueryAttention", inputs, node.output[:3], domain=OUR_DOMAIN)
    call = Call(ours, [3, 4, 4], {"attention": parameters}, workload, DIMENSIONS)
    keys = min(_EXAMPLE_KEYS, most_keys)
    examples = [
        _example(graph, node, (kv_heads, keys, workload.head_dim), count)
        for count in (1, min(queries.high, keys))
    ]
    return Replacement(call, write.nodes, [node], list(ours.output), examples=examples)


def _check(graph: Graph, node: Any, stated: dict[str, Any]) -> None:
    if graph.dtype(node.input[_Q]) != "float32":
        raise Unsupported("only float32 layers are replaced")
    if unknown := [
        name for name, value in stated.items() if name not in _READ and value not in _OFF
    ]:
        raise Unsupported(f"it sets {unknown[0]}")
    if any(node.input[_SIN + 1 :]) or any(node.output[3:]):
        raise Unsupported("it has inputs or results beyond its cache and its rotary embedding")
    if not input_at(node, _PAST_K) or graph.dtype(node.input[_PAST_K]) != "float32":
        raise Unsupported("it has no cache in float32")
    if len(node.output) < 3 or not all(node.output[:3]):
        raise Unsupported("it does not give its cache back")


def _example(graph: Graph, node: Any, cache: tuple[int, int, int], queries: int) -> Tensors:
    """The inputs of one sequence, whose last positions are the queries."""
    rng, (_, keys, _) = np.random.default_rng(0), cache
    past = (1, cache[0], keys - queries, cache[2])
    given = filter(None, node.input[:_PAST_K])
    shapes = {name: (1, queries, graph.shape(name)[-1].high) for name in given}
    shapes |= dict.fromkeys(node.input[_PAST_K:_LAST_POSITIONS], past)
    return {
        **{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()},
        node.input[_LAST_POSITIONS]: np.array([keys - 1], np.int32),
        node.input[_TOTAL_LENGTH]: np.array(keys, np.int32),
    }
