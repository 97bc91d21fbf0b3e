"""From a checkpoint's config to the workloads of its linear layers and its attention."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

from warptune.errors import InputError
from warptune.fusion.graph import Unsupported
from warptune.operators.fields import ends
from warptune.operators.product import product_workload
from warptune.quantization.quantizing import quantized_workload
from warptune.workloads import Range, Workload
from warptune_service.importers.extraction import Extraction
from warptune_service.importers.huggingface import llama_family, serving
from warptune_service.importers.huggingface.attention import attention_workload
from warptune_service.importers.huggingface.layers import Architecture, Config, Layer, stated
from warptune_service.importers.huggingface.quantization import find_quantization
from warptune_service.importers.options import ModelOptions, Size, checked_dtype

_USUAL_ROWS = Range(min=1, max=16)


def extract_checkpoint(path: Path, config: Config, options: ModelOptions) -> Extraction:
    dtype = options.dtype or checked_dtype(stated(config, "dtype", "torch_dtype") or "float16")
    quantization = find_quantization(path, config)
    model = _architecture(config, trace=options.epilogues)
    layers = model.layers
    if quantization:
        layers = [quantization.apply(each, may_round=bool(options.quantize)) for each in layers]
    found, rows = Extraction(), options.batch or _USUAL_ROWS
    for layer in _as_run(layers, model, options):
        found.multiply_adds += ends(rows)[1] * layer.n * layer.k
        try:
            found.counts[_workload(layer, rows, dtype, options)] += 1
        except (Unsupported, InputError) as error:
            found.skip(layer.leaf, str(error))
    unread = list(model.unread)
    for fields in model.attentions:
        try:
            workload = attention_workload(fields, rows, dtype, options)
        except (Unsupported, InputError) as error:
            unread.insert(0, ("attention", str(error)))
        else:
            found.counts[workload] += 1
            found.multiply_adds += workload.flops // 2
    for name, why in unread:
        found.skip(name, why)
        found.uncounted.add(name)
    return found


def _architecture(config: Config, trace: bool) -> Architecture:
    if not isinstance(config.get("model_type"), str):
        raise InputError("model_type", "is required, since it says which layers the model has")
    if not (find_spec("transformers") and find_spec("torch")):
        if trace:
            raise InputError("epilogues", llama_family.NEEDS_TRANSFORMERS)
        return llama_family.read_architecture(config)
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or building some models would download code
    from warptune_service.importers.huggingface import meta_model, modules  # slow to import

    return modules.read_architecture(meta_model.build_on_meta(config), trace)


def _as_run(layers: list[Layer], model: Architecture, options: ModelOptions) -> list[Layer]:
    """The layers, once they have been sharded, joined or fused as the options say."""
    if (shards := options.tensor_parallel or 1) > 1:
        if options.epilogues:
            cause = "cannot go with --tensor-parallel: a shard's sum is not yet the layer's result"
            raise InputError("epilogues", cause)
        serving.check_shards(model, shards)
        layers = [serving.shard(each, model, shards) for each in layers]
    if options.epilogues:
        return serving.apply_fusions(layers, model.fusions)
    return serving.join(layers) if options.fuse else layers


def _workload(layer: Layer, rows: Size, dtype: str, options: ModelOptions) -> Workload:
    if layer.why_not:
        raise Unsupported(layer.why_not)
    n = layer.n // 2 if layer.epilogue.get("gated") else layer.n
    sizes = {"m": rows, "n": n, "k": layer.k}
    stored = {"dtype": dtype, "layout": layer.layout, "bias": layer.bias, "quant": layer.quant}
    fields = {**sizes, **stored, **layer.epilogue}
    if options.epilogues and not layer.quant:  # as `optimize` stores weights, and tunes a range
        fields |= {"layout": "nt", "pack_once": isinstance(rows, Range)}
    workload = product_workload(fields)
    return quantized_workload(workload, options.quantize) if options.quantize else workload
