"""A tensor's memory: its checksum, and whether Linux has seen a write to it."""

from __future__ import annotations

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Sequence

import torch
from xxhash import xxh3_64_intdigest

from warptune.internal import mappings, written_pages
from warptune.internal.tensors import HOST

Checksum = tuple[int, ...]  # 64 bits for each part of a tensor

_address_of_storage = torch._C._data_address  # `data_ptr` would clear a copy-on-write mark
_SMALL_BYTES = 4 * mmap.PAGESIZE  # so few are sooner read than asked about


def elements_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory from the first element to the last, which can be copied whatever the strides."""
    return tensor.as_strided((_length(tensor),), (1,))


def checksums(tensors: Sequence[torch.Tensor]) -> list[Checksum]:
    """From every byte of each. On a GPU this waits for the current stream."""
    spans: dict[int, dict[int, range]] = defaultdict(dict)  # by device, and then by position
    for i, each in enumerate(tensors):
        spans[each.get_device()][i] = _span(each)
    sums: dict[int, Checksum] = {}
    for device, own in spans.items():
        sums |= zip(own, _checksums_on(device, list(own.values())), strict=True)
    return [sums[i] for i in range(len(tensors))]


class PageWatch:
    """Linux watches a host tensor's whole pages. Its ends share theirs with other data, so they
    are read."""

    def __init__(self, tensor: torch.Tensor, pages: written_pages.ProtectedPages | None) -> None:
        self._storage, self._pages = _place_of_storage(tensor), pages
        self._ends = _host_parts(_span(tensor))[:2]

    def saw_no_write(self, tensor: torch.Tensor, checksum: Checksum) -> bool:
        return (
            _place_of_storage(tensor) == self._storage
            and tuple(map(xxh3_64_intdigest, self._ends)) == checksum[:2]
            and (self._pages is None or self._pages.are_unwritten())
        )


def watch_pages(tensor: torch.Tensor) -> PageWatch | None:
    """None where Linux would not see every write, as on a GPU or in memory that a GPU can write."""
    if not tensor.is_cpu:
        return None
    if len(span := _span(tensor)) <= _SMALL_BYTES:
        return PageWatch(tensor, None)
    pages = None if tensor.is_pinned() else written_pages.protect(mappings.whole_pages(span))
    return PageWatch(tensor, pages) if pages else None


def _checksums_on(device: int, spans: Sequence[range]) -> list[Checksum]:
    if device == HOST:
        return [tuple(map(xxh3_64_intdigest, _host_parts(each))) for each in spans]
    from warptune.internal.cuda.checksums import checksums

    stream = torch._C._cuda_getCurrentRawStream(device)
    return [(each,) for each in checksums(device, spans, stream)]


def _host_parts(span: range) -> list[memoryview]:
    """A page's length from each end, and then the rest. A small span is one part."""
    whole, end = memoryview((ctypes.c_char * len(span)).from_address(span.start)), mmap.PAGESIZE
    return [whole] if len(span) <= _SMALL_BYTES else [whole[:end], whole[-end:], whole[end:-end]]


def _span(tensor: torch.Tensor) -> range:
    """The addresses of `elements_of`."""
    address, size = _place_of_storage(tensor)
    start = address + tensor.storage_offset() * tensor.itemsize
    span = range(start, start + _length(tensor) * tensor.itemsize)
    if span and span.stop > address + size:
        raise RuntimeError("a weight's storage has been freed or made smaller")
    return span


def _length(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return int(tensor.numel())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(reach) + 1


def _place_of_storage(tensor: torch.Tensor) -> tuple[int, int]:
    return _address_of_storage(tensor), tensor.untyped_storage().nbytes()
