"""What all of the driver's entry points share: contexts, handles and the way that errors travel."""

from __future__ import annotations

import ctypes
import gc
import itertools
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from warptune_emulator.context import Context, Stream
from warptune_emulator.errors import Code, CudaError, require
from warptune_emulator.interpreter import Counts

Int = int
"""In an entry point's signature, a 32-bit argument. A plain `int` is a pointer or a size."""

RELAXED = 2
_T = TypeVar("_T")


def put(address: int, value: float, kind: Any = ctypes.c_uint64) -> None:
    if address:
        kind.from_address(address).value = value


def words(address: int, count: int, kind: Any = ctypes.c_uint64) -> list[int]:
    return list((kind * count).from_address(address)) if count else []


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int] = []
        self.capture_mode = 0


class State:
    def __init__(self, capability: int, devices: int, shift_shared: bool) -> None:
        self.capability, self.shift_shared = capability, shift_shared
        self.counts = Counts()
        self.calls: Counter[str] = Counter()
        self.messages: dict[int, bytes] = {}
        self.thread = _PerThread()
        self._handles: dict[int, object] = {}
        self._numbers = itertools.count(0x1000, 0x10)
        self._lock = threading.RLock()
        self.primaries = [self.register(Context(device)) for device in range(devices)]

    def answer(self, entry_point: Callable[..., None], *arguments: int) -> int:
        with self._lock:
            # A finalizer that freed memory in the middle of a call would find queues half run.
            collecting = gc.isenabled()
            gc.disable()
            self.calls[entry_point.__name__] += 1
            try:
                entry_point(*arguments)
            except CudaError as error:
                self.messages[error.code] = str(error).encode()
                return error.code
            except Exception:
                self.messages[Code.UNKNOWN] = traceback.format_exc().encode()
                return Code.UNKNOWN
            finally:
                if collecting:
                    gc.enable()
            return 0

    def register(self, thing: object) -> int:
        handle = next(self._numbers)
        self._handles[handle] = thing
        return handle

    def find(self, handle: int, kind: type[_T]) -> _T:
        thing = self._handles.get(handle)
        if not isinstance(thing, kind):
            raise CudaError(Code.INVALID_HANDLE, f"{handle:#x} is not a {kind.__name__}")
        return thing

    def forget(self, handle: int, kind: type[_T]) -> _T:
        thing = self.find(handle, kind)
        del self._handles[handle]
        return thing

    def context(self) -> Context:
        require(self.thread.contexts, "this thread has no current context", Code.INVALID_CONTEXT)
        context = self.find(self.thread.contexts[-1], Context)
        if context.fault is not None:
            raise context.fault
        return context

    def stream(self, handle: int) -> Stream:
        context = self.context()
        stream = context.streams[0] if handle in (0, 1) else self.find(handle, Stream)
        require(stream.context is context, "the stream is another context's", Code.INVALID_HANDLE)
        return stream

    def unsafe(self, what: str) -> Context:
        """The context, for a call that a graph cannot record."""
        context = self.context()
        for stream in context.streams:
            if stream.capture and stream.capture.strict and self.thread.capture_mode != RELAXED:
                stream.capture.spoiled = True
                raise CudaError(Code.STREAM_CAPTURE_UNSUPPORTED, f"{what} during a capture")
        return context
