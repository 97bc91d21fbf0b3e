"""GEMV on the CUDA cores, straight from global memory, for either layout and for int4."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, minimum
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.parts.template import covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda.epilogue import load_run, unpack, widest
from warptune_compiler.templates.cuda.gemv_base import GemvTemplate, Shape, is_gemv, prefetch_load
from warptune_compiler.templates.cuda.gemv_threads import ThreadGrid, ThreadSums
from warptune_compiler.templates.cuda.main_loop import Choices
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.split_k import Output
from warptune_compiler.templates.cuda.weights import PlainWeights, Weights

BATCH_ROWS = (1, 2, 3, 4, 6, 8, 12, 16)

_MOST_UNROLLED = 2048  # multiply-adds; more would take long to compile, and gain nothing


def suits_cuda_cores(workload: ProductWorkload, m: int) -> bool:
    """Whether `m` rows are too few for tensor cores to pay, or the sums too fine for them."""
    return workload.quant is not None or m <= (16 if workload.dtype == "float32" else 4)


class GemvSimt(GemvTemplate):
    name = "gemv_simt"
    smallest: ClassVar[Choices] = {"threads_k": (32,)}

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CudaTarget) -> bool:
        return is_gemv(workload)

    def preferred(self) -> bool:
        return suits_cuda_cores(self.workload, self.largest[1])

    def own_choices(self) -> Choices:
        _, m, n, k = self.largest
        return {
            "batch_rows": covering(m, BATCH_ROWS),
            "rows_per_thread": covering(n, (1, 2, 4, 8)),
            "threads_k": covering(max(k, 32), (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)),
            "threads_n": covering(n, (1, 2, 4, 8, 16, 32, 64)),
            "load_bytes": (16,) if self.workload.quant else (16, 8, 4),
            "in_flight": (1, 2, 4, 8),
            "stage_vector": (False, True),
        }

    def choose_default(self) -> Config:
        along_k = self.sketched().k_major
        return self.best_streaming(
            batch_rows=covering(self.largest[1], BATCH_ROWS)[-1:],
            rows_per_thread=(1, 2) if along_k else (1,),
            threads_k=(32, 128, 512) if along_k else (4, 16, 32),
            threads_n=(1, 4) if along_k else (1, 8, 16),
            in_flight=(1, 2, 4),
        )

    def why_misshapen(self, weights: Weights, config: Config) -> str | None:
        grid = _grid(weights, config)
        if grid.loads * grid.multiplies > _MOST_UNROLLED:
            return "a step of the loop is too long"
        return None

    def shape(self, weights: Weights, config: Config) -> Shape:
        grid = _grid(weights, config)
        cut = self.partition(weights, config, *grid.tile)
        words = grid.own * grid.loads * weights.loads * cdiv(weights.load_bytes, 4)
        run_bytes = weights.load_bytes * (grid.along if weights.k_major else grid.across)
        element = weights.product.a.type.bytes
        staged = grid.rows * cut.most.steps * cut.k * element
        return Shape(
            cut,
            grid.threads,
            registers=grid.thread_sums + words + (56 if self.workload.quant else 24),
            instructions=grid.instructions,
            shared_reads=grid.read_bytes,
            run_bytes=run_bytes,
            sums=grid.shared_sums,
            staged=(staged if config["stage_vector"] else 0, 16),
            spare_registers=grid.rows * grid.loads * cdiv(weights.depth * element, 4),
        )

    def compute(
        self, b: Builder, weights: Weights, work: Work, output: Output, config: Config
    ) -> None:
        cut, sums = self.shape(weights, config).cut, ThreadSums(b, _grid(weights, config))
        columns = [b.let("column", work.n + column) for column in sums.columns]
        in_step = [sums.offset(i) for i in range(int(config["in_flight"]))]
        for offset in in_step if config["overlap"] else ():
            for column in columns:
                prefetch_load(b, weights, work.batch, column, work.k + offset)
        staged = _stage_vector(b, weights, cut, work) if config["stage_vector"] else None

        def activations(offset: Expr, i: Expr) -> list[Expr]:
            if staged is not None:
                return load_run(b, staged.at(i, offset), weights.depth)
            runs = weights.activation_runs(work.k + offset)
            words = (_read_activations(b, weights, work, i, *run) for run in runs)
            return [value for each in words for value in unpack(each, weights.product.a.type)]

        evict_first = bool(config["evict_first"])
        for step in b.loop("step", cut.steps, unroll=1):
            offsets = [b.let("offset", step * cut.k + offset) for offset in in_step]
            loaded = [
                [weights.load(b, work.batch, n, work.k + offset, evict_first) for n in columns]
                for offset in offsets
            ]
            for offset, each in zip(offsets, loaded, strict=True):
                sums.multiply(each, partial(activations, offset))
        output.write(work, sums.put().runs())


def _grid(weights: Weights, config: Config) -> ThreadGrid:
    return ThreadGrid.of(weights, config, int(config["in_flight"]))


def _read_activations(
    b: Builder, weights: Weights, work: Work, i: Expr, k: Expr, count: int
) -> Expr:
    """Rows past the end repeat the last, which saves a test."""
    row = minimum(work.m + i, weights.product.m - 1)
    return weights.activations.read(b, work.batch, row, k, count)


def _stage_vector(b: Builder, weights: Weights, cut: Partition, work: Work) -> Tensor:
    """The block's activations in shared memory, in the order in which the weights' loads come."""
    p, is_plain = weights.product, isinstance(weights, PlainWeights)
    staged = b.shared("vector", p.a.type, [cut.m, cut.most.steps * cut.k])
    run = widest(p.a.type, p.k, cut.k) if is_plain else weights.depth
    first, stride = b.group.thread * run, b.group.threads * run
    for i in b.loop("i", cut.m):
        for offset in b.loop("offset", cut.steps * cut.k, first, stride):
            k = work.k + offset
            for j, (start, count) in enumerate(
                [(k, run)] if is_plain else weights.activation_runs(k)
            ):
                words = _read_activations(b, weights, work, i, start, count)
                b.store(staged.at(i, offset + j * count), words)
    return staged
