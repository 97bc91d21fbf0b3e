"""Linux tells which pages have been written, and pages that it cannot watch are refused."""

import ctypes
import mmap
import os

import numpy as np
import pytest

from tests.runtime.page_tracking import require_page_tracking
from tests.waiting import until
from warptune.internal.large_pages import map_large_pages
from warptune.internal.mappings import has_pinned_memory, whole_pages
from warptune.internal.written_pages import protect

SIZE = 8 << 20
IO_URING_SETUP, IO_URING_REGISTER = 425, 427


@pytest.fixture(autouse=True)
def tracking():
    require_page_tracking()


def private(size=SIZE):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def pages_of(memory):
    start = np.frombuffer(memory, np.uint8).ctypes.data
    return whole_pages(range(start, start + len(memory)))


@pytest.mark.parametrize("allocate", [private, map_large_pages])
@pytest.mark.parametrize("is_filled", [False, True])
def test_a_write_to_any_page_is_found_and_a_read_is_not(allocate, is_filled):
    memory = allocate(SIZE)
    if is_filled:
        memory.write(b"1" * SIZE)
    for place in (0, SIZE // 2, SIZE - 1):
        protected = protect(pages_of(memory))
        assert len(bytes(memory)) == SIZE and protected.are_unwritten()
        memory[place] = 7
        assert not protected.are_unwritten()


@pytest.mark.parametrize("allocate", [private, map_large_pages])
@pytest.mark.parametrize("size", [mmap.PAGESIZE, SIZE])
def test_discarding_pages_counts_as_a_write(allocate, size):
    memory = allocate(SIZE)
    memory.write(b"1" * SIZE)
    protected = protect(pages_of(memory))
    memory.madvise(mmap.MADV_DONTNEED, 0, size)
    assert not protected.are_unwritten()


def test_protecting_pages_again_hides_no_write_from_another_watcher():
    memory = private()
    everything, half = pages_of(memory), pages_of(memory)[: SIZE // 2]
    first, second = protect(everything), protect(half)
    assert first.are_unwritten() and second.are_unwritten()
    memory[0] = 1
    second = protect(half)
    assert not first.are_unwritten()
    assert protect(everything).are_unwritten() and second.are_unwritten()


def test_shared_pages_are_refused():
    memory = mmap.mmap(-1, SIZE, mmap.MAP_SHARED)
    assert protect(pages_of(memory)) is None


def test_pages_that_a_device_may_write_are_refused():
    memory, syscall = private(16 * mmap.PAGESIZE), ctypes.CDLL(None).syscall
    pages = pages_of(memory)
    protected = protect(pages)
    if (ring := syscall(IO_URING_SETUP, 1, (ctypes.c_char * 120)())) < 0:
        pytest.skip("needs io_uring")
    try:
        buffer = (ctypes.c_size_t * 2)(pages.start, len(pages))
        assert syscall(IO_URING_REGISTER, ring, 0, buffer, 1) == 0
        assert not protected.are_unwritten()
        assert protect(pages) is None
    finally:
        os.close(ring)
        until(lambda: not has_pinned_memory())
