"""The matmul on the CUDA cores, for float32 that must not be rounded to TF32."""

from __future__ import annotations

from warptune.operators.fused import FusedWorkload
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.algorithms import ImplicitGemm, Matmul, Winograd
from warptune_compiler.parts.cuda.byte_algorithms import Widened
from warptune_compiler.parts.cuda.matmul_template import MatmulTemplate
from warptune_compiler.parts.cuda.operands import GpuProduct
from warptune_compiler.parts.cuda.ring import RingShape
from warptune_compiler.parts.cuda.simt_multiply import QUAD, SimtMultiply, ThreadOperand
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel
from warptune_compiler.parts.template import Choices, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget


class Simt(MatmulTemplate):
    # The kernel

    def kernel(self, kernel: Kernel, config: Config) -> None:
        b, tiling, ring = kernel.b, kernel.block.tiling, self.open_ring(kernel, config)
        p, (rows, columns) = tiling.product, _own(config)
        down, across = int(config["threads_m"]), int(config["threads_n"])
        y, x = b.let("y", b.group.thread // across), b.let("x", b.group.thread % across)
        of_a = ThreadOperand(ring.tiles[0], p.a.k_major, y, down, rows)
        of_b = ThreadOperand(ring.tiles[1], p.b.k_major, x, across, columns, p.gating)
        for work in kernel.works(ring):
            multiplier = SimtMultiply(b, of_a, of_b)
            for step in ring.steps(work):
                step.refill()
                multiplier.multiply(tiling.k)
            kernel.output.write_registers(work, multiplier.runs)

    def block(self, p: GpuProduct, config: Config) -> Block:
        tiling, (rows, columns) = self.tiling_of(p, config), _own(config)
        sides = (p.a, tiling.m), (p.b, tiling.b_rows)
        layouts = [x.layout(size, tiling.k, swizzled=x.k_major) for x, size in sides]
        return Block(
            tiling,
            threads=int(config["threads_m"]) * int(config["threads_n"]),
            registers=rows * columns + QUAD * (rows + columns) + 40,
            ring=RingShape(layouts, int(config["stages"])),
        )

    # Its knobs

    @classmethod
    def applies(cls, workload: FusedWorkload, target: CudaTarget) -> bool:
        return workload.dtype == "float32" and super().applies(workload, target)

    def loop_choices(self, p: GpuProduct) -> Choices:
        _, m, n, k = p.largest
        return {
            "tile_m": covering(m, (8, 16, 32, 64, 128, 256)),
            "tile_n": covering(p.gating.sums(max(n, 8)), (8, 16, 32, 64, 128, 256)),
            "tile_k": covering(k, (8, 16, 32)),
            "threads_m": covering(max(m, 8), (4, 8, 16, 32)),
            "threads_n": covering(max(n, 8), (4, 8, 16, 32)),
            "stages": (1, 2, 3, 4, 5, 6),
        }

    def why_unfit(self, p: GpuProduct, config: Config) -> str | None:
        rows, columns = _own(config)
        if not rows or not p.gating.columns(columns):
            return "there are more threads than the tile has rows or columns"
        return None

    # Its default and its estimate

    def default_candidates(self, p: GpuProduct) -> list[Choices]:
        plain: Choices = {
            "tile_m": (16, 32, 64, 128),
            "tile_n": (16, 32, 64, 128),
            "tile_k": (8, 16),
            "threads_m": (4, 8, 16),
            "threads_n": (8, 16),
            "stages": (3,),
            "group_m": (8,),
        }
        split = {"tile_m": (16, 64), "tile_n": (32, 64), "tile_k": (16,), "threads_n": (16,)}
        return [plain, {**plain, **split, **self.split_candidates()}]

    def rates(self, block: Block, config: Config) -> tuple[float, float]:
        # Threads that share a row are served by one broadcast.
        rows, columns = _own(config)
        filling = 2 * (block.tiling.m + block.tiling.b_rows) / block.threads
        instructions = rows * columns + (rows + columns) / 2 + filling + 1
        rate = cost.SIMT_FLOPS_PER_US * rows * columns / instructions
        return rate, 2 * (rows + columns) * block.threads


class MatmulSimt(Simt, of=Matmul):
    name = "matmul_simt"


class WidenedSimt(Simt, of=Widened):
    name = "widened_simt"


class ImplicitGemmSimt(Simt, of=ImplicitGemm):
    name = "implicit_gemm_simt"


class WinogradSimt(Simt, of=Winograd):
    name = "winograd_simt"


def _own(config: Config) -> tuple[int, int]:
    """The rows and columns of one thread."""
    rows, columns = (int(config[f"tile_{x}"]) // int(config[f"threads_{x}"]) for x in "mn")
    return rows, columns
