"""Builds a config's model on the meta device, where it has shapes and no memory.

Only transformers' own classes are used. A checkpoint's code is never run.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers

from warptune.errors import InputError
from warptune.internal.normalize import shown
from warptune_service.importers.huggingface.layers import Config

# They could load code from elsewhere, or need packages that only running the model does.
_IGNORED = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")


def build_on_meta(data: Config) -> Any:
    if (family := data["model_type"]) not in transformers.CONFIG_MAPPING:
        cause = f"transformers {transformers.__version__} has no {shown(family)}"
        raise InputError("model_type", f"{cause}, and a checkpoint's own code is never run")
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.CONFIG_MAPPING[family].from_dict(
            _plain(data), attn_implementation="eager"
        )
        with torch.device("meta"):
            return _model_class(config)(config)
    except Exception as error:  # a bad field raises anything, from deep inside the model
        cause = " ".join(str(error).split())
        raise InputError("config", f"transformers cannot build this {family}: {cause}") from error


def _plain(data: Config) -> dict[str, Any]:
    return {
        name: _plain(value) if isinstance(value, dict) else value
        for name, value in data.items()
        if not name.lstrip("_").startswith(_IGNORED)
    }


def _model_class(config: Any) -> Any:
    """The one that the checkpoint was saved from, else the family's usual one."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    for kind in _usual_kinds(config):
        mapping = getattr(transformers, f"MODEL_FOR_{kind}_MAPPING")
        if type(config) in mapping:
            return mapping[type(config)]
    return transformers.MODEL_MAPPING[type(config)]


def _usual_kinds(config: Any) -> tuple[str, ...]:
    if config.is_encoder_decoder:
        return ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_encoder and not getattr(config, "is_decoder", False):
        return ()
    return ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")
