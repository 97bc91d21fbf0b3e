"""A checkpoint's causal self-attention, as a workload for a cache of a stated length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from warptune.fusion.graph import Unsupported
from warptune.operators.fields import ends
from warptune.operators.product import MAX_GEMV_ROWS
from warptune.workloads import Workload, parse_workload
from warptune_service.importers.options import ModelOptions, Size

CONTEXT = "context"
"""The name under which `--dim` sets the cache's length."""

# Of a module or its config. With any of them, attention is more than our operator computes.
_EXTRAS = ("attn_logit_softcapping", "sinks", "attention_chunk_size", "v_head_dim", "multi_query")


def fields_of_module(module: Any, config: Any) -> dict[str, Any] | None:
    """Its heads, scale and window; or None if it is not plain causal self-attention."""
    extras = (getattr(owner, name, None) for owner in (module, config) for name in _EXTRAS)
    is_plain = all(each is None or each is False for each in extras)
    is_known = all(hasattr(module, name) for name in ("scaling", "head_dim"))
    if not (is_plain and is_known and getattr(module, "is_causal", False)):
        return None
    heads = config.num_attention_heads
    return {
        "heads": heads,
        "kv_heads": heads // getattr(module, "num_key_value_groups", 1),
        "head_dim": module.head_dim,
        "scale": module.scaling,
        "window": getattr(module, "sliding_window", getattr(config, "sliding_window", None)),
    }


def attention_workload(
    fields: Mapping[str, Any] | None, rows: Size, dtype: str, options: ModelOptions
) -> Workload:
    """A few rows are one new token of as many sequences, and more are one sequence's prompt."""
    if fields is None:
        raise Unsupported("it is not plain causal self-attention; export the model to ONNX")
    if CONTEXT not in options.dim:
        raise Unsupported(f"give the cache's length, as in --dim {CONTEXT}=4096")
    shards, is_decoding = options.tensor_parallel or 1, ends(rows)[1] <= MAX_GEMV_ROWS
    sizes = {"batch": rows, "q_length": 1} if is_decoding else {"q_length": rows}
    sizes |= {name: max(fields[name] // shards, 1) for name in ("heads", "kv_heads")}
    cache = {"kv_length": options.dim[CONTEXT], "kv_layout": "bhld", "lengths": True}
    common = {"op": "attention", "dtype": dtype, "layout": "blhd", "causal": True}
    return parse_workload({**fields, **sizes, **cache, **common})
