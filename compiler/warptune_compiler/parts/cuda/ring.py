"""The main loop of every tiled kernel: it walks along k, with a ring of tiles in shared memory.

Either all threads fill the ring by cp.async, or one thread of a producer role fills it by TMA.
The loop knows nothing of what its body multiplies, nor of where the sums go.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from warptune_compiler.allocator import Request, shared_bytes
from warptune_compiler.intrinsics.tma import proxy_fence
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const
from warptune_compiler.ir.intrinsic import Intrinsic
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.parts.cuda.streams import BoxLoader, Stream, Walk
from warptune_compiler.parts.cuda.tiles import Layout, Tile
from warptune_compiler.parts.cuda.tiling import TileScheduler, Work

W = TypeVar("W", bound=Walk)


@dataclass(frozen=True)
class RingShape:
    """What a ring takes of a block's threads, registers and shared memory."""

    layouts: Sequence[Layout]  # of one stage of each stream
    stages: int  # with 1, each step waits for its own copies
    producer_threads: int = 0
    registers: tuple[int, int] | None = None  # of a consumer and the producer, if reallocated
    consumer_roles: int = 1  # two take alternate tiles, so one multiplies while the other writes

    @property
    def by_tma(self) -> bool:
        return self.producer_threads > 0

    @property
    def stage_bytes(self) -> int:
        return sum(layout.bytes for layout in self.layouts)

    def shared_bytes(self, after: Sequence[Request]) -> int:
        """The block's shared memory, with what it needs `after` the loop."""
        tiles = [layout.request(self.stages) for layout in self.layouts]
        if self.by_tma:  # a role cannot reuse the bytes of its ring
            return shared_bytes([[*tiles, *after, (16 * self.stages, 8)]])
        return shared_bytes([tiles, after])


class Step(NamedTuple):
    number: Expr
    k: Expr
    refill: Callable[[], None]
    """Starts the copies for a later step. Call it once, where the multiplications hide it best."""


@dataclass(frozen=True)
class Consumer(Generic[W]):
    """The threads that multiply one tile."""

    works: Iterable[W]
    leads: Expr  # holds in one of them


Works = Callable[[int, int], Iterable[W]]
"""Given `i` and `n`, writes a loop over every n-th work of the block, from the i-th on."""


class Ring(ABC, Generic[W]):
    """In each of the `steps` of a walk, `tiles` has a tile of each stream."""

    def __init__(self, b: Builder, shape: RingShape, streams: Sequence[Stream]) -> None:
        self._b, self.shape, self._streams = b, shape, streams
        self._pipe = self._open()
        self.tiles: list[Tile] = [
            layout.declare(b, f"{stream.name}_tile", self._pipe.ring)
            for layout, stream in zip(shape.layouts, streams, strict=True)
        ]

    @property
    def refill_branches(self) -> bool:
        """Whether the code of a refill has branches."""
        pairs = zip(self._streams, self.shape.layouts, strict=True)
        threads = self._b.group.threads
        return not self.shape.by_tma and any(x.copy_branches(each, threads) for x, each in pairs)

    @abstractmethod
    def consumers(self, works: Works[W]) -> Iterator[Consumer[W]]:
        """Shares the block's threads out among their roles."""

    def prefetch(self, work: W) -> None:
        """Asks L2 for the first tiles of the constant streams."""
        for stream, layout in zip(self._streams, self.shape.layouts, strict=True):
            if stream.is_constant:
                stream.prefetch(self._b, layout, work, self.shape.stages)

    def steps(
        self, work: W, wait: Callable[[int], Intrinsic] | None = None, lag: int = 0
    ) -> Iterator[Step]:
        """The loop along k.

        If the body's multiplications are asynchronous, `wait(n)` waits until only those of n steps
        are left. Those of `lag` steps, 0 or 1, stay in flight and keep their slots.
        """
        b = self._b

        def begin(index: Expr) -> Step:
            refill = self._await(work, index, lag, fences=wait is not None)
            return Step(index, work.k_at(index), refill)

        with self._walking(work, lag):
            if lag:
                yield begin(const(0))
            for index in b.loop("step", work.steps, lag, unroll=1):
                yield begin(index)
                if wait:
                    b.do(wait(lag)())
                self._pipe.release()
        if wait:
            b.do(wait(0)())
        self._finish(lag)

    @abstractmethod
    def _open(self) -> Pipeline: ...

    @abstractmethod
    def _walking(self, work: W, lag: int) -> AbstractContextManager[None]:
        """What surrounds the steps of one work."""

    @abstractmethod
    def _await(self, work: W, index: Expr, lag: int, fences: bool) -> Callable[[], None]:
        """Waits for a step's tiles, and gives its `refill`."""

    @abstractmethod
    def _finish(self, lag: int) -> None: ...


class CopyRing(Ring[W]):
    """Every thread both copies and multiplies."""

    def consumers(self, works: Works[W]) -> Iterator[Consumer[W]]:
        yield Consumer(works(0, 1), self._b.group.thread.eq(0))

    def _open(self) -> Pipeline:
        return Pipeline.of_copies(self._b, self.shape.stages)

    @contextmanager
    def _walking(self, work: W, lag: int) -> Iterator[None]:
        for index in self._b.loop("step", self.shape.stages - 1 - lag, unroll=1):
            self._fill(work, index)
        yield

    def _await(self, work: W, index: Expr, lag: int, fences: bool) -> Callable[[], None]:
        ahead = self.shape.stages - 1 - lag
        if not ahead:
            self._fill(work, index)
        self._pipe.wait(max(ahead - 1, 0))
        if fences:
            self._b.do(proxy_fence())
        return partial(self._fill, work, index + ahead) if ahead else _nothing

    def _finish(self, lag: int) -> None:
        self._pipe.drain()

    def _fill(self, work: W, index: Expr) -> None:
        """Past the last step it fills a slot with zeros, so that the groups keep count."""
        k = self._b.let("k0", work.k_at(index))
        with self._pipe.filling():
            for stream, tile in zip(self._streams, self.tiles, strict=True):
                stream.copy(self._b, tile, work, k)


class TmaRing(Ring[Work]):
    """The block's last warps are the producer, which runs ahead from one work into the next."""

    def __init__(
        self, b: Builder, shape: RingShape, streams: Sequence[Stream], scheduler: TileScheduler
    ) -> None:
        self._scheduler = scheduler
        super().__init__(b, shape, streams)

    def consumers(self, works: Works[Work]) -> Iterator[Consumer[Work]]:
        b, shape, threads = self._b, self.shape, self._consumer_threads
        thread, roles = b.group.thread, shape.consumer_roles
        consumer_registers, producer_registers = shape.registers or (None, None)
        for self._role in range(roles):
            first = self._role * threads
            with b.role(f"consumers_{self._role}", first, threads, consumer_registers):
                yield Consumer(works(self._role, roles), thread.eq(first))
        with (
            b.role("producer", roles * threads, shape.producer_threads, producer_registers),
            b.when(thread.eq(roles * threads)),
        ):
            self._produce(works(0, 1))
        self._pipe.drain()

    def _open(self) -> Pipeline:
        b, shape, cluster = self._b, self.shape, self._scheduler.tiling.unit_tiles
        self._consumer_threads = (b.group.threads - shape.producer_threads) // shape.consumer_roles
        warps, alternates = self._consumer_threads // 32, shape.consumer_roles > 1
        return Pipeline.of_boxes(b, shape.stages, shape.stage_bytes, warps, cluster, alternates)

    def _walking(self, work: Work, lag: int) -> AbstractContextManager[None]:
        """With two consumers, a tile's loop starts when that of the tile before has ended."""
        if self.shape.consumer_roles == 1:
            return nullcontext()
        first, last = self._scheduler.is_first(work), self._scheduler.is_last(work)
        return self._pipe.consuming(self._role, work.steps, first, last)

    def _await(self, work: Work, index: Expr, lag: int, fences: bool) -> Callable[[], None]:
        self._pipe.wait()
        return _nothing

    def _finish(self, lag: int) -> None:
        if lag:
            self._pipe.release()

    def _produce(self, works: Iterable[Work]) -> None:
        b = self._b
        loaders = [BoxLoader(b, *each) for each in zip(self._streams, self.tiles, strict=True)]
        for work in works:
            for index in b.loop("step", work.steps, unroll=1):
                k = b.let("k0", work.k_at(index))
                with self._pipe.filling():
                    for loader in loaders:
                        loader.load(self._pipe.full_barrier, work, k)


def _nothing() -> None:
    pass
