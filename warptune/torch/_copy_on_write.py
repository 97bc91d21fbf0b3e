"""Notices the writes that go through PyTorch, on any device, without reading the memory.

A storage is marked copy-on-write, and PyTorch clears that mark whenever it hands out a pointer that
may be written through. Nothing is copied, since no second owner remains. A write through a pointer
that was handed out before the mark is not noticed.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from warptune.internal import mappings

_is_copy_on_write = torch._C._is_cow_tensor
_MARK, _IS_FOREIGN = "_warptune_mark", "_warptune_is_foreign"  # attributes of a storage
_marking = threading.Lock()  # PyTorch does not lock a storage while it marks it
_OWN_USES = 2  # of a storage: by its tensor, and by its Python object


class Mark:
    """One marking of a storage, which all of its views share."""

    def saw_no_write(self, tensor: torch.Tensor, checksum: object = None) -> bool:
        return _is_copy_on_write(tensor) and _mark_of(tensor) is self


def mark(tensor: torch.Tensor) -> Mark | None:
    """None if NumPy or another process can write it. It may give the tensor a new storage."""
    with _marking:
        if (found := _mark_of(tensor)) and found.saw_no_write(tensor):
            return found
        if not tensor.untyped_storage().resizable():  # it is foreign, or NumPy has had it
            if _has_aliases(tensor) or hasattr(tensor.untyped_storage(), _IS_FOREIGN):
                return None
            _move_out_of_file(tensor)
        # In this order, so that another thread never finds the old `Mark` on a marked storage.
        setattr(tensor.untyped_storage(), _MARK, new := Mark())
        try:
            tensor.detach()._lazy_clone()
        except RuntimeError:  # the memory is not PyTorch's own
            setattr(tensor.untyped_storage(), _IS_FOREIGN, True)
            return None
        return new


def unmarked(value: Any) -> Any:
    """The same memory, for code that only reads it but asks for a writable pointer.

    The result does not keep that memory alive.
    """
    if not isinstance(value, torch.Tensor) or not _is_copy_on_write(value):
        return value
    address, size = torch._C._data_address(value), value.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, value.device, size)
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def _mark_of(tensor: torch.Tensor) -> Mark | None:
    return getattr(tensor.untyped_storage(), _MARK, None)


def _has_aliases(tensor: torch.Tensor) -> bool:
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > _OWN_USES)


def _move_out_of_file(tensor: torch.Tensor) -> None:
    """If it is mapped from a checkpoint, which cannot be marked. The copy takes no more memory."""
    mapped, address = tensor.untyped_storage(), torch._C._data_address(tensor)
    memory = range(address, address + mapped.nbytes())
    if tensor.is_cpu and (backing := mappings.backing_of(memory)).is_private and backing.has_file:
        tensor.data = tensor.detach().clone()
        mappings.discard(mappings.whole_pages(memory))
