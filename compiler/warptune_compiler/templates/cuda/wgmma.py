"""The knobs and constraints of Hopper's main loop. `wgmma_kernel` writes it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from warptune_compiler.allocator import shared_bytes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.product import Patches, Product
from warptune_compiler.parts.template import covering
from warptune_compiler.space import Config
from warptune_compiler.templates.cuda import cost, split_k
from warptune_compiler.templates.cuda.boxes import box_lines, is_boxable
from warptune_compiler.templates.cuda.main_loop import (
    EVICTIONS,
    STAGES,
    Choices,
    MainLoop,
    evictions,
    tile_sizes,
)
from warptune_compiler.templates.cuda.partition import Partition
from warptune_compiler.templates.cuda.staging import slice_layout
from warptune_compiler.templates.cuda.tiles import Layout
from warptune_compiler.templates.cuda.wgmma_kernel import WARPGROUP, Design, WgmmaKernel

_PRODUCER_THREADS = {"none": 0, "warp": 32, "warpgroup": WARPGROUP}
# A consumer's and the producer's registers after reallocation, by the number of consumers.
_REALLOCATED = {1: (216, 40), 2: (232, 40), 3: (160, 32)}
_LARGEST_MULTICAST = 4


class Wgmma(MainLoop):
    """With a producer, TMA feeds an mbarrier ring; with none, the consumers use cp.async."""

    @staticmethod
    def can_read(product: Product) -> bool:
        return product.a.type != F32 or (product.a.k_major and product.b.k_major)

    def own_choices(self) -> Choices:
        p, (_, m, _, k), fed = self.product, self.product.largest, self._can_feed
        by_tma = not p.result.planes and is_boxable(p.result.matrix)
        # Each half of gated weights gets a whole panel of 64, where they are contiguous along n.
        columns = self.columns if p.b.k_major or p.halves == 1 else max(self.columns, 128)
        return {
            "tile_m": tile_sizes(m, 64),
            "tile_n": tile_sizes(columns, 16 * p.halves),
            "tile_k": covering(k, [size // p.a.type.bytes for size in (32, 64, 128, 256)]),
            "consumers": (1, 2, 3)[: 1 + (m > 64) + (m > 128)],
            "stages": STAGES,
            "producer": ("none", "warp", "warpgroup") if fed else ("none",),
            "persistent": (False, True) if fed else (False,),
            "ping_pong": (False, True) if fed else (False,),
            "cluster": covering(m // 32, (1, 2, 4)) if fed and m > 64 else (1,),
            "cluster_n": covering(self.columns // 32, (1, 2, 4)) if fed else (1,),
            "tma_store": (False, True) if by_tma else (False,),
            "staged": (False,) if by_tma else (False, True),
            "evict_first": EVICTIONS if fed else EVICTIONS[:1],
        }

    def default_candidates(self) -> list[Choices]:
        # Another compiler confirms operands that are contiguous along n in these widths only.
        narrowest = 32 if self.product.halves == 1 or self.product.b.k_major else 128
        widths = [width for width in (32, 64, 128, 256) if width >= narrowest]
        plain: Choices = {
            "tile_m": (64, 128),
            "tile_n": (*widths, 96, 160, 192) if self.product.b.k_major else widths,
            "tile_k": (64 if self.product.a.type != F32 else 32,),
            "consumers": (1, 2),
            "stages": (3, 4),
            "producer": ("warpgroup", "warp"),
            "persistent": (True, False),
            "tma_store": (True,),
            "staged": (True,),
            "group_m": (8,),
        }
        split: Choices = {
            "tile_n": widths,
            "persistent": (False,),
            "tma_store": (False,),
            "staged": (False,),
            **self.split_candidates(),
        }
        if not self._can_feed:
            plain = {**plain, "producer": ("none",), "persistent": (False,)}
            return [plain, {**plain, **split}]
        ping_pong: Choices = {"ping_pong": (True,), "producer": ("warpgroup",)}
        return [plain, {**plain, **ping_pong}, {**plain, **split, "producer": ("warp",)}]

    def threads(self, config: Config) -> int:
        return WARPGROUP * _warpgroups(config) + _PRODUCER_THREADS[str(config["producer"])]

    def registers(self, config: Config) -> int:
        threads = WARPGROUP * int(config["consumers"])
        acc = int(config["tile_m"]) * int(config["tile_n"]) // threads
        if config["producer"] != "none":
            return acc + 36
        copies = sum(x.size * x.type.bytes for x in self._layouts(config)) // (16 * threads)
        return acc + 36 + 2 * copies

    def register_limit(self, config: Config) -> int:
        if config["producer"] != "warpgroup":
            return super().register_limit(config)
        if _warpgroups(config) == 1:
            return self.launch_registers(config)
        return _REALLOCATED[_warpgroups(config)][0]

    def launch_registers(self, config: Config) -> int:
        if config["producer"] == "warpgroup":  # `setmaxnreg` takes all that the bounds allow
            return cost.register_limit(self.threads(config), self._bounded_blocks(config))
        return self.registers(config)

    def copying_warps(self, config: Config) -> float:
        return super().copying_warps(config) if config["producer"] == "none" else 1

    def shared_bytes(self, config: Config) -> int:
        stages, cut = int(config["stages"]), self.partition(config)
        ring = [each.request(stages) for each in self._layouts(config)]
        output = [split_k.shared_request(cut)]
        if staging := _staging(config, cut):
            output = [staging.request()] * (2 if config["ping_pong"] else 1)
        if config["producer"] == "none":
            return shared_bytes([ring, output])
        return shared_bytes([[*ring, *output, (16 * stages, 8)]])

    def why_misshapen(self, config: Config) -> str | None:
        if int(config["tile_m"]) % (64 * int(config["consumers"])):
            return "a consumer needs a multiple of 64 rows"
        if config["ping_pong"] and (config["consumers"] != 1 or not config["persistent"]):
            return "ping_pong takes persistent tiles, with one consumer for each"
        if config["reduction"] == "cluster" and config["persistent"]:
            return "a cluster that adds up shares has one tile"
        if config["producer"] != "none":
            return self._why_unfed(config)
        if config["persistent"] or config["cluster"] != 1 or config["cluster_n"] != 1:
            return "persistent tiles and clusters need a producer"
        return None if config["evict_first"] == "none" else "eviction hints need a producer"

    def _why_unfed(self, config: Config) -> str | None:
        if not self._can_feed:
            return "TMA cannot read these operands unless they are repacked"
        parts = int(config["cluster_n"]), int(config["cluster"])
        if parts[0] * parts[1] > _LARGEST_MULTICAST:
            return f"at most {_LARGEST_MULTICAST} blocks share operands"
        operands = zip((self.product.a, self.product.b), self._layouts(config), parts, strict=True)
        if parts != (1, 1) and any(box_lines(*each) % 8 for each in operands):
            return "each block of a cluster loads a multiple of 8 lines"
        return None

    def is_staged(self, config: Config) -> bool:
        return bool(config["tma_store"] or config["staged"])

    def rates(self, config: Config) -> tuple[float, float]:
        element, m, n = self.product.a.type.bytes, int(config["tile_m"]), int(config["tile_n"])
        rate = cost.tensor_flops_per_us(self.target, element, wgmma=True)
        return rate, element * (m + n * m // 64)

    def serial_us(self, config: Config) -> float:
        # A persistent producer loads the next tile while the consumers write this one.
        cut = self.partition(config)
        tiles = cut.most.pieces / self.target.multiprocessors
        saved = 2 * cost.LATENCY_US * (tiles > 1 if config["persistent"] else 0.05)
        serial_us = (super().serial_us(config) - saved) * (1 if self.is_staged(config) else 1.5)
        if not config["ping_pong"]:
            return serial_us
        # One warpgroup takes twice as long to write, while the other multiplies, if it has a tile.
        loop_us = 2 * cut.m * cut.b_rows * cut.k * cut.most.steps / self.rates(config)[0]
        return max(serial_us - loop_us / 2, serial_us * 2 / max(tiles, 1))

    def launch(self, b: Builder, cut: Partition, config: Config) -> None:
        """Sizes that TMA cannot describe fall back to cp.async, and to stores by the threads."""
        if not self._can_feed:
            config = {**config, "producer": "none", "persistent": False, "ping_pong": False}
            cut = replace(cut, cluster=1, cluster_n=1)
        needs = self.threads(config), self.launch_registers(config), self.shared_bytes(config)
        resident = min(cost.blocks_that_fit(self.target, *needs), 2)
        reallocates = config["producer"] == "warpgroup"
        # The launch bounds hold ptxas to the registers that a persistent grid counts on.
        bounded = resident if config["persistent"] else 1
        design = Design(
            layouts=self._layouts(config),
            staging=_staging(config, cut),
            stages=int(config["stages"]),
            consumers=int(config["consumers"]),
            ping_pong=bool(config["ping_pong"]),
            producer_threads=_PRODUCER_THREADS[str(config["producer"])],
            registers=_REALLOCATED[_warpgroups(config)] if reallocates else None,
            resident_blocks=self._bounded_blocks(config) if reallocates else bounded,
            most_blocks=resident * self.target.multiprocessors if config["persistent"] else None,
            evictions=evictions(config),
            prefetch_steps=self.prefetch_steps(config),
            overlaps=bool(config["overlap"]),
        )
        WgmmaKernel(b, cut, design).emit(self.target)

    @staticmethod
    def _bounded_blocks(config: Config) -> int:
        """Reallocation needs a launch that has given out fewer registers than consumers take."""
        return 2 if _warpgroups(config) == 1 else 1

    @cached_property
    def _can_feed(self) -> bool:
        return is_boxable(self.product.a) and is_boxable(self.product.b)

    def _layouts(self, config: Config) -> list[Layout]:
        p, depth = self.product, int(config["tile_k"])
        left = Layout.of(p.a, int(config["tile_m"]), depth, True, True)
        right = Layout.of(p.b, int(config["tile_n"]), depth, True, True)
        # One TMA load fills a panel, from one filter tap or one half of the weights.
        if isinstance(p.a, Patches) and config["producer"] != "none" and self._can_feed:
            left = replace(left, unit=p.a.channels)
        if p.halves > 1 and not p.b.k_major:
            right = replace(right, unit=right.inner // p.halves)
        return [left, right]


def _warpgroups(config: Config) -> int:
    """Of consumers, in a block."""
    return 2 if config["ping_pong"] else int(config["consumers"])


def _staging(config: Config, cut: Partition) -> Layout | None:
    if config["tma_store"] or config["staged"]:
        return slice_layout(cut, by_tma=bool(config["tma_store"]))
    return None
