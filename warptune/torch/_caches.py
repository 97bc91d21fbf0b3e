"""Lets the blocks of a Hugging Face model share one graph, though each has its own keys and values.

A block reads `cache.layers[self.layer_idx]`, which would tie its graph to that number. So while it
runs, its own entry is held apart from the rest, and its graph only checks that two numbers agree.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

SYMBOLIC_SOURCES = r".*\.layer_idx$"
"""The integers that Dynamo must trace as symbols."""


class Focused:
    """A list or dict by layer, with one layer's entry held apart."""

    def __init__(self, holder: object, name: str, layer_idx: int) -> None:
        self._holder, self._name, self._all = holder, name, getattr(holder, name)
        self.layer_idx = layer_idx
        is_dict = isinstance(self._all, dict)
        self.own = self._all.get(layer_idx) if is_dict else self._all[layer_idx]
        setattr(holder, name, self)

    def restore(self) -> None:
        if self.own is not None:
            self._all[self.layer_idx] = self.own
        setattr(self._holder, self._name, self._all)

    def __getitem__(self, index: Any) -> Any:
        return self.own if index == self.layer_idx else self._all[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if index == self.layer_idx:
            self.own = value
        else:
            self._all[index] = value

    def get(self, index: Any, default: Any = None) -> Any:
        if index != self.layer_idx:
            return self._all.get(index, default)
        return default if self.own is None else self.own

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Any]:
        yield from self._all


def layer_index(block: torch.nn.Module) -> int | None:
    """The number by which all of a block finds its entries, if there is one."""
    numbers = {vars(each).get("layer_idx") for each in block.modules()} - {None}
    return numbers.pop() if len(numbers) == 1 and type(min(numbers)) is int else None


def focus(arguments: Iterable[Any], index: int) -> list[Focused]:
    """Holds this layer's entries apart, in the caches among a call's arguments."""
    caches = sys.modules.get("transformers.cache_utils")
    focused = []
    for each in arguments if caches else ():
        kind = type(each)
        if kind is caches.EncoderDecoderCache:  # type: ignore[union-attr]
            focused += focus((each.self_attention_cache, each.cross_attention_cache), index)
            focused.append(Focused(each, "is_updated", index))
        elif kind is caches.DynamicCache and _has_entry(each, index):  # type: ignore[union-attr]
            focused.append(Focused(each, "layers", index))
    return focused


def _has_entry(cache: Any, index: int) -> bool:
    """A cache that grows as it is used gets the entry now, as it would in this block."""
    layers = vars(cache).get("layers")
    if type(layers) is not list or cache.offloading:
        return False
    if cache.layer_class_to_replicate is not None and len(layers) == index:
        layers.append(cache.layer_class_to_replicate())
    return 0 <= index < len(layers)
