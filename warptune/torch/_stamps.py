"""Notices that weights have changed since they were packed."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter

import torch

_SAMPLED_BYTES = 32

_address, _version = torch.Tensor.data_ptr, attrgetter("_version")


class Stamp:
    """Tensors' addresses, version counters and first values.

    A change through `.data`, which is how PEFT merges a LoRA, leaves the counter as it is.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._addresses = list(map(_address, tensors))
        self._is_counted = [not each.is_inference() for each in tensors]
        self._versions = list(map(_version, compress(tensors, self._is_counted)))
        self._starts = [_start_of(each) for each in tensors if each.is_cpu]
        self._values = b"".join(self._starts)

    def matches(self, tensors: Sequence[torch.Tensor]) -> bool:
        # In this order: the values may be read only if the tensors are still there.
        return (
            list(map(_address, tensors)) == self._addresses
            and list(map(_version, compress(tensors, self._is_counted))) == self._versions
            and b"".join(self._starts) == self._values
        )


def _start_of(tensor: torch.Tensor) -> memoryview:
    stored = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    size = min(_SAMPLED_BYTES, stored, tensor.nbytes)
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()))
