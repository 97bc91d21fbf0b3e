"""What serving engines make of a model's layers: shards, and joined projections."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import replace

from warptune.errors import InputError
from warptune.internal.integers import cdiv
from warptune_service.importers.huggingface.layers import (
    GATES_AND_UPS,
    KEYS_AND_VALUES,
    QUERIES,
    Architecture,
    Fusion,
    Layer,
)

_JOINT_QKV = ("qkv_proj", "query_key_value", "c_attn", "Wqkv")
_BY_COLUMNS = (
    *QUERIES, *GATES_AND_UPS, "gate_up_proj", "q_b_proj", "kv_b_proj", "dense_h_to_4h", "c_fc",
    "fc1", "fc_in", "wi", "lin1", "intermediate.dense", "Wi", "ffn",
)  # fmt: skip
_BY_ROWS = (
    "o_proj", "out_proj", "down_proj", "dense_4h_to_h", "c_proj", "fc2", "fc_out", "o", "wo", "w2",
    "lin2", "out_lin", "output.dense", "attention.dense", "self_attention.dense", "self_attn.dense",
    "Wo", "ffn_output",
)  # fmt: skip
_REPLICATED = ("q_a_proj", "kv_a_proj_with_mqa")
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|EncDecAttention")


def shard(layer: Layer, model: Architecture, shards: int) -> Layer:
    """One shard, as in Megatron-LM: a block's first products by columns, its last by rows."""
    is_in_block = re.search(r"\.\d+\.", layer.name)
    if layer.kind == "head":
        return replace(layer, n=cdiv(layer.n, shards))
    if layer.kind == "router" or layer.leaf in _REPLICATED or not is_in_block:
        return layer
    if _is_called(layer, KEYS_AND_VALUES):
        return replace(layer, n=_key_columns(layer.n, model, shards))
    if _is_called(layer, _JOINT_QKV) and model.heads and model.head_size:
        queries = model.heads * model.head_size
        keys = _key_columns((layer.n - queries) // 2, model, shards)
        return replace(layer, n=queries // shards + 2 * keys)
    if _is_called(layer, _BY_COLUMNS):
        return replace(layer, n=_divided(layer.n, shards, f"{layer.leaf}'s columns"))
    if _is_called(layer, _BY_ROWS):
        return _by_rows(layer, _divided(layer.k, shards, f"{layer.leaf}'s rows"))
    return replace(layer, why_not="warptune does not know how serving engines shard it")


def check_shards(model: Architecture, shards: int) -> None:
    if model.heads:
        _divided(model.heads, shards, "the attention heads")


def join(layers: list[Layer]) -> list[Layer]:
    """One layer for each q, k and v, and for each gate and up, that are stored alike."""
    groups: dict[object, list[Layer]] = defaultdict(list)
    seen: dict[str, int] = defaultdict(int)
    for layer in layers:
        seen[layer.name] += 1  # a layer that runs several times is listed as often
        groups[layer.parent, _input_of(layer), seen[layer.name], _storage(layer)].append(layer)
    return list(map(_joined, groups.values()))


def apply_fusions(layers: list[Layer], fusions: list[Fusion]) -> list[Layer]:
    """The layers as they are fused. Those of a fusion that are not stored alike stay apart."""
    left: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        left[layer.name].append(layer)
    fused = []
    for names, epilogue in fusions:
        group = [left[name][0] for name in dict.fromkeys(names) if left[name]]
        if len(group) == len(names) and len(set(map(_storage, group))) == 1:
            fused.append(replace(_joined([left[name].pop() for name in names]), epilogue=epilogue))
    return [*fused, *(layer for each in left.values() for layer in each)]


def _storage(layer: Layer) -> tuple[object, ...]:
    """It is the same for layers whose weights can be joined."""
    return layer.k, layer.layout, json.dumps(layer.quant), layer.why_not


def _joined(group: list[Layer]) -> Layer:
    return replace(group[0], n=sum(each.n for each in group), bias=any(each.bias for each in group))


def _input_of(layer: Layer) -> str:
    """A name that sibling layers share only if they read one input."""
    is_own_query = layer.leaf in QUERIES and not _CROSS_ATTENTION.search(layer.name)
    if layer.leaf in KEYS_AND_VALUES or is_own_query:
        return "the attention's input"
    return "the gate's input" if layer.leaf in GATES_AND_UPS else layer.leaf


def _is_called(layer: Layer, names: tuple[str, ...]) -> bool:
    return layer.name.endswith(tuple(f".{name}" for name in names))


def _key_columns(columns: int, model: Architecture, shards: int) -> int:
    """With more shards than key heads, each shard has a copy of one head."""
    if not model.head_size or columns % model.head_size:
        return _divided(columns, shards, "the keys' columns")
    heads = columns // model.head_size
    if shards % heads == 0:
        return model.head_size
    return _divided(heads, shards, "the key and value heads") * model.head_size


def _by_rows(layer: Layer, k: int) -> Layer:
    why_not, group_size = layer.why_not, (layer.quant or {}).get("group_size")
    if layer.quant and layer.quant.get("act_order"):
        why_not = "with desc_act, a shard's rows do not make whole groups"
    elif isinstance(group_size, int) and 0 < group_size < layer.k and k % group_size:
        why_not = f"a shard's {k} rows do not make whole groups of {group_size}"
    return replace(layer, k=k, why_not=why_not)


def _divided(size: int, shards: int, what: str) -> int:
    if size % shards:
        raise InputError(
            "tensor-parallel", f"{shards} does not divide {what}, of which there are {size}"
        )
    return size // shards
