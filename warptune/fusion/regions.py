"""Regions are the modules of a model that are compiled, each as a whole. The rest runs in eager.

A model of many identical blocks has a region for each block, and these share their graphs.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator

import torch
from torch.nn import Module

_MANY_BLOCKS = 8  # with fewer, one graph of the whole model is worth its time to compile


def find_regions(model: Module, as_one_graph: bool) -> dict[Module, str]:
    """Each with its name. Identical blocks have one name, such as `layers.*`."""
    generates = hasattr(model, "generate")
    on_gpu = any(each.is_cuda for each in model.parameters())
    # `generate` needs several graphs of everything, so there even a few blocks are worth sharing.
    least = 1 if generates else _MANY_BLOCKS
    if not as_one_graph and (generates or not on_gpu) and _has_blocks(model, least):
        return dict(_regions_in(model, "", least))
    regions = {model: type(model).__name__}
    if generates and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        regions[model.get_encoder()] = "the encoder"  # `generate` calls it apart from `forward`
    return regions


def kind_of(module: Module) -> Hashable:
    """Equal for modules that may be able to share a graph."""
    return type(module), *((name, each.shape) for name, each in module.named_parameters())


def _regions_in(parent: Module, prefix: str, least: int) -> Iterator[tuple[Module, str]]:
    for name, child in parent.named_children():
        path = prefix + (re.sub(r"^\d+$", "*", name) if _is_stack(parent, least) else name)
        is_container = isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
        if is_container or (not _is_stack(parent, least) and _has_blocks(child, least)):
            yield from _regions_in(child, f"{path}.", least)
        elif _may_multiply(child):
            yield child, path


def _has_blocks(model: Module, least: int) -> bool:
    return any(_is_stack(each, least) for each in model.modules())


def _is_stack(module: Module, least: int) -> bool:
    """Whether it is a list with at least so many identical blocks."""
    if not isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        return False
    blocks = (each for each in module if each._modules and _may_multiply(each))
    return max(Counter(map(kind_of, blocks)).values(), default=0) >= least


def _may_multiply(module: Module) -> bool:
    holders = (each for each in module.modules() if not isinstance(each, torch.nn.Embedding))
    return any(each.ndim > 1 for holder in holders for each in holder.parameters(recurse=False))
