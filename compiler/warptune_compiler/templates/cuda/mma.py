"""The mma.sync main loop: a cp.async ring, swizzled tiles, and fragments loaded a step ahead."""

from __future__ import annotations

from dataclasses import dataclass

from warptune.internal.integers import cdiv
from warptune_compiler.allocator import shared_bytes
from warptune_compiler.intrinsics.eviction import Eviction
from warptune_compiler.intrinsics.mma import load_matrices, mma
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.parts.product import Dense
from warptune_compiler.parts.template import covering
from warptune_compiler.space import Config
from warptune_compiler.templates.cuda import cost, split_k
from warptune_compiler.templates.cuda.fragments import Fragments
from warptune_compiler.templates.cuda.main_loop import (
    STAGES,
    Choices,
    MainLoop,
    evictions,
    tile_sizes,
)
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.staging import StagedWriter, tile_layout
from warptune_compiler.templates.cuda.tiles import Layout, Tile, fill

STEP_BYTES = 32  # of k, in one instruction


@dataclass(frozen=True)
class _Side:
    """A warp's rows of one operand, 16 at a time, as four 8-row matrices of 16 bytes of k.

    Of gated weights, the 16 are 8 of one half and the same 8 of the other.
    """

    tile: Tile
    k_major: bool
    is_a: bool
    halves: int
    first: Expr
    first_k: Expr
    lane: Expr
    registers: Tensor  # [2, count, 4]
    evict: Eviction

    def load(self, b: Builder, buffer: int, step: int) -> None:
        layout, at, lane = self.tile.layout, self.tile.at, self.lane
        k, half = self.first_k + step * STEP_BYTES // layout.type.bytes, 16 // layout.type.bytes
        apart = 8 if self.halves == 1 else (layout.outer if self.k_major else layout.inner) // 2
        for i in b.unrolled("i", self.registers.shape[1]):
            to, row = self.registers.at(buffer, i, 0), self.first + i * (16 // self.halves)
            lower, later = self._corner(lane // 8)
            if self.k_major:
                b.do(load_matrices(4)(to, at(lane % 8 + lower * apart, k + later * half, row)))
            elif layout.type != F32:
                b.do(load_matrices(4, True)(to, at(lane % 8 + later * 8, row + lower * apart, k)))
            else:  # ldmatrix cannot transpose 32-bit elements
                for j in b.unrolled("j", 4):
                    lower, later = self._corner(j)
                    source = at(lane % 4 + later * 4, row + lower * apart + lane // 4, k)
                    b.store(to.shifted(j), source.load(U32))

    def _corner(self, matrix: Expr) -> tuple[Expr, Expr]:
        """Which half of the rows, and which half of k."""
        return (matrix % 2, matrix // 2) if self.is_a else (matrix // 2, matrix % 2)


class Mma(MainLoop):
    """With `warps_k` above 1, layers of warps share each tile's k and add up in shared memory."""

    def own_choices(self) -> Choices:
        _, m, _, k = self.product.largest
        depths = covering(k, [size // self.product.a.type.bytes for size in (32, 64, 128, 256)])
        return {
            "tile_m": [size for size in tile_sizes(m, 16) if size in (16, 32) or size % 64 == 0],
            "tile_n": tile_sizes(self.columns, 16),
            "tile_k": depths,
            "warps_m": covering(cdiv(m, 16), (1, 2, 4)),
            "warps_n": covering(cdiv(self.columns, 16), (1, 2, 4, 8)),
            "stages": STAGES,
            "staged": (False, True),
            "warps_k": (1, 2, 4)[: len(depths)],
            "evict_first": self.copy_evictions,
        }

    def default_candidates(self) -> list[Choices]:
        plain: Choices = {
            "tile_m": (16, 64, 128),
            "tile_n": (16, 64, 128),
            "tile_k": (32, 64),
            "warps_m": (1, 2),
            "warps_n": (1, 2, 4),
            "stages": (3,),
            "staged": (True, False),
            "group_m": (8,),
        }
        split = {"tile_k": (64,), "warps_n": (1, 2), "staged": (False,), **self.split_candidates()}
        return [plain, {**plain, **split}]

    def threads(self, config: Config) -> int:
        return 32 * int(config["warps_m"]) * int(config["warps_n"]) * int(config["warps_k"])

    def registers(self, config: Config) -> int:
        rows, columns = _own(config)
        stage_bytes = sum(x.size * x.type.bytes for x in self._layouts(config))
        copies = stage_bytes // (16 * self.threads(config))
        return rows * columns // 32 + (rows + columns) // 2 + copies + 36

    def may_spill(self, config: Config) -> bool:
        # Patches keep each copy's coordinates in registers, and narrow copies are many.
        simple = isinstance(self.product.a, Dense) and self.narrowness == 1
        return self.registers(config) + (16 if simple else 56) > self.register_limit(config)

    def shared_bytes(self, config: Config) -> int:
        cut = self.partition(config)
        ring = [each.request(int(config["stages"])) for each in self._layouts(config)]
        output = [split_k.shared_request(cut)]
        if config["staged"]:
            output.append(tile_layout(cut).request())
        if config["warps_k"] != 1:
            output.append(_layers(cut, config).request())
        return shared_bytes([ring, output])

    def why_misshapen(self, config: Config) -> str | None:
        if any(int(config[f"tile_{x}"]) % (16 * int(config[f"warps_{x}"])) for x in "mn"):
            return "a warp needs a multiple of 16 rows and columns"
        if int(config["tile_k"]) * self.product.a.type.bytes < STEP_BYTES * int(config["warps_k"]):
            return f"a warp needs at least {STEP_BYTES} bytes of tile_k"
        if config["staged"] and config["warps_k"] != 1:
            return "with warps_k the sums go through shared memory already"
        return None

    def is_staged(self, config: Config) -> bool:
        return bool(config["staged"])

    def rates(self, config: Config) -> tuple[float, float]:
        element, warps = self.product.a.type.bytes, int(config["warps_m"]) * int(config["warps_n"])
        return cost.tensor_flops_per_us(self.target, element), element * sum(_own(config)) * warps

    def serial_us(self, config: Config) -> float:
        return super().serial_us(config) * (1 if config["staged"] else 1.3)

    def launch(self, b: Builder, cut: Partition, config: Config) -> None:
        output, threads, overlaps = split_k.Output(b, cut), self.threads(config), config["overlap"]
        with b.launch(
            "matmul", cut.count, threads, cluster=cut.cluster_blocks, overlaps=overlaps
        ) as (block, thread):
            work, pipe = cut.work(b, block), Pipeline.of_copies(b, int(config["stages"]))
            cut.prefetch_b(b, work, self.prefetch_steps(config))
            (rows, columns), layers = _own(config), int(config["warps_k"])
            layer = b.let("layer", thread // (threads // layers))
            left, right = sides = self._sides(b, config, pipe, layer)
            acc = b.local("sums", F32, [rows // 16, columns // 8, 4], fill=0.0)
            _Loop(b, cut, work, pipe, sides, acc, layers).emit()
            fragments = Fragments(acc, left.first, right.first, 16, thread, right.halves)
            if config["staged"]:
                StagedWriter(b, tile_layout(cut), output.stored).write(fragments, work)
            elif layers == 1:
                output.write_registers(work, lambda: fragments.runs(b))
            else:
                partial = _layers(cut, config).declare(b)
                for run in split_k.loaded(lambda: fragments.runs(b)):
                    partial.put(layer, *run)
                output.write(work, partial.runs())
        output.close(self.target, bool(overlaps))

    def _sides(self, b: Builder, config: Config, pipe: Pipeline, layer: Expr) -> list[_Side]:
        warp, across = b.group.thread // 32, int(config["warps_n"])
        places = warp // across % int(config["warps_m"]), warp % across
        lane = b.let("lane", b.group.thread % 32)
        first_k = layer * (int(config["tile_k"]) // int(config["warps_k"]))
        operands, layouts = (self.product.a, self.product.b), self._layouts(config)
        return [
            _Side(
                tile=layouts[i].declare(b, f"{name}_tile", pipe.ring),
                k_major=operands[i].k_major,
                is_a=name == "a",
                halves=operands[i].halves,
                first=b.let(f"{name}_first", places[i] * (_own(config)[i] // operands[i].halves)),
                first_k=first_k,
                lane=lane,
                registers=b.local(f"{name}_fragments", U32, [2, _own(config)[i] // 16, 4]),
                evict=evictions(config)[i],
            )
            for i, name in enumerate("ab")
        ]

    def _layouts(self, config: Config) -> list[Layout]:
        sides = ((self.product.a, "tile_m"), (self.product.b, "tile_n"))
        return [Layout.of(x, int(config[name]), int(config["tile_k"]), True) for x, name in sides]


def _own(config: Config) -> tuple[int, int]:
    """The rows and columns of one warp."""
    rows, columns = (int(config[f"tile_{x}"]) // int(config[f"warps_{x}"]) for x in "mn")
    return rows, columns


def _layers(cut: Partition, config: Config) -> split_k.SharedSums:
    return split_k.SharedSums(int(config["warps_k"]), cut.m, cut.n, cut.product.halves)


@dataclass(frozen=True)
class _Loop:
    """The wait for the next tile comes before this tile's last products, which then hide it."""

    b: Builder
    partition: Partition
    work: Work
    pipe: Pipeline
    sides: list[_Side]
    acc: Tensor
    layers: int

    def emit(self) -> None:
        b, pipe, stages = self.b, self.pipe, self.pipe.ring.stages
        count = self.partition.k * self.partition.product.a.type.bytes // STEP_BYTES // self.layers
        for step in b.loop("step", stages - 1, unroll=1):
            self._fill(step)
        pipe.wait(stages - 2)
        self._load(0, 0)
        for step in b.loop("step", self.partition.steps, unroll=1):
            for i in range(count - 1):
                self._load((i + 1) % 2, i + 1)
                self._multiply(i % 2)
                if i == 0:
                    self._fill(step + (stages - 1))
            if count == 1:
                self._multiply(0)
                self._fill(step + (stages - 1))
            pipe.release()
            pipe.wait(stages - 2)
            self._load(0, 0)
            if count > 1:
                self._multiply(1)
        pipe.drain()

    def _fill(self, step: Expr) -> None:
        k = self.b.let("k0", self.work.k + step * self.partition.k)
        windows, group = self.work.windows(self.partition.product), self.b.group
        with self.pipe.filling():
            for side, window in zip(self.sides, windows, strict=True):
                fill(self.b, side.tile, window, k, group.thread, group.threads, side.evict)

    def _load(self, buffer: int, step: int) -> None:
        for side in self.sides:
            side.load(self.b, buffer, step)

    def _multiply(self, buffer: int) -> None:
        b, (left, right) = self.b, (side.registers for side in self.sides)
        instruction = mma(self.partition.product.a.type)
        pieces, halves = self.acc.shape[1], self.partition.product.halves
        for i in b.unrolled("i", self.acc.shape[0]):
            for j in b.unrolled("j", pieces):
                to = self.acc.at(i, j % halves * (pieces // halves) + j // halves, 0)
                b.do(instruction(to, left.at(buffer, i, 0), right.at(buffer, j // 2, j % 2 * 2)))
