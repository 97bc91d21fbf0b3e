"""GEMV on tensor cores, straight from global memory: 16-bit weights along k, and int4.

The weights are the instruction's 16-row side. Each lane feeds it from its own 16 contiguous bytes,
and reads the matching activations.
"""

from __future__ import annotations

from collections.abc import Sequence

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.mma import mma
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, lanes_of
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import U32
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.gemv_base import GemvTemplate, Shape, is_gemv, prefetch_load
from warptune_compiler.templates.cuda.gemv_warps import WarpGrid, WarpSums
from warptune_compiler.templates.cuda.main_loop import Choices
from warptune_compiler.templates.cuda.partition import Work
from warptune_compiler.templates.cuda.split_k import Output
from warptune_compiler.templates.cuda.weights import Loaded, PlainWeights, Weights


class GemvMma(GemvTemplate):
    name = "gemv_mma"
    tensor_cores = True

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CudaTarget) -> bool:
        if workload.dtype == "float32" or not is_gemv(workload):
            return False
        along_k = workload.layout == "nt" or workload.quant is not None
        return along_k and isinstance(workload.k, int) and workload.k % 8 == 0

    def preferred(self) -> bool:
        return self.workload.quant is None and 2 < self.largest[1] <= 16

    def plain_weights(self, arguments: Arguments, load_bytes: int) -> PlainWeights:
        return PlainWeights(self.workload, arguments, run=8, paired=True)

    def own_choices(self) -> Choices:
        strips = cdiv(self.workload.columns, 16)
        return {
            "tiles_per_warp": covering(strips, (1, 2, 4)),
            "warps_n": covering(strips, (1, 2, 4, 8)),
            "warps_k": covering(cdiv(self.largest[3], 32), (1, 2, 4, 8, 16)),
            "in_flight": (1, 2, 4, 8),
        }

    def choose_default(self) -> Config:
        return self.best_streaming(
            tiles_per_warp=(1, 2),
            warps_k=(1, 4, 8),
            in_flight=(1, 2, 4),
        )

    def why_misshapen(self, weights: Weights, config: Config) -> str | None:
        if self.workload.quant and int(config["tiles_per_warp"]) * int(config["in_flight"]) > 8:
            return "a step of the loop is too long"
        return None

    def shape(self, weights: Weights, config: Config) -> Shape:
        grid, loads = self._grid(weights, config), _loads(weights, config)
        depth = 4 * weights.depth * loads * grid.along
        cut = self.partition(weights, config, grid.rows, grid.columns, depth)
        words, reads = grid.strips * loads * weights.loads * 4, grid.groups * weights.depth // 2
        decoding = 14 * words if self.workload.quant else 0
        return Shape(
            cut,
            grid.threads,
            registers=grid.thread_sums + (words + reads) * (2 if self.workload.quant else 1) + 32,
            instructions=decoding + words * (1 + grid.groups / 4) + loads * reads + 10,
            shared_reads=4 * grid.threads * (words + loads * reads),
            run_bytes=512 if self.workload.quant else 64,
            sums=grid.shared_sums,
            tensor_flops_per_us=cost.tensor_flops_per_us(self.target, 2),
        )

    def compute(
        self, b: Builder, weights: Weights, work: Work, output: Output, config: Config
    ) -> None:
        cut, sums = self.shape(weights, config).cut, WarpSums(b, self._grid(weights, config))
        loads, evict_first = _loads(weights, config), bool(config["evict_first"])
        columns = [b.let("column", work.n + sums.column(i)) for i in range(sums.grid.strips)]
        first = b.let("first", work.k + (sums.layer * (4 * loads) + sums.q) * weights.depth)
        offsets = range(0, loads * 4 * weights.depth, 4 * weights.depth)
        for offset in offsets if config["overlap"] else ():
            for column in columns:
                prefetch_load(b, weights, work.batch, column, first + offset)
        for step in b.loop("step", cut.steps, unroll=1):
            ks = [b.let("k", first + step * cut.k + offset) for offset in offsets]
            loaded = [[weights.load(b, work.batch, n, k, evict_first) for n in columns] for k in ks]
            for k, each in zip(ks, loaded, strict=True):
                _multiply(b, weights, each, _activations(b, weights, work, sums, k), sums.acc)
        output.write(work, sums.put().runs())

    def _grid(self, weights: Weights, config: Config) -> WarpGrid:
        strips, across, along = (int(config[x]) for x in ("tiles_per_warp", "warps_n", "warps_k"))
        return WarpGrid(weights.product.halves, cdiv(self.largest[1], 8), strips, 1, across, along)


def _loads(weights: Weights, config: Config) -> int:
    """Of a lane along k, in one step. `in_flight` counts 32 bytes."""
    return int(config["in_flight"]) * 2 // weights.loads


def _activations(b: Builder, weights: Weights, work: Work, sums: WarpSums, k: Expr) -> Tensor:
    pairs = b.local("activations", U32, [sums.grid.groups, weights.depth // 2])
    for group in b.unrolled("group", sums.grid.groups):
        runs = weights.activation_runs(k)
        words = (weights.activations.read(b, work.batch, group * 8 + sums.g, *run) for run in runs)
        for i, word in enumerate([word for each in words for word in lanes_of(each)]):
            b.store(pairs.at(group, i), word)
    return pairs


def _multiply(
    b: Builder, weights: Weights, loaded: Sequence[Loaded], activations: Tensor, acc: Tensor
) -> None:
    instruction = mma(weights.product.a.type)
    for strip, each in enumerate(loaded):
        for i, words in enumerate(weights.operands(b, each)):
            left = b.local("operand", U32, [4]).at(0)
            for j, word in enumerate(words):
                b.store(left.shifted(j), word)
            for group in b.unrolled("group", acc.shape[1]):
                b.do(instruction(acc.at(strip, group, 0), left, activations.at(group, 2 * i)))
