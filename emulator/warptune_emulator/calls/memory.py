"""Allocations and copies."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from warptune_emulator.context import MEMORY_BYTES
from warptune_emulator.state import Int, State, put


class MemoryCalls(State):
    def cuMemAlloc(self, pointer: int, size: int) -> None:
        put(pointer, self.unsafe("cuMemAlloc").allocate(size))

    def cuMemFree(self, pointer: int) -> None:
        self.unsafe("cuMemFree").free(pointer)

    def cuMemcpyHtoD(self, to: int, source: int, size: int) -> None:
        """Like the real one, it may return once the data is staged."""
        self.stream(0).synchronize()
        self.cuMemcpyHtoDAsync(to, source, size, 0)

    def cuMemcpyHtoDAsync(self, to: int, source: int, size: int, stream: int) -> None:
        staged = ctypes.string_at(source, size)
        self._submit(stream, lambda: ctypes.memmove(to, staged, size), size, to)

    def cuMemcpyDtoH(self, to: int, source: int, size: int) -> None:
        self.cuMemcpyDtoHAsync(to, source, size, 0)
        self.stream(0).synchronize()

    def cuMemcpyDtoHAsync(self, to: int, source: int, size: int, stream: int) -> None:
        self._submit(stream, lambda: ctypes.memmove(to, source, size), size, source)

    def cuMemcpyDtoD(self, to: int, source: int, size: int) -> None:
        self.cuMemcpyDtoDAsync(to, source, size, 0)

    def cuMemcpyDtoDAsync(self, to: int, source: int, size: int, stream: int) -> None:
        self._submit(stream, lambda: ctypes.memmove(to, source, size), size, to, source)

    def cuMemsetD8(self, to: int, value: Int, size: int) -> None:
        self.cuMemsetD8Async(to, value, size, 0)

    def cuMemsetD8Async(self, to: int, value: Int, size: int, stream: int) -> None:
        self._submit(stream, lambda: ctypes.memset(to, value & 255, size), size, to)

    def cuMemsetD16(self, to: int, value: Int, count: int) -> None:
        self._fill(to, (value & 0xFFFF).to_bytes(2, "little") * count)

    def cuMemsetD32(self, to: int, value: Int, count: int) -> None:
        self._fill(to, value.to_bytes(4, "little") * count)

    def cuMemGetInfo(self, free: int, total: int) -> None:
        put(free, MEMORY_BYTES - sum(self.context().sizes.values()))
        put(total, MEMORY_BYTES)

    def _fill(self, to: int, data: bytes) -> None:
        self._submit(0, lambda: ctypes.memmove(to, data, len(data)), len(data), to)

    def _submit(self, stream: int, move: Callable[[], object], size: int, *pointers: int) -> None:
        context = self.context()

        def check() -> None:
            for pointer in pointers:
                context.require_memory(pointer, size)

        def work() -> None:
            check()  # again, since a graph can outlive its memory
            move()

        check()
        self.stream(stream).submit(work)
