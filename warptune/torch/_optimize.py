"""`optimize`, `prepare` and `explain`: from a model and examples to a faster model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from warptune.errors import InputError
from warptune.fusion.regions import find_regions
from warptune.quantization.quantizing import Precision, checked_precision
from warptune.torch._examples import as_function
from warptune.torch._modules import evaluating
from warptune.torch._proxy import make_proxy, original_of, owner_of
from warptune.torch._settings import Settings

# The functions import the rest when they are called, since loading Inductor takes seconds.
if TYPE_CHECKING:
    from warptune.torch._running import Runner


def optimize(
    model: torch.nn.Module,
    example: Any,
    time_limit_s: float = 120,
    *,
    more_examples: Sequence[Any] = (),
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    one_graph: bool = False,
    drop_originals: bool = False,
    quantize: Precision | None = None,
) -> torch.nn.Module:
    """A faster model that shares this one's parameters. Call it with gradients off.

    An example is a tuple of arguments, a dict of keyword arguments, one tensor, or a function that
    takes the model and uses it. Layers that have no record are tuned, within `time_limit_s` in all;
    0 tunes nothing. `mode` and `options` are those of `torch.compile`. `drop_originals` frees the
    weights that were packed, after which only prepared calls run, and `model` itself does not.
    `one_graph` leaves no Python between a model's blocks, but may take minutes to compile.
    `quantize`, int8 or int4, rounds the products' weights and inputs; `explain` gives the effect.
    """
    from warptune.torch._backend import Backend
    from warptune.torch._preparing import Preparation
    from warptune.torch._running import Runner

    if not isinstance(model, torch.nn.Module):
        raise InputError("model", f"must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(more_examples, list | tuple):
        raise InputError("more_examples", "must be a list of examples")
    _check_time_limit(time_limit_s)
    precision = checked_precision(quantize)
    model, settings = original_of(model), Settings.of(mode, options)
    if drop_originals:
        settings = replace(settings, prefers_ours=True)
    on_gpu = any(each.is_cuda for each in model.parameters())
    runner = Runner(
        model, find_regions(model, one_graph or (settings.replays and on_gpu)), Backend(settings)
    )
    fast = make_proxy(model, {each: runner.forward_of(each) for each in runner.regions}, runner)
    with torch.no_grad(), evaluating(model):
        preparation = Preparation(fast, runner, list(map(as_function, (example, *more_examples))))
        preparation.compile(time_limit_s, precision)
        preparation.time()
        if drop_originals and not runner.why_off:
            preparation.drop_originals()
        preparation.start_counting()
    return fast


def prepare(model: torch.nn.Module, example: Any, time_limit_s: float = 120) -> None:
    """Makes a model from `optimize` ready for one more example, as the model now is."""
    from warptune.torch._preparing import Preparation

    runner = _runner_of(model)
    _check_time_limit(time_limit_s)
    if runner.has_dropped:
        raise InputError("model", "has dropped its original weights: use more_examples instead")
    runner.why_off = None
    with torch.no_grad(), evaluating(model):
        preparation = Preparation(model, runner, [as_function(example)])
        preparation.compile(time_limit_s)
        preparation.start_counting()


def explain(model: torch.nn.Module) -> str:
    """The products and convolutions of a model from `optimize`: whose kernel runs each, and why."""
    from warptune.torch._explaining import explanation

    return explanation(_runner_of(model))


def _runner_of(model: torch.nn.Module) -> Runner:
    if (runner := owner_of(model)) is None:
        raise InputError("model", "must be one that warptune.torch.optimize returned")
    return runner  # type: ignore[return-value]


def _check_time_limit(seconds: Any) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise InputError("time_limit_s", "must be a number of seconds, from 0 up")
