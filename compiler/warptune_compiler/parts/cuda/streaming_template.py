"""What the templates share whose threads load weights into registers: GEMV, and 4-bit products."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from warptune.operators.product import ProductWorkload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, minimum
from warptune_compiler.ir.types import DTYPES
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.byte_weights import ByteWeights
from warptune_compiler.parts.cuda.int4_weights import Int4Weights
from warptune_compiler.parts.cuda.operands import Window, on_gpu
from warptune_compiler.parts.cuda.output import reductions
from warptune_compiler.parts.cuda.ring import Ring, RingShape
from warptune_compiler.parts.cuda.streams import Stream
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel, LoopCost, TiledTemplate
from warptune_compiler.parts.cuda.tiles import Layout
from warptune_compiler.parts.cuda.tiling import Tiling, Work
from warptune_compiler.parts.cuda.weights import PlainWeights, Weights
from warptune_compiler.parts.product import matrix_product
from warptune_compiler.parts.template import Arguments, Choices
from warptune_compiler.space import ESTIMATE, Config, Value

REGISTER_MARGIN = 1.3  # over the estimate, that a default leaves so as not to spill

_ENOUGH_IN_FLIGHT = 32 << 10  # bytes for each multiprocessor, to hide a busy memory's latency
_MOST_GATHERED_ROWS = 16
_BURST_BYTES = 64  # of device memory
_COPY_INSTRUCTIONS = 75  # what `cost.Launch.copying_warps` counts as one warp's


def has_4_bits(workload: ProductWorkload) -> bool:
    return workload.quant is not None and workload.quant.bits == 4


class StepWork(NamedTuple):
    """What one step of the loop asks of a block."""

    instructions: float  # of each thread, apart from feeding a ring
    shared_reads: float  # bytes, from shared memory or L1
    run_bytes: int  # of weights, that neighbouring threads read together
    tensor_flops_per_us: float | None = None


class StreamingTemplate(TiledTemplate[ProductWorkload, Weights]):
    operators = (ProductWorkload,)
    kernel_name: ClassVar[str] = "gemv"
    paired: ClassVar[bool] = False  # see `PlainWeights`
    smallest: ClassVar[Choices] = {}  # default candidates for where none of the usual ones fits

    @abstractmethod
    def step_work(self, weights: Weights, block: Block, config: Config) -> StepWork: ...

    @abstractmethod
    def kernel(self, kernel: Kernel, weights: Weights, config: Config) -> None:
        """Writes one block's code."""

    def alignment(self) -> Mapping[str, int]:
        axis = "k" if self.workload.layout == "nt" else "n"
        return {axis: 16 // DTYPES[self.workload.dtype].bytes}

    @property
    def largest(self) -> tuple[int, int, int, int]:
        return self.sketched().product.largest

    @cached_property
    def is_streaming(self) -> bool:
        """Whether the weights are enough to keep every multiprocessor's loads in flight."""
        batch, _, _, k = self.largest
        size = batch * self.workload.columns * k * self.sketched().bytes_per_weight
        return size >= 2 * _ENOUGH_IN_FLIGHT * self.target.multiprocessors

    @property
    def suits_cuda_cores(self) -> bool:
        """Whether the rows are too few for tensor cores to pay, or the sums too fine for them."""
        most_rows = 16 if self.workload.dtype == "float32" else 4
        return has_4_bits(self.workload) or self.largest[1] <= most_rows

    def sketched(self, config: Config | None = None) -> Weights:
        key = (config or {}).get("load_bytes"), (config or {}).get("repack")
        if key not in self._sketches:
            self._sketches[key] = self._weights(self.sketch(self.alignment()), config or {})
        return self._sketches[key]

    def choices(self) -> Choices:
        return {**super().choices(), "evict_first": (False, True)}

    def best_streaming(self, **candidates: Iterable[Value]) -> Config:
        """A default of one launch. Where memory is the bound, it is one that can keep that busy."""
        nearby = "cluster" if "cluster" in reductions(self.target) else "last_block"
        splits: dict[str, tuple[int, ...]] = {"launch": (1,), "last_block": (16,)}
        splits[nearby] = (2, 4, 8, *splits.get(nearby, ()))
        configs = [
            config
            for reduction, counts in splits.items()
            for config in self.combinations(
                **candidates, split_k=counts, reduction=(reduction,), overlap=(True,)
            )
            if not self.crowds_clusters(self.sketch_block(config))
        ]
        best = min(configs, key=self._rank) if configs else self.fastest(**self.smallest)
        is_read_once = self.sketch_block(best).tiling.most.down == 1
        # A hinted cp.async fails where a newer GPU's driver compiles this PTX.
        evicts = self.is_streaming and is_read_once and best.get("feed") != "copies"
        return {**best, "evict_first": evicts}

    def other_launches_us(self, config: Config) -> float:
        if not config.get("repack") and self.workload.types.a == self.workload.dtype:
            return 0.0
        _, m, _, k = self.largest
        moved = 2 * m * k * DTYPES[self.workload.dtype].bytes
        return cost.launch_us(bool(config["overlap"])) + cost.streaming_us(self.target, moved)

    def loop_cost(self, block: Block, config: Config) -> LoopCost:
        weights, tiling, ring = self.sketched(config), block.tiling, block.ring
        p, work, (_, m, n, _) = (
            weights.product,
            self.step_work(weights, block, config),
            self.largest,
        )
        rows, waste = min(tiling.m, m), max(1.0, _BURST_BYTES / work.run_bytes)
        weight_bytes = p.gating.sums(min(tiling.n, n)) * tiling.k * weights.bytes_per_weight
        # Once L1 cannot hold the rows, each element that is read alone costs a whole sector.
        is_scattered = weights.activations.run == 1 and rows > 4
        activation_bytes = rows * tiling.k * (32 if is_scattered else p.a.type.bytes)
        instructions = work.instructions + _feeding_instructions(weights, block)
        flops, issuing_warps = 2 * block.threads * instructions, 0.0
        if work.tensor_flops_per_us:
            flops = 2 * tiling.m * tiling.b_rows * tiling.k
            issuing_warps = block.threads / 32 * instructions / _COPY_INSTRUCTIONS
        sums = max(tiling.m * tiling.n, sum(size for size, _ in block.after) / 4)
        return LoopCost(
            flops=flops,
            loaded_bytes=weight_bytes * waste + activation_bytes / (1 if ring else 4),
            shared_bytes=work.shared_reads + (ring.stage_bytes if ring else 0),
            copying_warps=issuing_warps,
            flops_per_us=work.tensor_flops_per_us or cost.SIMT_FLOPS_PER_US,
            bytes_in_flight=weight_bytes * (min(ring.stages - 1, tiling.most.steps) if ring else 1),
            serial_us=2 * cost.LATENCY_US + sums / 12_000,
            bytes_per_weight=weights.bytes_per_weight * waste**0.5,
        )

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        weights, overlap = self._weights(arguments, config), bool(config["overlap"])
        weights.prepare(b, self.target, overlap)
        with self.launch(b, self.kernel_name, self.block(weights, config), overlap) as kernel:
            self.kernel(kernel, weights, config)

    @cached_property
    def _sketches(self) -> dict[object, Weights]:
        return {}

    def _weights(self, arguments: Arguments, config: Config) -> Weights:
        workload, most_bytes = self.workload, int(config.get("load_bytes", 16))
        if has_4_bits(workload):
            return Int4Weights(workload, arguments, bool(config.get("repack")))
        if workload.quant:
            return ByteWeights(workload, arguments, most_bytes, self.paired)
        return PlainWeights(on_gpu(matrix_product(workload, arguments)), most_bytes, self.paired)

    def _rank(self, config: Config) -> tuple[bool, int, float]:
        """Whether it may spill, how many rules for streaming it breaks, and its estimate."""
        block, features = self.sketch_block(config), self.features(config)
        may_spill = block.registers * REGISTER_MARGIN > block.register_limit
        if not self.is_streaming or self.largest[1] > 32:
            return may_spill, 0, features[ESTIMATE]
        broken = (
            features["bytes_in_flight"] < _ENOUGH_IN_FLIGHT,
            features["occupancy"] < 1 / 8,  # two warps for each scheduler
            features["tail_fill"] < 0.7,
            # The next call overlaps this one only if its blocks fit beside these.
            block.shared_bytes > self.target.max_shared_bytes // 2 - 1024,
        )
        return may_spill, sum(broken), features[ESTIMATE]


class RingTemplate(StreamingTemplate):
    """The operands come through a ring, which keeps several steps in flight while threads compute.

    Its first tile has the activations, and the others the weights.
    """

    def choices(self) -> Choices:
        can_repack = self.workload.quant is not None and not self.sketched().activations.is_aligned
        has_tma = self._can_use_tma(self.sketched({"repack": can_repack}))
        return {
            **super().choices(),
            "stages": (2, 3, 4, 6, 8, 12),
            "feed": ("copies", "tma") if has_tma else ("copies",),
            "repack": (False, True) if can_repack else (False,),
        }

    @property
    def default_feed(self) -> Choices:
        """Every column of tiles would gather unaligned rows anew, so many rows are repacked."""
        repacks = self.largest[1] > _MOST_GATHERED_ROWS and True in self.choices()["repack"]
        has_room = self.target.max_threads_per_block > 32
        by_tma = has_room and self._can_use_tma(self.sketched({"repack": repacks}))
        return {"feed": ("tma" if by_tma else "copies",), "repack": (repacks,)}

    def why_invalid(self, config: Config) -> str | None:
        if config["feed"] == "tma" and not self._can_use_tma(self.sketched(config)):
            return "TMA reads these activations only after a repack"
        if config["evict_first"] and config["feed"] == "copies" and not self.hints_copies:
            return "from sm_90 up, only TMA takes an eviction hint"
        return super().why_invalid(config)

    def ring_shape(
        self, weights: Weights, tiling: Tiling, activations: Layout, config: Config
    ) -> RingShape:
        """Sizes of a range that TMA cannot describe fall back to copies."""
        by_tma = config["feed"] == "tma" and self._can_use_tma(weights)
        layouts = [activations, *weights.layouts(tiling)]
        return RingShape(layouts, int(config["stages"]), producer_threads=32 if by_tma else 0)

    def open_ring(self, kernel: Kernel, weights: Weights, config: Config) -> Ring[Work]:
        assert kernel.block.ring is not None
        evicts = bool(config["evict_first"]) and (kernel.block.ring.by_tma or self.hints_copies)
        _, rows, length = weights.activations.view.tensor.shape

        def window(work: Work, k: Expr) -> Window:
            return Window(work.batch, work.m, rows, k, minimum(work.k_end, length))

        streams = [replace(x, evict_first=evicts, is_constant=True) for x in weights.streams()]
        return kernel.ring([Stream("a", weights.activations, window), *streams])

    def _can_use_tma(self, weights: Weights) -> bool:
        return self.target.is_hopper and weights.is_aligned and weights.activations.is_aligned


def _feeding_instructions(weights: Weights, block: Block) -> float:
    """What filling and waiting for a ring costs one thread, in one step."""
    ring, activations = block.ring, weights.activations
    if ring is None or ring.by_tma:
        return 12 if ring else 0
    gathered = 0 if activations.is_aligned else ring.layouts[0].size / activations.run
    return 12 + (8 * ring.stage_bytes / 16 + 6 * gathered) / block.threads
