"""4-bit weights at any m: streamed through a ring, and decoded into the tensor cores' operands."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics import wgmma
from warptune_compiler.intrinsics.mma import STEP_BYTES, TENSOR_OPS, load_matrices, mma
from warptune_compiler.ir.expr import Expr, lanes_of
from warptune_compiler.ir.intrinsic import Intrinsic
from warptune_compiler.ir.memory import Index, Tensor
from warptune_compiler.ir.types import U32
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.int4_weights import Int4Weights
from warptune_compiler.parts.cuda.packed_int4 import FRAGMENT_DEPTH, Factors
from warptune_compiler.parts.cuda.streaming_template import (
    REGISTER_MARGIN,
    RingTemplate,
    StepWork,
    has_4_bits,
)
from warptune_compiler.parts.cuda.tiled_template import Block, Kernel
from warptune_compiler.parts.cuda.tiles import Tile
from warptune_compiler.parts.cuda.warp_grid import WarpGrid, WarpSums
from warptune_compiler.parts.cuda.weights import Stage, Weights
from warptune_compiler.parts.cuda.wgmma_multiply import WARPGROUP, descriptor, pin
from warptune_compiler.parts.template import Choices, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget

_DECODING = 36  # instructions of a lane for one fragment, for each byte of an element
_MOST_UNROLLED = 4  # fragments in the loop's body; more would only take long to compile
_REALLOCATED = 232, 40  # the registers of two consuming warpgroups, and of the producer's


class _Codes:
    """A lane's words of one fragment of each of its warp's strips, and their factors."""

    def __init__(self, weights: Weights, stage: Stage, sums: WarpSums, k: Expr) -> None:
        assert isinstance(weights, Int4Weights)
        b, strips, packing = sums.b, sums.grid.strips, weights.packing
        self._b, self._packing = b, packing
        spans = FRAGMENT_DEPTH // packing.factor_span
        count = packing.scale_words + (1 if packing.has_zeros else 0)
        self._words = b.local("words", U32, [strips, 4])
        self._factors = b.local("factors", U32, [strips, spans, count])
        own = b.let("own", k + sums.q * weights.depth)
        for strip in b.unrolled("strip", strips):
            loaded = weights.read(b, stage, b.let("column", sums.column(strip)), own)
            for j, word in enumerate(lanes_of(loaded.words[0])):
                b.store(self._words.at(strip, j), word)
            for span, factors in enumerate(loaded.factors):
                for i, word in enumerate(factors):
                    b.store(self._factors.at(strip, span, i), word)

    @property
    def parts(self) -> int:
        """Of a fragment: each is two instructions, and 64 bytes of a row of activations."""
        return self._packing.type.bytes

    def decode(self, part: Index) -> Tensor:
        """The operands of one part, as [strip, instruction, register]."""
        b, strips, count = self._b, self._words.shape[0].high, 4 // self.parts
        operands = b.local("operands", U32, [strips, 2, 4])
        for strip in b.unrolled("strip", strips):
            for i in b.unrolled("i", count):
                j = part * count + i
                factors = [self._factors_at(strip, j * 16 + offset) for offset in (0, 8)]
                decoded = self._packing.operands(b, self._words[strip, j], factors)
                for register, value in enumerate(chain(*decoded)):
                    b.store(operands.at(strip, i, register), value)
        return operands

    def _factors_at(self, strip: Expr, k: Expr) -> Factors:
        span = k // self._packing.factor_span
        return [self._factors[strip, span, i] for i in range(self._factors.shape[2].high)]


class _Int4Matmul(RingTemplate):
    """`tile_n` counts the weights' columns, so a gated tile has half as many of the result's."""

    tensor_cores, kernel_name = True, "int4_matmul"
    wait: Callable[[int], Intrinsic] | None = None  # for the products, if they are asynchronous

    @abstractmethod
    def warps(self, config: Config) -> tuple[int, int, int]:
        """Along m, n and k."""

    @abstractmethod
    def multiply(self, sums: WarpSums, codes: _Codes, a: Tile, k: Expr) -> None:
        """Adds a fragment of each of the warp's strips, times the activations from `k` on."""

    def kernel(self, kernel: Kernel, weights: Weights, config: Config) -> None:
        b, ring = kernel.b, self.open_ring(kernel, weights, config)
        grid, fragments = self._grid(weights, config), self._fragments(config)
        unroll = max(1, min(fragments, _MOST_UNROLLED // (grid.strips * (1 + grid.groups // 4))))
        for work in kernel.works(ring):
            sums = WarpSums(b, grid)
            for step in ring.steps(work, self.wait):
                step.refill()
                stage = Stage(ring.tiles[1:], work.tiling.k, step.k)
                for i in b.loop("fragment", fragments, unroll=unroll):
                    first = b.let("first", (i * grid.along + sums.layer) * FRAGMENT_DEPTH)
                    self.multiply(sums, _Codes(weights, stage, sums, first), ring.tiles[0], first)
            if grid.along > 1:
                kernel.output.write(work, sums.put().runs())
            else:
                kernel.output.write_registers(work, sums.runs)

    def block(self, weights: Weights, config: Config) -> Block:
        grid, depth = self._grid(weights, config), int(config["tile_k"])
        tiling = self.tiling(weights.product, config, grid.rows, grid.columns, depth)
        activations = weights.activations.hardware_layout(tiling.m, depth, by_tma=True)
        ring = self.ring_shape(weights, tiling, activations, config)
        addresses = 32 if ring.by_tma else 48
        return Block(
            tiling,
            grid.threads,
            registers=grid.thread_sums + 2 * grid.groups + 10 * grid.strips + addresses,
            ring=ring,
            after=[grid.shared_sums.request()] if grid.along > 1 else (),
        )

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CudaTarget) -> bool:
        rounds = TENSOR_OPS[workload.dtype].rounds
        return has_4_bits(workload) and (workload.allow_tf32 or not rounds)

    def choices(self) -> Choices:
        return {**super().choices(), **self.group_choices()}

    def why_unfit(self, weights: Weights, config: Config) -> str | None:
        grid, fragments = self._grid(weights, config), self._fragments(config)
        if not (grid.groups and grid.strips and fragments):
            return "a warp needs at least 8 rows, 16 columns and 64 of k"
        if grid.strips > _MOST_UNROLLED:
            return f"a warp has at most {16 * _MOST_UNROLLED} columns"
        return None

    def preferred(self) -> bool:
        """It rounds each weight, times its scale, to the dtype or to TF32."""
        return self.has_usual_bound

    def step_work(self, weights: Weights, block: Block, config: Config) -> StepWork:
        grid, fragments = self._grid(weights, config), self._fragments(config)
        element = weights.product.a.type.bytes
        each_fragment = element * (grid.strips * (_DECODING + 2 * grid.groups) + grid.groups)
        return StepWork(
            instructions=fragments * each_fragment,
            shared_reads=grid.threads * fragments * (24 * grid.strips + 16 * element * grid.groups),
            run_bytes=512,
            tensor_flops_per_us=cost.tensor_flops_per_us(self.target, element),
        )

    def _grid(self, weights: Weights, config: Config) -> WarpGrid:
        down, across, along = self.warps(config)
        groups, strips = int(config["tile_m"]) // (8 * down), int(config["tile_n"]) // (16 * across)
        return WarpGrid(weights.product.gating, groups, strips, down, across, along)

    def _fragments(self, config: Config) -> int:
        """The fragments of each of a warp's strips, in one step."""
        return int(config["tile_k"]) // (FRAGMENT_DEPTH * self.warps(config)[2])


class Int4Mma(_Int4Matmul):
    name = "int4_mma"

    def own_choices(self) -> Choices:
        (_, m, _, k), columns = self.largest, self.workload.columns
        return {
            "tile_m": covering(m, (8, 16, 32, 48, 64, 128)),
            "tile_n": covering(columns, (16, 32, 64, 128, 256)),
            "tile_k": covering(k, (64, 128, 256, 512)),
            "warps_m": (1, 2) if m > 16 else (1,),
            "warps_n": covering(cdiv(columns, 16), (1, 2, 4, 8)),
            "warps_k": covering(k // 64, (1, 2, 4, 8)),
        }

    def choose_default(self) -> Config:
        m = self.largest[1]
        common: Choices = {**self.default_feed, "group_m": (8,)}
        if m > 32:
            tiles = {"tile_m": (64, 128), "tile_n": (64, 128, 256), "tile_k": (64, 128)}
            return self.best_streaming(**tiles, warps_n=(4, 8), stages=(4,), **common)
        tiles = {"tile_m": (max(8, 1 << (m - 1).bit_length()),), "tile_n": (32, 64, 128)}
        warps = {"warps_n": (2, 4), "warps_k": (1, 2, 4)}
        return self.best_streaming(**tiles, tile_k=(256,), **warps, stages=(4, 6), **common)

    def warps(self, config: Config) -> tuple[int, int, int]:
        return int(config["warps_m"]), int(config["warps_n"]), int(config["warps_k"])

    def multiply(self, sums: WarpSums, codes: _Codes, a: Tile, k: Expr) -> None:
        b, strips, instruction = sums.b, sums.grid.strips, mma(TENSOR_OPS[self.workload.dtype])
        lane, run = b.group.thread % 32, 16 // a.layout.type.bytes
        for part in b.unrolled("part", codes.parts):
            left = codes.decode(part)
            for group in b.unrolled("group", sums.grid.groups):
                right = b.local("activations", U32, [2, 2])
                row = a.at(lane % 8, k + (part * 4 + lane // 8) * run, sums.row + group * 8)
                b.do(load_matrices(4)(right.at(0, 0), row))
                for i in b.unrolled("i", 2):
                    for strip in b.unrolled("strip", strips):
                        total = sums.acc.at(strip, group, 0)
                        b.do(instruction(total, left.at(strip, i, 0), right.at(i, 0)))


class Int4Wgmma(_Int4Matmul):
    """The weights come from registers. One warpgroup decodes while another multiplies."""

    name, wait = "int4_wgmma", staticmethod(wgmma.wgmma_wait)

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CudaTarget) -> bool:
        roomy = target.max_threads_per_block >= 384 and target.max_shared_bytes >= 96 << 10
        return super().applies(workload, target) and target.is_hopper and roomy

    def preferred(self) -> bool:
        return super().preferred() and self.largest[1] > 16 and self.workload.columns >= 64

    def own_choices(self) -> Choices:
        (_, m, _, k), columns = self.largest, self.workload.columns
        return {
            "tile_m": covering(m, (8, 16, 32, 64, 96, 128, 192, 256)),
            "tile_n": covering(columns, (64, 128, 256)),
            "tile_k": covering(k, (64, 128, 256)),
            "consumers": (1, 2) if columns > 64 else (1,),
        }

    def choose_default(self) -> Config:
        m = self.largest[1]
        return self.best_streaming(
            tile_m=(max(8, 1 << (m - 1).bit_length()),) if m <= 64 else (64, 128, 256),
            tile_n=(64, 128, 256),
            tile_k=(64, 128),
            consumers=(1, 2),
            stages=(4, 6),
            group_m=(8,),
            **self.default_feed,
        )

    def warps(self, config: Config) -> tuple[int, int, int]:
        return 1, 4 * int(config["consumers"]), 1

    def block(self, weights: Weights, config: Config) -> Block:
        block, grid = super().block(weights, config), self._grid(weights, config)
        assert block.ring is not None
        element, ring = weights.product.a.type.bytes, block.ring
        registers = grid.thread_sums + (8 * element + 2) * grid.strips + 30
        is_tight = registers * REGISTER_MARGIN > block.register_limit
        if ring.by_tma and is_tight and config["consumers"] == 2:
            ring = replace(ring, producer_threads=WARPGROUP, registers=_REALLOCATED)
        return replace(block, registers=registers, ring=ring)

    def step_work(self, weights: Weights, block: Block, config: Config) -> StepWork:
        grid, element = self._grid(weights, config), weights.product.a.type.bytes
        fragments = self._fragments(config) * grid.strips
        return StepWork(
            # Most of the decoding hides behind another warpgroup's products.
            instructions=fragments * element * _DECODING / 2,
            shared_reads=grid.threads * fragments * (24 + 4 * element * grid.groups),
            run_bytes=512,
            tensor_flops_per_us=cost.tensor_flops_per_us(self.target, element, wgmma=True),
        )

    def multiply(self, sums: WarpSums, codes: _Codes, a: Tile, k: Expr) -> None:
        """Each part has its own registers, so that decoding it overlaps the product before."""
        b, layout = sums.b, a.layout
        op = TENSOR_OPS[self.workload.dtype]
        instruction = wgmma.wgmma_from_registers(op, layout.outer, descriptor(layout, True))
        pin(b, sums.acc)
        for part in range(codes.parts):
            left, panel = codes.decode(part), a.panel(k // layout.width + part // 2)
            pin(b, left)
            b.do(wgmma.wgmma_fence())
            for i in b.unrolled("i", 2):
                for strip in b.unrolled("strip", sums.grid.strips):
                    total, step = sums.acc.at(strip, 0, 0), (part % 2 * 2 + i) * STEP_BYTES
                    b.do(instruction(total, left.at(strip, i, 0), panel, step, 1))
            b.do(wgmma.wgmma_commit())
        b.do(wgmma.wgmma_wait(0)())
        pin(b, sums.acc)
