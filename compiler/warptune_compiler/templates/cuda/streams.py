"""Streams windows of global tensors through a ring in shared memory, by TMA or by cp.async."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from warptune.internal.integers import cdiv
from warptune_compiler.allocator import Request
from warptune_compiler.intrinsics.async_copy import copy_async
from warptune_compiler.intrinsics.eviction import Eviction, prefetch_line
from warptune_compiler.intrinsics.tma import prefetch_map, proxy_fence, tma_load
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import (
    Expr,
    cast,
    ceil_div,
    const,
    lanes_of,
    minimum,
    select,
    vector,
    wrap,
)
from warptune_compiler.ir.memory import Index, Ref, Ring, Tensor, TensorMap
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import U16, U32, bits
from warptune_compiler.templates.cuda.cost import LINE_BYTES
from warptune_compiler.templates.cuda.epilogue import widest
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.tiles import Layout, Tile, spread

LARGEST_BOX = 256  # elements along any axis
_PRODUCER_REGISTERS = 40  # after reallocation


class PlainLayout(Layout):
    """Neither swizzled nor padded, in panels that are one TMA box wide."""

    @property
    def width(self) -> int:
        return self.inner >> (cdiv(self.inner, LARGEST_BOX) - 1).bit_length()

    @property
    def align(self) -> int:
        return 128

    @property
    def size(self) -> int:
        return self.outer * self.inner

    def declare(self, b: Builder, name: str, ring: Ring | None = None) -> Tile:
        return _PlainTile(self, b.shared(name, self.type, [self.size], self.align, ring))


class _PlainTile(Tile):
    def at(self, outer: Index, inner: Index, lines_on: Index = 0) -> Ref:
        inner, width = wrap(inner), self.layout.width
        return self.panel(inner // width, wrap(outer) + lines_on).shifted(inner % width)


@dataclass(frozen=True)
class Source:
    """A tensor of [batch, line, element] in global memory, which reads as zero past its ends."""

    tensor: Tensor
    contiguous: Expr  # reads start at multiples of what divides this
    order: Tensor | None = None  # the element to read at each position of a line

    @property
    def run(self) -> int:
        """The elements that one access can read."""
        return 1 if self.order else widest(self.tensor.type, self.contiguous)

    @property
    def is_aligned(self) -> bool:
        return self.run * self.tensor.type.bytes == 16

    def has(self, line: Expr, element: Expr) -> Expr:
        return (line < self.tensor.shape[1]) & (element < self.tensor.shape[2])

    def read(self, b: Builder, batch: Expr, line: Expr, start: Expr, count: int) -> Expr:
        """The bits of `count` elements, at most 16 bytes, from a multiple of `count` on."""
        run = min(count, self.run)
        pieces = []
        for i in range(0, count, run):
            element = start + i
            if self.order:
                element = b.let("element", self.order[minimum(element, self.tensor.shape[2] - 1)])
            words = self.tensor.at(batch, line, element).load(bits(run * self.tensor.type.bytes))
            pieces.append(b.let("run", select(self.has(line, start + i), words, 0)))
        if len(pieces) == 1:
            return pieces[0]
        if pieces[0].type == U16:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [cast(low, U32) | cast(high, U32) << 16 for low, high in pairs]
        return vector(*(word for piece in pieces for word in lanes_of(piece)))

    def repacked(self, b: Builder, length: int, threads: int, overlaps: bool) -> Source:
        """A copy, in order and with lines of `length`, that a launch makes for one batch item."""
        type, lines = self.tensor.type, self.tensor.shape[1]
        copy, run = b.workspace("repacked", type, [1, lines, length]), 16 // type.bytes
        across = length // run
        blocks = ceil_div(lines * across, threads)
        with b.launch("repack", blocks, threads, overlaps=overlaps) as (block, thread):
            index = b.let("index", block * threads + thread)
            line, start = b.let("line", index // across), b.let("start", index % across * run)
            with b.when(line < lines):
                b.store(copy.at(0, line, start), self.read(b, const(0), line, start, run))
        return Source(copy, const(length))


@dataclass(frozen=True)
class Stream:
    """One buffer of a ring. `corner` gives the batch, line and element of the window at some k."""

    name: str
    source: Source
    corner: Callable[[Expr], tuple[Expr, Expr, Expr]]
    is_weights: bool = True


@dataclass(frozen=True)
class RingDesign:
    layouts: Sequence[Layout]  # of one stage of each stream
    stages: int
    by_tma: bool
    evict: Eviction  # for the weights
    prefetches: bool  # the weights' first stages, while the previous launch ends
    consumer_registers: int | None = None  # if they take some of the producer's
    feeds_wgmma: bool = False

    @property
    def producer_threads(self) -> int:
        """Registers are reallocated between whole warpgroups."""
        return 0 if not self.by_tma else 128 if self.consumer_registers else 32

    @property
    def stage_bytes(self) -> int:
        return sum(layout.size * layout.type.bytes for layout in self.layouts)

    def requests(self) -> list[Request]:
        return [layout.request(self.stages) for layout in self.layouts]


class RingLoop:
    """A main loop over a block's share of k. Run `each_step` inside `consumers`."""

    def __init__(
        self, b: Builder, design: RingDesign, streams: Sequence[Stream], cut: Partition, work: Work
    ) -> None:
        self._b, self._design, self._streams = b, design, streams
        self._k, self._depth, self._steps = work.k, cut.k, cut.steps
        self._threads = b.group.threads - design.producer_threads
        if design.prefetches:
            self._prefetch()
        if design.by_tma:
            self._pipe = Pipeline.of_boxes(
                b, design.stages, design.stage_bytes, self._threads // 32
            )
        else:
            self._pipe = Pipeline.of_copies(b, design.stages)
        self.tiles = [
            layout.declare(b, f"{stream.name}_tile", self._pipe.ring)
            for layout, stream in zip(design.layouts, streams, strict=True)
        ]

    @contextmanager
    def consumers(self) -> Iterator[None]:
        b, design = self._b, self._design
        if not design.by_tma:
            yield
            return
        with b.role("consumers", 0, self._threads, design.consumer_registers):
            yield
        leads = b.group.thread.eq(self._threads)
        registers = design.consumer_registers and _PRODUCER_REGISTERS
        with b.role("producer", self._threads, design.producer_threads, registers), b.when(leads):
            self._produce()
        self._pipe.drain()

    def each_step(self) -> Iterator[Expr]:
        """Gives each step's first k, with its windows in `tiles`."""
        b, design, ahead = self._b, self._design, self._design.stages - 1
        if design.by_tma:
            for step in b.loop("step", self._steps, unroll=1):
                self._pipe.wait()
                yield self._k_at(step)
                self._pipe.release()
            return
        for step in b.loop("step", ahead, unroll=1):
            self._copy(step)
        for step in b.loop("step", self._steps, unroll=1):
            self._pipe.wait(ahead - 1)
            if design.feeds_wgmma:
                b.do(proxy_fence())
            self._copy(step + ahead)
            yield self._k_at(step)
            self._pipe.release()
        self._pipe.drain()

    def _k_at(self, step: Expr) -> Expr:
        return self._b.let("k0", self._k + step * self._depth)

    def _evict(self, stream: Stream) -> Eviction:
        return self._design.evict if stream.is_weights else "normal"

    def _produce(self) -> None:
        b = self._b
        parts = [
            (stream, tile, _tensor_map(b, stream, tile.layout))
            for stream, tile in zip(self._streams, self.tiles, strict=True)
        ]
        for _, _, tensor_map in parts:
            b.do(prefetch_map(tensor_map))
        for step in b.loop("step", self._steps, unroll=1):
            k = self._k_at(step)
            with self._pipe.filling():
                for stream, tile, tensor_map in parts:
                    size = tensor_map.box[0] * tensor_map.box[1] * tile.layout.type.bytes
                    load = tma_load(3, size, tile.layout.align, evict=self._evict(stream))
                    for to, coordinates in _boxes(stream, tile, k):
                        b.do(load(to, tensor_map, self._pipe.full_barrier, *coordinates))

    def _copy(self, step: Expr) -> None:
        """Past the last step it fills a slot with nothing, so that the groups keep count."""
        k = self._k_at(step)
        with self._pipe.filling(), self._b.when(step < self._steps):
            for stream, tile in zip(self._streams, self.tiles, strict=True):
                self._copy_window(stream, tile, k)

    def _copy_window(self, stream: Stream, tile: Tile, k: Expr) -> None:
        b, source, layout = self._b, stream.source, tile.layout
        (batch, top, left), run = stream.corner(k), 16 // layout.type.bytes
        thread = b.group.thread
        for line, more, place in spread(
            b, thread, self._threads, layout.outer, layout.inner // run
        ):
            to, at = tile.at(line, place * run, more), (top + line + more, left + place * run)
            if source.is_aligned:
                copy = copy_async(16, self._evict(stream))
                b.do(copy(to, source.tensor.at(batch, *at), source.has(*at)))
            else:
                b.store(to, source.read(b, batch, *at, run))

    def _prefetch(self) -> None:
        b = self._b
        for step in b.loop("step", minimum(self._steps, self._design.stages), unroll=1):
            k = self._k_at(step)
            for stream, layout in zip(self._streams, self._design.layouts, strict=True):
                if not stream.is_weights:
                    continue
                (batch, top, left), run = stream.corner(k), LINE_BYTES // layout.type.bytes
                across = cdiv(layout.inner, run)
                for i in b.loop("i", layout.outer * across, b.group.thread, b.group.threads, 1):
                    at = top + i // across, left + i % across * run
                    with b.when(stream.source.has(*at)):
                        b.do(prefetch_line(stream.source.tensor.at(batch, *at)))


def _tensor_map(b: Builder, stream: Stream, layout: Layout) -> TensorMap:
    tensor = stream.source.tensor
    batch, lines, length = tensor.shape
    return TensorMap(
        tensor.type,
        b.fresh(f"{stream.name}_map"),
        tensor.buffer,
        extents=(length, lines, batch),
        strides=(length, length * lines),
        box=(layout.width, min(layout.outer, LARGEST_BOX), 1),
        swizzle_bytes=layout.span if layout.swizzled else 0,
    )


def _boxes(stream: Stream, tile: Tile, k: Expr) -> Iterator[tuple[Ref, tuple[Expr, ...]]]:
    """Where each box of a window lands, and its coordinates."""
    (batch, top, left), layout = stream.corner(k), tile.layout
    for panel in range(layout.inner // layout.width):
        for line in range(0, layout.outer, LARGEST_BOX):
            yield tile.panel(panel, line), (left + panel * layout.width, top + line, batch)
