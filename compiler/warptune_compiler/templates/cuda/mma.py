"""The matmul for sm_80 and up: mma.sync on swizzled tiles that cp.async brings."""

from __future__ import annotations

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.mma import STEP_BYTES
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.algorithms import ImplicitGemm, Matmul, Winograd
from warptune_compiler.parts.cuda.byte_algorithms import Scaled, Widened
from warptune_compiler.parts.cuda.matmul_template import MatmulTemplate, narrowness, tile_sizes
from warptune_compiler.parts.cuda.mma_multiply import MmaMultiply, WarpOperand
from warptune_compiler.parts.cuda.operands import GpuProduct
from warptune_compiler.parts.cuda.promotion import promotion_registers
from warptune_compiler.parts.cuda.ring import RingShape
from warptune_compiler.parts.cuda.shared_sums import SharedSums, loaded
from warptune_compiler.parts.cuda.staging import StagedWriter, tile_layout
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel
from warptune_compiler.parts.cuda.tiling import Tiling
from warptune_compiler.parts.template import Choices, covering
from warptune_compiler.space import Config


class Mma(MatmulTemplate):
    """With `warps_k` above 1, layers of warps share each tile's k and add up in shared memory."""

    tensor_cores = True

    # The kernel

    def kernel(self, kernel: Kernel, config: Config) -> None:
        b, tiling, output = kernel.b, kernel.block.tiling, kernel.output
        ring, p, thread = self.open_ring(kernel, config), tiling.product, b.group.thread
        (down, across, layers), (rows, columns) = _warps(config), _own(config)
        warp, lane = thread // 32, b.let("lane", thread % 32)
        layer, depth = b.let("layer", warp // (down * across)), tiling.k // layers
        top = b.let("a_first", warp // across % down * rows)
        left = b.let("b_first", warp % across * p.gating.columns(columns))
        of_a = WarpOperand(p.op, ring.tiles[0], p.a.k_major, True, top, rows, lane)
        of_b = WarpOperand(p.op, ring.tiles[1], p.b.k_major, False, left, columns, lane, p.gating)
        for work in kernel.works(ring):
            multiplier = MmaMultiply(b, work, of_a, of_b, layer * depth, depth)
            for step in ring.steps(work):
                multiplier.multiply(step)
            fragments = multiplier.fragments()
            if config["staged"]:
                writer = StagedWriter(b, tile_layout(tiling), output.stored, thread.eq(0))
                writer.write(fragments, work)
            elif layers == 1:
                output.write_registers(work, fragments.runs)
            else:
                partial = _layers(tiling, layers).declare(b)
                for run in loaded(fragments.runs):
                    partial.put(layer, *run)
                output.write(work, partial.runs())

    def block(self, p: GpuProduct, config: Config) -> Block:
        tiling, (down, across, layers) = self.tiling_of(p, config), _warps(config)
        layouts = [p.a.layout(tiling.m, tiling.k), p.b.layout(tiling.b_rows, tiling.k)]
        ring, threads = RingShape(layouts, int(config["stages"])), 32 * down * across * layers
        (rows, columns), copies = _own(config), ring.stage_bytes // (16 * threads)
        after = [tile_layout(tiling).request()] if config["staged"] else []
        if layers > 1:
            after.append(_layers(tiling, layers).request())
        sums = rows * columns // 32
        registers = sums + promotion_registers(tiling, sums) + (rows + columns) // 2 + copies + 36
        return Block(tiling, threads, registers, ring, after=after)

    # Its knobs

    def loop_choices(self, p: GpuProduct) -> Choices:
        m, columns, k = p.largest[1], p.gating.sums(p.largest[2]), p.largest[3]
        return {
            "tile_m": [size for size in tile_sizes(m, 16) if size in (16, 32) or size % 64 == 0],
            "tile_n": tile_sizes(columns, 16),
            "warps_m": covering(cdiv(m, 16), (1, 2, 4)),
            "warps_n": covering(cdiv(columns, 16), (1, 2, 4, 8)),
            "staged": (False, True),
            "warps_k": covering(cdiv(k * p.a.type.bytes, STEP_BYTES), (1, 2, 4)),
        }

    def why_unfit(self, p: GpuProduct, config: Config) -> str | None:
        if any(int(config[f"tile_{x}"]) % (16 * int(config[f"warps_{x}"])) for x in "mn"):
            return "a warp needs a multiple of 16 rows and columns"
        if int(config["tile_k"]) * p.a.type.bytes < STEP_BYTES * int(config["warps_k"]):
            return f"a warp needs at least {STEP_BYTES} bytes of tile_k"
        if config["staged"] and config["warps_k"] != 1:
            return "with warps_k the sums go through shared memory already"
        return None

    # Its default and its estimate

    def default_candidates(self, p: GpuProduct) -> list[Choices]:
        plain: Choices = {
            "tile_m": (16, 64, 128),
            "tile_n": (16, 64, 128),
            "tile_k": (32, 64) if p.scales is None else (64, 128),
            "warps_m": (1, 2),
            "warps_n": (1, 2, 4),
            "stages": (3,),
            "staged": (True, False),
            "group_m": (8,),
        }
        split = {
            "tile_k": plain["tile_k"][-1:],
            "warps_n": (1, 2),
            "staged": (False,),
            **self.split_candidates(),
        }
        return [plain, {**plain, **split}]

    def may_spill(self, block: Block) -> bool:
        # Patches keep each copy's coordinates in registers, and narrow copies are many.
        p = block.tiling.product
        is_simple = not p.a.im2col and narrowness(p) == 1
        return block.registers + (16 if is_simple else 56) > block.register_limit

    def rates(self, block: Block, config: Config) -> tuple[float, float]:
        element, (down, across, _) = block.tiling.product.a.type.bytes, _warps(config)
        reads = element * sum(_own(config)) * down * across
        return cost.tensor_flops_per_us(self.target, element), reads

    def serial_us(self, block: Block, config: Config) -> float:
        return super().serial_us(block, config) * (1 if config["staged"] else 1.3)


class MatmulMma(Mma, of=Matmul):
    name = "matmul_mma"


class ScaledMma(Mma, of=Scaled):
    name = "scaled_mma"


class WidenedMma(Mma, of=Widened):
    name = "widened_mma"


class ImplicitGemmMma(Mma, of=ImplicitGemm):
    name = "implicit_gemm_mma"


class WinogradMma(Mma, of=Winograd):
    name = "winograd_mma"


def _warps(config: Config) -> tuple[int, int, int]:
    return int(config["warps_m"]), int(config["warps_n"]), int(config["warps_k"])


def _own(config: Config) -> tuple[int, int]:
    """The rows and columns of one warp."""
    rows, columns = (int(config[f"tile_{x}"]) // int(config[f"warps_{x}"]) for x in "mn")
    return rows, columns


def _layers(tiling: Tiling, layers: int) -> SharedSums:
    return SharedSums(layers, tiling.m, tiling.n, tiling.product.gating)
