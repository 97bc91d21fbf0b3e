"""Known kernels on the CPU: whether it is quiet, and what it can do at best."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from warptune.internal.cpu import load_library
from warptune.internal.host import HostCpu
from warptune.internal.integers import cdiv
from warptune.internal.stalls import watch_for_stalls
from warptune.internal.tensors import host_array
from warptune.operators.product import ProductWorkload
from warptune.workloads import Workload
from warptune_compiler.toolchain import cc
from warptune_workers.limits import Limits, best_rate
from warptune_workers.timing import Sampler, wall_clock

_LANES = {"avx512": 16, "avx2": 8, "sse2": 4, "neon": 4}
_CHAINS, _STEPS = 12, 100_000
_STREAMS = (1, 4, 8)
_LEAST_READ = 4 << 20  # bytes a thread in one call, so that starting the threads counts for little

_PROBE_S = 0.004
_MOST_SLOWDOWN = 1.7  # two threads on one core take twice as long


class CpuProbes:
    """A `Sensor`. Use it while holding the CPU's lock."""

    def __init__(self, host: HostCpu) -> None:
        self._threads, self._lanes = host.threads, _LANES[host.isa]
        values = {
            "LANES": self._lanes,
            "THREADS": self._threads,
            "CHAINS": _CHAINS,
            "STEPS": _STEPS,
            "BF16": int(host.bf16),
            "INT8_DOT": int(host.int8_dot),
        }
        defines = "".join(f"#define {name} {value}\n" for name, value in values.items())
        source = defines + Path(__file__).with_suffix(".c").read_text()
        self._library = load_library(cc.compile_c(source, host.isa))
        self._has_pairs = host.bf16
        self._flops_per_s: dict[str, float] = {}  # the best so far, of each known kernel

    def probe(self) -> str | None:
        """The kernel's time on one thread is its own baseline, which needs no quiet past."""
        alone_s = min(self._chain_s(1) for _ in range(2))
        if self._slowdown(alone_s) <= _MOST_SLOWDOWN:
            return None
        slowdown = self._slowdown(alone_s)  # once may be chance
        if slowdown <= _MOST_SLOWDOWN:
            return None
        return f"a known kernel took {slowdown:.1f} times as long on all cores as on one"

    def watch(self) -> Callable[[], str | None]:
        return watch_for_stalls()

    def limits(self, workload: Workload) -> Limits:
        rates = self._flops_per_s
        kernels = self.arithmetic(workload)
        for name, (sampler, flops) in kernels.items():
            rates[name] = max(rates.get(name, 0.0), best_rate(sampler, flops))
        peak = max(rates[name] for name in kernels)
        return Limits(bytes_per_s=self._bandwidth(workload.bytes_moved), flops_per_s=peak)

    def arithmetic(self, workload: Workload) -> dict[str, tuple[Sampler, int]]:
        """A kernel that only multiplies, and its operations, for each instruction of use here."""
        flops = 2 * self._lanes * _CHAINS * _STEPS * self._threads
        counts = {"multiply": flops}
        if self._has_pairs and workload.dtype == "bfloat16":
            counts["multiply_pairs"] = 2 * flops
        if isinstance(workload, ProductWorkload) and workload.quant and workload.types.a == "int8":
            steps = {"multiply_16_bits": 2, "multiply_small_pairs": 4, "multiply_bytes": 4}
            if workload.quant.bits == 4:  # only then do sums fit in 16 bits
                steps["multiply_8_bits"] = 4
            counts |= {name: n * flops for name, n in steps.items() if hasattr(self._library, name)}
        return {name: (wall_clock(self._library[name]), count) for name, count in counts.items()}

    def _bandwidth(self, size: int) -> float:
        """Over as many bytes as the workload's, so that the caches hold as much of either."""
        row_bytes = 4 * self._lanes * self._threads * max(_STREAMS)
        rows = cdiv(size, row_bytes)
        data = host_array((rows * row_bytes // 4,), np.dtype(np.float32))
        data[:] = 1
        repeats = cdiv(_LEAST_READ * self._threads, data.nbytes)
        rates = []
        for streams in _STREAMS:
            read = partial(
                self._library[f"read_{streams}"],
                ctypes.c_void_p(data.ctypes.data),
                ctypes.c_long(rows * max(_STREAMS) // streams),
                ctypes.c_long(repeats),
            )
            rates.append(best_rate(wall_clock(read), data.nbytes * repeats))
        return max(rates)

    def _slowdown(self, alone_s: float) -> float:
        """Of the fastest of a few calls. A thread that has just woken may share a core at first."""
        end = time.perf_counter() + _PROBE_S
        times = [self._chain_s(self._threads)]
        while time.perf_counter() < end:
            times.append(self._chain_s(self._threads))
        return min(times) / alone_s

    def _chain_s(self, threads: int) -> float:
        start = time.perf_counter()
        self._library.follow_chain(threads)
        return time.perf_counter() - start
