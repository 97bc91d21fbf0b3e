"""File locks that give each device one timer, across all of this machine's processes."""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

CPU = "cpu"


def exclusive(device: str) -> AbstractContextManager[None]:
    """Wait until nobody else uses the device, and keep them off it."""
    return _holding(device, fcntl.LOCK_EX)


def cpu_work() -> AbstractContextManager[None]:
    """Hold this around heavy work, so that it never overlaps a timing on the CPU.

    Any number of holders run together. Do not nest it, or wait for an evaluator inside it.
    """
    return _holding(CPU, fcntl.LOCK_SH)


@contextmanager
def _holding(device: str, mode: int) -> Iterator[None]:
    with _opened(device) as lock:
        # flock is not fair: without the gate, overlapping builds would starve a timer for ever.
        with _opened(f"{device}-gate") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(lock, mode)
        yield


@contextmanager
def _opened(name: str) -> Iterator[int]:
    folder = Path(os.environ.get("WARPTUNE_LOCK_DIR") or tempfile.gettempdir())
    descriptor = _open_or_create(folder / f"warptune-{name}.lock")
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open_or_create(path: Path) -> int:
    """Other users share the file, and Linux refuses O_CREAT on their files in /tmp."""
    flags = os.O_RDONLY | os.O_NOFOLLOW
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, flags)
    os.fchmod(descriptor, 0o444)
    return descriptor
