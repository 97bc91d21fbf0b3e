"""Examples as functions of a model, and the further calls that a model can be expected to get."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves, tree_map_with_path

Example = Callable[[Any], Any]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's arguments and keywords."""

_PROMPT_TOKENS = 32
_NEW_TOKENS = 3  # the first comes from the prompt, and the second may find the cache laid out apart
_BATCHES = (1, 2)  # Dynamo tells a size of 1 from all others


def as_function(example: Any) -> Example:
    if isinstance(example, Mapping):
        return lambda model: model(**example)
    if isinstance(example, tuple | list):
        return lambda model: model(*example)
    return example if callable(example) else lambda model: model(example)


def copied(values: Any, change: Callable[[str, Any], Any] = lambda path, leaf: leaf) -> Any:
    """With new containers, since a model may add to those that it is given."""

    def one(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, UserDict):  # such as a tokenizer's output
            return change(keystr(path), leaf)
        mapping = copy.copy(leaf)
        mapping.data = copied(leaf.data, change)
        return mapping

    return tree_map_with_path(one, values)


def tensors_in(values: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for leaf in tree_leaves(values):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += tensors_in(dict(leaf))
    return found


def has_tokens(inputs: Inputs) -> bool:
    tensors = tensors_in(inputs)
    return any(each.ndim > 1 and each.dtype in (torch.int32, torch.int64) for each in tensors)


def image_sizes(inputs: Inputs) -> tuple[torch.Size, ...]:
    return tuple(each.shape[2:] for each in tensors_in(inputs) if each.ndim == 4)


def expected_calls(model: torch.nn.Module, inputs: Inputs | None) -> Iterator[Example]:
    """Other batches of text, padded and not. Some may be calls that the model refuses."""
    if hasattr(model, "generate") and hasattr(model, "main_input_name"):
        yield from _generations(model, inputs)
    elif inputs and has_tokens(inputs):
        for batch, is_padded in product(_BATCHES, (False, True)):
            yield partial(_call_with, _rebatched(inputs, batch, is_padded))


def _generations(model: Any, inputs: Inputs | None) -> Iterator[Example]:
    name, cases = model.main_input_name, [(1, False), (2, True), (2, False)]
    if name == "input_ids":
        tokens = torch.ones(1, _PROMPT_TOKENS, dtype=torch.int64, device=model.device)
        prompt = {name: tokens, "attention_mask": tokens}
    elif inputs and isinstance(inputs[1].get(name), torch.Tensor):
        prompt, cases = {name: inputs[1][name]}, [(batch, False) for batch in _BATCHES]
    else:
        return
    for batch, is_padded in cases:
        yield partial(_generate, _rebatched(prompt, batch, is_padded))


def _generate(prompt: Mapping[str, Any], model: Any) -> Any:
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    return model.generate(**prompt, **lengths, do_sample=False)


def _call_with(inputs: Inputs, model: Any) -> Any:
    arguments, keywords = copied(inputs)
    return model(*arguments, **keywords)


def _rebatched(inputs: Any, batch: int, is_padded: bool) -> Any:
    """The first sequence, so many times. If `is_padded`, the last copy lacks its first token."""

    def one(path: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.ndim < 2:
            return value
        repeated = torch.cat([value[:1]] * batch)
        if "attention_mask" in path and value.ndim == 2:
            repeated.fill_(1)
            repeated[-1, 0] = not is_padded
        return repeated

    return copied(inputs, one)
