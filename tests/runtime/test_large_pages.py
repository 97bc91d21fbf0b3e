"""The memory of packed weights."""

import ctypes
import mmap

from warptune.internal.large_pages import weight_memory
from warptune.internal.tensors import HOST, Layout


def filled(size, value):
    memory = weight_memory(Layout((size,), "uint8", HOST))
    ctypes.memset(memory.pointer, value, size)
    return memory


def resident_pages(pointer, size):
    flags = (ctypes.c_ubyte * (size // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(pointer), ctypes.c_size_t(size), flags) == 0
    return sum(flag & 1 for flag in flags)


def test_pieces_keep_their_bytes_when_their_neighbours_are_freed():
    sizes = [100, 70_001, 300_000, 65 << 20, 70_001, 80_000]
    pieces = {value: filled(size, value) for value, size in enumerate(sizes, start=1)}
    del pieces[3], pieces[5]
    for value, memory in pieces.items():
        size = memory.layout.bytes
        assert ctypes.string_at(memory.pointer, size) == bytes([value]) * size


def test_a_freed_piece_gives_its_pages_back():
    size = 1 << 20
    piece = filled(size, 1)
    pointer, _mapping = piece.pointer, piece.owner.base
    assert resident_pages(pointer, size) == size // mmap.PAGESIZE
    del piece
    assert resident_pages(pointer, size) == 0
