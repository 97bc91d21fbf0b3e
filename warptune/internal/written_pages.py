"""Asks Linux whether pages have been written, which takes far less time than reading them.

userfaultfd protects the pages asynchronously: the first write to one, by a program or by a system
call, lifts its protection and goes on. PAGEMAP_SCAN then finds it. Both came with Linux 6.7.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import platform
import struct
import threading
import weakref
from contextlib import ExitStack, suppress

from warptune.internal import mappings

# From <asm/unistd.h>, <asm/mman.h>, <linux/userfaultfd.h> and <linux/fs.h>.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}.get(platform.machine(), -1)
_MADV_WIPEONFORK = 18
_UFFD_USER_MODE_ONLY = 1  # needs no privilege, and still sees the writes of system calls
_UFFD_API, _UFFD_FEATURE_WP_ASYNC = 0xAA, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_UFFDIO_REGISTER_MODE_WP, _UFFDIO_WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _PM_SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2
_PM_SCAN_ARG = struct.Struct("12Q")

_found_region = (ctypes.c_uint64 * 3)()  # where a scan puts what it finds. Nothing reads it.
_trackers: dict[int, _Tracker | None] = {}  # by process, since a fork's child needs its own


class ProtectedPages:
    """Pages that had their protection when this was made."""

    def __init__(self, tracker: _Tracker, pages: range) -> None:
        self.pages, self._tracker = pages, tracker
        self.were_protected_again = False  # which hides any write before it
        where = pages.start, pages.stop, 0
        one_page = ctypes.addressof(_found_region), 1, 1
        written = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
        head = _PM_SCAN_ARG.size, _PM_SCAN_CHECK_WPASYNC
        self._scan = bytearray(_PM_SCAN_ARG.pack(*head, *where, *one_page, *written))

    def are_unwritten(self) -> bool:
        if not self._tracker.is_own[0]:  # after a fork, it would scan the parent's pages
            return False
        try:
            regions = fcntl.ioctl(self._tracker.pagemap, _PAGEMAP_SCAN, self._scan)
        except OSError:  # they are no longer registered, as after being mapped anew
            return False
        return not regions and not self.were_protected_again


class _Tracker:
    """One process's userfaultfd. Making it raises `OSError` where the system has none."""

    def __init__(self) -> None:
        # One byte that a fork's child sees as 0. Asking for the process's id takes longer.
        self.is_own = mmap.mmap(-1, 1, mmap.MAP_PRIVATE)
        self.is_own.madvise(_MADV_WIPEONFORK)
        self.is_own[0] = True
        self._protected: weakref.WeakSet[ProtectedPages] = weakref.WeakSet()
        self._lock = threading.Lock()
        libc = ctypes.CDLL(None, use_errno=True)
        self._faults = libc.syscall(_USERFAULTFD, os.O_CLOEXEC | _UFFD_USER_MODE_ONLY)
        if self._faults < 0:
            raise OSError(ctypes.get_errno(), "userfaultfd failed")
        with ExitStack() as undo:
            undo.callback(os.close, self._faults)
            self._control(_UFFDIO_API, _UFFD_API, _UFFD_FEATURE_WP_ASYNC, 0)
            self.pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
            undo.pop_all()

    def protect(self, pages: range) -> ProtectedPages:
        protected = ProtectedPages(self, pages)
        with self._lock:
            # Only if need be, or two watchers of one page would undo each other's work for ever.
            if not protected.are_unwritten():
                for other in self._overlapping(pages):
                    other.were_protected_again = True
                span = pages.start, len(pages)
                self._control(_UFFDIO_REGISTER, *span, _UFFDIO_REGISTER_MODE_WP, 0)
                self._control(_UFFDIO_WRITEPROTECT, *span, _UFFDIO_WRITEPROTECT_MODE_WP)
            self._protected.add(protected)
        return protected

    def _overlapping(self, pages: range) -> list[ProtectedPages]:
        return [
            each
            for each in self._protected
            if each.pages.start < pages.stop and pages.start < each.pages.stop
        ]

    def _control(self, request: int, *words: int) -> None:
        fcntl.ioctl(self._faults, request, struct.pack(f"{len(words)}Q", *words))


def protect(pages: range) -> ProtectedPages | None:
    """None where the system cannot do it, or where another process or a device may write them."""
    if (tracker := _own_tracker()) is None:
        return None
    with suppress(OSError):
        backing = mappings.backing_of(pages)
        if backing.is_private and not mappings.has_pinned_memory():
            if backing.has_file:
                mappings.detach_from_file(pages)
            return tracker.protect(pages)
    return None


def _own_tracker() -> _Tracker | None:
    if (process := os.getpid()) not in _trackers:
        _trackers.setdefault(process, _new_tracker())  # of two threads, the first one's stays
    return _trackers[process]


def _new_tracker() -> _Tracker | None:
    with suppress(OSError):
        return _Tracker()
    return None
