"""Host memory for packed weights, on large pages where the system offers them.

A model's weights outgrow the TLB, and most layers are too small to fill large pages of their own.
"""

from __future__ import annotations

import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np

from warptune.internal.integers import round_up
from warptune.internal.tensors import Layout, Memory, address_of, host_memory

_LARGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20  # of addresses: only the pages that are written take memory
_LEAST_BYTES = 64 << 10  # less would waste too much in being rounded up to whole pages


def map_large_pages(size: int) -> mmap.mmap:
    """Zeroed memory. The parts that cover whole large pages get them, if the system has any."""
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class _Arena:
    """One mapping, handed out from start to end. It is unmapped with its last block."""

    def __init__(self, size: int) -> None:
        self._map = map_large_pages(size + _LARGE_PAGE)
        self._next = -address_of(np.frombuffer(self._map, np.uint8)) % _LARGE_PAGE

    @property
    def room(self) -> int:
        return len(self._map) - self._next

    def take(self, size: int, layout: Layout) -> Memory:
        block = np.frombuffer(self._map, np.uint8, size, self._next)
        release = weakref.finalize(block, self._map.madvise, mmap.MADV_DONTNEED, self._next, size)
        release.atexit = False
        self._next += size
        return Memory(address_of(block), layout, block)


_arena: _Arena | None = None
_lock = threading.Lock()


def weight_memory(layout: Layout) -> Memory:
    global _arena
    if layout.bytes < _LEAST_BYTES:
        return host_memory(layout)
    size = round_up(layout.bytes, mmap.PAGESIZE)
    with _lock:
        if _arena is None or _arena.room < size:
            _arena = _Arena(max(size, _ARENA_BYTES))
        return _arena.take(size, layout)
