"""GEMV on tensor cores, straight from global memory: 16-bit weights along k, and int4.

The weights are the instruction's 16-row side. A sum does not care in which order k comes, so each
lane feeds it from its own 16 contiguous bytes, and reads the matching activations.
"""

from __future__ import annotations

from warptune.internal.integers import cdiv
from warptune.workloads import Gemv
from warptune_compiler.intrinsics.mma import mma
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, lanes_of, select
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32, U32, bits
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda.gemv_base import GemvTemplate, Shape
from warptune_compiler.templates.cuda.main_loop import Choices
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.weights import Loaded, Weights
from warptune_compiler.templates.template import covering

_SIZES = ("tiles_per_warp", "warps_n", "warps_k", "in_flight")


class GemvMma(GemvTemplate):
    name = "gemv_mma"
    tensor_cores = True

    @classmethod
    def applies(cls, workload: Gemv, target: CudaTarget) -> bool:
        if workload.dtype == "float32":
            return False
        along_k = workload.layout == "nt" or workload.quant is not None
        return along_k and isinstance(workload.k, int) and workload.k % 8 == 0

    def preferred(self) -> bool:
        if self.workload.quant:  # it rounds each weight, times its scale, to the dtype
            return self.workload.error_bound >= self.workload.default_error_bound
        return 2 < self.largest[1] <= 16

    def own_choices(self) -> Choices:
        _, _, n, k = self.largest
        return {
            "tiles_per_warp": covering(cdiv(n, 16), (1, 2, 4)),
            "warps_n": covering(cdiv(n, 16), (1, 2, 4, 8)),
            "warps_k": covering(cdiv(k, 32), (1, 2, 4, 8, 16)),
            "in_flight": (1, 2, 4, 8),
        }

    def choose_default(self) -> Config:
        return self.fastest(
            tiles_per_warp=(1, 2), warps_k=(1, 4, 8), in_flight=(1, 2, 4), split_k=(1, 2, 4, 8, 16)
        )

    def why_invalid(self, config: Config) -> str | None:
        if self.workload.quant and int(config["tiles_per_warp"]) * int(config["in_flight"]) > 8:
            return "a turn of the loop is too long"
        return super().why_invalid(config)

    def shape(self, weights: Weights, config: Config) -> Shape:
        tiles, across, along, flight = (int(config[name]) for name in _SIZES)
        groups, depth = cdiv(self.largest[1], 8), 4 * weights.depth * flight * along
        cut = Partition(
            weights.product, 8 * groups, 16 * tiles * across, depth, int(config["split_k"])
        )
        decoding = 4 * weights.depth if self.workload.quant else 0
        return Shape(
            cut,
            32 * across * along,
            along,
            tiles * (4 * groups + 12 * flight) + weights.depth * (2 + groups) // 2 + 32,
            flight * (tiles * (decoding + groups * weights.depth + 6) + groups * weights.depth / 4)
            + 10,
            2 * tiles * flight,
            4 * weights.load_bytes,
        )

    def accumulate(
        self, b: Builder, weights: Weights, work: Work, thread: Expr, config: Config
    ) -> Tensor:
        cut, (tiles, across, along, flight) = (
            self.shape(weights, config).cut,
            (int(config[n]) for n in _SIZES),
        )
        p, warp, g, q = (
            weights.product,
            thread // 32,
            b.let("g", thread % 32 // 4),
            b.let("q", thread % 4),
        )
        layer, first = (
            b.let("layer", warp // across),
            b.let("first", warp % across * (16 * tiles) + g),
        )
        acc = b.local("sums", F32, [tiles, cut.m // 8, 4], fill=0.0)
        columns = [b.let("column", work.n + first + 8 * i) for i in range(2 * tiles)]
        for step in b.loop("step", cut.steps, unroll=1):
            start = work.k + step * cut.k + (layer * (4 * flight) + q) * weights.depth
            ks = [b.let("k", start + i * 4 * weights.depth) for i in range(flight)]
            loaded = [
                [weights.load(b, work.batch, n, k, (n < p.n) & (k < p.k)) for n in columns]
                for k in ks
            ]
            for k, each in zip(ks, loaded, strict=True):
                _multiply(b, weights, each, _activations(b, weights, work, cut.m, g, k), acc)
        partial = b.shared("partial", F32, [along, cut.m, cut.n])
        for tile in b.unrolled("tile", tiles):
            for group in b.unrolled("group", cut.m // 8):
                for i in b.unrolled("i", 4):
                    to = partial.at(
                        layer, group * 8 + q * 2 + i % 2, first + tile * 16 + i // 2 * 8
                    )
                    b.store(to, acc[tile, group, i])
        return partial


def _activations(b: Builder, weights: Weights, work: Work, rows: int, g: Expr, k: Expr) -> Tensor:
    p = weights.product
    pairs = b.local("activations", U32, [rows // 8, weights.depth // 2])
    for group in b.unrolled("group", rows // 8):
        for offset in b.loop("offset", weights.depth, step=8, unroll=4):
            source, _ = p.a.locate(work.batch, group * 8 + g, k, offset)
            valid = (group * 8 + g < p.m) & (k + offset < p.k)
            for i, word in enumerate(
                lanes_of(b.let("run", select(valid, source.load(bits(16)), 0)))
            ):
                b.store(pairs.at(group, offset // 2 + i), word)
    return pairs


def _multiply(
    b: Builder, weights: Weights, loaded: list[Loaded], activations: Tensor, acc: Tensor
) -> None:
    instruction = mma(weights.product.a.type)
    for tile in range(len(loaded) // 2):
        pairs = b.local("pairs", U32, [weights.depth // 2, 2])
        for half in range(2):
            for i, word in enumerate(weights.pairs(b, loaded[2 * tile + half])):
                b.store(pairs.at(i, half), word)
        for at in b.loop("at", weights.depth // 2, step=2, unroll=8):
            for group in b.unrolled("group", acc.shape[1]):
                b.do(
                    instruction(acc.at(tile, group, 0), pairs.at(at, 0), activations.at(group, at))
                )
