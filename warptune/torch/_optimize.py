"""`optimize` and `explain`: from a model and an example to a faster model."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from textwrap import shorten
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch.utils._pytree import tree_leaves

from warptune.errors import InputError
from warptune.torch import _records, _timing
from warptune.torch._binding import drop, require_originals
from warptune.torch._choosing import Decision
from warptune.torch._layers import Unsupported
from warptune.torch._modules import evaluating
from warptune.torch._needs import Need, need_of, within_memory

_MODEL_ROUND_S = 0.05
_NOISE = 1.05  # the model is taken to be slower only beyond this


class _Forward:
    """Takes the place of a model's `forward`. Whatever the compiled one cannot do, that does."""

    def __init__(self, model: torch.nn.Module) -> None:
        from warptune.torch._backend import Backend  # it loads Inductor, which takes seconds

        functools.update_wrapper(self, model.forward, updated=())  # `generate` reads the signature
        self.model, self.backend = model, Backend()
        self.why_off: str | None = None
        self.times_us: list[float] = []  # of the example, before and after
        dynamic = True if hasattr(model, "generate") else None  # its sizes change with every step
        self._compiled = _compile(model, self.backend, dynamic)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles again, from the stored records."""
        return _Forward, (self.model,)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._needs_pytorch(arguments, keywords):
            try:
                return self._compiled(*arguments, **keywords)
            except torch._dynamo.exc.TorchDynamoException as error:
                result = self._eager(arguments, keywords)  # bad input raises its own error here
                self.turn_off(f"it could not be compiled: {shorten(str(error), 500)}")
                return result
        return self._eager(arguments, keywords)

    def turn_off(self, reason: str) -> None:
        self.why_off = reason
        warnings.warn(f"the model runs as it was, since {reason}", stacklevel=1)

    def _eager(self, arguments: Any, keywords: Any) -> Any:
        if self.backend.chooser.prefers_ours:
            require_originals(list(self.model.parameters()))
        return self.model.forward(*arguments, **keywords)

    def _needs_pytorch(self, arguments: Any, keywords: Any) -> bool:
        if self.why_off or self.model.training or torch.jit.is_tracing():
            return True
        if not torch.is_grad_enabled():
            return False
        tensors = (*self.model.parameters(), *_tensors_in((arguments, keywords)))
        return any(each.requires_grad for each in tensors)


def optimize(
    model: torch.nn.Module, example: Any, time_limit_s: float = 120, *, drop_originals: bool = False
) -> torch.nn.Module:
    """A faster model that shares this one's parameters. Call it with gradients off.

    `example` is a tuple of arguments, a dict of keyword arguments, or one tensor. Layers that have
    no record are tuned, within `time_limit_s` in all; 0 tunes nothing. `drop_originals` frees the
    weights that were packed, after which only tuned sizes run, and `model` itself does not.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError("model", f"must be a torch.nn.Module, not {type(model).__name__}")
    if (
        isinstance(time_limit_s, bool)
        or not isinstance(time_limit_s, int | float)
        or not time_limit_s >= 0
    ):
        raise InputError("time_limit_s", "must be a number of seconds, from 0 up")
    call, fast = _caller(example), _sharing_copy(model)
    with torch.no_grad(), evaluating(model):
        device = next((each.device for each in _tensors_in(call(model))), torch.device("cpu"))
        if time_limit_s:
            _tune_missing(model, call, _token_count(example), time_limit_s)
        print("compiling", file=sys.stderr)
        call(fast)
        forward = fast.forward
        calls = [functools.partial(call, each) for each in (model, fast)]
        before, after = forward.times_us = _timing.times_us(calls, device, _MODEL_ROUND_S)
    if drop_originals:
        _drop_packed(forward)
    elif after > _NOISE * before and not forward.why_off:
        forward.why_off = "it is faster so on the example"
    return fast


def explain(model: torch.nn.Module) -> str:
    """Every product and convolution of a model from `optimize`: whose kernel runs it, and why."""
    forward = vars(model).get("forward")
    if not isinstance(forward, _Forward):
        raise InputError("model", "must be one that warptune.torch.optimize returned")
    lines = []
    for number, decisions in enumerate(forward.backend.decisions, start=1):
        ours = sum(each.kernel is not None for each in decisions)
        lines.append(f"graph {number}: warptune runs {ours} of {len(decisions)} operations")
        lines += map(_line, decisions)
    packed, originals = forward.backend.weight_bytes()
    if packed:
        lines.append(
            f"packed weights: {packed / 1e6:.1f} MB ({packed / originals:.2f}x their parameters)"
        )
    if forward.why_off:
        lines.append(f"none of this is used: the model runs as it was, since {forward.why_off}")
    elif model.training:
        lines.append("none of this is used until the model is put in eval() mode")
    if forward.times_us:
        before, after = (each / 1000 for each in forward.times_us)
        lines.append(
            f"whole model: {before:.3f} ms before, {after:.3f} ms after ({before / after:.2f}x)"
        )
    return "\n".join(lines)


def _line(decision: Decision) -> str:
    times = {"warptune": decision.ours_us, "PyTorch": decision.pytorch_us}
    timed = ", ".join(f"{who} {us:.1f} us" for who, us in times.items() if us is not None)
    who = "warptune" if decision.kernel else "PyTorch "
    why = f"{decision.reason} ({timed or 'not timed'})"
    return f"  {who}  {decision.name}: {decision.operation}; {why}"


def _caller(example: Any) -> Callable[[Any], Any]:
    if isinstance(example, Mapping):
        return lambda model: model(**example)
    if isinstance(example, tuple | list):
        return lambda model: model(*example)
    return lambda model: model(example)


def _sharing_copy(model: torch.nn.Module) -> torch.nn.Module:
    """Of the same class, with the very same attributes, so `generate` and `train` work on both."""
    fast = copy.copy(model)
    vars(fast)["forward"] = _Forward(model)
    vars(fast)["train"] = functools.partial(_train_both, fast, model)
    return fast


def _train_both(
    fast: torch.nn.Module, model: torch.nn.Module, mode: bool = True
) -> torch.nn.Module:
    fast.training = model.train(mode).training
    return fast


def _compile(model: torch.nn.Module, backend: Any, dynamic: bool | None) -> Any:
    options = {"dynamic": dynamic}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options["isolate_recompiles"] = True  # or models of one class would share a limit
    return torch.compile(model.forward, backend=backend, **options)


def _tune_missing(
    model: torch.nn.Module, call: Callable[[Any], Any], tokens: int, limit_s: float
) -> None:
    print("tracing", file=sys.stderr)
    for target, counts in _survey(model, call, tokens).items():
        found = _records.look_up({each.enough for each in counts}, target)
        missing = Counter(each.tuned for each in counts.elements() if each.enough not in found)
        if missing:
            print(f"tuning {len(missing)} of {len(counts)} workloads", file=sys.stderr)
            _records.tune(missing, target, limit_s)


def _survey(
    model: torch.nn.Module, call: Callable[[Any], Any], tokens: int
) -> dict[str, Counter[Need]]:
    """How often each need occurs in the example, for each kind of device."""
    from warptune.torch._backend import layers_of, trace_to_aten

    counts: dict[str, Counter[Need]] = {}

    def note(module: torch.fx.GraphModule, inputs: Any) -> Any:
        for layer in layers_of(module)[0]:
            with suppress(Unsupported):
                need = need_of(layer, tokens)
                counts.setdefault(layer.input.device.type, Counter())[need] += 1
        return make_boxed_func(module.forward)

    with suppress(torch._dynamo.exc.TorchDynamoException):  # compiling it will say why
        call(_compile(model, functools.partial(trace_to_aten, then=note), dynamic=False))
    return {kind: within_memory(each, kind) for kind, each in counts.items()}


def _token_count(example: Any) -> int:
    """The elements of its first tensor of integers, or 0."""
    values = dict(example) if isinstance(example, Mapping) else example
    return next((each.numel() for each in _tensors_in(values) if not each.is_floating_point()), 0)


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _drop_packed(forward: _Forward) -> None:
    """Those that other operations read too, such as tied embeddings, stay."""
    graphs = forward.backend.graphs
    forward.backend.chooser.prefers_ours = True
    for parameter in forward.model.parameters():
        is_packed = any(parameter in each.packed_parameters for each in graphs)
        if is_packed and not any(parameter in each.read_parameters for each in graphs):
            drop(parameter)
