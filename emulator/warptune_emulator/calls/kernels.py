"""Modules, tensor maps and launches."""

from __future__ import annotations

import ctypes
import math
from ctypes import c_int32, c_uint32
from dataclasses import dataclass
from functools import partial

from warptune_emulator import ptx, tensor_maps
from warptune_emulator.calls.devices import SHARED_LIMITS
from warptune_emulator.context import Context
from warptune_emulator.errors import Code, require
from warptune_emulator.interpreter import Function, Launch, Triple
from warptune_emulator.state import Int, State, put, words
from warptune_emulator.tensor_maps import GlobalTensor

_MOST_DYNAMIC_SHARED = 8  # CUfunction_attribute
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_GPC_SIZES = (18, 18, 16, 16, 16, 16, 16, 16)  # in multiprocessors
_ATTRIBUTE_BYTES = 72


@dataclass(frozen=True)
class Loaded:
    function: Function
    context: Context


class Module(dict[str, int]):
    """Handles of functions, by name."""


class KernelCalls(State):
    def cuModuleLoadData(self, handle: int, image: int) -> None:
        context = self.unsafe("cuModuleLoadData")
        require(
            ctypes.string_at(image, 4) != b"\x7fELF", "only PTX is emulated", Code.NO_BINARY_FOR_GPU
        )
        source = ctypes.string_at(image).decode(errors="replace")
        target = ptx.target_of(source)
        needed = int(target[3:].rstrip("a"))
        fits = needed == self.capability if target.endswith("a") else needed <= self.capability
        require(fits, f"PTX for {target} cannot run on sm_{self.capability}", Code.INVALID_PTX)
        loaded = [Loaded(Function(entry, source), context) for entry in ptx.entries(source)]
        put(
            handle, self.register(Module({x.function.entry.name: self.register(x) for x in loaded}))
        )

    def cuModuleLoadDataEx(
        self, handle: int, image: int, count: Int, options: int, values: int
    ) -> None:
        self.cuModuleLoadData(handle, image)

    def cuModuleUnload(self, module: int) -> None:
        self.unsafe("cuModuleUnload")
        for function in self.forget(module, Module).values():
            self.forget(function, Loaded)

    def cuModuleGetFunction(self, function: int, module: int, name: int) -> None:
        functions, wanted = self.find(module, Module), ctypes.string_at(name).decode()
        require(wanted in functions, f"there is no kernel {wanted}", Code.NOT_FOUND)
        put(function, functions[wanted])

    def cuFuncSetAttribute(self, handle: int, attribute: Int, value: Int) -> None:
        function = self.find(handle, Loaded).function
        require(
            attribute == _MOST_DYNAMIC_SHARED, "that attribute is not emulated", Code.NOT_SUPPORTED
        )
        limit = SHARED_LIMITS[self.capability] - function.entry.shared.bytes
        require(value <= limit, f"a block may have {limit} dynamic shared bytes, not {value}")
        function.shared_limit = value

    def cuOccupancyMaxActiveClusters(self, count: int, handle: int, config: int) -> None:
        """Only for blocks whose shared memory leaves no room for a second on a multiprocessor."""
        function, shared = self.find(handle, Loaded).function, words(config, 7, c_uint32)[-1]
        kind, _, size = words(words(config + 40, 1)[0], 3, c_uint32)
        is_alone = SHARED_LIMITS[self.capability] // 2 < shared <= function.shared_limit
        known = kind == _CLUSTER_DIMENSION and self.capability >= 90 and is_alone
        require(known, "that occupancy is not emulated", Code.NOT_SUPPORTED)
        put(count, sum(gpc // size for gpc in _GPC_SIZES), c_int32)

    def cuTensorMapEncodeTiled(
        self, result: int, dtype: Int, rank: Int, base: int, extents: int, strides: int, box: int,
        steps: int, interleave: Int, swizzle: Int, promotion: Int, fill: Int,
    ) -> None:  # fmt: skip
        require(1 <= rank <= 5, "a tensor map's rank must be from 1 to 5")
        self._check_map(interleave, fill, words(steps, rank, c_uint32))
        tensor = GlobalTensor(dtype, base, words(extents, rank), words(strides, rank - 1), swizzle)
        encoded = tensor_maps.tiled(tensor, words(box, rank, c_uint32))
        ctypes.memmove(result, encoded, len(encoded))

    def cuTensorMapEncodeIm2col(
        self, result: int, dtype: Int, rank: Int, base: int, extents: int, strides: int, lower: int,
        upper: int, channels: Int, pixels: Int, steps: int, interleave: Int, swizzle: Int,
        promotion: Int, fill: Int,
    ) -> None:  # fmt: skip
        require(3 <= rank <= 5, "an im2col map's rank must be from 3 to 5")
        every = words(steps, rank, c_uint32)
        self._check_map(interleave, fill, [every[0], every[-1]])
        tensor = GlobalTensor(dtype, base, words(extents, rank), words(strides, rank - 1), swizzle)
        low, up = (words(corner, rank - 2, c_int32) for corner in (lower, upper))
        encoded = tensor_maps.im2col(tensor, low, up, channels, pixels, every)
        ctypes.memmove(result, encoded, len(encoded))

    def _check_map(self, interleave: int, fill: int, unit_steps: list[int]) -> None:
        require(self.capability >= 90, "tensor maps need sm_90", Code.NOT_SUPPORTED)
        plain = not interleave and not fill and set(unit_steps) == {1}
        require(plain, "interleaving, steps and NaN fill are not emulated", Code.NOT_SUPPORTED)

    def cuLaunchKernel(
        self, function: int, gx: Int, gy: Int, gz: Int, bx: Int, by: Int, bz: Int, shared: Int,
        stream: int, arguments: int, extra: int,
    ) -> None:  # fmt: skip
        require(not extra, "packed arguments are not emulated", Code.NOT_SUPPORTED)
        self._launch(function, (gx, gy, gz), (bx, by, bz), shared, stream, arguments, False)

    def cuLaunchKernelEx(self, config: int, function: int, arguments: int, extra: int) -> None:
        gx, gy, gz, bx, by, bz, shared = words(config, 7, c_uint32)
        (stream, attributes), (count,) = words(config + 32, 2), words(config + 48, 1, c_uint32)
        overlaps = False
        for i in range(count):
            kind, _, value = words(attributes + i * _ATTRIBUTE_BYTES, 3, c_uint32)
            known = kind == _PROGRAMMATIC_SERIALIZATION and self.capability >= 90
            require(known, f"launch attribute {kind} is not emulated here", Code.NOT_SUPPORTED)
            overlaps = bool(value)
        self._launch(function, (gx, gy, gz), (bx, by, bz), shared, stream, arguments, overlaps)

    def _launch(
        self,
        handle: int,
        grid: Triple,
        block: Triple,
        shared: int,
        stream: int,
        arguments: int,
        overlaps: bool,
    ) -> None:
        context, loaded = self.context(), self.find(handle, Loaded)
        require(loaded.context is context, "the kernel is another context's", Code.INVALID_HANDLE)
        _check_shape(loaded.function, grid, block, shared)
        parameters = _gather(loaded.function.entry.parameters, arguments)
        launch = Launch(
            loaded.function, grid, block, shared, parameters, overlaps, self.shift_shared
        )
        self.stream(stream).submit(partial(launch.run, context, self.counts))


def _check_shape(function: Function, grid: Triple, block: Triple, shared: int) -> None:
    entry, threads = function.entry, math.prod(block)
    require(min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) <= 65535, f"no grid is {grid}")
    most = math.prod(entry.attribute("maxntid") or [1024])
    require(0 < threads <= most and block[2] <= 64, f"{entry.name} cannot have blocks of {block}")
    needed = entry.attribute("reqntid")
    require(not needed or threads == math.prod(needed), f"{entry.name} needs blocks of {needed}")
    limit = function.shared_limit
    require(
        shared <= limit, f"{entry.name} asks for {shared} shared bytes, and has opted in to {limit}"
    )
    whole = grid[0] % function.cluster == 0 and function.cluster <= 8
    require(whole, f"{grid} is not whole clusters of {function.cluster}", Code.INVALID_CLUSTER_SIZE)


def _gather(parameters: ptx.Segment, arguments: int) -> bytes:
    packed, places = bytearray(parameters.bytes), parameters.places.values()
    for (offset, size), pointer in zip(places, words(arguments, len(places)), strict=True):
        packed[offset : offset + size] = ctypes.string_at(pointer, size)
    return bytes(packed)
