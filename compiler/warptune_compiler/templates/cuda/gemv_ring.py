"""Products whose weights and activations stream through a ring in shared memory.

Unlike loads into registers, a ring keeps several steps in flight while the threads compute.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.async_copy import HINT_CAPABILITIES
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.types import DTYPES
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda.epilogue import load_run
from warptune_compiler.templates.cuda.gemv import BATCH_ROWS, suits_cuda_cores
from warptune_compiler.templates.cuda.gemv_base import GemvTemplate, Shape, is_gemv
from warptune_compiler.templates.cuda.gemv_threads import ThreadGrid, ThreadSums
from warptune_compiler.templates.cuda.main_loop import Choices
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.split_k import Output
from warptune_compiler.templates.cuda.streams import PlainLayout, RingDesign, RingLoop, Stream
from warptune_compiler.templates.cuda.tiles import Layout
from warptune_compiler.templates.cuda.weights import PlainWeights, Stage, Weights

# In the loop's body: more would take long to compile, and gain nothing.
_MOST_MULTIPLIES, _UNROLLED_MULTIPLIES = 1024, 128


class RingTemplate(GemvTemplate):
    """The ring's first buffer has the activations, and the others the weights."""

    def ring_choices(self) -> Choices:
        can_repack = self.workload.quant is not None and not self.sketched().activations.is_aligned
        has_tma = self._can_use_tma(self.sketched({"repack": can_repack}))
        return {
            "stages": (2, 3, 4, 6, 8, 12),
            "feed": ("copies", "tma") if has_tma else ("copies",),
            "repack": (False, True) if can_repack else (False,),
        }

    @property
    def default_feed(self) -> tuple[str]:
        has_room = self.target.max_threads_per_block > 32
        return ("tma",) if has_room and self._can_use_tma(self.sketched()) else ("copies",)

    def why_invalid(self, config: Config) -> str | None:
        if config["feed"] == "tma" and not self._can_use_tma(self.sketched(config)):
            return "TMA reads these activations only after a repack"
        if config["evict_first"] and config["feed"] == "copies" and not self._hints_copies:
            return "from sm_90 up, only TMA takes an eviction hint"
        return super().why_invalid(config)

    def ring_design(
        self, weights: Weights, cut: Partition, activations: Layout, config: Config
    ) -> RingDesign:
        """Sizes that TMA cannot describe fall back to copies."""
        by_tma = config["feed"] == "tma" and self._can_use_tma(weights)
        evicts = config["evict_first"] and (by_tma or self._hints_copies)
        layouts, stages = [activations, *weights.layouts(cut)], int(config["stages"])
        return RingDesign(
            layouts, stages, by_tma, "first" if evicts else "normal", bool(config["overlap"])
        )

    @property
    def _hints_copies(self) -> bool:
        return self.target.capability in HINT_CAPABILITIES

    def _can_use_tma(self, weights: Weights) -> bool:
        is_aligned = not isinstance(weights, PlainWeights) or weights.source.is_aligned
        return self.target.is_hopper and is_aligned and weights.activations.is_aligned


def copy_instructions(weights: Weights, ring: RingDesign, threads: int) -> float:
    """What feeding and waiting for the ring costs one thread, in one step."""
    if ring.by_tma:
        return 12
    gathered = 0 if weights.activations.is_aligned else ring.layouts[0].size
    return 12 + (8 * ring.stage_bytes / 16 + 6 * gathered / weights.activations.run) / threads


def open_ring(b: Builder, weights: Weights, shape: Shape, work: Work) -> RingLoop:
    assert shape.ring is not None
    activations = Stream(
        "a", weights.activations, lambda k: (work.batch, work.m, k), is_weights=False
    )
    streams = [activations, *weights.streams(work)]
    return RingLoop(b, shape.ring, streams, shape.cut, work)


class GemvRing(RingTemplate):
    """On the CUDA cores. It serves 4-bit weights at any m where tensor cores are too coarse."""

    name = "gemv_ring"
    smallest: ClassVar[Choices] = {"threads_n": (8,), "loads": (2,)}

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CudaTarget) -> bool:
        if workload.quant or not is_gemv(workload):
            return workload.quant is not None
        weights = cls(workload, target).sketched()
        return isinstance(weights, PlainWeights) and weights.source.is_aligned

    def preferred(self) -> bool:
        """Along k, a block for every few columns already keeps enough loads in flight."""
        needs_ring = self.is_streaming and not self.sketched().k_major
        suits = suits_cuda_cores(self.workload, self.largest[1])
        return suits and (needs_ring or self.workload.quant is not None)

    def alignment(self) -> Mapping[str, int]:
        """TMA needs the activations aligned too. The weights' axis counts for more."""
        ((axis, run),) = super().alignment().items()
        return {axis if axis in self.workload.dynamic else "k": run}

    def plain_weights(self, arguments: Arguments, load_bytes: int) -> PlainWeights:
        return PlainWeights(self.workload, arguments, 16 // DTYPES[self.workload.dtype].bytes)

    def own_choices(self) -> Choices:
        _, m, n, k = self.largest
        return {
            "batch_rows": covering(m, BATCH_ROWS),
            "rows_per_thread": covering(n, (1, 2, 4, 8)),
            "threads_k": covering(max(k, 32), (4, 8, 16, 32, 64, 128)),
            "threads_n": covering(max(n, 8), (1, 2, 4, 8, 16, 32, 64)),
            "loads": (1, 2, 4, 8),
            **self.ring_choices(),
        }

    def choose_default(self) -> Config:
        is_plain_along_k = self.sketched().k_major and not self.workload.quant
        return self.best_streaming(
            batch_rows=covering(self.largest[1], BATCH_ROWS)[-1:],
            rows_per_thread=(1, 2) if self.sketched().k_major else (1,),
            threads_k=(32,) if is_plain_along_k else (4, 8),
            threads_n=(1, 4, 8) if is_plain_along_k else (8, 16, 32),
            loads=(1, 4),
            stages=(4, 6),
            feed=self.default_feed,
        )

    def why_misshapen(self, weights: Weights, config: Config) -> str | None:
        grid = _grid(weights, config)
        if grid.multiplies > _MOST_MULTIPLIES:
            return "a step of the loop is too long"
        return weights.why_not_streamed(self.partition(weights, config, *grid.tile))

    def shape(self, weights: Weights, config: Config) -> Shape:
        grid = _grid(weights, config)
        cut = self.partition(weights, config, *grid.tile)
        activations = PlainLayout(weights.product.a.type, cut.m, cut.k, swizzled=False)
        ring = self.ring_design(weights, cut, activations, config)
        return Shape(
            cut,
            grid.threads,
            registers=grid.thread_sums
            + min(grid.rows, grid.own) * grid.load_sums * weights.depth
            + 40,
            instructions=grid.instructions + copy_instructions(weights, ring, grid.threads),
            shared_reads=grid.read_bytes,
            run_bytes=ring.layouts[1].inner * ring.layouts[1].type.bytes,
            sums=grid.shared_sums,
            ring=ring,
        )

    def compute(
        self, b: Builder, weights: Weights, work: Work, output: Output, config: Config
    ) -> None:
        shape, grid = self.shape(weights, config), _grid(weights, config)
        unroll = max(1, min(grid.loads, _UNROLLED_MULTIPLIES // grid.multiplies))
        ring = open_ring(b, weights, shape, work)

        def activations(offset: Expr, row: Expr) -> list[Expr]:
            runs = weights.activation_runs(offset)
            return [x for k, count in runs for x in load_run(b, ring.tiles[0].at(row, k), count)]

        with ring.consumers():
            sums = ThreadSums(b, grid)
            for k in ring.each_step():
                stage = Stage(ring.tiles[1:], shape.cut.k, k)
                for i in b.loop("load", grid.loads, unroll=unroll):
                    offset = b.let("offset", sums.offset(i))
                    loaded = [weights.read(b, stage, column, offset) for column in sums.columns]
                    sums.multiply(loaded, partial(activations, offset))
            output.write(work, sums.put().runs())


def _grid(weights: Weights, config: Config) -> ThreadGrid:
    return ThreadGrid.of(weights, config, int(config["loads"]))
