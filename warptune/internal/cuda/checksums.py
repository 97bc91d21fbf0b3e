"""Checksums of device memory, taken where it lies."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from warptune.internal.cuda import driver, memory, nvrtc
from warptune.internal.cuda.driver import check, cu
from warptune.internal.integers import cdiv
from warptune.internal.tensors import Layout

_REGION = np.dtype([(name, np.uint64) for name in ("address", "bytes", "first_block", "sum")])
_MOST_REGIONS = 4096  # in one launch
_PART_BYTES, _THREADS = 64 << 10, 256  # of a block


def checksums(device: int, regions: Sequence[range], stream: int) -> list[int]:
    """Of what these addresses hold after the stream's earlier work. It waits for that stream."""
    kernel = _kernel_on(device)
    batches = (regions[i : i + _MOST_REGIONS] for i in range(0, len(regions), _MOST_REGIONS))
    with driver.on_device(device):
        return [each for batch in batches for each in kernel.run(batch, stream)]


class _Kernel:
    def __init__(self, device: int) -> None:
        source = Path(__file__).with_suffix(".cu").read_text()
        ptx = nvrtc.ptx_for(source, driver.capability(device))
        with driver.on_device(device):
            module = check(cu.cuModuleLoadData(ptx + b"\0"))
            self._function = check(cu.cuModuleGetFunction(module, b"checksums"))
        self._table = memory.allocate(Layout((_MOST_REGIONS * _REGION.itemsize,), "uint8", device))
        self._lock = threading.Lock()  # of the table

    def run(self, regions: Sequence[range], stream: int) -> list[int]:
        rows, blocks = [], 0
        for each in regions:
            rows.append((each.start, len(each), blocks, 0))
            blocks += cdiv(len(each), _PART_BYTES) or 1
        table, pointer = np.array(rows, _REGION), self._table.pointer
        arguments = (pointer, len(rows), _PART_BYTES), (ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
        sizes = blocks, 1, 1, _THREADS, 1, 1
        with self._lock:
            check(cu.cuMemcpyHtoDAsync(pointer, table.ctypes.data, table.nbytes, stream))
            check(cu.cuLaunchKernel(self._function, *sizes, 0, stream, arguments, 0))
            check(cu.cuMemcpyDtoHAsync(table.ctypes.data, pointer, table.nbytes, stream))
            check(cu.cuStreamSynchronize(stream))
        return list(map(int, table["sum"]))


@cache
def _kernel_on(device: int) -> _Kernel:
    return _Kernel(device)
