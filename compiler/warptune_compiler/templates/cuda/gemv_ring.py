"""GEMV on the CUDA cores, from a ring in shared memory.

It also serves 4-bit weights at any m, where tensor cores are too coarse.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from warptune.operators.product import ProductWorkload
from warptune_compiler.ir.expr import Expr
from warptune_compiler.parts.cuda.runs import load_run
from warptune_compiler.parts.cuda.streaming_template import RingTemplate, StepWork, has_4_bits
from warptune_compiler.parts.cuda.thread_grid import BATCH_ROWS, ThreadGrid, ThreadSums
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel
from warptune_compiler.parts.cuda.tiles import PlainLayout
from warptune_compiler.parts.cuda.weights import Stage, Weights
from warptune_compiler.parts.template import Choices, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget

# In the loop's body: more would take long to compile, and gain nothing.
_MOST_MULTIPLIES, _UNROLLED_MULTIPLIES = 1024, 128


class GemvRing(RingTemplate):
    name = "gemv_ring"
    smallest: ClassVar[Choices] = {"threads_n": (8,), "loads": (2,)}

    # The kernel

    def kernel(self, kernel: Kernel, weights: Weights, config: Config) -> None:
        b, grid, ring = kernel.b, _grid(weights, config), self.open_ring(kernel, weights, config)
        unroll = max(1, min(grid.loads, _UNROLLED_MULTIPLIES // grid.multiplies))

        def activations(offset: Expr, row: Expr) -> list[Expr]:
            runs = weights.activation_runs(offset)
            return [x for k, count in runs for x in load_run(b, ring.tiles[0].at(row, k), count)]

        for work in kernel.works(ring):
            sums = ThreadSums(b, grid)
            for step in ring.steps(work):
                step.refill()
                stage = Stage(ring.tiles[1:], work.tiling.k, step.k)
                for i in b.loop("load", grid.loads, unroll=unroll):
                    offset = b.let("offset", sums.offset(i))
                    loaded = [weights.read(b, stage, column, offset) for column in sums.columns]
                    sums.multiply(loaded, partial(activations, offset))
            kernel.output.write(work, sums.put().runs())

    def block(self, weights: Weights, config: Config) -> Block:
        grid = _grid(weights, config)
        tiling = self.tiling(weights.product, config, *grid.tile)
        activations = PlainLayout(weights.product.a.type, tiling.m, tiling.k, swizzled=False)
        decoded = min(grid.rows, grid.own) * grid.load_sums * weights.depth
        return Block(
            tiling,
            grid.threads,
            registers=grid.thread_sums + decoded + 40,
            ring=self.ring_shape(weights, tiling, activations, config),
            after=[grid.shared_sums.request()],
        )

    # Its knobs

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CudaTarget) -> bool:
        if workload.quant or not workload.has_few_rows:
            return has_4_bits(workload)
        return cls(workload, target).sketched().is_aligned

    def alignment(self) -> Mapping[str, int]:
        """TMA needs the activations aligned too. The weights' axis counts for more."""
        ((axis, run),) = super().alignment().items()
        return {axis if axis in self.workload.dynamic else "k": run}

    def own_choices(self) -> Choices:
        _, m, n, k = self.largest
        return {
            "batch_rows": covering(m, BATCH_ROWS),
            "rows_per_thread": covering(n, (1, 2, 4, 8)),
            "threads_k": covering(max(k, 32), (4, 8, 16, 32, 64, 128)),
            "threads_n": covering(max(n, 8), (1, 2, 4, 8, 16, 32, 64)),
            "loads": (1, 2, 4, 8),
        }

    def why_unfit(self, weights: Weights, config: Config) -> str | None:
        grid = _grid(weights, config)
        if grid.multiplies > _MOST_MULTIPLIES:
            return "a step of the loop is too long"
        return weights.why_not_streamed(self.tiling(weights.product, config, *grid.tile))

    # Its default and its estimate

    def preferred(self) -> bool:
        """Along k, a block for every few columns already keeps enough loads in flight."""
        needs_ring = self.is_streaming and not self.sketched().k_major
        return self.suits_cuda_cores and (needs_ring or self.workload.quant is not None)

    def choose_default(self) -> Config:
        is_plain_along_k = self.sketched().k_major and not self.workload.quant
        return self.best_streaming(
            batch_rows=covering(self.largest[1], BATCH_ROWS)[-1:],
            rows_per_thread=(1, 2) if self.sketched().k_major else (1,),
            threads_k=(32,) if is_plain_along_k else (4, 8),
            threads_n=(1, 4, 8) if is_plain_along_k else (8, 16, 32),
            loads=(1, 4),
            stages=(4, 6),
            **self.default_feed,
        )

    def step_work(self, weights: Weights, block: Block, config: Config) -> StepWork:
        grid, layout = _grid(weights, config), weights.layouts(block.tiling)[0]
        return StepWork(grid.instructions, grid.read_bytes, layout.inner * layout.type.bytes)


def _grid(weights: Weights, config: Config) -> ThreadGrid:
    return ThreadGrid.of(weights, config, int(config["loads"]))
