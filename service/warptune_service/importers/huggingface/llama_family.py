"""The layers of a few families, for installations without transformers.

A test compares each of them with what transformers builds.
"""

from __future__ import annotations

from collections.abc import Iterator

from warptune.errors import InputError
from warptune.internal.normalize import shown, whole
from warptune.operators.fields import MAX_DIMENSION
from warptune_service.importers.huggingface.layers import Architecture, Config, Layer

MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3")
NEEDS_TRANSFORMERS = "needs transformers: pip install 'warptune[transformers]'"


def read_architecture(config: Config) -> Architecture:
    if (family := config["model_type"]) not in MODEL_TYPES:
        raise InputError(
            "model_type",
            f"{shown(family)} is not one of {', '.join(MODEL_TYPES)}, so it {NEEDS_TRANSFORMERS}",
        )
    for name in config.get("architectures") or ():
        if not str(name).endswith("ForCausalLM"):
            raise InputError("architectures", f"{name} {NEEDS_TRANSFORMERS}")
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    head_size = _size(config, "head_dim", None if family == "qwen3" else hidden // heads)
    found = Architecture([], heads, head_size)
    shared = _size(config, "num_key_value_heads", heads if family == "llama" else None)
    for i in range(_size(config, "num_hidden_layers")):
        sizes = {"heads": heads, "kv_heads": shared, "head_dim": head_size}
        found.attentions.append({**sizes, "scale": head_size**-0.5, "window": _window(config, i)})
        found.layers += _projections(config, f"model.layers.{i}.self_attn", **sizes)
        found.layers += _feed_forward(config, f"model.layers.{i}.mlp")
    found.layers.append(Layer("lm_head", _size(config, "vocab_size"), hidden, kind="head"))
    return found


def _window(config: Config, layer: int) -> object:
    family = config["model_type"]
    window = config.get("sliding_window", None if family in ("llama", "mixtral") else 4096)
    if not family.startswith("qwen"):
        return None if family == "llama" else window
    if kinds := config.get("layer_types"):
        slides = kinds[layer : layer + 1] == ["sliding_attention"]
    else:
        slides = layer >= (config.get("max_window_layers", 28) or 0)
    return window if slides and config.get("use_sliding_window") else None


def _projections(
    config: Config, name: str, heads: int, kv_heads: int, head_dim: int
) -> Iterator[Layer]:
    family, hidden = config["model_type"], _size(config, "hidden_size")
    bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    for leaf, count in (("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)):
        yield Layer(f"{name}.{leaf}", count * head_dim, hidden, bias or family == "qwen2")
    yield Layer(f"{name}.o_proj", hidden, heads * head_dim, bias)


def _feed_forward(config: Config, name: str) -> Iterator[Layer]:
    hidden, inner = _size(config, "hidden_size"), _size(config, "intermediate_size")
    bias = config["model_type"] == "llama" and bool(config.get("mlp_bias"))
    parents = [name]
    if config["model_type"] == "mixtral":
        yield Layer(f"{name}.gate", _size(config, "num_local_experts"), hidden, kind="router")
        parents = [f"{name}.experts.{i}" for i in range(_size(config, "num_experts_per_tok"))]
    for parent in parents:
        yield Layer(f"{parent}.gate_proj", inner, hidden, bias)
        yield Layer(f"{parent}.up_proj", inner, hidden, bias)
        yield Layer(f"{parent}.down_proj", hidden, inner, bias)


def _size(config: Config, name: str, default: int | None = None) -> int:
    value = default if config.get(name) is None else config[name]
    if value is None:
        raise InputError(name, f"is required, since its default {NEEDS_TRANSFORMERS}")
    try:
        return whole(value, 1, MAX_DIMENSION)
    except ValueError as error:
        raise InputError(name, str(error)) from None
