"""Compares what two models give on an example. It is a net under the rewrites, not their proof."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from warptune.torch._examples import Example, Inputs, copied, tensors_in

_MOST_CALLS = 4  # of one example, such as the steps of `generate`
_MOST_CHANGED = 0.1  # of integer results, such as an argmax, which rounding may tip


@dataclass
class Outcome:
    """Of an example: its first calls of the model; or its result, if it made no plain call."""

    inputs: list[Inputs] = field(default_factory=list)
    results: list[list[torch.Tensor]] = field(default_factory=list)


def run_example(example: Example, model: torch.nn.Module) -> Outcome:
    outcome = Outcome()

    def before(_: Any, *inputs: Any) -> None:
        if len(outcome.inputs) < _MOST_CALLS:
            outcome.inputs.append(copied(inputs))

    def after(_: Any, __: Any, result: Any) -> None:
        if len(outcome.results) < _MOST_CALLS:
            outcome.results.append([each.clone() for each in tensors_in(result)])

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
        hooks.enter_context(model.register_forward_hook(after))
        result = example(model)
    if not outcome.results:
        outcome.results.append(tensors_in(tree_map_only(np.ndarray, _from_numpy, result)))
    return outcome


def difference(got: Outcome, expected: Outcome, tolerance: float) -> str | None:
    """How they differ, or None."""
    for results in paired_results(got, expected):
        if list(map(_described, results[0])) != list(map(_described, results[1])):
            return "its results had other shapes or types"
        for ours, theirs in zip(*results, strict=True):
            if wrong := _count_wrong(ours, theirs, tolerance):
                return f"{wrong} of a result's {theirs.numel()} elements differed"
    return None


def paired_results(got: Outcome, expected: Outcome) -> Iterator[tuple[list[torch.Tensor], ...]]:
    """Of each call. Once a loop has chosen other tokens, nothing more can be compared."""
    for call, results in enumerate(zip(got.results, expected.results, strict=False)):
        if call and not _have_equal_integers(got.inputs[call], expected.inputs[call]):
            break
        yield results


def tolerance_for(parameters: Sequence[torch.Tensor]) -> float:
    """What rounding can add up to over a deep model, in the least precise type that it may use."""
    types = {each.dtype for each in parameters if each.is_floating_point()}
    devices = {each.device.type for each in parameters} & {"cpu", "cuda"}
    types |= {torch.get_autocast_dtype(x) for x in devices if torch.is_autocast_enabled(x)}
    if torch.bfloat16 in types:
        return 0.5
    return 0.1 if torch.float16 in types or "cuda" in devices else 2e-3  # TF32 is like float16


def _count_wrong(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> int:
    if not theirs.is_floating_point():
        changed = int((ours != theirs).sum())
        return changed if changed > 1 + _MOST_CHANGED * theirs.numel() else 0
    ours, theirs = ours.double(), theirs.double()
    sizes = theirs.abs()[theirs.abs() < torch.finfo(torch.float16).max]  # masks are not typical
    typical = float(sizes.square().mean().sqrt()) if len(sizes) else 0.0
    is_close = torch.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True)
    return int((~is_close).sum())


def _have_equal_integers(first: Inputs, second: Inputs) -> bool:
    ours, theirs = (
        [x for x in tensors_in(y) if not x.is_floating_point()] for y in (first, second)
    )
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _described(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _from_numpy(array: Any) -> Any:
    return torch.tensor(array.copy()) if array.dtype.kind in "fib" else None
