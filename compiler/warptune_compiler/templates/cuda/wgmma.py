"""Hopper's matmul: wgmma on tiles that TMA or cp.async brings, with one step always in flight."""

from __future__ import annotations

from dataclasses import replace

from warptune.operators.fused import FusedWorkload
from warptune_compiler.intrinsics.wgmma import wgmma_wait
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.algorithms import ImplicitGemm, Matmul, Winograd
from warptune_compiler.parts.cuda.byte_algorithms import Scaled, Widened
from warptune_compiler.parts.cuda.matmul_template import EVICTIONS, MatmulTemplate, tile_sizes
from warptune_compiler.parts.cuda.operands import GpuProduct
from warptune_compiler.parts.cuda.promotion import promotion_registers, promotion_span
from warptune_compiler.parts.cuda.ring import RingShape
from warptune_compiler.parts.cuda.staging import StagedWriter, has_tensor_map, slice_layout
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel
from warptune_compiler.parts.cuda.tiles import Layout
from warptune_compiler.parts.cuda.tiling import Tiling
from warptune_compiler.parts.cuda.wgmma_multiply import WARPGROUP, WgmmaMultiply
from warptune_compiler.parts.template import Choices, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget

_PRODUCER_THREADS = {"none": 0, "warp": 32, "warpgroup": WARPGROUP}
# A consumer's and the producer's registers after reallocation, by the consumers' warpgroups.
_REALLOCATED = {1: (216, 40), 2: (232, 40), 3: (160, 32)}
_LARGEST_MULTICAST = 4
_LEAST_THREADS, _LEAST_SHARED_BYTES = 256, 96 << 10


class Wgmma(MatmulTemplate):
    """With a producer, TMA feeds the ring. With none, the consumers feed it by cp.async."""

    tensor_cores = True

    # The kernel

    def kernel(self, kernel: Kernel, config: Config) -> None:
        b, tiling, output = kernel.b, kernel.block.tiling, kernel.output
        ring, staging = self.open_ring(kernel, config), _staging(tiling, config)
        left, right = ring.tiles
        multiplier = WgmmaMultiply(b, tiling, left, right, int(config["consumers"]))
        # ptxas loses track of a wgmma that is in flight across branches, and serialises them all.
        refills_first = ring.refill_branches
        has_spare_slot = ring.shape.by_tma or (ring.shape.stages > 2 and not refills_first)
        lag = 1 if has_spare_slot and not promotion_span(tiling) else 0
        for consumer in kernel.consumers(ring):
            writer = staging and StagedWriter(b, staging, output.stored, consumer.leads)
            for work in consumer.works:
                multiplier.start(work)
                for step in ring.steps(work, wgmma_wait, lag):
                    if refills_first:
                        step.refill()
                    multiplier.multiply(step)
                    if not refills_first:
                        step.refill()
                fragments = multiplier.fragments()
                if writer:
                    writer.write(fragments, work)
                else:
                    output.write_registers(work, fragments.runs)
            if writer:
                writer.wait()

    def block(self, p: GpuProduct, config: Config) -> Block:
        """Sizes of a range that TMA cannot describe fall back to cp.async."""
        tiling, producer = self.tiling_of(p, config), str(config["producer"])
        if not _can_feed(p):
            tiling, producer = replace(tiling, cluster_m=1, cluster_n=1), "none"
        is_fed, consumers = producer != "none", int(config["consumers"])
        roles = 2 if is_fed and config["ping_pong"] else 1
        reallocated = _REALLOCATED[roles * consumers] if producer == "warpgroup" else None
        layouts, stages = _layouts(tiling, is_fed), int(config["stages"])
        ring = RingShape(layouts, stages, _PRODUCER_THREADS[producer], reallocated, roles)
        threads, staging = WARPGROUP * consumers, _staging(tiling, config)
        addresses = 0 if is_fed else 2 * (ring.stage_bytes // (16 * threads))
        sums = tiling.m * tiling.b_rows // threads
        return Block(
            tiling,
            threads=roles * threads,
            registers=sums + promotion_registers(tiling, sums) + 36 + addresses,
            ring=ring,
            after=[staging.request()] * roles if staging else (),
            persistent=is_fed and bool(config["persistent"]),
            # Reallocation needs a launch that has given out fewer registers than consumers take.
            bounded_blocks=2 if reallocated and roles * consumers == 1 else 1,
        )

    # Its knobs

    @classmethod
    def applies(cls, workload: FusedWorkload, target: CudaTarget) -> bool:
        has_threads = target.max_threads_per_block >= _LEAST_THREADS
        has_room = has_threads and target.max_shared_bytes >= _LEAST_SHARED_BYTES
        if not (target.is_hopper and has_room and super().applies(workload, target)):
            return False
        p = cls(workload, target).sketched({})
        return p.op.transposes or (p.a.k_major and p.b.k_major)

    def loop_choices(self, p: GpuProduct) -> Choices:
        (_, m, n, _), fed, by_tma = p.largest, _can_feed(p), has_tensor_map(p.result)
        columns = p.gating.sums(n)
        # Each half of gated weights gets a whole panel of 64, where they are contiguous along n.
        widest = columns if p.b.k_major or columns == n else max(columns, 128)
        return {
            "tile_m": tile_sizes(m, 64),
            "tile_n": tile_sizes(widest, p.gating.sums(16)),
            "consumers": (1, 2, 3)[: 1 + (m > 64) + (m > 128)],
            "producer": ("none", "warp", "warpgroup") if fed else ("none",),
            "persistent": (False, True) if fed else (False,),
            "ping_pong": (False, True) if fed else (False,),
            "cluster": covering(m // 32, (1, 2, 4)) if fed and m > 64 else (1,),
            "cluster_n": covering(columns // 32, (1, 2, 4)) if fed else (1,),
            "tma_store": (False, True) if by_tma else (False,),
            "staged": (False,) if by_tma else (False, True),
            "evict_first": EVICTIONS if fed else EVICTIONS[:1],
        }

    def why_unfit(self, p: GpuProduct, config: Config) -> str | None:
        if int(config["tile_m"]) % (64 * int(config["consumers"])):
            return "a consumer needs a multiple of 64 rows"
        if config["ping_pong"] and (config["consumers"] != 1 or not config["persistent"]):
            return "ping_pong takes persistent tiles, with one consumer for each"
        if config["reduction"] == "cluster" and config["persistent"]:
            return "a cluster that adds up shares has one tile"
        if config["producer"] != "none":
            return _why_unfed(self.tiling_of(p, config))
        if config["persistent"] or config["cluster"] != 1 or config["cluster_n"] != 1:
            return "persistent tiles and clusters need a producer"
        return None if config["evict_first"] == "none" else "eviction hints need a producer"

    # Its default and its estimate

    def preferred(self) -> bool:
        _, m, n, k = self.largest
        return super().preferred() and m > 32 and n >= 32 and k >= 64

    def default_candidates(self, p: GpuProduct) -> list[Choices]:
        # Another compiler confirms operands that are contiguous along n in these widths only.
        narrowest = 32 if p.b.k_major or p.gating.sums(1) == 1 else 128
        widths = [width for width in (32, 64, 128, 256) if width >= narrowest]
        plain: Choices = {
            "tile_m": (64, 128),
            "tile_n": (*widths, 96, 160, 192) if p.b.k_major else widths,
            "tile_k": (128 // p.a.type.bytes,),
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
        if not _can_feed(p):
            plain = {**plain, "producer": ("none",), "persistent": (False,)}
            return [plain, {**plain, **split}]
        ping_pong: Choices = {"ping_pong": (True,), "producer": ("warpgroup",)}
        return [plain, {**plain, **ping_pong}, {**plain, **split, "producer": ("warp",)}]

    def rates(self, block: Block, config: Config) -> tuple[float, float]:
        element, m, n = block.tiling.product.a.type.bytes, block.tiling.m, block.tiling.b_rows
        rate = cost.tensor_flops_per_us(self.target, element, wgmma=True)
        return rate, element * (m + n * m // 64)

    def serial_us(self, block: Block, config: Config) -> float:
        # A persistent producer loads the next tile while the consumers write this one.
        tiling = block.tiling
        tiles = tiling.most.units / self.target.resident_clusters(tiling.unit_tiles)
        saved = 2 * cost.LATENCY_US * (tiles > 1 if block.persistent else 0.05)
        serial_us = (super().serial_us(block, config) - saved) * (1 if block.after else 1.5)
        if not config["ping_pong"]:
            return serial_us
        # One warpgroup takes twice as long to write, while the other multiplies, if it has a tile.
        flops = 2 * tiling.m * tiling.b_rows * tiling.k * tiling.most.steps
        loop_us = flops / self.rates(block, config)[0]
        return max(serial_us - loop_us / 2, serial_us * 2 / max(tiles, 1))


class MatmulWgmma(Wgmma, of=Matmul):
    name = "matmul_wgmma"


class ScaledWgmma(Wgmma, of=Scaled):
    name = "scaled_wgmma"


class WidenedWgmma(Wgmma, of=Widened):
    name = "widened_wgmma"


class ImplicitGemmWgmma(Wgmma, of=ImplicitGemm):
    name = "implicit_gemm_wgmma"


class WinogradWgmma(Wgmma, of=Winograd):
    name = "winograd_wgmma"


def _can_feed(p: GpuProduct) -> bool:
    return p.a.has_tensor_map and p.b.has_tensor_map


def _why_unfed(tiling: Tiling) -> str | None:
    p, (left, right) = tiling.product, _layouts(tiling, True)
    if not _can_feed(p):
        return "TMA cannot read these operands unless they are repacked"
    if tiling.unit_tiles > _LARGEST_MULTICAST:
        return f"at most {_LARGEST_MULTICAST} blocks share operands"
    lines = p.a.box_lines(left, tiling.cluster_n), p.b.box_lines(right, tiling.cluster_m)
    if tiling.unit_tiles > 1 and any(count % 8 for count in lines):
        return "each block of a cluster loads a multiple of 8 lines"
    return None


def _layouts(tiling: Tiling, by_tma: bool) -> list[Layout]:
    sides = (tiling.product.a, tiling.m), (tiling.product.b, tiling.b_rows)
    return [operand.hardware_layout(rows, tiling.k, by_tma) for operand, rows in sides]


def _staging(tiling: Tiling, config: Config) -> Layout | None:
    """The shared memory through which the result goes, if it does."""
    if config["tma_store"] or config["staged"]:
        return slice_layout(tiling, by_tma=bool(config["tma_store"]))
    return None
