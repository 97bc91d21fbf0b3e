"""Streams, events and graphs."""

from __future__ import annotations

from ctypes import c_float, c_int32

from warptune_emulator.context import Capture, Event, Stream
from warptune_emulator.errors import Code, CudaError, require
from warptune_emulator.state import RELAXED, Int, State, put


class StreamCalls(State):
    def cuStreamCreate(self, handle: int, flags: Int) -> None:
        context = self.context()
        context.streams.append(Stream(context, blocking=not flags & 1))
        put(handle, self.register(context.streams[-1]))

    def cuStreamDestroy(self, stream: int) -> None:
        self.forget(stream, Stream)  # its work still runs

    def cuStreamSynchronize(self, stream: int) -> None:
        self.stream(stream).synchronize()

    def cuStreamQuery(self, stream: int) -> None:
        """A caller that polls must get there in the end, so asking lets the work run."""
        waiting = bool(self.stream(stream).queue)
        self.cuStreamSynchronize(stream)
        require(not waiting, "the stream has work left", Code.NOT_READY)

    def cuStreamWaitEvent(self, stream: int, event: int, flags: Int) -> None:
        self.stream(stream).submit(self.find(event, Event).reach)

    def cuEventCreate(self, handle: int, flags: Int) -> None:
        self.context()
        put(handle, self.register(Event()))

    def cuEventDestroy(self, event: int) -> None:
        self.forget(event, Event)

    def cuEventRecord(self, handle: int, stream: int) -> None:
        event, queue = self.find(handle, Event), self.stream(stream)
        require(queue.capture is None, "events in graphs are not emulated", Code.NOT_SUPPORTED)
        event.clock_us = None
        queue.submit(lambda: setattr(event, "clock_us", queue.context.clock_us))
        event.reach = queue.marker()

    def cuEventSynchronize(self, event: int) -> None:
        context = self.context()
        try:
            self.find(event, Event).reach()
        except CudaError as fault:
            context.fault = fault
            raise

    def cuEventElapsedTime(self, milliseconds: int, start: int, end: int) -> None:
        first, last = (self.find(event, Event).clock_us for event in (start, end))
        if first is None or last is None:
            raise CudaError(Code.NOT_READY, "an event has not been reached")
        put(milliseconds, (last - first) / 1000, c_float)

    def cuThreadExchangeStreamCaptureMode(self, mode: int) -> None:
        cell = c_int32.from_address(mode)
        cell.value, self.thread.capture_mode = self.thread.capture_mode, cell.value

    def cuStreamBeginCapture(self, handle: int, mode: Int) -> None:
        stream = self.stream(handle)
        require(handle > 1, "stream 0 cannot be captured", Code.STREAM_CAPTURE_UNSUPPORTED)
        require(stream.capture is None, "the stream is being captured", Code.ILLEGAL_STATE)
        stream.capture = Capture(next(self._numbers), strict=mode != RELAXED)

    def cuStreamIsCapturing(self, stream: int, status: int) -> None:
        capture = self.stream(stream).capture
        put(status, 0 if capture is None else 1 + capture.spoiled, c_int32)

    def cuStreamGetCaptureInfo(
        self, stream: int, status: int, number: int, graph: int, nodes: int, edges: int, count: int
    ) -> None:
        self.cuStreamIsCapturing(stream, status)
        capture = self.stream(stream).capture
        put(number, capture.id if capture else 0)
        for unused in (graph, nodes, edges, count):
            put(unused, 0)

    def cuStreamEndCapture(self, handle: int, graph: int) -> None:
        stream = self.stream(handle)
        capture, stream.capture = stream.capture, None
        if capture is None:
            raise CudaError(Code.ILLEGAL_STATE, "the stream is not being captured")
        require(not capture.spoiled, "the capture has failed", Code.STREAM_CAPTURE_INVALIDATED)
        put(graph, self.register(capture))

    def cuGraphInstantiateWithFlags(self, executable: int, graph: int, flags: int) -> None:
        put(executable, self.register(tuple(self.find(graph, Capture).work)))

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        for work in self.find(executable, tuple):
            self.stream(stream).submit(work)

    def cuGraphDestroy(self, graph: int) -> None:
        self.forget(graph, Capture)

    def cuGraphExecDestroy(self, executable: int) -> None:
        self.forget(executable, tuple)
