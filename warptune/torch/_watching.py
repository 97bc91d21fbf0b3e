"""Notices any write to a tensor's memory, so that weights are packed again when they change.

PyTorch's version counter misses writes through `.data`, under inference mode and by fused
optimizers. So a watched storage is marked copy-on-write, and PyTorch clears that mark whenever it
hands out a pointer that may be written through. Nothing is copied, since no second owner remains.
"""

from __future__ import annotations

import ctypes
import mmap
import threading
import weakref
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from warptune.errors import WarptuneError
from warptune.internal.integers import round_up

_is_copy_on_write = torch._C._is_cow_tensor
_ATTRIBUTE = "_warptune_contents"
_marking = threading.Lock()  # PyTorch does not lock a storage while it marks it
_OWN_USES = 2  # of a storage: by its tensor, and by its Python object


class Contents:
    """Stands for what a storage holds, from one write until the next."""

    def __init__(self) -> None:
        self.copy: torch.Tensor | None = None  # of memory that can be written behind PyTorch's back
        self.dropped: Version | None = None  # of the weights that these NaNs stand for
        # What was packed from these contents, for as long as some graph uses it.
        self.packed: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Version(NamedTuple):
    """Tensors of one shape and of equal versions have equal values."""

    contents: Contents
    offset: int
    strides: tuple[int, ...]


def version(tensor: torch.Tensor) -> Version:
    is_marked = _is_copy_on_write(tensor)
    contents = getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    if contents is not None and contents.dropped:
        return contents.dropped  # type: ignore[no-any-return]
    if contents is None or not is_marked:
        with _marking:
            contents = _current(tensor)
    return Version(contents, tensor.storage_offset(), tensor.stride())


def unwatched(value: Any) -> Any:
    """The same memory, for code that only reads it but asks for a writable pointer.

    The result does not keep that memory alive.
    """
    if not isinstance(value, torch.Tensor) or not _is_copy_on_write(value):
        return value
    address, size = torch._C._data_address(value), value.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, value.device, size)
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def drop(parameter: torch.Tensor) -> None:
    """Frees its memory. It keeps its shape and reads as NaN, so that no use of it looks right."""
    contents = Contents()
    contents.dropped = version(parameter)
    parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)
    setattr(parameter.untyped_storage(), _ATTRIBUTE, contents)


class DroppedWeightsError(WarptuneError):
    """A call needs weights that now exist only in packed form."""


def require_originals(values: Iterable[Any]) -> None:
    for each in values:
        is_plain = isinstance(each, torch.Tensor) and torch._C._has_storage(each)
        contents = getattr(each.untyped_storage(), _ATTRIBUTE, None) if is_plain else None
        if contents and contents.dropped:
            raise DroppedWeightsError(
                "this call needs PyTorch's kernels, and the original weights were dropped: "
                "call at a prepared size with gradients off, or optimize without drop_originals"
            )


def _current(tensor: torch.Tensor) -> Contents:
    contents: Contents | None = getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    if contents and (_is_copy_on_write(tensor) or _is_unchanged(tensor, contents)):
        return contents
    contents = Contents()
    if not _has_aliases(tensor) and _is_privately_mapped(tensor):
        _move_out_of_mapping(tensor)
    # In this order, so that another thread never finds the mark beside the old contents.
    setattr(tensor.untyped_storage(), _ATTRIBUTE, contents)
    if not _mark(tensor):
        contents.copy = _words(tensor).clone()
    return contents


def _mark(tensor: torch.Tensor) -> bool:
    """False if the mark could miss a write: by NumPy, or by another process."""
    may_be_in_numpy = not tensor.untyped_storage().resizable()
    if may_be_in_numpy and _has_aliases(tensor):
        return False
    try:
        tensor.detach()._lazy_clone()
    except RuntimeError:  # the memory is not PyTorch's own
        return False
    return True


def _is_unchanged(tensor: torch.Tensor, contents: Contents) -> bool:
    """By comparing all of it, which is needed only until it can be marked."""
    if contents.copy is None or not torch.equal(_words(tensor), contents.copy):
        return False
    if _mark(tensor):
        contents.copy = None
    return True


def _has_aliases(tensor: torch.Tensor) -> bool:
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > _OWN_USES)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage, as integers, so that a NaN equals itself."""
    storage = tensor.untyped_storage()
    is_even = storage.nbytes() % 4 == 0 and torch._C._data_address(tensor) % 4 == 0
    return tensor.new_empty(0, dtype=torch.int32 if is_even else torch.uint8).set_(storage)


def _move_out_of_mapping(tensor: torch.Tensor) -> None:
    """A mapping cannot be marked. Its pages are given back, so the copy takes no more memory."""
    mapped, address = tensor.untyped_storage(), torch._C._data_address(tensor)
    tensor.data = tensor.detach().clone()
    start = round_up(address, mmap.PAGESIZE)
    size = max(address + mapped.nbytes() - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _is_privately_mapped(tensor: torch.Tensor) -> bool:
    """Whether it lies in a private mapping of a file, as a checkpoint's tensors do."""
    if not tensor.is_cpu or tensor.untyped_storage().resizable():
        return False
    address = torch._C._data_address(tensor)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, inode = line.split()[:5]
        start, _, end = span.partition(b"-")
        if int(start, 16) <= address < int(end, 16):
            return access.endswith(b"p") and inode != b"0"
    return False
