"""Compares tensors on the GPU, so that a large result need not come back."""

from __future__ import annotations

import ctypes
import math
from pathlib import Path

import numpy as np

from warptune.internal.cuda import driver, memory, nvrtc
from warptune.internal.cuda.driver import check, cu
from warptune.internal.dtypes import DATA_TYPES
from warptune.internal.integers import cdiv
from warptune.internal.tensors import Layout, Memory
from warptune_workers.deviation import Deviation

_MOST_WARPS = 4096
_PER_WARP = 1024


class Comparer:
    """Needs the device's context to be current."""

    def __init__(self, device: int) -> None:
        source = Path(__file__).with_name("compare.cu").read_text()
        ptx = nvrtc.ptx_for(source, driver.capability(device))
        self._module = check(cu.cuModuleLoadData(ptx + b"\0"))
        self._totals = memory.allocate(Layout((16 * _MOST_WARPS,), "uint8", device))

    def deviation(self, result: Memory, expected: Memory) -> Deviation:
        count = math.prod(result.layout.shape)
        dtype = DATA_TYPES[result.layout.dtype].onnx
        return self._run(b"deviation", result, expected, count, dtype)

    def identical(self, first: Memory, second: Memory) -> bool:
        return self._run(b"mismatches", first, second, first.layout.bytes // 2, 0).worst == 0

    def _run(self, name: bytes, first: Memory, second: Memory, count: int, dtype: int) -> Deviation:
        warps = min(cdiv(count, _PER_WARP), _MOST_WARPS)
        values = (first.pointer, second.pointer, self._totals.pointer, count, dtype)
        types = (*[ctypes.c_void_p] * 3, ctypes.c_longlong, ctypes.c_int)
        function = check(cu.cuModuleGetFunction(self._module, name))
        check(cu.cuLaunchKernel(function, warps, 1, 1, 32, 1, 1, 0, 0, (values, types), 0))
        totals = np.empty((warps, 2))
        check(cu.cuMemcpyDtoH(totals.ctypes.data, self._totals.pointer, totals.nbytes))
        if not np.isfinite(totals).all():
            return Deviation(math.inf, math.inf)
        return Deviation(float(totals[:, 0].sum()), float(totals[:, 1].max()))
