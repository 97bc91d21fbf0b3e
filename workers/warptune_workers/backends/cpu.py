"""The host as a device. Page protection turns stray accesses into faults."""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.api import TimedFrom
from warptune.errors import DeviceError
from warptune.internal.dtypes import numpy_dtype
from warptune.internal.host import host_cpu
from warptune.internal.integers import cdiv, round_up
from warptune.internal.large_pages import map_large_pages
from warptune.operators.workload import Exact
from warptune.workloads import Workload
from warptune_compiler.targets import CpuTarget, parse_target
from warptune_workers import locks, timing
from warptune_workers.backends.backend import (
    INPUT_GUARD,
    LEAST_ALIGNMENT,
    OUTPUT_GUARD,
    Call,
    Guarded,
)
from warptune_workers.backends.cpu_probes import CpuProbes
from warptune_workers.deviation import Deviation, deviation, same_bits
from warptune_workers.disturbance import Sensor
from warptune_workers.limits import Limits
from warptune_workers.reference.cases import window
from warptune_workers.timing import Sampler

Bytes = NDArray[np.uint8]

_FENCE = 16 * mmap.PAGESIZE
_NO_ACCESS = 0
_MOST_COPIES = 128
_CACHE_LINE = 64
_SLOWEST_RATE = 2e7  # operations or bytes a second

_libc = ctypes.CDLL(None, use_errno=True)


class CpuBackend:
    methods = timing.CPU

    def patience_s(self, workload: Workload) -> float:
        return 20 + (workload.flops + workload.bytes_moved) / _SLOWEST_RATE

    def checking(self) -> AbstractContextManager[None]:
        return locks.cpu_work()

    @contextmanager
    def timing(self) -> Iterator[None]:
        with locks.exclusive(locks.CPU):
            yield
            timing.wait_for_spinning_threads()  # or they would disturb the lock's next holder

    def upload(self, array: NDArray[Any], *, skewed: bool) -> NDArray[Any]:
        """Read-only, and against a fence: at its end, or if skewed just short of its start."""
        pages = _fenced(array.nbytes + LEAST_ALIGNMENT)
        start = LEAST_ALIGNMENT if skewed else len(pages) - array.nbytes
        pages[:start] = pages[start + array.nbytes :] = INPUT_GUARD
        tensor = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        tensor[...] = array
        _protect(pages, mmap.PROT_READ)
        return tensor

    def scratch(self, shape: tuple[int, ...], dtype: str, poison: int) -> Guarded:
        element = numpy_dtype(dtype)
        octets, intact = _banded(math.prod(shape) * element.itemsize, LEAST_ALIGNMENT, poison)
        return Guarded(octets.view(element).reshape(shape), intact)

    def workspace(self, size: int, poison: int) -> Guarded:
        return _banded(size, 0, poison)

    def window(self, flat: NDArray[Any], start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        return window(flat, start, shape)

    def synchronize(self) -> None:
        """A call on the CPU returns when it is done."""

    def read(self, tensor: NDArray[Any]) -> NDArray[Any]:
        return tensor

    def hold(self, answer: Exact) -> Exact:
        return answer

    def deviation(self, result: NDArray[Any], held: Exact) -> Deviation:
        return deviation(result, held)

    def identical(self, first: NDArray[Any], second: NDArray[Any]) -> bool:
        return same_bits(first, second)

    def sampler(self, call: Call) -> Sampler:
        """One set of tensors, in ordinary memory: the caches hold whatever fits in them.

        For cold weights, the calls rotate through several bound copies of the constants.
        """
        copies = {name: aligned_copy(tensor) for name, tensor in call.inputs.items()}
        placed = Call(call.kernel, call.workload, call.size, copies)
        out = _aligned(
            call.workload.output.shape_at(call.size), numpy_dtype(call.workload.output.dtype)
        )
        bound = (placed.bound() for _ in range(_weight_copies(call.workload.with_sizes(call.size))))
        calls = [partial(kernel, **inputs, out=out) for kernel, inputs in bound]
        if len(calls) == 1:
            return timing.wall_clock(calls[0])
        for each in calls:
            each()  # a kernel's first call plans its launches
        rotation = itertools.cycle(calls)
        return timing.wall_clock(lambda: next(rotation)())

    def timed_from(self, workload: Workload) -> TimedFrom:
        other_copies = (_weight_copies(workload) - 1) * workload.constant_bytes
        fits = workload.bytes_moved + other_copies <= _cache_bytes()
        return "cache" if fits else "memory"

    def sensor(self) -> Sensor:
        return self._probes

    def limits(self, workload: Workload) -> Limits:
        return self._probes.limits(workload)

    @cached_property
    def _probes(self) -> CpuProbes:
        return CpuProbes(host_cpu())


def _cache_bytes() -> int:
    target = parse_target("cpu")
    assert isinstance(target, CpuTarget)
    return target.cache_bytes


def _weight_copies(workload: Workload) -> int:
    """With cold weights, so many that the others push each one out of the caches."""
    size, cache_bytes = workload.constant_bytes, _cache_bytes()
    if not workload.cold_weights or not 0 < size <= cache_bytes:
        return 1
    return min(cdiv(cache_bytes, size) + 1, _MOST_COPIES)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """On a cache line, so that a time does not depend on where the allocator happened to be."""
    copy = _aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return block[start : start + size].view(dtype).reshape(shape)


def _banded(size: int, skew: int, poison: int) -> Guarded:
    pages = _fenced(size + 2 * mmap.PAGESIZE)
    start = mmap.PAGESIZE + skew
    pages[start : start + size] = poison
    pages[:start] = pages[start + size :] = OUTPUT_GUARD
    bands = (pages[:start], pages[start + size :])
    return Guarded(
        pages[start : start + size], lambda: all((b == OUTPUT_GUARD).all() for b in bands)
    )


def _fenced(size: int) -> Bytes:
    """Whole pages that hold `size` bytes, between pages that cannot be touched."""
    inside = round_up(size, mmap.PAGESIZE)
    region = np.frombuffer(map_large_pages(inside + 2 * _FENCE), np.uint8)
    _protect(region[:_FENCE], _NO_ACCESS)
    _protect(region[-_FENCE:], _NO_ACCESS)
    return region[_FENCE:-_FENCE]


def _protect(pages: Bytes, access: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), access):
        raise DeviceError(f"mprotect: {os.strerror(ctypes.get_errno())}")
