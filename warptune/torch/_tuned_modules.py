"""A Linear and a Conv2d that run a tuned kernel where they can, and else do as they did."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from warptune._kernel import Kernel
from warptune.errors import InputError
from warptune.operators.fields import ends
from warptune.torch._stamps import Stamp
from warptune.workloads import Conv2d

_by_handle: weakref.WeakValueDictionary[int, _Kernels] = weakref.WeakValueDictionary()
_handles = itertools.count()


class _Kernels:
    """A layer's kernels, each bound on first use, and again when the weights have changed."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.unbound, self.handle = kernels, next(_handles)
        self._bound: dict[Kernel, Kernel] = {}
        self._stamp = Stamp([])
        # Each kernel's least and greatest first axis, and its other axes.
        self._shapes = [_input_shapes(each) for each in kernels]
        _by_handle[self.handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model has its weights and no kernels, which are for one machine."""
        return _Kernels, ((),)

    def __deepcopy__(self, memo: object) -> _Kernels:
        return _Kernels(self.unbound)

    def choose(self, shape: Sequence[int]) -> int | None:
        """Of an input of rows, or of images with their channels first."""
        for i, (low, high, rest) in enumerate(self._shapes):
            if low <= shape[0] <= high and tuple(shape[1:]) == rest:
                return i
        return None

    def run(self, index: int, x: torch.Tensor, parameters: list[torch.Tensor]) -> torch.Tensor:
        if not self._stamp.matches(parameters):
            self._bound, self._stamp = {}, Stamp(parameters)
        kernel = self.unbound[index]
        if kernel not in self._bound:
            self._bound[kernel] = _bind(kernel, parameters)
        if x.ndim == 2:
            return self._bound[kernel](a=x.contiguous())
        if _is_channels_last(kernel):
            return self._bound[kernel](x=x.permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)
        return self._bound[kernel](x=x.contiguous())


def _is_channels_last(kernel: Kernel) -> bool:
    workload = kernel.workload
    return isinstance(workload, Conv2d) and workload.layout == "nhwc"


def _input_shapes(kernel: Kernel) -> tuple[int, int, tuple[int, ...]]:
    workload: Any = kernel.workload
    if isinstance(workload, Conv2d):
        return *ends(workload.batch), (workload.in_channels, workload.height, workload.width)
    return *ends(workload.m), (workload.k,)


def _bind(kernel: Kernel, parameters: list[torch.Tensor]) -> Kernel:
    weight, *bias = (each.detach() for each in parameters)
    weight = weight.permute(2, 3, 1, 0) if _is_channels_last(kernel) else weight
    return kernel.bind(**dict(zip(kernel.inputs[1:], [weight.contiguous(), *bias], strict=True)))


@torch.library.custom_op("warptune::tuned_module", mutates_args=())  # type: ignore[untyped-decorator]
def _traced(
    x: torch.Tensor, parameters: list[torch.Tensor], handle: int, index: int
) -> torch.Tensor:
    """`run` under torch.compile. The weights are arguments, so a change to them is still seen."""
    return _by_handle[handle].run(index, x, parameters)


@_traced.register_fake  # type: ignore[untyped-decorator]
def _(x: torch.Tensor, parameters: list[torch.Tensor], handle: int, index: int) -> torch.Tensor:
    kernel = _by_handle[handle].unbound[index]
    shape = kernel.workload.output.shape
    if x.ndim == 2:
        return x.new_empty((x.shape[0], shape[-1]))
    result = x.new_empty((x.shape[0], *shape[1:]))
    return result.permute(0, 3, 1, 2) if _is_channels_last(kernel) else result


class _Tuned(torch.nn.Module):  # type: ignore[misc]
    _kernels: _Kernels
    _strict: bool
    _made_for: tuple[torch.dtype, torch.device]

    def _run(self, x: torch.Tensor) -> torch.Tensor | None:
        """None where PyTorch's own kernel must run."""
        if torch.jit.is_tracing() or not self._kernels.unbound:
            return None
        index = self._kernels.choose(x.shape)
        if index is None and self._strict and x.numel():
            raise InputError("x", f"must have the shape of a tuned kernel, not {list(x.shape)}")
        parameters = [self.weight] if self.bias is None else [self.weight, self.bias]
        if index is None or not self._is_plain_inference(x, parameters):
            return None
        if torch.compiler.is_compiling():
            return _traced(x, parameters, self._kernels.handle, index)
        return self._kernels.run(index, x, parameters)  # the dispatcher would cost 20 us

    def _is_plain_inference(self, x: torch.Tensor, parameters: list[torch.Tensor]) -> bool:
        if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *parameters)):
            return False
        is_as_tuned = (x.dtype, x.device) == self._made_for and parameters[0].dtype == x.dtype
        return is_as_tuned and not torch.is_autocast_enabled(self._made_for[1].type)


class TunedLinear(_Tuned, torch.nn.Linear):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        result = None if input.is_nested else self._run(input.reshape(-1, input.shape[-1]))
        if result is None:
            return torch.nn.Linear.forward(self, input)
        return result.view(*input.shape[:-1], self.out_features)


class TunedConv2d(_Tuned, torch.nn.Conv2d):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        result = self._run(input)
        return torch.nn.Conv2d.forward(self, input) if result is None else result


def tuned_module(layer: torch.nn.Module, kernels: Sequence[Kernel], strict: bool) -> _Tuned:
    """It has all of the layer's attributes, and shares its parameters."""
    kind = TunedLinear if isinstance(layer, torch.nn.Linear) else TunedConv2d
    tuned: _Tuned = kind.__new__(kind)
    tuned.__dict__.update(vars(layer))
    tuned._kernels, tuned._strict = _Kernels(kernels), strict
    tuned._made_for = layer.weight.dtype, layer.weight.device
    return tuned
