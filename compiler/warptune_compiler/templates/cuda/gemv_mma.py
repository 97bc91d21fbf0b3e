"""GEMV on tensor cores, straight from global memory: weights along k of 4, 8 or 16 bits.

The weights are the instruction's 16-row side. Each lane feeds it from its own 16 contiguous bytes,
and reads the matching activations.
"""

from __future__ import annotations

from collections.abc import Sequence

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.mma import TENSOR_OPS, mma
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, lanes_of
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import U32
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.byte_algorithms import Scaled
from warptune_compiler.parts.cuda.streaming_template import StepWork, StreamingTemplate, has_4_bits
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel
from warptune_compiler.parts.cuda.tiling import Work
from warptune_compiler.parts.cuda.warp_grid import WarpGrid, WarpSums
from warptune_compiler.parts.cuda.weights import Loaded, Weights
from warptune_compiler.parts.template import Choices, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget


class GemvMma(StreamingTemplate):
    name, tensor_cores, paired = "gemv_mma", True, True

    # The kernel

    def kernel(self, kernel: Kernel, weights: Weights, config: Config) -> None:
        b, work, evict_first = kernel.b, kernel.work(), bool(config["evict_first"])
        sums, loads = WarpSums(b, self._grid(weights, config)), _loads(weights, config)
        columns = [b.let("column", work.n + sums.column(i)) for i in range(sums.grid.strips)]
        first = b.let("first", work.k + (sums.layer * (4 * loads) + sums.q) * weights.depth)
        offsets = range(0, loads * 4 * weights.depth, 4 * weights.depth)
        for offset in offsets if kernel.overlaps else ():
            for column in columns:
                weights.prefetch(b, work.batch, column, first + offset)
        for step in b.loop("step", work.steps, unroll=1):
            ks = [b.let("k", first + step * work.tiling.k + offset) for offset in offsets]
            loaded = [[weights.load(b, work.batch, n, k, evict_first) for n in columns] for k in ks]
            for k, each in zip(ks, loaded, strict=True):
                _multiply(b, weights, each, _activations(b, weights, work, sums, k), sums.acc)
        kernel.output.write(work, sums.put().runs())

    def block(self, weights: Weights, config: Config) -> Block:
        grid, (words, reads) = self._grid(weights, config), self._words(weights, config)
        depth = 4 * weights.depth * _loads(weights, config) * grid.along
        return Block(
            self.tiling(weights.product, config, grid.rows, grid.columns, depth),
            grid.threads,
            registers=grid.thread_sums + (words + reads) * (2 if self.workload.quant else 1) + 32,
            after=[grid.shared_sums.request()],
        )

    # Its knobs

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CudaTarget) -> bool:
        if TENSOR_OPS[workload.dtype].rounds or not workload.has_few_rows:
            return False
        along_k = workload.layout == "nt" or workload.quant is not None
        run = 16 if workload.quant and workload.quant.bits == 8 else 8
        return along_k and isinstance(workload.k, int) and workload.k % run == 0

    def own_choices(self) -> Choices:
        strips = cdiv(self.workload.columns, 16)
        return {
            "tiles_per_warp": covering(strips, (1, 2, 4)),
            "warps_n": covering(strips, (1, 2, 4, 8)),
            "warps_k": covering(cdiv(self.largest[3], 32), (1, 2, 4, 8, 16)),
            "in_flight": (1, 2, 4, 8),
        }

    def why_unfit(self, weights: Weights, config: Config) -> str | None:
        if self.workload.quant and int(config["tiles_per_warp"]) * int(config["in_flight"]) > 8:
            return "a step of the loop is too long"
        return None

    # Its default and its estimate

    def preferred(self) -> bool:
        has_better = has_4_bits(self.workload) or Scaled.suits(self.workload, self.target)
        return not has_better and 2 < self.largest[1] <= 16

    def choose_default(self) -> Config:
        return self.best_streaming(tiles_per_warp=(1, 2), warps_k=(1, 4, 8), in_flight=(1, 2, 4))

    def step_work(self, weights: Weights, block: Block, config: Config) -> StepWork:
        grid, (words, reads) = self._grid(weights, config), self._words(weights, config)
        loads, decoding = _loads(weights, config), 14 * words if self.workload.quant else 0
        return StepWork(
            instructions=decoding + words * (1 + grid.groups / 4) + loads * reads + 10,
            shared_reads=4 * grid.threads * (words + loads * reads),
            run_bytes=512 if has_4_bits(self.workload) else 64,
            tensor_flops_per_us=cost.tensor_flops_per_us(self.target, 2),
        )

    def _grid(self, weights: Weights, config: Config) -> WarpGrid:
        strips, across, along = (int(config[x]) for x in ("tiles_per_warp", "warps_n", "warps_k"))
        return WarpGrid(weights.product.gating, cdiv(self.largest[1], 8), strips, 1, across, along)

    def _words(self, weights: Weights, config: Config) -> tuple[int, int]:
        """A lane's words of weights in one step, and of activations for each of its loads."""
        grid, loads = self._grid(weights, config), _loads(weights, config)
        return grid.strips * loads * weights.loads * 4, grid.groups * weights.depth // 2


def _loads(weights: Weights, config: Config) -> int:
    """A lane's loads along k, in one step. `in_flight` counts 32 bytes."""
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
    instruction = mma(weights.product.op)
    for strip, each in enumerate(loaded):
        for i, words in enumerate(weights.operands(b, each)):
            left = b.local("operand", U32, [4]).at(0)
            for j, word in enumerate(words):
                b.store(left.shifted(j), word)
            for group in b.unrolled("group", acc.shape[1]):
                b.do(instruction(acc.at(strip, group, 0), left, activations.at(group, 2 * i)))
