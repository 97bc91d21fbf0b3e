"""From a checkpoint's config to the workloads of its linear layers."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from warptune.errors import InputError
from warptune.internal.files import read_json
from warptune.operators.fields import ends
from warptune.operators.product import product_workload
from warptune.workloads import Range
from warptune_service.importers.extraction import Extraction
from warptune_service.importers.huggingface import llama_family, serving
from warptune_service.importers.huggingface.layers import Architecture, Config, Layer
from warptune_service.importers.huggingface.quantization import Quantization
from warptune_service.importers.options import ModelOptions, Size, checked_dtype

_USUAL_ROWS = Range(min=1, max=16)
# Early checkpoints keep their quantization beside the config.
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def extract_checkpoint(path: Path, config: Config, options: ModelOptions) -> Extraction:
    dtype = options.dtype or checked_dtype(_stated(config, "dtype", "torch_dtype") or "float16")
    quantization, model = _quantization(path, config), _architecture(config)
    layers = [quantization.apply(each) for each in model.layers] if quantization else model.layers
    if (shards := options.tensor_parallel or 1) > 1:
        serving.check_shards(model, shards)
        layers = [serving.shard(each, model, shards) for each in layers]
    found, rows = Extraction(), options.batch or _USUAL_ROWS
    for layer in serving.join(layers) if options.fuse else layers:
        found.multiply_adds += ends(rows)[1] * layer.n * layer.k
        if layer.why_not:
            found.skip(layer.leaf, layer.why_not)
        else:
            _add(found, layer, rows, dtype)
    reason = "its sizes depend on the cache's length; submit it as a gemv with a range"
    for name, why in [("attention", reason)] * model.attentions + model.unread:
        found.skip(name, why)
        found.uncounted.add(name)
    return found


def _architecture(config: Config) -> Architecture:
    if not isinstance(config.get("model_type"), str):
        raise InputError("model_type", "is required, since it says which layers the model has")
    if not (find_spec("transformers") and find_spec("torch")):
        return llama_family.read_architecture(config)
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or building some models would download code
    from warptune_service.importers.huggingface import meta_model, modules  # slow to import

    return modules.read_architecture(meta_model.build_on_meta(config))


def _quantization(path: Path, config: Config) -> Quantization | None:
    if stated := _stated(config, "quantization_config", "quantization"):
        return Quantization.read(stated)
    for name, method in _QUANTIZATION_FILES.items():
        if path.name == "config.json" and path.with_name(name).is_file():
            data = read_json(path.with_name(name))
            return Quantization.read(
                {"quant_method": method} | data if type(data) is dict else data
            )
    return None


def _stated(config: Config, *names: str) -> Any:
    """The first of these fields that the config, or its language model's, has."""
    inner = config.get("text_config")
    places = (config, inner) if isinstance(inner, dict) else (config,)
    return next((place[name] for place in places for name in names if place.get(name)), None)


def _add(found: Extraction, layer: Layer, rows: Size, dtype: str) -> None:
    sizes = {"m": rows, "n": layer.n, "k": layer.k}
    stored = {"layout": layer.layout, "dtype": dtype, "bias": layer.bias, "quant": layer.quant}
    try:
        found.counts[product_workload(sizes | stored)] += 1
    except InputError as error:
        found.skip(layer.leaf, str(error))
