"""What the SIMT, mma.sync and wgmma main loops have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.async_copy import HINT_CAPABILITIES, SIZES
from warptune_compiler.intrinsics.eviction import Eviction
from warptune_compiler.ir.builder import Builder
from warptune_compiler.parts.epilogue import is_short
from warptune_compiler.parts.product import Patches, Product
from warptune_compiler.parts.template import Template, covering
from warptune_compiler.space import ESTIMATE, Config, Value
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda import cost, split_k
from warptune_compiler.templates.cuda.epilogue import widest
from warptune_compiler.templates.cuda.partition import SPLITS, Partition

Choices = Mapping[str, Sequence[Value]]

STAGES = tuple(range(2, 17))
EVICTIONS = ("none", "a", "b")
"""Which operand's lines L2 should evict first: the one that is read only once."""

_SPECIAL_FUNCTIONS_PER_US = 16 * cost.CLOCKS_PER_US  # such as ex2 and tanh, in a multiprocessor
_MOST_DEFAULT_STAGES = 8
_PLAIN_LOADS_IN_FLIGHT = 16  # of one thread


def tile_sizes(size: int, step: int) -> tuple[int, ...]:
    """Multiples of `step`, up to the power of two that reaches `size`, or 256."""
    most = covering(size, [power for power in (16, 32, 64, 128, 256) if power >= step])[-1]
    return tuple(range(step, most + 1, step))


def evictions(config: Config) -> tuple[Eviction, Eviction]:
    """The hints for a and b."""
    chosen = config["evict_first"]
    return "first" if chosen == "a" else "normal", "first" if chosen == "b" else "normal"


def deepened(template: Template[Any, Any], config: Config) -> Config:
    """A default with as many more stages as shared memory holds, while they cost no block."""
    features, offered = template.features(config), template.choices()["stages"]
    estimate, most = features[ESTIMATE], _MOST_DEFAULT_STAGES
    if not config.get("persistent"):
        most = min(most, int(features["steps"]) + 1)
    while (stages := int(config["stages"]) + 1) <= most and stages in offered:
        deeper = {**config, "stages": stages}
        if template.why_invalid(deeper) or (new := template.features(deeper)[ESTIMATE]) > estimate:
            break
        config, estimate = deeper, new
    return config


class MainLoop(ABC):
    """One instruction family's way to compute a product, with its knobs and constraints.

    `tile_n` counts columns of b, so a gated tile gives half as many of the result.
    """

    def __init__(self, target: CudaTarget, product: Product, b_is_constant: bool = False) -> None:
        self.target, self.product, self._b_is_constant = target, product, b_is_constant

    @abstractmethod
    def own_choices(self) -> Choices: ...

    @abstractmethod
    def default_candidates(self) -> list[Choices]:
        """Short lists, of whose combinations the default is one. The first does not split k."""

    @abstractmethod
    def threads(self, config: Config) -> int: ...

    @abstractmethod
    def registers(self, config: Config) -> int:
        """An estimate, for each thread that computes."""

    @abstractmethod
    def shared_bytes(self, config: Config) -> int: ...

    @abstractmethod
    def why_misshapen(self, config: Config) -> str | None: ...

    @abstractmethod
    def rates(self, config: Config) -> tuple[float, float]:
        """Operations a microsecond, and the bytes read from shared memory for each unit of k."""

    @abstractmethod
    def launch(self, b: Builder, cut: Partition, config: Config) -> None: ...

    @property
    def columns(self) -> int:
        """Of b, at the largest sizes."""
        return self.product.largest[2] * self.product.halves

    @property
    def copy_evictions(self) -> tuple[str, ...]:
        """The choices of `evict_first` for cp.async."""
        hinted = self.target.capability in HINT_CAPABILITIES
        return EVICTIONS if hinted else EVICTIONS[:1]

    @property
    def copies_asynchronously(self) -> bool:
        """Whether both operands are aligned enough for cp.async."""
        return min(self._copy_bytes) in SIZES

    def is_staged(self, config: Config) -> bool:
        """Whether the result goes through shared memory."""
        return False

    def may_spill(self, config: Config) -> bool:
        """Whether it is too near the limit for a default, which no trial has judged."""
        return False

    def register_limit(self, config: Config) -> int:
        return cost.register_limit(self.threads(config))

    def launch_registers(self, config: Config) -> int:
        """What each thread has when the block starts, which decides how many blocks fit."""
        return self.registers(config)

    def copying_warps(self, config: Config) -> float:
        return self.threads(config) / 32 * self.narrowness

    def serial_us(self, config: Config) -> float:
        """A block's start-up and epilogue."""
        sums = int(config["tile_m"]) * int(config["tile_n"])
        special = 0 if self._epilogue_is_short else 1 if config.get("tanh_approx") else 2
        activation_us = special * sums / self.product.halves / _SPECIAL_FUNCTIONS_PER_US
        return 2 * cost.LATENCY_US + sums / 16_000 + activation_us

    def prefetch_steps(self, config: Config) -> int:
        """How much of b to ask L2 for while the previous launch still runs."""
        return int(config["stages"]) if config["overlap"] and self._b_is_constant else 0

    def choices(self) -> Choices:
        _, m, _, k = self.product.largest
        splits = covering(k // 64, SPLITS)
        return {
            **self.own_choices(),
            "split_k": sorted({*splits, *range(1, min(splits[-1], 10))}),
            "reduction": split_k.reductions(self.target) if len(splits) > 1 else ("launch",),
            "group_m": covering(m // 128, (1, 2, 4, 8, 16)),
        }

    def split_candidates(self) -> Choices:
        return {"split_k": (2, 3, 5, 8, 16), "reduction": split_k.reductions(self.target)}

    def partition(self, config: Config) -> Partition:
        return Partition(
            self.product,
            m=int(config["tile_m"]),
            n=int(config["tile_n"]) // self.product.halves,
            k=int(config["tile_k"]),
            splits=int(config["split_k"]),
            group=int(config["group_m"]),
            cluster=int(config.get("cluster", 1)),
            cluster_n=int(config.get("cluster_n", 1)),
            reduction=str(config["reduction"]),
        )

    def why_invalid(self, config: Config) -> str | None:
        if reason := self.why_misshapen(config):
            return reason
        cut = self.partition(config)
        can_stage = cut.splits == 1 or (cut.reduction == "launch" and self.product.halves == 1)
        if self.is_staged(config) and not can_stage:
            return "of a split k, only ungated shares for a second launch can be staged"
        if not 32 <= self.threads(config) <= self.target.max_threads_per_block:
            return f"a block has from 32 to {self.target.max_threads_per_block} threads"
        if self.registers(config) > self.register_limit(config):
            return "the tile does not fit in the registers"
        if reason := cut.why_invalid():
            return reason
        if (needed := self.shared_bytes(config)) > self.target.max_shared_bytes:
            return cost.too_much_shared(self.target, needed)
        return None

    def features(self, config: Config, extra_us: float = 0.0) -> dict[str, float]:
        p, cut, (batch, m, n, k) = self.product, self.partition(config), self.product.largest
        element, depth, columns = p.a.type.bytes, cut.most.steps * cut.k, self.columns
        lines = min(cut.m, m) / cut.cluster_n + min(cut.b_rows, columns) / cut.cluster
        line_bytes, narrow = element * lines, self.narrowness
        flops_per_us, reads = self.rates(config)
        # A wave of blocks reads whole rows and columns of tiles; L2 serves the repeats.
        rows = max(cut.group, cdiv(self.target.multiprocessors, cut.most.across))
        b_stays = columns * k * element <= self.target.l2_bytes / 3
        passes = 1 if b_stays else cdiv(cut.most.down, rows)
        operand_bytes = self._a_bytes + batch * element * k * columns * passes
        launch = cost.Launch(
            blocks=cut.most.pieces * cut.piece_tiles,
            threads=self.threads(config),
            registers=self.launch_registers(config),
            shared_bytes=self.shared_bytes(config),
            flops=2 * cut.m * cut.b_rows * depth,
            flops_per_us=flops_per_us,
            traffic_bytes=line_bytes * depth * narrow**0.5 + cut.m * cut.n * p.result.type.bytes,
            shared_traffic_bytes=depth * (reads + line_bytes * narrow),
            bytes_in_flight=self._bytes_in_flight(config, line_bytes * cut.k),
            useful_flops=2 * batch * m * columns * k,
            compulsory_bytes=operand_bytes + batch * p.result.type.bytes * m * n,
            serial_us=self.serial_us(config),
            steps=cut.most.steps,
            copying_warps=self.copying_warps(config),
            run_bytes=self._run_bytes(cut),
        )
        adding_us = split_k.adding_us(cut, self.target, bool(config["overlap"]))
        return cost.features(self.target, launch, extra_us + adding_us)

    def emit(self, b: Builder, config: Config) -> None:
        self.launch(b, self.partition(config), config)

    @cached_property
    def _a_bytes(self) -> int:
        """In device memory. Patches overlap, and L2 serves the repeats."""
        a, (batch, m, _, k) = self.product.a, self.product.largest
        size = batch * m * k * a.type.bytes
        return min(size, a.image.buffer.bytes) if isinstance(a, Patches) else size

    @cached_property
    def _copy_bytes(self) -> tuple[int, ...]:
        """Of one copy from a, and one from b."""
        operands = self.product.a, self.product.b
        return tuple(widest(x.type, x.contiguous) * x.type.bytes for x in operands)

    @cached_property
    def narrowness(self) -> float:
        """How many copies it takes to move 16 bytes."""
        return sum(16 / size for size in self._copy_bytes) / 2

    @cached_property
    def _epilogue_is_short(self) -> bool:
        return is_short(self.product.result.epilogue)

    def _bytes_in_flight(self, config: Config, stage_bytes: float) -> float:
        if not self.copies_asynchronously:  # each step waits for plain loads
            loads = self.threads(config) * _PLAIN_LOADS_IN_FLIGHT
            return min(stage_bytes, loads * min(self._copy_bytes))
        return stage_bytes * max(int(config["stages"]) - 1, 1)

    def _run_bytes(self, cut: Partition) -> float:
        """The contiguous bytes in a tile's row, up to a line: a harmonic mean over a and b."""
        lines = sum(
            rows / min((cut.k if x.k_major else rows) * x.type.bytes, cost.LINE_BYTES)
            for x, rows in ((self.product.a, cut.m), (self.product.b, cut.n))
        )
        return (cut.m + cut.n) / lines
