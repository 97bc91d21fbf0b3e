"""Addresses and layouts of the callers' tensors. Reading them is on every call's path."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptune.errors import InputError
from warptune.internal import dlpack
from warptune.internal.dtypes import ITEM_BYTES, numpy_dtype

HOST = -1
DEVICE_ALIGN = 16  # bytes, of every tensor that a CUDA kernel takes
_CACHE_LINE = 64

RawLayout = tuple[Any, Any, Any]
"""Shape, dtype and device as their library gives them: quick to get, and hashable."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: int  # a CUDA ordinal, or HOST

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES.get(self.dtype.removeprefix("u"), 1)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


@dataclass(frozen=True)
class Memory:
    """A tensor that is ours, on the host or a device. `owner` keeps its bytes alive."""

    pointer: int
    layout: Layout
    owner: object = field(default=None, repr=False)


def host_memory(layout: Layout) -> Memory:
    block = host_array((layout.bytes,), np.dtype(np.uint8))
    return Memory(address_of(block), layout, block)


def host_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Uninitialised, and on a cache line, which vector accesses are faster for."""
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % _CACHE_LINE)


def address_of(array: NDArray[Any]) -> int:
    # NumPy's C ABI puts the pointer right after the object's head. `.ctypes.data` takes 1 us.
    return _word_at(id(array) + _OBJECT_HEAD).value


_word_at = ctypes.c_size_t.from_address
_OBJECT_HEAD = object.__basicsize__


def _read_numpy(name: str, array: NDArray[Any], stream: int) -> tuple[int, RawLayout]:
    if not array.flags.c_contiguous:
        raise InputError(name, "is not contiguous; use numpy.ascontiguousarray")
    return address_of(array), (array.shape, array.dtype, None)


def _read_torch(name: str, tensor: Any, stream: int) -> tuple[int, RawLayout]:
    if not tensor.is_contiguous():
        raise InputError(name, "is not contiguous; use .contiguous()")
    return tensor.data_ptr(), (tensor.shape, tensor.dtype, tensor.device)


def _read_memory(name: str, memory: Memory, stream: int) -> tuple[int, RawLayout]:
    return memory.pointer, memory.layout


def _read_dlpack(name: str, tensor: Any, stream: int) -> tuple[int, RawLayout]:
    exported = dlpack.export(tensor, stream)
    if not exported.contiguous:
        raise InputError(name, "is not contiguous")
    kind, ordinal = exported.device
    if kind not in (dlpack.CPU, dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise InputError(name, f"is on a device of DLPack type {kind}, not on the CPU or a GPU")
    device = HOST if kind == dlpack.CPU else ordinal
    return exported.pointer, (exported.shape, exported.dtype, device)


def _refuse(name: str, value: object, stream: int) -> tuple[int, RawLayout]:
    kinds = "a NumPy array, a PyTorch tensor or a DLPack tensor"
    raise InputError(name, f"must be {kinds}, not {type(value).__name__}")


_Reader = Callable[[str, Any, int], tuple[int, RawLayout]]


class _Readers(dict[type, _Reader]):
    def __missing__(self, kind: type) -> _Reader:
        torch = sys.modules.get("torch")
        reader: _Reader = _read_dlpack if hasattr(kind, "__dlpack__") else _refuse
        if issubclass(kind, np.ndarray):
            reader = _read_numpy
        elif issubclass(kind, Memory):
            reader = _read_memory
        elif torch is not None and issubclass(kind, torch.Tensor):
            reader = _read_torch
        self[kind] = reader
        return reader


READERS = _Readers()
"""By a tensor's type: a function of its name, itself and the stream, to its address and layout."""


def is_torch(tensor: object) -> bool:
    return READERS[type(tensor)] is _read_torch


def plain_layout(name: str, raw: RawLayout) -> Layout:
    shape, dtype, device = raw
    if device is None or isinstance(device, int):
        ordinal = HOST if device is None else device
    elif device.type in ("cpu", "cuda"):
        ordinal = HOST if device.type == "cpu" else device.index
    else:
        raise InputError(name, f"is on {device}, not on the CPU or a CUDA device")
    return Layout(tuple(shape), str(dtype).removeprefix("torch."), ordinal)


def result_maker(like: object, layout: Layout) -> Callable[[], Any] | None:
    """Makes results of the kind and on the device of an input, if we know how to."""
    if is_torch(like):
        torch, tensor = sys.modules["torch"], like
        options = {"dtype": getattr(torch, layout.dtype), "device": tensor.device}  # type: ignore[attr-defined]
        return lambda: torch.empty(layout.shape, **options)
    if layout.device != HOST:
        return None
    dtype = numpy_dtype(layout.dtype)
    return lambda: host_array(layout.shape, dtype)
