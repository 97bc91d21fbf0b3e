"""What every CUDA product template shares: split-K, the limits, the features and the launch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic, NamedTuple, TypeVar

from warptune.internal.integers import cdiv
from warptune_compiler.allocator import Request, shared_bytes
from warptune_compiler.intrinsics.async_copy import HINT_CAPABILITIES
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.operands import GpuProduct
from warptune_compiler.parts.cuda.output import Output, adding_us, reductions, shared_request
from warptune_compiler.parts.cuda.ring import Consumer, CopyRing, Ring, RingShape, TmaRing
from warptune_compiler.parts.cuda.streams import Stream
from warptune_compiler.parts.cuda.tiling import PersistentScheduler, TileScheduler, Tiling, Work
from warptune_compiler.parts.template import Choices, Template, W, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget

P = TypeVar("P")

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_MOST_PERSISTENT_BLOCKS = 2  # on a multiprocessor


def overlaps(target: CudaTarget) -> tuple[bool, ...]:
    """The choices of programmatic dependent launch."""
    return (False, True) if target.capability >= 90 else (False,)


@dataclass(frozen=True)
class Block:
    """What a schedule makes of one block."""

    tiling: Tiling
    threads: int  # that multiply, in all consumers together
    registers: int  # an estimate, for each of those threads
    ring: RingShape | None = None
    staged: Request = (0, 16)  # the shared memory that a loop with no ring reads
    after: Sequence[Request] = ()  # the shared memory of the epilogue
    spare_registers: int = 0  # that the compiler also takes where it may, to load further ahead
    persistent: bool = False
    bounded_blocks: int = 1  # the registers are shared out as for this many on a multiprocessor

    @property
    def launch_threads(self) -> int:
        return self.threads + (self.ring.producer_threads if self.ring else 0)

    @property
    def _reallocated(self) -> int | None:
        return self.ring.registers[0] if self.ring and self.ring.registers else None

    @property
    def register_limit(self) -> int:
        at_launch = cost.register_limit(self.launch_threads, self.bounded_blocks)
        return self._reallocated if self._reallocated and self.bounded_blocks == 1 else at_launch

    @property
    def launch_registers(self) -> int:
        """What each thread has when the block starts, which decides how many blocks fit."""
        if self._reallocated:  # `setmaxnreg` takes all that the launch bounds allow
            return cost.register_limit(self.launch_threads, self.bounded_blocks)
        return min(self.registers + self.spare_registers, self.register_limit)

    @cached_property
    def shared_bytes(self) -> int:
        after = [shared_request(self.tiling), *self.after]
        return self.ring.shared_bytes(after) if self.ring else shared_bytes([[self.staged], after])


class LoopCost(NamedTuple):
    """What one block asks of its multiprocessor. The first four are for one step along k."""

    flops: float
    loaded_bytes: float  # from L2
    shared_bytes: float  # read and written
    copying_warps: float  # see `cost.Launch`, as for the rest
    flops_per_us: float
    bytes_in_flight: float
    serial_us: float
    bytes_per_weight: float
    run_bytes: float = cost.LINE_BYTES


@dataclass(frozen=True)
class Kernel:
    """A product's launch, while its code is being written."""

    b: Builder
    block: Block
    output: Output
    scheduler: TileScheduler
    index: Expr  # of the block in the grid
    overlaps: bool

    @property
    def rank(self) -> Expr:
        """The block's place among those of its work unit."""
        return self.index % self.block.tiling.unit_tiles

    def work(self) -> Work:
        """The block's first work, which is its only one unless it is persistent."""
        return self.scheduler.first(self.b, self.index)

    def ring(self, streams: Sequence[Stream]) -> Ring[Work]:
        b, shape = self.b, self.block.ring
        assert shape is not None
        ring: Ring[Work] = (
            TmaRing(b, shape, streams, self.scheduler)
            if shape.by_tma
            else CopyRing(b, shape, streams)
        )
        if self.overlaps and any(stream.is_constant for stream in streams):
            ring.prefetch(self.work())
        return ring

    def consumers(self, ring: Ring[Work]) -> Iterator[Consumer[Work]]:
        return ring.consumers(partial(self.scheduler.works, self.b, self.index))

    def works(self, ring: Ring[Work]) -> Iterator[Work]:
        for consumer in self.consumers(ring):
            yield from consumer.works


class TiledTemplate(Template[W, CudaTarget], Generic[W, P]):
    """A template in which each block computes tiles of a product, whose operands are a `P`."""

    takes_8_bits = True

    @property
    @abstractmethod
    def largest(self) -> tuple[int, int, int, int]:
        """The batch, m, n and k that the knobs' values go by."""

    @abstractmethod
    def own_choices(self) -> Choices: ...

    @abstractmethod
    def sketched(self, config: Config) -> P:
        """Operands that belong to no function, for rules and features."""

    @abstractmethod
    def why_unfit(self, operands: P, config: Config, /) -> str | None:
        """What rules a schedule out before it has a block."""

    @abstractmethod
    def block(self, operands: P, config: Config, /) -> Block: ...

    @abstractmethod
    def loop_cost(self, block: Block, config: Config) -> LoopCost: ...

    @abstractmethod
    def other_launches_us(self, config: Config) -> float:
        """An estimate for the launches that prepare the operands or finish the result."""

    @property
    def hints_copies(self) -> bool:
        """Whether cp.async takes an eviction hint."""
        return self.target.capability in HINT_CAPABILITIES

    @property
    def has_usual_bound(self) -> bool:
        return self.workload.error_bound >= self.workload.default_error_bound

    def choices(self) -> Choices:
        splits = covering(self.largest[3] // 64, _SPLITS)
        return {
            **self.own_choices(),
            "split_k": sorted({*splits, *range(1, min(splits[-1], 10))}),
            "reduction": reductions(self.target) if len(splits) > 1 else ("launch",),
            "overlap": overlaps(self.target),
        }

    def group_choices(self) -> Choices:
        return {"group_m": covering(self.largest[1] // 128, (1, 2, 4, 8, 16))}

    def tiling(self, product: GpuProduct, config: Config, m: int, n: int, k: int) -> Tiling:
        group, *cluster = (int(config.get(x, 1)) for x in ("group_m", "cluster", "cluster_n"))
        splits, reduction = int(config["split_k"]), str(config["reduction"])
        return Tiling(product, m, n, k, splits, reduction, group, *cluster)

    def sketch_block(self, config: Config) -> Block:
        return self.block(self.sketched(config), config)

    def crowds_clusters(self, block: Block) -> bool:
        """Whether clusters must share multiprocessors, although there is one for every block."""
        tiling, target = block.tiling, self.target
        usable = tiling.cluster_blocks * target.resident_clusters(tiling.cluster_blocks)
        return usable < tiling.most.units * tiling.unit_tiles <= target.multiprocessors

    def why_invalid(self, config: Config) -> str | None:
        if reason := self.why_unfit(self.sketched(config), config):
            return reason
        block, most_threads = self.sketch_block(config), self.target.max_threads_per_block
        if block.threads < 32 or block.launch_threads > most_threads:
            return f"a block has from 32 to {most_threads} threads"
        if block.registers > block.register_limit:
            return "the tile does not fit in the registers"
        if reason := block.tiling.why_invalid():
            return reason
        if block.shared_bytes > self.target.max_shared_bytes:
            return cost.too_much_shared(self.target, block.shared_bytes)
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        block = self.sketch_block(config)
        tiling, loop = block.tiling, self.loop_cost(block, config)
        p, steps, (batch, m, n, k) = tiling.product, tiling.most.steps, tiling.product.largest
        stored_bytes = min(tiling.m, m) * min(tiling.n, n) * p.result.type.bytes
        launch = cost.Launch(
            blocks=tiling.most.units * tiling.unit_tiles,
            cluster=tiling.cluster_blocks,
            threads=block.launch_threads,
            registers=block.launch_registers,
            shared_bytes=block.shared_bytes,
            flops=steps * loop.flops,
            flops_per_us=loop.flops_per_us,
            traffic_bytes=steps * loop.loaded_bytes + stored_bytes,
            shared_traffic_bytes=steps * loop.shared_bytes,
            bytes_in_flight=loop.bytes_in_flight,
            useful_flops=2 * batch * m * p.gating.sums(n) * k,
            compulsory_bytes=self._memory_bytes(tiling, loop.bytes_per_weight),
            serial_us=loop.serial_us,
            steps=steps,
            copying_warps=loop.copying_warps,
            run_bytes=loop.run_bytes,
        )
        reducing_us = adding_us(tiling, self.target, bool(config["overlap"]))
        return cost.features(self.target, launch, self.other_launches_us(config) + reducing_us)

    @contextmanager
    def launch(self, b: Builder, name: str, block: Block, overlap: bool) -> Iterator[Kernel]:
        """The product's launch, and then the one that adds the shares of a split k, if any."""
        tiling, bounded = block.tiling, block.bounded_blocks
        output, scheduler = Output(b, tiling), TileScheduler(tiling)
        if block.persistent:
            needs = block.launch_threads, block.launch_registers, block.shared_bytes
            resident = min(cost.blocks_that_fit(self.target, *needs), _MOST_PERSISTENT_BLOCKS)
            clusters = resident * self.target.resident_clusters(tiling.unit_tiles)
            # The launch bounds hold ptxas to the registers that the grid counts on.
            scheduler, bounded = PersistentScheduler(tiling, clusters), max(bounded, resident)
        options = {"cluster": tiling.cluster_blocks, "resident_blocks": bounded}
        with b.launch(
            name, scheduler.blocks, block.launch_threads, overlaps=overlap, **options
        ) as (index, _):
            yield Kernel(b, block, output, scheduler, index, overlap)
        output.close(self.target, overlap)

    def _memory_bytes(self, tiling: Tiling, bytes_per_weight: float) -> float:
        """What goes to and from device memory. L2 serves the repeats within a wave of blocks."""
        p, (batch, m, n, k) = tiling.product, tiling.product.largest
        a_bytes = min(batch * m * k * p.a.type.bytes, p.a.view.tensor.buffer.bytes)
        b_bytes = p.gating.sums(n) * k * bytes_per_weight
        wave_rows = max(tiling.group, cdiv(self.target.multiprocessors, tiling.most.across))
        passes = 1 if b_bytes <= self.target.l2_bytes / 3 else cdiv(tiling.most.down, wave_rows)
        return a_bytes + batch * (b_bytes * passes + m * n * p.result.type.bytes)
