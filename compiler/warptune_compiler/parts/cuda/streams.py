"""A stream brings one operand's tiles into shared memory, by the block's threads or by TMA."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.async_copy import SIZES, copy_async
from warptune_compiler.intrinsics.eviction import Eviction, prefetch_line
from warptune_compiler.intrinsics.tma import prefetch_map, tma_load
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, minimum, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import bits
from warptune_compiler.parts.cuda.cost import LINE_BYTES
from warptune_compiler.parts.cuda.operands import Operand, Window
from warptune_compiler.parts.cuda.tiles import LARGEST_BOX, MOST_UNROLLED, Layout, Tile, spread
from warptune_compiler.parts.cuda.tiling import Multicast, Work

ALONE = Multicast(1, const(0))


class Walk(Protocol):
    """The steps that a loop takes along k, such as those of a product's `Work`."""

    @property
    def steps(self) -> Expr: ...

    def k_at(self, step: Expr) -> Expr: ...


@dataclass(frozen=True)
class Stream:
    name: str
    operand: Operand[Any]
    window: Callable[[Any, Expr], Window]  # of the tile for a walk's step that starts at some k
    evict_first: bool = False  # its lines should leave L2 before others, being read only once
    is_constant: bool = False  # so that it is worth prefetching while the previous launch ends
    multicast: Multicast = ALONE

    @property
    def evict(self) -> Eviction:
        return "first" if self.evict_first else "normal"

    def copy(self, b: Builder, tile: Tile, work: Walk, k: Expr) -> None:
        """Fills the tile from all threads: by cp.async, if the operand is aligned enough."""
        layout, run, size = tile.layout, self.operand.run, self.operand.run_bytes
        window = self.window(work, k)
        for line, more, place in spread(b, layout.outer, layout.inner // run):
            source, valid = self._locate(layout, window, line + more, place * run)
            to = tile.at(line, place * run, more)
            if size in SIZES:
                b.do(copy_async(size, self.evict)(to, source, valid))
            else:
                b.store(to, select(valid, source.load(bits(size)), 0))

    def copy_branches(self, layout: Layout, threads: int) -> bool:
        """Whether `copy` guards plain loads, or has too many iterations to unroll them all."""
        is_rolled = layout.outer * layout.inner > MOST_UNROLLED * threads * self.operand.run
        return is_rolled or self.operand.run_bytes not in SIZES

    def prefetch(self, b: Builder, layout: Layout, work: Walk, steps: int) -> None:
        """Asks L2 for the tiles of the first steps."""
        run = LINE_BYTES // layout.type.bytes
        across = cdiv(layout.inner, run)
        count = layout.outer * across
        total = minimum(work.steps, steps) * count
        for index in b.loop("index", total, b.group.thread, b.group.threads, unroll=1):
            window = self.window(work, work.k_at(index // count))
            line, element = index % count // across, index % across * run
            source, valid = self._locate(layout, window, line, element)
            with b.when(valid):
                b.do(prefetch_line(source))

    def _locate(self, layout: Layout, at: Window, line: Expr, element: Expr) -> tuple[Ref, Expr]:
        if self.operand.k_major:
            return self.operand.locate(at, line, layout.outer, element)
        return self.operand.locate(at, element, layout.inner, line)


class BoxLoader:
    """Fills a stream's tile by TMA. Make it in the thread that loads, which prefetches the map."""

    def __init__(self, b: Builder, stream: Stream, tile: Tile) -> None:
        self._b, self._stream, self._tile = b, stream, tile
        operand, layout, multicast = stream.operand, tile.layout, stream.multicast
        self._lines = operand.box_lines(layout, multicast.parts)
        self._map = operand.tensor_map(b, f"{stream.name}_map", layout, self._lines)
        self._instruction = tma_load(
            len(self._map.extents),
            min(self._lines, LARGEST_BOX) * layout.width * layout.type.bytes,
            layout.align,
            multicast.parts,
            masked=multicast.mask is not None,
            im2col=operand.im2col,
            evict=stream.evict,
        )
        b.do(prefetch_map(self._map))

    def load(self, full: Ref, work: Work, k: Expr) -> None:
        b, stream, multicast = self._b, self._stream, self._stream.multicast
        mask = () if multicast.mask is None else (multicast.mask,)
        window, first = stream.window(work, k), multicast.part * self._lines
        for to, coordinates in stream.operand.boxes(b, self._tile, window, first, self._lines):
            b.do(self._instruction(to, self._map, full, *coordinates, *mask))
