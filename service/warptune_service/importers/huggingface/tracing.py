"""Traces a transformers model without its weights, and lets the fuser say what its layers are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from warptune.errors import InputError
from warptune.fusion import layers as fused
from warptune.fusion.aten import fuse_graph
from warptune.fusion.graph import Node
from warptune.fusion.regions import find_regions
from warptune_service.importers.huggingface.layers import Fusion

_TRANSPOSES = (
    torch.ops.aten.t.default,
    torch.ops.aten.permute.default,
    torch.ops.aten.transpose.int,
)


def find_fusions(model: Any, modules: Mapping[str, Any]) -> list[Fusion]:
    """What `optimize` would make of these of the model's modules, which are given by name."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    _separate_regions(model)
    graph = _trace(model.eval(), tensors)
    owners = defaultdict(list)  # a tied weight has several
    for name, module in modules.items():
        if not isinstance(module, torch.nn.Embedding):
            owners[id(getattr(module, "weight", None))].append(name)
    inputs = zip(graph.find_nodes(op="placeholder"), tensors.values(), strict=False)
    names = {node: owners[id(tensor)] for node, tensor in inputs}
    layers, _ = fuse_graph(graph, range(len(tensors)))
    return [each for layer in layers if (each := _fusion(layer, names))]


def _separate_regions(model: Any) -> None:
    """`optimize` compiles each region apart, so nothing may be fused across a region's edge."""

    def opaque(values: Any) -> Any:
        """Any operation will do that the fuser does not know, since the trace has no values."""
        return tree_map_only(
            torch.Tensor, lambda x: x.sin() if x.is_floating_point() else x, values
        )

    for region in find_regions(model, as_one_graph=False):
        region.register_forward_pre_hook(lambda _, *inputs: opaque(inputs), with_kwargs=True)
        region.register_forward_hook(lambda _, inputs, result: opaque(result))


def _trace(model: Any, tensors: dict[str, torch.Tensor]) -> torch.fx.Graph:
    def run(values: list[torch.Tensor], example: dict[str, torch.Tensor]) -> Any:
        state = dict(zip(tensors, values, strict=True))
        return torch.func.functional_call(model, state, (), example | {"use_cache": False})[0]

    try:
        model.set_experts_implementation("batched_mm")  # whose shapes do not depend on the routing
        example = {name: each.to("meta") for name, each in model.dummy_inputs.items()}
        inputs = list(tensors.values()), example
        with torch.no_grad():
            # In one step, transformers would not see that it is traced, and would read values.
            traced = make_fx(run, tracing_mode="fake")(*inputs)
            graph = make_fx(torch.func.functionalize(traced), tracing_mode="fake")(*inputs).graph
    except Exception as error:  # the model's code may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            "epilogues", f"this model cannot be traced without its weights: {cause}"
        ) from error
    graph.eliminate_dead_code()
    return graph


def _fusion(layer: fused.Layer, names: Mapping[torch.fx.Node, list[str]]) -> Fusion | None:
    """None if a branch's weights are not simply those of one module."""
    found = []
    for branch in layer.branches:
        weights = branch.product.inputs[1]
        assert isinstance(weights, Node)
        node = weights.source
        owners = names.get(node.args[0] if node.target in _TRANSPOSES else node)
        if not owners:
            return None
        found.append(owners[0])
    return Fusion(tuple(found), layer.epilogue | {"bias": layer.has_bias})
