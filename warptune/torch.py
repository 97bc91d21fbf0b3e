"""Bundles as PyTorch operators, and as a model's Linear and Conv2d layers. For inference only."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warptune._client import Client
from warptune._kernel import Kernel
from warptune._torch_layers import Layer, survey
from warptune.errors import WarptuneError
from warptune.internal.sources import Source, open_source
from warptune.workloads import Conv2d, Workload

__all__ = ["MissingKernelError", "SwapReport", "as_op", "layer_workloads", "swap_layers"]

_kernels: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@torch.library.custom_op("warptune::call", mutates_args=())  # type: ignore[untyped-decorator]
def _call(inputs: list[torch.Tensor], kernel: str) -> torch.Tensor:
    found = _kernels[kernel]
    return found(
        **{name: each.contiguous() for name, each in zip(found.inputs, inputs, strict=True)}
    )


@_call.register_fake  # type: ignore[untyped-decorator]
def _(inputs: list[torch.Tensor], kernel: str) -> torch.Tensor:
    found = _kernels[kernel]
    shapes = {name: each.shape for name, each in zip(found.inputs, inputs, strict=True)}
    return inputs[0].new_empty(
        found._result_shape(shapes), dtype=getattr(torch, found.workload.output.dtype)
    )


def as_op(kernel: Kernel) -> Callable[..., torch.Tensor]:
    """A function of the kernel's inputs, in order or by name, that `torch.compile` can trace."""
    # The workload is part of the name, since compiled graphs are cached between processes.
    handle, names = f"{kernel.workload.key}/{next(_numbers)}", kernel.inputs
    _kernels[handle] = kernel

    def op(*tensors: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        given = dict(zip(names, tensors, strict=False), **named)
        if len(tensors) + len(named) != len(names) or any(name not in given for name in names):
            raise TypeError(f"this kernel takes {', '.join(names)}")
        inputs = [given[name] for name in names]
        tracked = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        if torch.compiler.is_compiling() or tracked:
            return _call(inputs, handle)
        return kernel(
            **{name: given[name].contiguous() for name in names}
        )  # the dispatcher costs 20 us

    return op


class MissingKernelError(WarptuneError):
    """With `strict`, a layer has no kernel. Nothing has been swapped."""


@dataclass(frozen=True)
class SwapReport:
    swapped: dict[str, Workload]
    """By the layer's name."""
    left: dict[str, str]
    """Why each other Linear or Conv2d was left as it is."""

    def __str__(self) -> str:
        lines = [f"swapped {name}: {each.describe()}" for name, each in self.swapped.items()]
        return "\n".join([*lines, *(f"left {name}: {why}" for name, why in self.left.items())])


def layer_workloads(module: torch.nn.Module, *example_inputs: Any) -> list[Workload]:
    """What to tune for `swap_layers`: a workload for each layer that can have one."""
    return [each.wanted[0] for each in survey(module, example_inputs) if each.wanted]


def swap_layers(
    module: torch.nn.Module,
    source: Client | str | os.PathLike[str],
    *example_inputs: Any,
    target: str | None = None,
    strict: bool = False,
) -> SwapReport:
    """Replace layers, in place, by tuned kernels from a folder of bundles or from a service.

    The example is run once, to learn each layer's input. A swapped layer raises on any other size
    that its kernel does not cover. Move the module to its device and dtype first.
    """
    with open_source(source, target) as kernels:
        found = [(layer, _kernel_for(layer, kernels)) for layer in survey(module, example_inputs)]
    left = {layer.name: why for layer, why in found if isinstance(why, str)}
    if strict and left:
        raise MissingKernelError("; ".join(f"{name}: {why}" for name, why in left.items()))
    tuned = {
        layer.module: _Tuned(layer.module, kernel)
        for layer, kernel in found
        if isinstance(kernel, Kernel)
    }
    for parent in list(module.modules()):
        for name, child in list(parent._modules.items()):
            if child in tuned:
                setattr(parent, name, tuned[child])
    return SwapReport({layer.name: k.workload for layer, k in found if isinstance(k, Kernel)}, left)


def _kernel_for(layer: Layer, kernels: Source) -> Kernel | str:
    if not layer.wanted:
        return layer.why_not
    found = (kernels(each, layer.module.weight.device.type) for each in layer.wanted)
    return next(filter(None, found), None) or f"nothing is tuned for {layer.wanted[0].describe()}"


class _Tuned(torch.nn.Module):  # type: ignore[misc]
    """Keeps the layer's parameters under their names, so that state dicts still load."""

    def __init__(self, layer: torch.nn.Module, kernel: Kernel) -> None:
        super().__init__()
        self.weight, self.bias, self._kernel = layer.weight, layer.bias, kernel
        workload = kernel.workload
        self._convolves = isinstance(workload, Conv2d)
        self._channels_last = isinstance(workload, Conv2d) and workload.layout == "nhwc"
        self._bind()
        self.register_load_state_dict_post_hook(lambda module, _: module._bind())

    def extra_repr(self) -> str:
        return self._kernel.workload.describe()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self._convolves:
            return self._op(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return (
            self._op(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            if self._channels_last
            else self._op(x)
        )

    def _bind(self) -> None:
        weight = self.weight.permute(2, 3, 1, 0) if self._channels_last else self.weight
        names: Sequence[str] = self._kernel.inputs[1:]
        tensors = (each.detach().contiguous() for each in (weight, self.bias) if each is not None)
        self._op = as_op(self._kernel.bind(**dict(zip(names, tensors, strict=True))))
