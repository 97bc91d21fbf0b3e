"""One device's memory and streams. Work waits in its stream until something needs it done."""

from __future__ import annotations

import ctypes
import mmap
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from warptune_emulator.errors import Code, CudaError, require

MEMORY_BYTES = 16 << 30
Task = Callable[[], None]


@dataclass(eq=False)
class Capture:
    id: int
    strict: bool  # forbids unsafe calls, unless a thread has relaxed its own mode
    work: list[Task] = field(default_factory=list)
    spoiled: bool = False


@dataclass(eq=False)
class Stream:
    context: Context
    blocking: bool = True  # is ordered with the legacy stream
    capture: Capture | None = None
    queue: deque[Task] = field(default_factory=deque)
    submitted: int = 0

    def submit(self, work: Task) -> None:
        if self.capture is not None:
            require(
                not self.capture.spoiled, "the capture has failed", Code.STREAM_CAPTURE_INVALIDATED
            )
            self.capture.work.append(work)
            return
        for other in self._ordered_with():
            if other.capture is not None:
                other.capture.spoiled = True
                raise CudaError(Code.STREAM_CAPTURE_IMPLICIT, "stream 0 would join a capture")
            if other.queue:
                self._append(other.marker())
        self._append(work)

    def marker(self) -> Task:
        """Calling it finishes what has been submitted up to now."""
        position = self.submitted

        def finish() -> None:
            while self.submitted - len(self.queue) < position:
                self.queue.popleft()()

        return finish

    def synchronize(self) -> None:
        if self.capture is not None:
            self.capture.spoiled = True
            raise CudaError(Code.STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured")
        self.submit(lambda: None)
        try:
            self.marker()()
        except CudaError as fault:
            self.context.fault = fault
            raise

    def _append(self, work: Task) -> None:
        self.queue.append(work)
        self.submitted += 1

    def _ordered_with(self) -> list[Stream]:
        legacy, *others = self.context.streams
        if self is legacy:
            return [stream for stream in others if stream.blocking]
        return [legacy] if self.blocking else []


@dataclass(eq=False)
class Event:
    reach: Task = lambda: None
    clock_us: float | None = None


class Context:
    def __init__(self, device: int) -> None:
        self.device = device
        self.fault: CudaError | None = None  # sticky
        self.clock_us = 0.0
        self.streams = [Stream(self)]
        self.sizes: dict[int, int] = {}
        self._pages: dict[int, mmap.mmap] = {}

    def synchronize(self) -> None:
        for stream in self.streams:
            stream.synchronize()

    def allocate(self, size: int) -> int:
        require(size, "cannot allocate 0 bytes")
        fits = size + sum(self.sizes.values()) <= MEMORY_BYTES
        require(fits, f"cannot allocate {size} bytes", Code.OUT_OF_MEMORY)
        pages = mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # 256-byte alignment and no more, as the driver promises, and a gap on either side.
        pointer = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + 256
        ctypes.memset(pointer, 0xEE, min(size, 64 << 20))
        self.sizes[pointer], self._pages[pointer] = size, pages
        return pointer

    def free(self, pointer: int) -> None:
        require(pointer in self.sizes, f"{pointer:#x} is not an allocation")
        for stream in self.streams:
            if stream.capture is None and stream.queue:
                stream.synchronize()
        del self.sizes[pointer], self._pages[pointer]

    def require_memory(self, pointer: int, size: int) -> None:
        inside = (base <= pointer <= base + held - size for base, held in self.sizes.items())
        require(any(inside), f"{size} bytes at {pointer:#x} are not device memory")
