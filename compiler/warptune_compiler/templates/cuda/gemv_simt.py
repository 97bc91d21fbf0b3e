"""GEMV on the CUDA cores, straight from global memory, for either layout and for 4-bit weights."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, minimum
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.parts.cuda.runs import load_run, unpack, widest
from warptune_compiler.parts.cuda.streaming_template import StepWork, StreamingTemplate, has_4_bits
from warptune_compiler.parts.cuda.thread_grid import BATCH_ROWS, ThreadGrid, ThreadSums
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel
from warptune_compiler.parts.cuda.tiling import Work
from warptune_compiler.parts.cuda.weights import Weights
from warptune_compiler.parts.template import Choices, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget

_MOST_UNROLLED = 2048  # multiply-adds; more would take long to compile, and gain nothing


class GemvSimt(StreamingTemplate):
    name = "gemv_simt"
    smallest: ClassVar[Choices] = {"threads_k": (32,)}

    # The kernel

    def kernel(self, kernel: Kernel, weights: Weights, config: Config) -> None:
        b, work, evict_first = kernel.b, kernel.work(), bool(config["evict_first"])
        sums = ThreadSums(b, _grid(weights, config))
        columns = [b.let("column", work.n + column) for column in sums.columns]
        in_step = [sums.offset(i) for i in range(int(config["in_flight"]))]
        for offset in in_step if kernel.overlaps else ():
            for column in columns:
                weights.prefetch(b, work.batch, column, work.k + offset)
        staged = _stage_vector(b, weights, work) if config["stage_vector"] else None

        def activations(offset: Expr, i: Expr) -> list[Expr]:
            if staged is not None:
                return load_run(b, staged.at(i, offset), weights.depth)
            runs = weights.activation_runs(work.k + offset)
            words = (_read_activations(b, weights, work, i, *run) for run in runs)
            return [value for each in words for value in unpack(each, weights.product.a.type)]

        for step in b.loop("step", work.steps, unroll=1):
            offsets = [b.let("offset", step * work.tiling.k + offset) for offset in in_step]
            loaded = [
                [weights.load(b, work.batch, n, work.k + offset, evict_first) for n in columns]
                for offset in offsets
            ]
            for offset, each in zip(offsets, loaded, strict=True):
                sums.multiply(each, partial(activations, offset))
        kernel.output.write(work, sums.put().runs())

    def block(self, weights: Weights, config: Config) -> Block:
        grid, element = _grid(weights, config), weights.product.a.type.bytes
        tiling = self.tiling(weights.product, config, *grid.tile)
        words = grid.own * grid.loads * weights.loads * cdiv(weights.load_bytes, 4)
        staged = grid.rows * tiling.most.steps * tiling.k * element
        return Block(
            tiling,
            grid.threads,
            registers=grid.thread_sums + words + (56 if self.workload.quant else 24),
            staged=(staged if config["stage_vector"] else 0, 16),
            after=[grid.shared_sums.request()],
            spare_registers=grid.rows * grid.loads * cdiv(weights.depth * element, 4),
        )

    # Its knobs

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CudaTarget) -> bool:
        return workload.has_few_rows

    def own_choices(self) -> Choices:
        _, m, n, k = self.largest
        return {
            "batch_rows": covering(m, BATCH_ROWS),
            "rows_per_thread": covering(n, (1, 2, 4, 8)),
            "threads_k": covering(max(k, 32), (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)),
            "threads_n": covering(n, (1, 2, 4, 8, 16, 32, 64)),
            "load_bytes": (16,) if has_4_bits(self.workload) else (16, 8, 4),
            "in_flight": (1, 2, 4, 8),
            "stage_vector": (False, True),
        }

    def why_unfit(self, weights: Weights, config: Config) -> str | None:
        grid = _grid(weights, config)
        if grid.loads * grid.multiplies > _MOST_UNROLLED:
            return "a step of the loop is too long"
        return None

    # Its default and its estimate

    def preferred(self) -> bool:
        return self.suits_cuda_cores

    def choose_default(self) -> Config:
        along_k = self.sketched().k_major
        return self.best_streaming(
            batch_rows=covering(self.largest[1], BATCH_ROWS)[-1:],
            rows_per_thread=(1, 2) if along_k else (1,),
            threads_k=(32, 128, 512) if along_k else (4, 16, 32),
            threads_n=(1, 4) if along_k else (1, 8, 16),
            in_flight=(1, 2, 4),
        )

    def step_work(self, weights: Weights, block: Block, config: Config) -> StepWork:
        grid = _grid(weights, config)
        run_bytes = weights.load_bytes * (grid.along if weights.k_major else grid.across)
        return StepWork(grid.instructions, grid.read_bytes, run_bytes)


def _grid(weights: Weights, config: Config) -> ThreadGrid:
    return ThreadGrid.of(weights, config, int(config["in_flight"]))


def _read_activations(
    b: Builder, weights: Weights, work: Work, i: Expr, k: Expr, count: int
) -> Expr:
    """Rows past the end repeat the last, which saves a test."""
    row = minimum(work.m + i, weights.product.m - 1)
    return weights.activations.read(b, work.batch, row, k, count)


def _stage_vector(b: Builder, weights: Weights, work: Work) -> Tensor:
    """The block's activations in shared memory, in the order in which the weights' loads come."""
    p, tiling = weights.product, work.tiling
    staged = b.shared("vector", p.a.type, [tiling.m, tiling.most.steps * tiling.k])
    is_in_order = len(weights.activation_runs(work.k)) == 1
    run = widest(p.a.type, p.k, tiling.k) if is_in_order else weights.depth
    first, stride = b.group.thread * run, b.group.threads * run
    for i in b.loop("i", tiling.m):
        for offset in b.loop("offset", work.steps * tiling.k, first, stride):
            k = work.k + offset
            runs = [(k, run)] if is_in_order else weights.activation_runs(k)
            for j, (start, count) in enumerate(runs):
                words = _read_activations(b, weights, work, i, start, count)
                b.store(staged.at(i, offset).shifted(j * count), words)
    return staged
