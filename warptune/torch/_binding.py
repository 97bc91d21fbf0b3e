"""Packs a layer's weights once for all the graphs that run it, and again when they change."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from warptune._kernel import Kernel
from warptune.errors import WarptuneError
from warptune.internal.native_call import Dispatch, NativeCall
from warptune.torch._stamps import Stamp
from warptune.torch._weights import WeightExpression, compute, outline, positions
from warptune.workloads import Conv2d

by_handle: weakref.WeakValueDictionary[int, BoundLayer] = weakref.WeakValueDictionary()
dropped = WeakIdKeyDictionary()
"""The parameters whose values now exist only in packed form."""

_by_first_parameter = WeakIdKeyDictionary()


class BoundLayer:
    """A kernel with its weights packed. It takes rows, or images with their channels last."""

    def __init__(self, kernel: Kernel, constants: Sequence[torch.Tensor]) -> None:
        input, *names = (spec.name for spec in kernel.workload.inputs)
        self._input, self._kernel = input, kernel.bind(**dict(zip(names, constants, strict=False)))
        self._native: NativeCall | None = None
        if runs_on_cpu(kernel):
            self._native = self._kernel._native_call(_dispatch(kernel))
        self.handle = self._native.address if self._native else id(self)
        by_handle[self.handle] = self

    @property
    def bytes(self) -> int:
        """Of the weights that it holds. What several buckets share counts once."""
        held = (memory for plan in self._kernel._plans for memory in plan.ready.values())
        return sum({memory.pointer: memory.layout.bytes for memory in held}.values())

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        if self._native:
            added = None if residual is None else residual.data_ptr()
            self._native(x.data_ptr(), added, out.data_ptr(), len(x))
        elif residual is None:
            self._kernel(**{self._input: x}, out=out)
        else:
            self._kernel(**{self._input: x}, residual=residual, out=out)


def runs_on_cpu(kernel: Kernel) -> bool:
    return bool(kernel._manifest.target["kind"] == "cpu")


@lru_cache(maxsize=256)
def _dispatch(kernel: Kernel) -> Dispatch:
    return Dispatch.of(kernel._manifest, "batch" if isinstance(kernel.workload, Conv2d) else "m")


@dataclass(frozen=True)
class LayerKernel:
    """A layer's kernel, and how its constants follow from a graph's inputs."""

    kernel: Kernel
    constants: list[WeightExpression]

    @cached_property
    def positions(self) -> list[int]:
        return list(positions(self.constants))

    @cached_property
    def _identity(self) -> tuple[str, str]:
        return self.kernel.workload.key, outline(self.constants)

    def bind(self, inputs: Sequence[Any]) -> BoundLayer:
        tensors = [inputs[i] for i in self.positions]
        known = _by_first_parameter.setdefault(tensors[0], {})
        key = (*self._identity, *map(id, tensors))
        stamp, bound = known.get(key, (None, None))
        is_dropped = any(each in dropped for each in tensors)
        if bound and (is_dropped or stamp.matches(tensors)):
            return bound  # type: ignore[no-any-return]
        require_originals(tensors)
        bound = BoundLayer(self.kernel, self._stored(compute(self.constants, inputs)))
        known[key] = Stamp(tensors), bound
        return bound

    def _stored(self, constants: list[torch.Tensor]) -> list[torch.Tensor]:
        """In the workload's type and layout."""
        weight, *bias = constants
        if weight.ndim > 2:  # a convolution's, which may have one row of taps
            weight = weight.reshape(*weight.shape[:2], -1, weight.shape[-1]).permute(2, 3, 1, 0)
        dtype = getattr(torch, self.kernel.workload.dtype)
        return [each.to(dtype).contiguous() for each in (weight, *bias)]


def require_originals(values: Sequence[Any]) -> None:
    if dropped and any(isinstance(each, torch.Tensor) and each in dropped for each in values):
        raise WarptuneError(
            "this call needs PyTorch's kernels, and the original weights were dropped: "
            "call at a tuned size with gradients off, or optimize without drop_originals"
        )


def drop(parameter: torch.Tensor) -> None:
    """Frees its memory. It keeps its shape and reads as NaN, so that no use of it looks right."""
    dropped[parameter] = True
    parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)
