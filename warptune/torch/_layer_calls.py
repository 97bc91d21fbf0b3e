"""A layer's kernel and PyTorch's, as calls on made-up tensors, so that the two can be timed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.nn.functional import scaled_dot_product_attention

from warptune._kernel import Kernel
from warptune.internal.integers import round_up
from warptune.operators.attention import ordered
from warptune.operators.signature import TensorSpec
from warptune.torch import _lowering
from warptune.torch._attention import AttentionLayer
from warptune.torch._binding import AttentionKernel, BoundLayer
from warptune.torch._layers import Layer, hint
from warptune.torch._patches import PatchLayer, patches
from warptune.torch._timing import Call
from warptune.workloads import Workload


def layer_calls(layer: Layer, kernel: Kernel | None, workload: Workload) -> list[Call]:
    """PyTorch's, and ours if there is one."""
    theirs = _pytorch_call(layer)
    return [theirs, _our_call(layer, kernel, workload)] if kernel else [theirs]


def _our_call(layer: Layer, kernel: Kernel, workload: Workload) -> Call:
    """At the sizes of `workload`, which is fixed."""
    specs = (*workload.inputs, workload.output)
    tensors = {spec.name: _made_up(spec, layer.input.device) for spec in specs}
    bound = BoundLayer(kernel, [tensors.pop(name) for name in workload.constants])
    multiply = _bound_call(bound, kernel, workload, tensors)
    if not isinstance(layer, PatchLayer):
        return multiply
    images, channels, *sides = map(hint, layer.input.shape)
    image = _filled([images, *sides, channels], layer.input).movedim(-1, 1)
    gather = partial(patches, image, layer.windows)
    return lambda: (gather(), multiply())


def _bound_call(
    bound: BoundLayer, kernel: Kernel, workload: Workload, tensors: Mapping[str, torch.Tensor]
) -> Call:
    table, passed = _lowering.address_table([bound]), list(tensors.values())
    sizes = [getattr(workload, name) for name in kernel.signature.dynamic]

    def call() -> BoundLayer:
        _lowering.run_layer(table, 0, passed, sizes)
        return bound  # the table has only its address

    return call


def _pytorch_call(layer: Layer) -> Call:
    """Its products, and the one pass over the result that Inductor would make of the rest."""
    products = [node_call(each.product) for each in layer.branches]

    def call() -> None:
        results: list[Any] = [each() for each in products]
        if layer.fields:
            results[0].relu_()

    return call


def attention_calls(layer: AttentionLayer, kernel: Kernel | None) -> list[Call]:
    """PyTorch's, with the copies that the graph makes of shared keys, and ours if there is one."""
    workload, device = layer.timed, layer.input.device
    tensors = {
        spec.name: torch.ones(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
        for spec in (*workload.inputs, workload.output)
    }
    _, queries, keys = workload.sizes
    length, mask = queries if workload.causal else keys, tensors.get("mask")
    if workload.lengths:
        tensors["lengths"].fill_(length)
    if workload.layout == "packed":
        heads = workload.heads, workload.key_heads, workload.key_heads
        q, k, v = tensors["qkv"].transpose(1, 2).split(heads, dim=1)
    else:
        layouts = workload.layout, workload.key_layout, workload.key_layout
        pairs = zip("qkv", layouts, strict=True)
        q, k, v = (tensors[name].permute(ordered(range(4), layout)) for name, layout in pairs)

    def theirs() -> None:
        keys, values = k[:, :, :length], v[:, :, :length]
        if layer.repeats_keys:
            keys, values = (x.repeat_interleave(workload.group, dim=1) for x in (keys, values))
        seen = None if mask is None else mask[..., :length]
        is_causal = workload.causal and mask is None
        scaled_dot_product_attention(q, keys, values, seen, is_causal=is_causal, enable_gqa=True)

    if kernel is None:
        return [theirs]
    bound = AttentionKernel(kernel, [], device=device).bind([], {})
    return [theirs, _bound_call(bound, kernel, workload, tensors)]


def node_call(node: Node) -> Call:
    """One operator on tensors like its own. Images get the layout that Inductor gives them."""

    def like(argument: Node) -> Any:
        value = argument.meta["val"]
        if not isinstance(value, torch.Tensor):
            return hint(value)
        shape = list(map(hint, value.shape))
        if node.target == torch.ops.aten.convolution.default and value.ndim == 4:
            return _filled(shape, value).contiguous(memory_format=torch.channels_last)
        is_transposed = value.ndim == 2 and hint(value.stride(1)) > 1
        return _filled(shape[::-1], value).t() if is_transposed else _padded(shape, value)

    arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), like)
    return partial(node.target, *arguments, **keywords)


def _padded(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Rows of four-dimensional tensors are aligned, as attention on a GPU requires."""
    if len(shape) < 4 or hint(like.stride(-1)) != 1:
        return _filled(shape, like)
    return _filled([*shape[:-1], round_up(shape[-1], 8)], like)[..., : shape[-1]]


def _made_up(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    """A product's rows are normally distributed, since an int8 kernel's time depends on them."""
    shape, dtype = spec.shape_at({}), getattr(torch, spec.dtype)
    if spec.name == "a":
        return torch.randn(shape, generator=torch.Generator(), device="cpu").to(device, dtype)
    return torch.full(shape, 0.01, dtype=dtype, device=device)


def _filled(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Not random, which would move the caller's generator."""
    return torch.full(tuple(shape), 0.01, dtype=like.dtype, device=like.device)
