"""A GPU as a device, real or emulated."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

import warptune_emulator
from warptune.api import TimedFrom
from warptune.errors import DeviceError
from warptune.internal.cuda import driver, memory
from warptune.internal.cuda.driver import check, cu
from warptune.internal.dtypes import ITEM_BYTES, numpy_dtype
from warptune.internal.integers import cdiv
from warptune.internal.tensors import Layout, Memory
from warptune.operators.workload import Exact
from warptune.workloads import Workload
from warptune_workers import locks, timing
from warptune_workers.backends import graphs
from warptune_workers.backends.backend import (
    INPUT_GUARD,
    LEAST_ALIGNMENT,
    OUTPUT_GUARD,
    Call,
    Guarded,
)
from warptune_workers.backends.comparer import Comparer
from warptune_workers.backends.cuda_probes import CudaProbes
from warptune_workers.backends.nvml import Card
from warptune_workers.deviation import Deviation
from warptune_workers.devices import Device
from warptune_workers.disturbance import AlwaysQuiet, Sensor
from warptune_workers.limits import Limits
from warptune_workers.timing import Sampler

_BAND = 4096


class CudaBackend:
    methods = timing.GPU
    _slowest_rate = 2e10  # operations or bytes a second

    def __init__(self, device: Device) -> None:
        self._index = device.index
        check(cu.cuCtxSetCurrent(driver.primary_context(device.index)))
        self._stream = int(check(cu.cuStreamCreate(0)))
        self._comparer = Comparer(device.index)
        self._l2_bytes = driver.attribute(device.index, "L2_CACHE_SIZE")
        self._uuid = _uuid(device.index)

    def patience_s(self, workload: Workload) -> float:
        return 10 + (workload.flops + workload.bytes_moved) / self._slowest_rate

    def checking(self) -> AbstractContextManager[None]:
        return locks.exclusive(f"gpu-{self._uuid.hex}")

    def timing(self) -> AbstractContextManager[None]:
        return self.checking()

    def upload(self, array: NDArray[Any], *, skewed: bool) -> Memory:
        layout = Layout(array.shape, str(array.dtype), self._index)
        tensor = self._banded(layout, LEAST_ALIGNMENT * skewed, INPUT_GUARD)
        source = np.ascontiguousarray(array)
        check(cu.cuMemcpyHtoD(tensor.pointer, source.ctypes.data, array.nbytes))
        return tensor

    def scratch(self, shape: tuple[int, ...], dtype: str, poison: int) -> Guarded:
        tensor = self._banded(Layout(shape, dtype, self._index), LEAST_ALIGNMENT, OUTPUT_GUARD)
        size = tensor.layout.bytes
        if size:
            check(cu.cuMemsetD8(tensor.pointer, poison, size))
        band = Layout((_BAND,), "uint8", self._index)
        bands = [Memory(at, band, tensor) for at in (tensor.pointer - _BAND, tensor.pointer + size)]
        return Guarded(
            tensor, lambda: all((self.read(each) == OUTPUT_GUARD).all() for each in bands)
        )

    def workspace(self, size: int, poison: int) -> Guarded:
        return self.scratch((size,), "uint8", poison)

    def window(self, flat: Memory, start: int, shape: tuple[int, ...]) -> Memory:
        pointer = flat.pointer + start * ITEM_BYTES[flat.layout.dtype]
        return Memory(pointer, flat.layout._replace(shape=shape), flat)

    def synchronize(self) -> None:
        check(cu.cuCtxSynchronize())

    def read(self, tensor: Memory) -> NDArray[Any]:
        array = np.empty(tensor.layout.shape, numpy_dtype(tensor.layout.dtype))
        check(cu.cuMemcpyDtoH(array.ctypes.data, tensor.pointer, array.nbytes))
        return array

    def hold(self, answer: Exact) -> Memory:
        return self.upload(np.ascontiguousarray(answer).reshape(-1).view(np.uint8), skewed=False)

    def deviation(self, result: Memory, held: Memory) -> Deviation:
        return self._comparer.deviation(result, held)

    def identical(self, first: Memory, second: Memory) -> bool:
        return self._comparer.identical(first, second)

    def sampler(self, call: Call) -> Sampler:
        """Over sets of tensors, bound constants included, that outgrow L2 unless they are tiny."""
        fixed = call.workload.with_sizes(call.size)
        result = Layout(fixed.output.shape_at({}), fixed.output.dtype, self._index)
        sets, workspace = [], None
        for _ in range(graphs.set_count(fixed.bytes_moved, self._l2_bytes)):
            copies = {name: self._copy(tensor) for name, tensor in call.inputs.items()}
            kernel, inputs = Call(call.kernel, call.workload, call.size, copies).bound()
            size = Layout((kernel.workspace_bytes(**call.size),), "uint8", self._index)
            workspace = workspace or memory.allocate(size)
            extras = {
                "out": memory.allocate(result),
                "workspace": workspace,
                "stream": self._stream,
            }
            sets.append(partial(kernel, **inputs, **extras))
        least = 1 if self.methods is timing.EMULATED else graphs.least_calls(fixed)
        calls = sets * cdiv(least, len(sets))
        replay = graphs.capture(self._index, self._stream, calls)
        return graphs.replay_sampler(self._index, self._stream, replay, len(calls))

    def timed_from(self, workload: Workload) -> TimedFrom:
        return graphs.timed_from(workload.bytes_moved, self._l2_bytes)

    def sensor(self) -> Sensor:
        return self._probes

    def limits(self, workload: Workload) -> Limits:
        return self._probes.limits(workload)

    @cached_property
    def _probes(self) -> CudaProbes:
        multiprocessors = driver.attribute(self._index, "MULTIPROCESSOR_COUNT")
        return CudaProbes(self._index, self._stream, Card(self._uuid), multiprocessors)

    def _copy(self, tensor: Memory) -> Memory:
        copy = memory.allocate(tensor.layout)
        check(cu.cuMemcpyDtoD(copy.pointer, tensor.pointer, tensor.layout.bytes))
        return copy

    def _banded(self, layout: Layout, skew: int, guard: int) -> Memory:
        total = layout.bytes + skew + 2 * _BAND
        block = memory.allocate(Layout((total,), "uint8", self._index))
        for start in (0, total - _BAND - skew):
            check(cu.cuMemsetD8(block.pointer + start, guard, _BAND + skew))
        return Memory(block.pointer + _BAND + skew, layout, block)


def _uuid(index: int) -> UUID:
    """The same for a card, whichever number a process knows it by."""
    try:
        return UUID(bytes=bytes(check(cu.cuDeviceGetUuid(index)).bytes))
    except DeviceError as error:
        raise DeviceError(f"cuDeviceGetUuid: {error}") from None


class EmulatedBackend(CudaBackend):
    methods = timing.EMULATED
    _slowest_rate = 1e5

    def __init__(self, device: Device) -> None:
        warptune_emulator.install(device.key.removeprefix("emulator:"), shift_shared=True)
        super().__init__(device)

    def sensor(self) -> Sensor:
        return AlwaysQuiet()

    def patience_s(self, workload: Workload) -> float:
        return 50 + super().patience_s(workload)

    def checking(self) -> AbstractContextManager[None]:
        return locks.cpu_work()

    def upload(self, array: NDArray[Any], *, skewed: bool) -> Memory:
        """Nothing lies past its end, since the emulator catches a stray read itself."""
        skew = LEAST_ALIGNMENT * skewed
        block = memory.allocate(Layout((skew + array.nbytes,), "uint8", self._index))
        source = np.ascontiguousarray(array)
        check(cu.cuMemcpyHtoD(block.pointer + skew, source.ctypes.data, array.nbytes))
        return Memory(
            block.pointer + skew, Layout(array.shape, str(array.dtype), self._index), block
        )
