"""What the SIMT, mma.sync and wgmma main loops have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from warptune.internal.integers import cdiv
from warptune_compiler.ir.builder import Builder
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.epilogue import widest
from warptune_compiler.templates.cuda.partition import SPLITS, Partition
from warptune_compiler.templates.product import Product
from warptune_compiler.templates.template import covering

Choices = Mapping[str, Sequence[Value]]


class MainLoop(ABC):
    """One instruction family's way to compute a product, with its knobs and constraints."""

    default_candidates: ClassVar[Choices]  # the short list for a default

    def __init__(self, target: CudaTarget, product: Product) -> None:
        self.target, self.product = target, product

    @abstractmethod
    def own_choices(self) -> Choices: ...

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
    def launch(
        self, b: Builder, partition: Partition, computed: Product, config: Config, overlaps: bool
    ) -> None: ...

    def register_limit(self, config: Config) -> int:
        return cost.register_limit(self.threads(config))

    def launch_registers(self, config: Config) -> int:
        """What each thread has when the block starts, which decides how many blocks fit."""
        return self.registers(config)

    def copying_warps(self, config: Config) -> float:
        return self.threads(config) / 32

    def serial_us(self, config: Config) -> float:
        """A block's start-up and epilogue."""
        return 2 * cost.LATENCY_US + int(config["tile_m"]) * int(config["tile_n"]) / 16_000

    def choices(self) -> Choices:
        _, m, _, k = self.product.largest
        return {
            **self.own_choices(),
            "split_k": covering(k // 64, SPLITS),
            "group_m": covering(m // 128, (1, 2, 4, 8, 16)),
        }

    def partition(self, config: Config) -> Partition:
        sizes = (int(config[name]) for name in ("tile_m", "tile_n", "tile_k", "split_k", "group_m"))
        m, n, k, splits, group = sizes
        return Partition(self.product, m, n, k, splits, group, int(config.get("cluster", 1)))

    def why_invalid(self, config: Config) -> str | None:
        if reason := self.why_misshapen(config):
            return reason
        if not 32 <= self.threads(config) <= self.target.max_threads_per_block:
            return f"a block has from 32 to {self.target.max_threads_per_block} threads"
        if self.registers(config) > self.register_limit(config):
            return "the tile does not fit in the registers"
        if (needed := self.shared_bytes(config)) > self.target.max_shared_bytes:
            return cost.too_much_shared(self.target, needed)
        return self.partition(config).why_invalid()

    def features(self, config: Config, extra_us: float = 0.0) -> dict[str, float]:
        p, cut, (batch, m, n, k) = self.product, self.partition(config), self.product.largest
        element, depth = p.a.type.bytes, cut.most.steps * cut.k
        line_bytes = element * (min(cut.m, m) + min(cut.n, n) / cut.cluster)
        narrow = sum(16 // element // widest(p.a.type, x.contiguous) for x in (p.a, p.b)) / 2
        flops_per_us, reads = self.rates(config)
        # A wave of blocks reads whole rows and columns of tiles; L2 serves the repeats.
        rows = max(cut.group, cdiv(self.target.multiprocessors, cut.most.across))
        passes = cdiv(cut.most.down, rows) if n * k * element > self.target.l2_bytes / 3 else 1
        launch = cost.Launch(
            blocks=cut.most.pieces * cut.cluster,
            threads=self.threads(config),
            registers=self.launch_registers(config),
            shared_bytes=self.shared_bytes(config),
            flops=2 * cut.m * cut.n * depth,
            flops_per_us=flops_per_us,
            traffic_bytes=line_bytes * depth * narrow**0.5 + cut.m * cut.n * p.result.type.bytes,
            shared_traffic_bytes=depth * (reads + line_bytes * narrow),
            bytes_in_flight=line_bytes * cut.k * max(int(config["stages"]) - 1, 1),
            useful_flops=2 * batch * m * n * k,
            compulsory_bytes=batch * (element * k * (m + n * passes) + p.result.type.bytes * m * n),
            serial_us=self.serial_us(config),
            steps=cut.most.steps,
            copying_warps=self.copying_warps(config),
            run_bytes=self._run_bytes(cut),
        )
        return cost.features(
            self.target, launch, extra_us + cut.adding_us(self.target, bool(config["overlap"]))
        )

    def _run_bytes(self, cut: Partition) -> float:
        """The contiguous bytes in a tile's row, up to a line: a harmonic mean over a and b."""
        lines = sum(
            rows / min((cut.k if x.k_major else rows) * x.type.bytes, cost.LINE_BYTES)
            for x, rows in ((self.product.a, cut.m), (self.product.b, cut.n))
        )
        return (cut.m + cut.n) / lines

    def emit(self, b: Builder, config: Config, follows: bool = False) -> None:
        """`follows` says that another of the function's launches comes just before."""
        partition, overlap = self.partition(config), bool(config["overlap"])
        computed = partition.redirected(b)
        self.launch(b, partition, computed, config, overlap and follows)
        partition.add_shares(b, self.target, computed, overlap)
