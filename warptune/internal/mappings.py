"""What backs this process's memory, as Linux lists it."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from warptune.internal.integers import round_up

_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Backing(NamedTuple):
    is_private: bool  # all of it may be written, and no other process sees that
    has_file: bool  # some of it is mapped from a file


def whole_pages(memory: range) -> range:
    """The addresses of the pages that lie wholly within these addresses."""
    start = round_up(memory.start, mmap.PAGESIZE)
    return range(start, max(memory.stop - memory.stop % mmap.PAGESIZE, start))


def backing_of(memory: range) -> Backing:
    found = []
    with Path("/proc/self/maps").open("rb") as lines:
        for line in lines:
            span, _, rest = line.partition(b" ")
            start, _, stop = span.partition(b"-")
            if int(start, 16) >= memory.stop:
                break
            if int(stop, 16) > memory.start:
                access, _, _, inode, *_ = rest.split()
                found.append((access == b"rw-p", inode != b"0"))
    return Backing(all(each for each, _ in found), any(each for _, each in found))


def has_pinned_memory() -> bool:
    """Whether a device may write some of this process's pages directly, as RDMA and io_uring do."""
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(b"VmPin:")[2].split()[0]) > 0 or _has_io_uring_buffers()


def _has_io_uring_buffers() -> bool:
    """Linux may leave these out of `VmPin`, if the process has no limit on locked memory."""
    for each in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # it has been closed since
            if each.readlink().name == "anon_inode:[io_uring]":
                details = Path("/proc/self/fdinfo", each.name).read_bytes()
                if b"UserBufs:\t0\n" not in details:
                    return True
    return False


def detach_from_file(pages: range) -> None:
    """Puts a copy in the place of privately mapped pages, which change with their file."""
    size, access = len(pages), mmap.PROT_READ | mmap.PROT_WRITE
    copy = _libc.mmap(None, size, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if copy == _FAILED:
        raise OSError(ctypes.get_errno(), "mmap failed")
    ctypes.memmove(copy, pages.start, size)
    if _libc.mremap(copy, size, size, _MREMAP_TO_ADDRESS, pages.start) == _FAILED:
        error = OSError(ctypes.get_errno(), "mremap failed")
        _libc.munmap(copy, size)
        raise error


def discard(pages: range) -> None:
    """Gives their memory back. What they held is lost."""
    _libc.madvise(pages.start, len(pages), mmap.MADV_DONTNEED)
