"""Device memory that frees itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from warptune.errors import DeviceError
from warptune.internal.cuda.driver import check, cu, despite_capture, on_device
from warptune.internal.tensors import Layout, Memory


class Handle:
    """Gives something back to the driver once nothing refers to it."""

    def __init__(self, device: int, value: Any, release: Callable[[Any], object]) -> None:
        self.value = value
        weakref.finalize(self, _release, device, value, release).atexit = False


def _release(device: int, value: Any, release: Callable[[Any], object]) -> None:
    # After a fault the context is gone, and all that it held with it.
    with suppress(DeviceError), on_device(device), despite_capture():
        release(value)


def allocate(layout: Layout) -> Memory:
    with on_device(layout.device), despite_capture():
        pointer = check(cu.cuMemAlloc(max(layout.bytes, 1)))
    return Memory(int(pointer), layout, Handle(layout.device, pointer, cu.cuMemFree))


def download(pointer: int, source: Memory) -> None:
    with on_device(source.layout.device):
        check(cu.cuMemcpyDtoH(pointer, source.pointer, source.layout.bytes))


def upload(source: Memory, device: int) -> Memory:
    """A copy of host memory, complete for every stream on return."""
    copy = allocate(source.layout._replace(device=device))
    with on_device(device):
        check(cu.cuMemcpyHtoD(copy.pointer, source.pointer, source.layout.bytes))
        check(cu.cuStreamSynchronize(0))  # from pageable memory, the copy may still be under way
    return copy


def snapshot(source: Memory) -> Memory:
    """A copy of device memory, taken after all earlier work, and complete on return."""
    copy = allocate(source.layout)
    with on_device(source.layout.device):
        check(cu.cuCtxSynchronize())  # any stream may still be writing it
        check(cu.cuMemcpyDtoD(copy.pointer, source.pointer, source.layout.bytes))
        check(cu.cuStreamSynchronize(0))
    return copy
