"""A kernel as a PyTorch operator, for inference."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

import torch

from warptune._kernel import Kernel
from warptune.internal.tensors import DEVICE_ALIGN

_kernels: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a kernel takes it: contiguous, and on a GPU also aligned. It may be a copy."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % DEVICE_ALIGN else tensor


@torch.library.custom_op("warptune::call", mutates_args=())  # type: ignore[untyped-decorator]
def _call(inputs: list[torch.Tensor], kernel: str) -> torch.Tensor:
    found = _kernels[kernel]
    return found(**{name: dense(each) for name, each in zip(found.inputs, inputs, strict=True)})


@_call.register_fake  # type: ignore[untyped-decorator]
def _(inputs: list[torch.Tensor], kernel: str) -> torch.Tensor:
    found = _kernels[kernel]
    shapes = {name: each.shape for name, each in zip(found.inputs, inputs, strict=True)}
    return inputs[0].new_empty(
        found.result_shape(shapes), dtype=getattr(torch, found.workload.output.dtype)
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
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or tracked:
            return _call(inputs, handle)
        # Directly, since the dispatcher costs 20 us.
        return kernel(**{name: dense(given[name]) for name in names})

    return op
