"""Finds a PyTorch module's Linear and Conv2d layers, and the workloads for each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch

from warptune.errors import InputError
from warptune.operators.product import product_workload
from warptune.torch._tf32 import allows_tf32
from warptune.workloads import Workload, parse_workload

Shape = tuple[int, ...]

_BYPASSED = "its TransformerEncoderLayer reads its weights, and does not call it"


@dataclass(frozen=True)
class Layer:
    name: str
    module: Any
    wanted: Sequence[Workload]  # the preferred one first
    why_not: str = ""


@contextmanager
def evaluating(root: Any) -> Iterator[None]:
    """In eval mode, or an example would move BatchNorm's statistics. Each module's is put back."""
    with ExitStack() as undo:
        for each in root.modules():
            undo.callback(setattr, each, "training", each.training)
            each.training = False
        yield


def survey(root: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Layer]:
    if not arguments and not keywords:
        raise InputError("example_inputs", "are needed, to learn the size of each layer's input")
    layers = {
        each: name
        for name, each in root.named_modules()
        if isinstance(each, torch.nn.Linear | torch.nn.Conv2d)
    }
    seen: dict[Any, set[Shape]] = defaultdict(set)

    def note(module: Any, given: Any, named: Any) -> None:
        x = [*given, *named.values()][0]
        if not x.is_nested:
            seen[module].add(tuple(x.shape))

    with evaluating(root), ExitStack() as undo, torch.no_grad():
        for each in layers:
            undo.enter_context(each.register_forward_pre_hook(note, with_kwargs=True))
        root(*arguments, **keywords)
    bypassed = _in_fused_encoders(root)
    return [
        Layer(name, module, (), _BYPASSED)
        if module in bypassed
        else _layer(name, module, seen[module])
        for module, name in layers.items()
    ]


def other_products(root: Any) -> dict[str, str]:
    """Modules that multiply and are neither Linear nor Conv2d, such as GPT-2's Conv1D."""
    return {
        name: f"it is a {type(each).__name__}; warptune.torch.optimize works on any module"
        for name, each in root.named_modules()
        if "Conv" in type(each).__name__
        and not isinstance(each, torch.nn.Conv2d)
        and isinstance(getattr(each, "weight", None), torch.Tensor)
    }


def _in_fused_encoders(root: Any) -> set[Any]:
    encoders = (
        each for each in root.modules() if isinstance(each, torch.nn.TransformerEncoderLayer)
    )
    return {layer for each in encoders if each.self_attn.batch_first for layer in each.modules()}


def _layer(name: str, module: Any, shapes: set[Shape]) -> Layer:
    if why := _why_not(name, module, shapes):
        return Layer(name, module, (), why)
    common = {
        "dtype": str(module.weight.dtype),
        "bias": module.bias is not None,
        "allow_tf32": allows_tf32(module.weight.device, isinstance(module, torch.nn.Conv2d)),
    }
    workloads_of = _linear if isinstance(module, torch.nn.Linear) else _convolution
    try:
        preferred = workloads_of(module, shapes, common)
    except InputError as error:
        return Layer(name, module, (), str(error))
    others = [other for each in preferred for other in _with_other_constants(each)]
    return Layer(name, module, list(dict.fromkeys([*preferred, *others])))


def _with_other_constants(workload: Workload) -> Iterator[Workload]:
    """A layer binds all of its parameters, so a kernel that was tuned with fewer bound will do."""
    parameters = [spec.name for spec in workload.inputs[1:]]
    for count in range(len(parameters), -1, -1):
        for constants in combinations(parameters, count):
            yield parse_workload({**workload.to_json(), "constants": constants})


def _why_not(name: str, module: Any, shapes: set[Shape]) -> str | None:
    problems = {
        "it is the module itself; put it in a Sequential": not name,
        "the example does not call it": not shapes,
        "it is a subclass, which may compute something else": type(module)
        not in (torch.nn.Linear, torch.nn.Conv2d),
        "its forward is wrapped, and the wrapper would be lost": "forward" in vars(module),
        "it has hooks, which would be lost": module._forward_hooks or module._forward_pre_hooks,
    }
    if isinstance(module, torch.nn.Conv2d):
        uneven = module.padding == "same" and any(reach % 2 for reach in _reaches(module))
        problems |= {
            "it is grouped": module.groups != 1,
            "its padding is not zeros on both sides alike": module.padding_mode != "zeros"
            or uneven,
            "its input has no batch axis": any(len(shape) != 4 for shape in shapes),
            "it is called on images of several sizes": len({shape[1:] for shape in shapes}) > 1,
        }
    return next(filter(problems.get, problems), None)


def _linear(module: Any, shapes: set[Shape], common: dict[str, Any]) -> list[Workload]:
    rows = [math.prod(shape[:-1]) for shape in shapes]
    sizes = {
        "m": {"min": min(rows), "max": max(rows)},
        "n": module.out_features,
        "k": module.in_features,
    }
    return [product_workload(common | sizes)]


def _convolution(module: Any, shapes: set[Shape], common: dict[str, Any]) -> list[Workload]:
    batches, (_, channels, height, width) = [shape[0] for shape in shapes], next(iter(shapes))
    named = {"valid": 0, "same": [reach // 2 for reach in _reaches(module)]}
    fields = {
        "op": "conv2d",
        "batch": {"min": min(batches), "max": max(batches)},
        "height": height,
        "width": width,
        "in_channels": channels,
        "out_channels": module.out_channels,
        "kernel": module.kernel_size,
        "stride": module.stride,
        "dilation": module.dilation,
        "padding": named.get(module.padding, module.padding),
    }
    return [parse_workload({**common, **fields, "layout": layout}) for layout in ("nhwc", "nchw")]


def _reaches(module: Any) -> list[int]:
    return [
        step * (taps - 1) for step, taps in zip(module.dilation, module.kernel_size, strict=True)
    ]
