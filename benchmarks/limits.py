"""What a device can do at best, measured: its bandwidth and its rate of multiplying."""

import ctypes
from functools import cache

import numpy as np

from warptune.internal.cpu import load_library
from warptune.internal.host import host_cpu
from warptune.internal.tensors import host_array
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.cpu.vectors import Vectors
from warptune_compiler.toolchain import cc

STREAMS = (1, 2, 4, 8)
CHAINS, TURNS = 12, 200_000
SOURCE = """
typedef float V __attribute__((vector_size(4 * LANES)));
volatile V sink, seed;

#define READ(STREAMS) void read_##STREAMS(const V* data, long count) {       \\
  const long each = count / THREADS / STREAMS;                               \\
  _Pragma("omp parallel for num_threads(THREADS)")                           \\
  for (int t = 0; t < THREADS; ++t) {                                        \\
    V sums[STREAMS] = {0};                                                   \\
    for (long i = 0; i < each; ++i)                                          \\
      _Pragma("GCC unroll 8") for (int s = 0; s < STREAMS; ++s) {            \\
        __builtin_prefetch(data + (t * STREAMS + s) * each + i + 8);         \\
        sums[s] += data[(t * STREAMS + s) * each + i];                       \\
      }                                                                      \\
    _Pragma("GCC unroll 8") for (int s = 0; s < STREAMS; ++s) sink = sums[s]; \\
  }                                                                          \\
}
READ(1) READ(2) READ(4) READ(8)

void multiply(void) {
  _Pragma("omp parallel num_threads(THREADS)") {
    V x[CHAINS], y = seed;
    _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; ++i) x[i] = seed;
    for (int turn = 0; turn < TURNS; ++turn)
      _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; ++i) x[i] = x[i] * y + y;
    _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; ++i) sink = x[i];
  }
}
"""


def _lanes():
    return Vectors(parse_target("cpu")).lanes


@cache
def _library():
    source = SOURCE
    for name, value in {
        "LANES": _lanes(),
        "THREADS": host_cpu().threads,
        "CHAINS": CHAINS,
        "TURNS": TURNS,
    }.items():
        source = source.replace(name, str(value))
    return load_library(cc.compile_c(source, host_cpu().isa))


def cpu_probes(workload):
    """Calls by kind, each with the bytes or operations that it does.

    The bytes are as many as the workload's, so that the caches hold as much of either.
    """
    data = host_array((workload.bytes_moved // 4,), np.dtype(np.float32))
    data[:] = 1
    arguments = ctypes.c_void_p(data.ctypes.data), ctypes.c_long(data.size // _lanes())
    readers = [_library()[f"read_{n}"] for n in STREAMS]
    reads = [(lambda read=read, held=data: read(*arguments), data.nbytes) for read in readers]
    flops = 2 * _lanes() * CHAINS * TURNS * host_cpu().threads
    return {"bytes": reads, "flops": [(_library().multiply, flops)]}


def gpu_probes(workload):
    import torch

    source = torch.ones(1 << 28, dtype=torch.float32, device="cuda")
    copy = torch.empty_like(source)
    a, b = torch.randn(2, 4096, 4096, device="cuda").to(getattr(torch, workload.dtype))
    moves = [(lambda: copy.copy_(source), 2 * source.nbytes), (source.sum, source.nbytes)]
    return {"bytes": moves, "flops": [(lambda: a @ b.T, 2 * 4096**3)]}
