"""The knobs and constraints of Hopper's main loop. `wgmma_kernel` writes it."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from warptune_compiler.allocator import shared_bytes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.types import F32
from warptune_compiler.space import Config
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.fragments import box_layout
from warptune_compiler.templates.cuda.main_loop import Choices, MainLoop
from warptune_compiler.templates.cuda.partition import Partition
from warptune_compiler.templates.cuda.tiles import Layout
from warptune_compiler.templates.cuda.wgmma_kernel import WARPGROUP, Design, WgmmaKernel
from warptune_compiler.templates.product import Dense, Operand, Product, Result
from warptune_compiler.templates.template import covering

_PRODUCER_THREADS = {"none": 0, "warp": 32, "warpgroup": WARPGROUP}
_REALLOCATED = {1: 216, 2: 232}  # by the number of consumers; the producer keeps 40


def is_boxable(part: Operand | Result) -> bool:
    """Whether TMA can describe it."""
    dense = isinstance(part, Dense | Result)
    return dense and part.contiguous.is_multiple_of(16 // part.type.bytes)


class Wgmma(MainLoop):
    """With a producer, TMA feeds an mbarrier ring; with none, the consumers use cp.async."""

    default_candidates: ClassVar[Choices] = {
        "tile_m": (64, 128),
        "tile_n": (32, 64, 128, 256),
        "tile_k": (64,),
        "consumers": (1, 2),
        "stages": (4,),
        "producer": ("warpgroup", "warp"),
        "persistent": (True, False),
        "tma_store": (True,),
        "split_k": (1, 4),
        "group_m": (8,),
    }

    @staticmethod
    def can_read(product: Product) -> bool:
        return product.a.type != F32 or (product.a.k_major and product.b.k_major)

    def own_choices(self) -> Choices:
        p, (_, m, n, k) = self.product, self.product.largest
        fed = self._can_feed
        return {
            "tile_m": covering(m, (64, 128, 256)),
            "tile_n": covering(n, (16, 32, 64, 96, 128, 160, 192, 224, 256)),
            "tile_k": covering(k, [size // p.a.type.bytes for size in (32, 64, 128)]),
            "consumers": (1, 2) if m > 64 else (1,),
            "stages": (2, 3, 4, 5, 6, 8),
            "producer": ("none", "warp", "warpgroup") if fed else ("none",),
            "persistent": (False, True) if fed else (False,),
            "cluster": (1, 2) if fed and m > 64 else (1,),
            "tma_store": (False, True) if is_boxable(p.result) else (False,),
        }

    def threads(self, config: Config) -> int:
        return WARPGROUP * int(config["consumers"]) + _PRODUCER_THREADS[str(config["producer"])]

    def registers(self, config: Config) -> int:
        threads = WARPGROUP * int(config["consumers"])
        copies = sum(x.size * x.type.bytes for x in self._layouts(config)) // (16 * threads)
        acc = int(config["tile_m"]) * int(config["tile_n"]) // threads
        return acc + 36 + (2 * copies if config["producer"] == "none" else 0)

    def register_limit(self, config: Config) -> int:
        if config["producer"] == "warpgroup" and config["consumers"] == 2:
            return _REALLOCATED[2]
        if config["producer"] == "warpgroup":
            return cost.register_limit(2 * WARPGROUP, 2)
        return super().register_limit(config)

    def launch_registers(self, config: Config) -> int:
        if config["producer"] == "warpgroup":  # `setmaxnreg` takes all that the bounds allow
            return cost.register_limit(self.threads(config), 2 if config["consumers"] == 1 else 1)
        return self.registers(config)

    def copying_warps(self, config: Config) -> float:
        return super().copying_warps(config) if config["producer"] == "none" else 1

    def shared_bytes(self, config: Config) -> int:
        stages, staging = int(config["stages"]), self._staging(config)
        ring = [each.request(stages) for each in self._layouts(config)]
        boxes = [staging.request()] if staging else []
        if config["producer"] == "none":
            return shared_bytes([ring, boxes])
        return shared_bytes([[*ring, *boxes, (16 * stages, 8)]])

    def why_misshapen(self, config: Config) -> str | None:
        if int(config["tile_m"]) < 64 * int(config["consumers"]):
            return "a consumer needs at least 64 rows"
        if config["producer"] == "none" and (config["persistent"] or config["cluster"] != 1):
            return "persistent tiles and clusters need a producer"
        if not self.product.b.k_major and int(config["tile_n"]) > 64 and int(config["tile_n"]) % 64:
            return "where b is contiguous along n, a wide tile is whole panels of 64"
        return None

    def rates(self, config: Config) -> tuple[float, float]:
        element, m, n = self.product.a.type.bytes, int(config["tile_m"]), int(config["tile_n"])
        rate = cost.tensor_flops_per_us(self.target, element, wgmma=True)
        return rate, element * (m + n * m // 64)

    def serial_us(self, config: Config) -> float:
        # A persistent producer loads the next tile while the consumers write this one.
        several = self.partition(config).most.pieces > self.target.multiprocessors
        saved = 2 * cost.LATENCY_US * (several if config["persistent"] else 0.05)
        return (super().serial_us(config) - saved) * (1 if config["tma_store"] else 1.5)

    def launch(
        self, b: Builder, partition: Partition, computed: Product, config: Config, overlaps: bool
    ) -> None:
        """Sizes that TMA cannot describe fall back to cp.async and to plain stores."""
        producer = _PRODUCER_THREADS[str(config["producer"])] * self._can_feed
        consumers = int(config["consumers"])
        needs = self.threads(config), self.launch_registers(config), self.shared_bytes(config)
        resident = min(cost.blocks_that_fit(self.target, *needs), 2)
        design = Design(
            self._layouts(config),
            self._staging(config) if is_boxable(computed.result) else None,
            int(config["stages"]),
            consumers,
            producer,
            _REALLOCATED[consumers] if producer == WARPGROUP else None,
            resident * self.target.multiprocessors if config["persistent"] else None,
        )
        partition = partition if producer else replace(partition, cluster=1)
        WgmmaKernel(b, partition, computed, design).emit(overlaps)

    @property
    def _can_feed(self) -> bool:
        return is_boxable(self.product.a) and is_boxable(self.product.b)

    def _layouts(self, config: Config) -> list[Layout]:
        sides = ((self.product.a, "tile_m"), (self.product.b, "tile_n"))
        return [
            Layout.of(x, int(config[name]), int(config["tile_k"]), True, True) for x, name in sides
        ]

    def _staging(self, config: Config) -> Layout | None:
        type = self.product.result.type if config["split_k"] == 1 else F32
        return (
            box_layout(type, int(config["tile_m"]), int(config["tile_n"]))
            if config["tma_store"]
            else None
        )
