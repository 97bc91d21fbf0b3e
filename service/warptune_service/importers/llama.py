"""The GEMVs of one decoding step, from a Llama-style Hugging Face config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from warptune.errors import InputError
from warptune.internal.normalize import whole
from warptune.operators.fields import MAX_DIMENSION
from warptune.workloads import parse_workload
from warptune_service.importers.extraction import Batch, Extraction

Config = Mapping[str, Any]

_USUAL_BATCH = {"min": 1, "max": 16}
_BIASED_QKV = ("qwen2", "qwen2_moe")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_UNKNOWN_PARTS = {
    "kv_lora_rank": "latent attention has other projections than the usual four",
    "vision_config": "only the language model is read",
    "n_shared_experts": "shared experts are not read",
    "shared_expert_intermediate_size": "shared experts are not read",
    "first_k_dense_replace": "dense layers among the mixtures are counted as mixtures",
}


def extract_llama(whole_config: Config, dtype: str | None, batch: Batch | None) -> Extraction:
    inner = whole_config.get("text_config")
    config = {**whole_config, **(inner if isinstance(inner, Mapping) else {})}
    found, layers, hidden = (
        Extraction(),
        _size(config, "num_hidden_layers"),
        _size(config, "hidden_size"),
    )
    stated = config.get("torch_dtype") or config.get("dtype") or "float16"
    common = {"op": "gemv", "m": batch or _USUAL_BATCH, "dtype": dtype or stated}
    parse_workload({**common, "n": 1, "k": 1})  # a bad option is an error, and no reason to skip
    quantization = config.get("quantization_config") or {}
    quant, spared = _quant(quantization), quantization.get("modules_to_not_convert") or ()
    for name, (n, k, count, bias) in _projections(config, hidden).items():
        plain = name == "router" or any(str(each).endswith(name) for each in spared)
        found.add(
            name,
            {**common, "n": n, "k": k, "bias": bias, "quant": None if plain else quant},
            count * layers,
        )
    head = {
        "n": _size(config, "vocab_size"),
        "k": hidden,
        "quant": quant if quantization.get("lm_head") else None,
    }
    found.add("lm_head", {**common, **head})
    found.skip(
        "attention",
        "its sizes depend on the cache's length; submit it as a gemv with a range",
        layers,
    )
    for name in filter(config.get, _UNKNOWN_PARTS):
        found.skip(name, _UNKNOWN_PARTS[name])
    return found


def _projections(config: Config, hidden: int) -> dict[str, tuple[int, int, int, bool]]:
    """Each one's n, k, count in a layer, and whether it has a bias."""
    heads = _size(config, "num_attention_heads")
    head = _size(config, "head_dim", hidden // heads)
    shared = head * _size(config, "num_key_value_heads", heads)
    biased, in_mlp = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
    in_qkv = biased or config.get("model_type") in _BIASED_QKV
    attention = {
        "q_proj": (heads * head, hidden, 1, in_qkv),
        "k_proj": (shared, hidden, 1, in_qkv),
        "v_proj": (shared, hidden, 1, in_qkv),
        "o_proj": (hidden, heads * head, 1, biased),
    }
    experts = next((_size(config, name) for name in _EXPERT_COUNTS if config.get(name)), None)
    inner = _size(
        config,
        "moe_intermediate_size"
        if experts and config.get("moe_intermediate_size")
        else "intermediate_size",
    )
    active = _size(config, "num_experts_per_tok", 1) if experts else 1
    return {
        **({} if config.get("kv_lora_rank") else attention),
        **({"router": (experts, hidden, 1, False)} if experts else {}),
        "gate_proj": (inner, hidden, active, in_mlp),
        "up_proj": (inner, hidden, active, in_mlp),
        "down_proj": (hidden, inner, active, in_mlp),
    }


def _size(config: Config, name: str, default: int | None = None) -> int:
    value = default if config.get(name) is None else config[name]
    if value is None:
        raise InputError(name, "is required in a Llama-style config")
    try:
        return whole(value, 1, MAX_DIMENSION)
    except ValueError as error:
        raise InputError(name, str(error)) from None


def _quant(config: Any) -> dict[str, Any] | None:
    if not config:
        return None
    if not isinstance(config, Mapping):
        raise InputError("quantization_config", "must be an object")
    method = str(config.get("quant_method")).lower()
    stored = str(
        config.get("checkpoint_format" if method == "gptq" else "version") or method
    ).lower()
    problems = {
        "quant_method": method not in ("gptq", "awq") and f"{method} is not gptq or awq",
        "bits": config.get("bits", config.get("w_bit", 4)) != 4 and "only 4 is supported",
        "desc_act": config.get("desc_act") and "reordered groups (g_idx) are not supported",
        "checkpoint_format": stored not in ("gptq", "gptq_v2", "awq", "gemm")
        and f"{stored} is not supported",
    }
    for name in filter(problems.get, problems):
        raise InputError(f"quantization_config.{name}", str(problems[name]))
    return {
        "format": "awq" if method == "awq" else stored,
        "group_size": config.get("group_size", config.get("q_group_size", 128)),
    }
