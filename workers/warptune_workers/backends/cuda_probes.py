"""Known kernels on a GPU: whether it is quiet, and what it can do at best."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from warptune.internal.cuda import driver, memory, nvrtc
from warptune.internal.cuda.driver import check, cu
from warptune.internal.dtypes import numpy_dtype
from warptune.internal.tensors import Layout, Memory
from warptune.operators.fused import FusedWorkload
from warptune.workloads import Workload
from warptune_compiler.intrinsics import mma, tma, wgmma
from warptune_compiler.intrinsics.mma import TENSOR_OPS, TensorOp
from warptune_compiler.intrinsics.spelling import c_type
from warptune_compiler.ir.types import DTYPES, F32
from warptune_workers.backends import graphs
from warptune_workers.backends.nvml import Card
from warptune_workers.limits import Limits, best_rate
from warptune_workers.timing import Sampler

_STEPS = 1024
_SHORT_CHAIN, _LONG_CHAIN = 64, 1536  # times the steps; the long one spans several time slices
_MOST_SLOWDOWN, _MOST_SLOWDOWN_SHARED = 1.5, 1.15  # the second, where others are on the card
_THREADS, _BLOCKS_EACH = 256, 2  # on each multiprocessor
_SUMS = 64  # of each thread
_VECTOR_BYTES = 16
_OPERAND_BYTES = 32 << 10
_PRELUDE = f"""\
#define OPERAND_BYTES {_OPERAND_BYTES}
typedef float f32;
typedef unsigned u32;
typedef unsigned long long u64;
__device__ u32 shared_address(const void* pointer) {{ return __cvta_generic_to_shared(pointer); }}
"""


class CudaProbes:
    """A `Sensor`. It needs the device's context to be current, and its lock held."""

    def __init__(
        self, device: int, stream: int, card: Card, multiprocessors: int, steps: int = _STEPS
    ) -> None:
        self._device, self._stream, self._card, self._steps = device, stream, card, steps
        self._blocks = _BLOCKS_EACH * multiprocessors
        self._l2_bytes = driver.attribute(device, "L2_CACHE_SIZE")
        self._out = memory.allocate(Layout((4 * _THREADS,), "uint8", device))
        self._short, self._long = (
            self._sampler("follow_chain", blocks=1, steps=factor * steps)
            for factor in (_SHORT_CHAIN, _LONG_CHAIN)
        )

    def probe(self) -> str | None:
        """Processes share a GPU in time slices. A short kernel fits in one, a long one does not."""
        if throttling := self._card.throttling():
            return throttling
        others = self._card.other_processes()
        most = _MOST_SLOWDOWN_SHARED if others else _MOST_SLOWDOWN
        expected_us = min(self._short(0) for _ in range(3)) * _LONG_CHAIN / _SHORT_CHAIN
        if self._long(0) <= most * expected_us:
            return None
        slowdown = self._long(0) / expected_us  # once may be chance
        if slowdown <= most:
            return None
        cause = f"a known kernel took {slowdown:.1f} times as long as it should"
        return f"{cause}; other processes on the GPU: {others}" if others else cause

    def watch(self) -> Callable[[], str | None]:
        before = self._card.throttling()
        return lambda: before

    def limits(self, workload: Workload) -> Limits:
        return Limits(bytes_per_s=self._bandwidth(workload), flops_per_s=self._rate(workload))

    def _bandwidth(self, workload: Workload) -> float:
        in_l2 = graphs.timed_from(workload.bytes_moved, self._l2_bytes) == "cache"
        size, passes = (self._l2_bytes // 4, 32) if in_l2 else (8 * self._l2_bytes, 1)
        data = memory.allocate(Layout((size,), "uint8", self._device))
        check(cu.cuMemsetD8(data.pointer, 0, size))
        count = size // _VECTOR_BYTES
        read = self._sampler("read", 4 * self._blocks, passes, data=data.pointer, count=count)
        return best_rate(read, size * passes)

    def _rate(self, workload: Workload) -> float:
        """On tensor cores, unless the workload is float32 and forbids their rounding."""
        dtype = workload.types.a if isinstance(workload, FusedWorkload) else workload.dtype
        if driver.capability(self._device) not in TENSOR_OPS[dtype].capabilities:
            dtype = workload.dtype  # to which a kernel widens the operands
        plain = dtype == "float32" and not getattr(workload, "allow_tf32", False)
        op = None if plain else TENSOR_OPS[dtype]
        products = op.depth if op else 1
        flops = 2 * self._blocks * _THREADS * _SUMS * products * self._steps
        data = self._random_operands(dtype)
        multiply = self._sampler("multiply", self._blocks, self._steps, op, data=data.pointer)
        return best_rate(multiply, flops)

    def _random_operands(self, dtype: str) -> Memory:
        count, most = _OPERAND_BYTES // DTYPES[dtype].bytes, 127 if dtype == "int8" else 1
        values = np.random.default_rng(0).uniform(-most, most, count).astype(numpy_dtype(dtype))
        data = memory.allocate(Layout((count,), dtype, self._device))
        check(cu.cuMemcpyHtoD(data.pointer, values.ctypes.data, values.nbytes))
        return data

    def _sampler(
        self,
        name: str,
        blocks: int,
        steps: int,
        op: TensorOp | None = None,
        *,
        data: int = 0,
        count: int = 0,
    ) -> Sampler:
        function = check(cu.cuModuleGetFunction(_module(self._device, op), name.encode()))
        values = (data, self._out.pointer, count, steps)
        types = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
        threads = _THREADS if blocks > 1 else 32
        shape = (blocks, 1, 1, threads, 1, 1)
        launch = partial(cu.cuLaunchKernel, function, *shape, 0, self._stream, (values, types), 0)
        replay = graphs.capture(self._device, self._stream, [lambda: check(launch())])
        return graphs.replay_sampler(self._device, self._stream, replay, 1)


@cache
def _module(device: int, op: TensorOp | None) -> Any:
    """With an `op`, `multiply` uses the fastest instruction that the templates have for it."""
    capability = nvrtc.known_capability(driver.capability(device))
    arch, parts = f"sm_{capability}", [_PRELUDE]
    sums = op.sums if op else F32
    parts.append(f"typedef {c_type(sums)} Sum;\n#define PIN pin_{sums}")
    if op is not None and capability == 90:
        rows = wgmma.Descriptor(k_major=True, swizzle_bytes=128, panel_bytes=0)
        multiply = wgmma.wgmma(op, 2 * _SUMS, rows, rows)
        controls = (wgmma.wgmma_fence, wgmma.wgmma_commit, wgmma.wgmma_wait(0), wgmma.pin(op.sums))
        parts += [each.definition for each in (multiply, tma.proxy_fence, *controls)]
        parts.append(f"#define WGMMA {multiply.name}")
        arch = "sm_90a"
    elif op is not None:
        multiply = mma.mma(op)
        parts += [multiply.definition, f"#define MMA {multiply.name}"]
    source = "\n".join([*parts, Path(__file__).with_suffix(".cu").read_text()])
    return check(cu.cuModuleLoadData(nvrtc.compile_cuda(source, arch).ptx + b"\0"))
