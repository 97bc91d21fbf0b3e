"""Reads the linear layers off a transformers model's modules."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from warptune_service.importers.huggingface.attention import fields_of_module
from warptune_service.importers.huggingface.layers import Architecture, Layer
from warptune_service.importers.huggingface.tracing import find_fusions

_ROUTERS = ("gate", "router", "shared_expert_gate")
_EXPERT_WEIGHTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_NO_PRODUCT = re.compile(r"bias|embed|token|A_log|norm", re.IGNORECASE)  # parameters' names
_LISTED_EXPERT = re.compile(r"(.*)\.experts\.(?:expert_)?(\d+)(?:\.|$)")


def read_architecture(model: Any, trace: bool = False) -> Architecture:
    config = model.config.get_text_config(decoder=True)
    heads, hidden = (_number(config, name) for name in ("num_attention_heads", "hidden_size"))
    head_size = _number(config, "head_dim") or (hidden // heads if hidden and heads else None)
    found = Architecture([], heads, head_size)
    modules, others = _language_modules(model)
    found.unread += [(name, "only the language model is read") for name in others]
    for name, module in modules.items():
        if not _is_idle_expert(name, modules, config):
            for _ in range(_repeats(name, config)):
                _read_module(found, name, module, modules, config)
    head = model.get_output_embeddings()
    found.layers = [
        replace(each, kind="head") if head is not None and modules.get(each.name) is head else each
        for each in found.layers
    ]
    if trace:
        found.fusions = find_fusions(model, modules)
    return found


def _language_modules(model: Any) -> tuple[dict[str, Any], list[str]]:
    """The modules by name; and the names of a multimodal model's other parts."""
    modules = dict(model.named_modules(remove_duplicate=False))
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    is_composite = model.config.get_text_config() is not model.config
    if not is_composite or model.config.is_encoder_decoder or decoder is model or head is None:
        return modules, []
    # The names that its language model has on its own, which checkpoints' rules go by.
    own = dict(decoder.named_modules(prefix="model", remove_duplicate=False))
    read = {*own.values(), head}
    others = [
        name.removeprefix("model.").partition(".")[0]
        for name, module in modules.items()
        if module not in read and any(each.ndim > 1 for each in module.parameters(recurse=False))
    ]
    return own if head in own.values() else {**own, "lm_head": head}, list(dict.fromkeys(others))


def _read_module(
    found: Architecture, name: str, module: Any, modules: dict[str, Any], config: Any
) -> None:
    weights = {leaf: each for leaf, each in module.named_parameters(recurse=False) if each.ndim > 1}
    if _is_attention(module):
        found.attentions.append(fields_of_module(module, config))
    if not weights or isinstance(module, torch.nn.Embedding):
        return
    if layer := _linear(name, module):
        found.layers.append(layer)
    elif isinstance(module, torch.nn.modules.conv._ConvNd):
        reason = "a config does not give its input's size; export the model to ONNX"
        found.unread.append((type(module).__name__, reason))
    elif "down_proj" in weights and (active := _active_experts(name, modules, config)):
        found.layers += _stacked_experts(name, module, active, config.hidden_size)
    else:
        reason = "its weights are not those of a linear layer"
        found.unread += [
            (f"{type(module).__name__}.{leaf}", reason)
            for leaf, weight in weights.items()
            if weight.squeeze().ndim > 1
            and not _NO_PRODUCT.search(f"{type(module).__name__}.{leaf}")
        ]


def _linear(name: str, module: Any) -> Layer | None:
    bias = getattr(module, "bias", None) is not None
    if isinstance(module, Conv1D):  # GPT-2's linear layer, with its weights transposed
        return Layer(name, module.weight.shape[1], module.weight.shape[0], bias, layout="nn")
    is_router = type(module).__name__.endswith(("Router", "Gate"))
    weight = getattr(module, "weight", None)
    if weight is None or weight.ndim != 2 or not (is_router or isinstance(module, torch.nn.Linear)):
        return None
    layer = Layer(name, weight.shape[0], weight.shape[1], bias)
    return replace(layer, kind="router") if is_router or layer.leaf in _ROUTERS else layer


def _stacked_experts(name: str, module: Any, active: int, hidden: int) -> Iterator[Layer]:
    """transformers stacks a mixture's weights. Checkpoints have a layer for each, as here."""
    # Where the module does not say, its last product's result has the hidden size.
    transposed = getattr(module, "is_transposed", module.down_proj.shape[1] != hidden)
    present = [each for each in _EXPERT_WEIGHTS if hasattr(module, each)]
    for i, stacked in itertools.product(range(active), present):
        weight = getattr(module, stacked)
        n, k = weight.shape[:0:-1] if transposed else weight.shape[1:]
        bias = getattr(module, f"{stacked}_bias", None) is not None
        leaves = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
        for leaf in leaves:
            layer = Layer(f"{name}.{i}.{leaf}", n // len(leaves), k, bias)
            yield replace(layer, layout="nn") if transposed else layer


def _is_idle_expert(name: str, modules: dict[str, Any], config: Any) -> bool:
    """Of experts that are modules of their own, the first few stand for the active ones."""
    if match := _LISTED_EXPERT.match(name):
        return int(match[2]) >= (_active_experts(f"{match[1]}.experts", modules, config) or 1)
    return False


def _active_experts(name: str, modules: dict[str, Any], config: Any) -> int | None:
    block = modules[name.rpartition(".")[0]]
    stated = (_number(each, "top_k") for each in block.modules())
    return next(filter(None, stated), None) or _number(config, "num_experts_per_tok")


def _repeats(name: str, config: Any) -> int:
    """How often a module runs. A loop shares ALBERT's layers, which the tree does not show."""
    if "albert_layer_groups" in name:
        return int(config.num_hidden_layers // config.num_hidden_groups)
    return 1


def _is_attention(module: Any) -> bool:
    """Of nested modules that are called so, only the innermost counts."""
    itself, *inside = (type(each).__name__.endswith("Attention") for each in module.modules())
    return itself and not any(inside)


def _number(owner: Any, name: str) -> int | None:
    value = getattr(owner, name, None)
    return value if type(value) is int else None
