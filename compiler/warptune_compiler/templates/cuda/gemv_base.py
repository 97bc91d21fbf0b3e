"""What the GEMV and 4-bit templates share: knobs, limits, features, and the launch's frame."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from warptune.internal.integers import cdiv
from warptune.operators.gemv import MAX_GEMV_ROWS
from warptune.operators.product import ProductWorkload
from warptune.workloads import Gemv
from warptune_compiler.allocator import Request, shared_bytes
from warptune_compiler.intrinsics.eviction import prefetch_line
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.parts.template import Arguments, Template, covering
from warptune_compiler.space import ESTIMATE, Config, Value
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda import cost, split_k
from warptune_compiler.templates.cuda.main_loop import Choices
from warptune_compiler.templates.cuda.matmul import overlaps
from warptune_compiler.templates.cuda.partition import SPLITS, Partition, Work
from warptune_compiler.templates.cuda.split_k import Output, SharedSums
from warptune_compiler.templates.cuda.streams import RingDesign
from warptune_compiler.templates.cuda.weights import Int4Weights, PlainWeights, Weights

ENOUGH_IN_FLIGHT = 32 << 10  # bytes for each multiprocessor, to hide a busy memory's latency
REGISTER_MARGIN = 1.3  # over the estimate, that a default leaves so as not to spill

_BURST_BYTES = 64  # of device memory
_COPY_INSTRUCTIONS = 75  # what `cost.Launch.copying_warps` counts as one warp's


@dataclass(frozen=True)
class Shape:
    """What a schedule makes of a block."""

    cut: Partition  # its k is one step of the main loop
    threads: int  # that compute
    registers: int  # of each of those
    instructions: float  # the same, in one step
    shared_reads: float  # bytes that the block reads from shared memory or L1, in one step
    run_bytes: int  # of weights, that neighbouring threads read together
    sums: SharedSums | None  # where the warps add up their sums, if they do
    ring: RingDesign | None = None
    staged: Request = (0, 16)  # the activations, if they are copied before the loop
    tensor_flops_per_us: float | None = None
    spare_registers: int = 0  # that the compiler also takes where it may, to load further ahead

    @property
    def launch_threads(self) -> int:
        return self.threads + (self.ring.producer_threads if self.ring else 0)

    @property
    def register_limit(self) -> int:
        reallocated = self.ring.consumer_registers if self.ring else None
        return reallocated or cost.register_limit(self.launch_threads)

    @cached_property
    def shared_bytes(self) -> int:
        after = [split_k.shared_request(self.cut)]
        if self.sums:
            after.append(self.sums.request())
        if self.ring is None:
            return shared_bytes([[self.staged], after])
        if self.ring.by_tma:  # a role cannot reuse the bytes of its ring
            return shared_bytes([[*self.ring.requests(), (16 * self.ring.stages, 8), *after]])
        return shared_bytes([self.ring.requests(), after])


class _Reading(NamedTuple):
    """The knobs that change how the operands are read."""

    load_bytes: int
    repacks: bool

    @staticmethod
    def of(config: Config) -> _Reading:
        return _Reading(int(config.get("load_bytes", 16)), bool(config.get("repack", False)))


def is_gemv(workload: ProductWorkload) -> bool:
    """Whether it is a GEMV, or the few rows of a layer that serves both prompt and decoding."""
    m = workload.m if isinstance(workload.m, int) else workload.m.max
    decodes = workload.quant is not None or (workload.pack_once and workload.layout[0] == "n")
    return isinstance(workload, Gemv) or (decodes and m <= MAX_GEMV_ROWS)


class GemvTemplate(Template[ProductWorkload, CudaTarget]):
    operators = (ProductWorkload,)
    kernel_name: ClassVar[str] = "gemv"
    smallest: ClassVar[Choices] = {}  # default candidates for where none of the usual ones fits

    @abstractmethod
    def own_choices(self) -> Choices: ...

    @abstractmethod
    def shape(self, weights: Weights, config: Config) -> Shape: ...

    @abstractmethod
    def compute(
        self, b: Builder, weights: Weights, work: Work, output: Output, config: Config
    ) -> None:
        """Write one block's code."""

    def plain_weights(self, arguments: Arguments, load_bytes: int) -> PlainWeights:
        return PlainWeights.in_place(self.workload, arguments, load_bytes)

    def why_misshapen(self, weights: Weights, config: Config) -> str | None:
        """What rules a schedule out before it has a `shape`."""
        return None

    def alignment(self) -> Mapping[str, int]:
        run = 4 if self.workload.dtype == "float32" else 8
        return {"k" if self.workload.layout == "nt" else "n": run}

    @cached_property
    def largest(self) -> tuple[int, int, int, int]:
        return self.sketched().product.largest

    @cached_property
    def weight_bytes(self) -> float:
        batch, _, _, k = self.largest
        return batch * self.workload.columns * k * self.sketched().bytes_per_weight

    def sketched(self, config: Config | None = None) -> Weights:
        """Weights that belong to no function, for rules and features."""
        reading = _Reading.of(config or {})
        if reading not in self._sketches:
            self._sketches[reading] = self._weights(self.sketch(self.alignment()), reading)
        return self._sketches[reading]

    def choices(self) -> Choices:
        splits = covering(self.largest[3] // 128, SPLITS)
        return {
            **self.own_choices(),
            "evict_first": (False, True),
            "split_k": splits,
            "reduction": split_k.reductions(self.target) if len(splits) > 1 else ("launch",),
            "overlap": overlaps(self.target),
        }

    def partition(self, weights: Weights, config: Config, m: int, n: int, k: int) -> Partition:
        splits, group = int(config["split_k"]), int(config.get("group_m", 1))
        reduction = str(config["reduction"])
        return Partition(weights.product, m, n, k, splits, group, reduction=reduction)

    def best_streaming(self, **candidates: Iterable[Value]) -> Config:
        """A default of one launch. Where memory is the bound, it is one that can keep that busy."""
        nearby = "cluster" if "cluster" in split_k.reductions(self.target) else "last_block"
        splits: dict[str, tuple[int, ...]] = {"launch": (1,), "last_block": (16,)}
        splits[nearby] = (2, 4, 8, *splits.get(nearby, ()))
        configs = [
            config
            for reduction, counts in splits.items()
            for config in self.combinations(
                **candidates, split_k=counts, reduction=(reduction,), overlap=(True,)
            )
        ]
        best = min(configs, key=self._rank) if configs else self.fastest(**self.smallest)
        is_read_once = self.shape(self.sketched(best), best).cut.most.down == 1
        # A hinted cp.async fails where a newer GPU's driver compiles this PTX.
        evicts = self.is_streaming and is_read_once and best.get("feed") != "copies"
        return {**best, "evict_first": evicts}

    def why_invalid(self, config: Config) -> str | None:
        weights = self.sketched(config)
        if reason := self.why_misshapen(weights, config):
            return reason
        shape = self.shape(weights, config)
        if shape.threads < 32 or shape.launch_threads > self.target.max_threads_per_block:
            return f"a block has from 32 to {self.target.max_threads_per_block} threads"
        if shape.registers > shape.register_limit:
            return "the sums and loads do not fit in the registers"
        if (needed := shape.shared_bytes) > self.target.max_shared_bytes:
            return cost.too_much_shared(self.target, needed)
        return shape.cut.why_invalid()

    def features(self, config: Config) -> Mapping[str, float]:
        weights = self.sketched(config)
        return self._features(weights, self.shape(weights, config), config)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        weights, overlap = self._weights(arguments, _Reading.of(config)), bool(config["overlap"])
        weights.prepare(b, min(256, self.target.max_threads_per_block), overlap)
        shape = self.shape(weights, config)
        cut, output = shape.cut, Output(b, shape.cut)
        options = {"cluster": cut.cluster_blocks, "overlaps": overlap}
        with b.launch(self.kernel_name, cut.count, shape.launch_threads, **options) as (block, _):
            self.compute(b, weights, cut.work(b, block), output, config)
        output.close(self.target, overlap)

    @cached_property
    def _sketches(self) -> dict[_Reading, Weights]:
        return {}

    def _weights(self, arguments: Arguments, reading: _Reading) -> Weights:
        if self.workload.quant:
            return Int4Weights(self.workload, arguments, reading.repacks)
        return self.plain_weights(arguments, reading.load_bytes)

    @cached_property
    def _totals(self) -> tuple[int, int]:
        """The workload's operations and bytes, which it works out anew each time."""
        return self.workload.flops, self.workload.bytes_moved

    @property
    def is_streaming(self) -> bool:
        """Whether the weights are enough to keep every multiprocessor's loads in flight."""
        return self.weight_bytes >= 2 * ENOUGH_IN_FLIGHT * self.target.multiprocessors

    def _rank(self, config: Config) -> tuple[bool, int, float]:
        """Whether it may spill, how many rules for streaming it breaks, and its estimate."""
        weights = self.sketched(config)
        shape = self.shape(weights, config)
        features = self._features(weights, shape, config)
        may_spill = shape.registers * REGISTER_MARGIN > shape.register_limit
        if not self.is_streaming or self.largest[1] > 32:
            return may_spill, 0, features[ESTIMATE]
        broken = (
            features["bytes_in_flight"] < ENOUGH_IN_FLIGHT,
            features["occupancy"] < 1 / 8,  # two warps for each scheduler
            features["tail_fill"] < 0.7,
            # The next call overlaps this one only if its blocks fit beside these.
            shape.shared_bytes > self.target.max_shared_bytes // 2 - 1024,
        )
        return may_spill, sum(broken), features[ESTIMATE]

    def _features(self, weights: Weights, shape: Shape, config: Config) -> dict[str, float]:
        extra_us = split_k.adding_us(shape.cut, self.target, bool(config["overlap"]))
        if config.get("repack"):
            _, m, _, k = self.largest
            moved = 2 * m * k * weights.product.a.type.bytes
            extra_us += cost.LAUNCH_US + cost.streaming_us(self.target, moved)
        return cost.features(self.target, self._launch(weights, shape), extra_us)

    def _launch(self, weights: Weights, shape: Shape) -> cost.Launch:
        cut, p, (_, m, n, _) = shape.cut, weights.product, self.largest
        steps, ring = cut.most.steps, shape.ring
        step_bytes = min(cut.n, n) * p.halves * cut.k * weights.bytes_per_weight
        is_permuted = isinstance(weights, Int4Weights) and weights.permutes_in_loop
        # Once L1 cannot hold the rows, each permuted element costs a whole sector.
        is_scattered = is_permuted and min(cut.m, m) > 4
        activation_bytes = min(cut.m, m) * cut.k * (32 if is_scattered else p.a.type.bytes)
        waste = max(1.0, _BURST_BYTES / shape.run_bytes)
        is_cached = self.weight_bytes < self.target.l2_bytes / 2
        passes = 1 if is_cached else cdiv(cut.most.down, cut.group)
        flops, issuing_warps = 2 * shape.threads * shape.instructions * steps, 0.0
        if shape.tensor_flops_per_us:
            flops = 2 * cut.m * cut.n * p.halves * cut.k * steps
            issuing_warps = shape.threads / 32 * shape.instructions / _COPY_INSTRUCTIONS
        useful_flops, bytes_moved = self._totals
        layers = shape.sums.layers if shape.sums else 1
        registers = min(shape.registers + shape.spare_registers, shape.register_limit)
        if ring and ring.consumer_registers:
            registers = cost.register_limit(shape.launch_threads)
        return cost.Launch(
            blocks=cut.most.pieces,
            threads=shape.launch_threads,
            registers=registers,
            shared_bytes=shape.shared_bytes,
            flops=flops,
            flops_per_us=shape.tensor_flops_per_us or cost.SIMT_FLOPS_PER_US,
            traffic_bytes=steps * (step_bytes * waste + activation_bytes / (1 if ring else 4)),
            shared_traffic_bytes=steps * (shape.shared_reads + (ring.stage_bytes if ring else 0)),
            bytes_in_flight=step_bytes * (min(ring.stages - 1, steps) if ring else 1),
            useful_flops=useful_flops,
            compulsory_bytes=(bytes_moved + self.weight_bytes * (passes - 1)) * waste**0.5,
            serial_us=2 * cost.LATENCY_US + cut.m * cut.n * layers / 12_000,
            steps=steps,
            copying_warps=issuing_warps,
        )


def prefetch_load(b: Builder, weights: Weights, batch: Expr, column: Expr, k: Expr) -> None:
    """Asks L2 for what `weights.load` will read there."""
    for place, valid in weights.places(batch, column, k):
        with b.when(valid):
            b.do(prefetch_line(place))
