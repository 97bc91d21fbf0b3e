"""A Linear and a Conv2d that run a tuned kernel where they can, and else do as they did."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from warptune._kernel import Kernel
from warptune.errors import InputError
from warptune.operators.fields import ends
from warptune.torch._op import dense
from warptune.torch._tf32 import allows_tf32
from warptune.torch._watching import UncheckedWeightsError, Version, snapshot, versions_of
from warptune.workloads import Conv2d

_by_handle: weakref.WeakValueDictionary[int, _Kernels] = weakref.WeakValueDictionary()
_handles = itertools.count()


class _Kernels:
    """A layer's kernels, each bound on first use, and again when the weights have changed."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.unbound, self.handle = kernels, next(_handles)
        self._bound: dict[Kernel, tuple[list[Version], Kernel]] = {}
        # Each kernel's least and greatest first axis, and its other axes.
        self._shapes = [_input_shapes(each) for each in kernels]
        self.uses_tf32 = [each.uses_tf32 for each in kernels]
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
        kernel = self.unbound[index]
        try:
            bound = self._bound_to(kernel, parameters)
        except UncheckedWeightsError:
            return _with_pytorch(kernel, x, parameters)
        if x.ndim == 2:
            return bound(a=dense(x))
        if _is_channels_last(kernel):
            return bound(x=dense(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return bound(x=dense(x))

    def _bound_to(self, kernel: Kernel, parameters: list[torch.Tensor]) -> Kernel:
        versions = versions_of(parameters)
        bound_versions, bound = self._bound.get(kernel, (None, kernel))
        if versions != bound_versions:
            bound = _bind(kernel, list(map(snapshot, parameters, versions)))
            self._bound[kernel] = versions, bound
        return bound


def _is_channels_last(kernel: Kernel) -> bool:
    workload = kernel.workload
    return isinstance(workload, Conv2d) and workload.layout == "nhwc"


def _input_shapes(kernel: Kernel) -> tuple[int, int, tuple[int, ...]]:
    workload: Any = kernel.workload
    if isinstance(workload, Conv2d):
        return *ends(workload.batch), (workload.in_channels, workload.height, workload.width)
    return *ends(workload.m), (workload.k,)


def _bind(kernel: Kernel, parameters: list[torch.Tensor]) -> Kernel:
    weight, *bias = parameters
    weight = weight.permute(2, 3, 1, 0) if _is_channels_last(kernel) else weight
    return kernel.bind(**dict(zip(kernel.inputs[1:], [weight.contiguous(), *bias], strict=True)))


def _with_pytorch(kernel: Kernel, x: torch.Tensor, parameters: list[torch.Tensor]) -> torch.Tensor:
    """What the kernel gives, in the same layout."""
    workload, (weight, bias) = kernel.workload, (*parameters, None)[:2]
    if not isinstance(workload, Conv2d):
        return torch.nn.functional.linear(x, weight, bias)
    window = workload.stride, workload.padding, workload.dilation
    layout = torch.channels_last if _is_channels_last(kernel) else torch.contiguous_format
    return torch.conv2d(x, weight, bias, *window).contiguous(memory_format=layout)


# Inductor must keep it out of its CUDA graphs, whose replays would not look at the weights.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("warptune::tuned_module", mutates_args=(), tags=_TAGS)  # type: ignore[untyped-decorator]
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


def _may_round(x: torch.Tensor) -> bool:
    """Whether PyTorch's switches allow TF32. Dynamo cannot read them, so there it is not used."""
    return not torch.compiler.is_compiling() and allows_tf32(x.device, is_convolution=x.ndim > 2)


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
        if self._kernels.uses_tf32[index] and not _may_round(x):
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
        if result is None:
            return torch.nn.Conv2d.forward(self, input)
        # PyTorch's result is channels-last if its input or its weights are.
        layouts = {suggest_memory_format(each) for each in (input, self.weight)}
        is_last = torch.channels_last in layouts
        return result.contiguous(
            memory_format=torch.channels_last if is_last else torch.contiguous_format
        )


def tuned_module(layer: torch.nn.Module, kernels: Sequence[Kernel], strict: bool) -> _Tuned:
    """It has all of the layer's attributes, and shares its parameters."""
    kind = TunedLinear if isinstance(layer, torch.nn.Linear) else TunedConv2d
    tuned: _Tuned = kind.__new__(kind)
    tuned.__dict__.update(vars(layer))
    tuned._kernels, tuned._strict = _Kernels(kernels), strict
    tuned._made_for = layer.weight.dtype, layer.weight.device
    return tuned
