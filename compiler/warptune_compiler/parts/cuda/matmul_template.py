"""What the templates share that multiply a tile of a by a tile of b, both in shared memory."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from warptune.operators.fused import FusedWorkload
from warptune.operators.workload import KernelTraits
from warptune_compiler.intrinsics.async_copy import SIZES
from warptune_compiler.intrinsics.mma import TENSOR_OPS
from warptune_compiler.ir.builder import Builder
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.algorithms import Algorithm
from warptune_compiler.parts.cuda.operands import GpuProduct
from warptune_compiler.parts.cuda.output import reductions
from warptune_compiler.parts.cuda.ring import Ring
from warptune_compiler.parts.cuda.streams import Stream
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel, LoopCost, TiledTemplate
from warptune_compiler.parts.cuda.tiling import Tiling, Work
from warptune_compiler.parts.epilogue import is_short
from warptune_compiler.parts.template import Arguments, Choices, covering
from warptune_compiler.space import ESTIMATE, Config
from warptune_compiler.targets import CudaTarget

EVICTIONS = ("none", "a", "b")
"""Which operand's lines L2 should evict first: the one that is read only once."""

_SPECIAL_FUNCTIONS_PER_US = 16 * cost.CLOCKS_PER_US  # such as ex2 and tanh, in a multiprocessor
_ESTIMATE_TIE = 1.02
_MOST_DEFAULT_STAGES = 8
_PLAIN_LOADS_IN_FLIGHT = 16  # of one thread


def tile_sizes(size: int, step: int) -> tuple[int, ...]:
    """Multiples of `step`, up to the power of two that reaches `size`, or 256."""
    most = covering(size, [power for power in (16, 32, 64, 128, 256) if power >= step])[-1]
    return tuple(range(step, most + 1, step))


def narrowness(p: GpuProduct) -> float:
    """How many copies it takes to move 16 bytes."""
    return (16 / p.a.run_bytes + 16 / p.b.run_bytes) / 2


class MatmulTemplate(TiledTemplate[FusedWorkload, GpuProduct]):
    """A main loop. Its subclass `(Loop, of=Algorithm)` is the template for that algorithm.

    `tile_n` counts columns of b, so a gated tile gives half as many of the result.
    """

    algorithm_type: ClassVar[type[Algorithm[Any]]]

    def __init_subclass__(cls, of: type[Algorithm[Any]] | None = None, **rest: Any) -> None:
        super().__init_subclass__(**rest)
        if of is not None:
            cls.algorithm_type, cls.operators = of, (of.operator,)
            cls.algorithm = of.name

    def __init__(self, workload: FusedWorkload, target: CudaTarget) -> None:
        super().__init__(workload, target)
        self.exact = self.algorithm_type.is_exact(workload)

    @abstractmethod
    def loop_choices(self, p: GpuProduct) -> Choices: ...

    @abstractmethod
    def default_candidates(self, p: GpuProduct) -> list[Choices]:
        """Short lists, of whose combinations the default is one."""

    @abstractmethod
    def rates(self, block: Block, config: Config) -> tuple[float, float]:
        """Operations a microsecond, and the bytes read from shared memory for each unit of k."""

    @abstractmethod
    def kernel(self, kernel: Kernel, config: Config) -> None:
        """Writes one block's code."""

    @classmethod
    def applies(cls, workload: FusedWorkload, target: CudaTarget) -> bool:
        suits = cls.algorithm_type.suits(workload, target)
        return suits and (workload.allow_tf32 or not cls._rounds(workload))

    @classmethod
    def _rounds(cls, workload: FusedWorkload) -> bool:
        return cls.tensor_cores and TENSOR_OPS[cls.algorithm_type.operand_type(workload)].rounds

    @property
    def traits(self) -> KernelTraits:
        return KernelTraits(algorithm=self.algorithm, tf32=self._rounds(self.workload))

    def preferred(self) -> bool:
        """No device checks a default before it is served, so it is TF32 only at the usual bound."""
        return not self.traits.tf32 or self.has_usual_bound

    def may_spill(self, block: Block) -> bool:
        """Whether it is too near the limit for a default, which no trial has judged."""
        return False

    def serial_us(self, block: Block, config: Config) -> float:
        """A block's start-up and epilogue."""
        tiling = block.tiling
        special = 0 if self._epilogue_is_short else 1 if config.get("tanh_approx") else 2
        activation_us = special * tiling.m * tiling.n / _SPECIAL_FUNCTIONS_PER_US
        return 2 * cost.LATENCY_US + tiling.m * tiling.b_rows / 16_000 + activation_us

    @cached_property
    def _algorithm(self) -> Algorithm[Any]:
        return self.algorithm_type(self)

    @property
    def largest(self) -> tuple[int, int, int, int]:
        return self.sketched({}).largest

    def alignment(self) -> Mapping[str, int]:
        return self._algorithm.alignment()

    def flops(self, config: Config) -> int:
        return self._algorithm.flops(config)

    def own_choices(self) -> Choices:
        p = self.sketched({})
        usual: Choices = {
            "tile_k": covering(p.k.high, [size // p.a.type.bytes for size in (32, 64, 128, 256)]),
            "stages": range(2, 17),
            "evict_first": EVICTIONS if self.hints_copies else EVICTIONS[:1],
            **self.group_choices(),
        }
        return {**usual, **self.loop_choices(p), **self._algorithm.choices()}

    def split_candidates(self) -> Choices:
        splits = (2, 3, 4, 5, 6, 8, 16) if self.algorithm_type.splits_by_default else (1,)
        return {"split_k": splits, "reduction": reductions(self.target)}

    def choose_default(self) -> Config:
        configs = [
            config
            for own in self._algorithm.default_candidates()
            for candidates in self.default_candidates(self.sketched(own))
            for config in self.combinations(
                **candidates, **{name: (value,) for name, value in own.items()}, overlap=(True,)
            )
            if self._suits_a_default(self.sketch_block(config))
        ]
        best = self.least_estimated(configs)
        return self._deepened(best if best["split_k"] == 1 else self._fullest_near(best, configs))

    def tiling_of(self, p: GpuProduct, config: Config) -> Tiling:
        m, sums, k = (int(config[f"tile_{axis}"]) for axis in "mnk")
        return self.tiling(p, config, m, p.gating.columns(sums), k)

    def why_invalid(self, config: Config) -> str | None:
        p = self.sketched(config)
        is_staged = config.get("staged") or config.get("tma_store")
        has_plain_shares = config["reduction"] == "launch" and p.gating.sums(1) == 1
        if is_staged and config["split_k"] != 1 and not has_plain_shares:
            return "of a split k, only ungated shares for a second launch can be staged"
        return self._algorithm.why_invalid(config) or super().why_invalid(config)

    def sketched(self, config: Config) -> GpuProduct:
        return self._algorithm.sketch(config)

    def other_launches_us(self, config: Config) -> float:
        return self._algorithm.time_us(config)

    def loop_cost(self, block: Block, config: Config) -> LoopCost:
        tiling, ring = block.tiling, block.ring
        p, (_, m, n, _) = tiling.product, tiling.product.largest
        assert ring is not None
        rows, columns = min(tiling.m, m), p.gating.sums(min(tiling.n, n))
        lines = rows / tiling.cluster_n + columns / tiling.cluster_m
        stage_bytes, narrow = lines * tiling.k * p.a.type.bytes, narrowness(p)
        flops_per_us, reads = self.rates(block, config)
        in_flight = stage_bytes * max(ring.stages - 1, 1)
        if (size := min(p.a.run_bytes, p.b.run_bytes)) not in SIZES:  # each step waits for loads
            in_flight = min(stage_bytes, block.threads * _PLAIN_LOADS_IN_FLIGHT * size)
        return LoopCost(
            flops=2 * tiling.m * tiling.b_rows * tiling.k,
            loaded_bytes=stage_bytes * narrow**0.5,
            shared_bytes=tiling.k * reads + stage_bytes * narrow,
            copying_warps=1 if ring.by_tma else block.threads / 32 * narrow,
            flops_per_us=flops_per_us,
            bytes_in_flight=in_flight,
            serial_us=self.serial_us(block, config),
            bytes_per_weight=p.b.type.bytes,
            run_bytes=_run_bytes(tiling),
        )

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        with (
            self._algorithm.emit(b, arguments, config) as product,
            self.launch(b, "matmul", self.block(product, config), bool(config["overlap"])) as k,
        ):
            self.kernel(k, config)

    def open_ring(self, kernel: Kernel, config: Config) -> Ring[Work]:
        """A ring with a tile of a and a tile of b."""
        tiling, evicted = kernel.block.tiling, config["evict_first"]
        p, (of_a, of_b) = tiling.product, tiling.multicasts(kernel.rank)
        b_is_constant = self.workload.inputs[1].name in self.workload.constants
        left = Stream("a", p.a, Work.window_of_a, evicted == "a", False, of_a)
        right = Stream("b", p.b, Work.window_of_b, evicted == "b", b_is_constant, of_b)
        return kernel.ring([left, right])

    @cached_property
    def _epilogue_is_short(self) -> bool:
        return is_short(self.sketched({}).result.epilogue)

    def _suits_a_default(self, block: Block) -> bool:
        return not self.may_spill(block) and not self.crowds_clusters(block)

    def _fullest_near(self, best: Config, configs: list[Config]) -> Config:
        """k is split to fill the device, so that decides what the estimate cannot tell apart."""
        most_us = self.features(best)[ESTIMATE] * _ESTIMATE_TIE
        near = (each for each in configs if self.features(each)[ESTIMATE] <= most_us)
        return max((best, *near), key=lambda each: self.features(each)["tail_fill"])

    def _deepened(self, config: Config) -> Config:
        """A default with as many more stages as shared memory holds, while they cost no block."""
        features, offered = self.features(config), self.choices()["stages"]
        estimate, most = features[ESTIMATE], _MOST_DEFAULT_STAGES
        if not config.get("persistent"):
            most = min(most, int(features["steps"]) + 1)
        while (stages := int(config["stages"]) + 1) <= most and stages in offered:
            deeper = {**config, "stages": stages}
            if self.why_invalid(deeper) or (new := self.features(deeper)[ESTIMATE]) > estimate:
                break
            config, estimate = deeper, new
        return config


def _run_bytes(tiling: Tiling) -> float:
    """The contiguous bytes in a tile's row, up to a line: a harmonic mean over a and b."""
    lines = sum(
        rows / min((tiling.k if x.k_major else rows) * x.type.bytes, cost.LINE_BYTES)
        for x, rows in ((tiling.product.a, tiling.m), (tiling.product.b, tiling.n))
    )
    return (tiling.m + tiling.n) / lines
