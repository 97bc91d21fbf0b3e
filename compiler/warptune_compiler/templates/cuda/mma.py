"""The mma.sync main loop: a cp.async ring, swizzled tiles, and fragments loaded a step ahead."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from warptune.internal.integers import cdiv
from warptune_compiler.allocator import shared_bytes
from warptune_compiler.intrinsics.mma import load_matrices, mma
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.space import Config
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.fragments import (
    Fragments,
    staging_layout,
    write_directly,
    write_staged,
)
from warptune_compiler.templates.cuda.main_loop import Choices, MainLoop
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.tiles import Layout, Tile, fill
from warptune_compiler.templates.product import Product
from warptune_compiler.templates.template import covering

STEP_BYTES = 32  # of k, in one instruction


@dataclass(frozen=True)
class _Side:
    """A warp's rows of one operand, 16 at a time, as four 8-row matrices of 16 bytes of k."""

    tile: Tile
    k_major: bool
    is_a: bool
    first: Expr
    lane: Expr
    registers: Tensor  # [2, count, 4]

    def load(self, b: Builder, buffer: int, step: int) -> None:
        type = self.tile.layout.type
        k, half = step * STEP_BYTES // type.bytes, 16 // type.bytes
        for i in b.unrolled("i", self.registers.shape[1]):
            to, row = self.registers.at(buffer, i, 0), self.first + i * 16
            lower, later = self._corner(self.lane // 8)
            if self.k_major:
                b.do(
                    load_matrices(4)(
                        to, self.tile.at(self.lane % 8 + lower * 8, k + later * half, row)
                    )
                )
            elif type != F32:
                b.do(
                    load_matrices(4, True)(
                        to, self.tile.at(self.lane % 8 + later * 8, row + lower * 8, k)
                    )
                )
            else:  # ldmatrix cannot transpose 32-bit elements
                for j in b.unrolled("j", 4):
                    lower, later = self._corner(j)
                    source = self.tile.at(
                        self.lane % 4 + later * 4, row + lower * 8 + self.lane // 4, k
                    )
                    b.store(to.shifted(j), source.load(U32))

    def _corner(self, matrix: Expr) -> tuple[Expr, Expr]:
        """Which half of the rows, and which half of k."""
        return (matrix % 2, matrix // 2) if self.is_a else (matrix // 2, matrix % 2)


class Mma(MainLoop):
    default_candidates: ClassVar[Choices] = {
        "tile_m": (16, 64, 128),
        "tile_n": (16, 64, 128),
        "tile_k": (32, 64),
        "warps_m": (1, 2),
        "warps_n": (1, 2, 4),
        "stages": (2, 4),
        "staged": (True, False),
        "split_k": (1, 4, 16),
        "group_m": (8,),
    }

    def own_choices(self) -> Choices:
        _, m, n, k = self.product.largest
        return {
            "tile_m": covering(m, (16, 32, 64, 128, 256)),
            "tile_n": covering(n, (16, 32, 64, 128, 256)),
            "tile_k": covering(
                k, [size // self.product.a.type.bytes for size in (32, 64, 128, 256)]
            ),
            "warps_m": covering(cdiv(m, 16), (1, 2, 4)),
            "warps_n": covering(cdiv(n, 16), (1, 2, 4, 8)),
            "stages": (2, 3, 4, 5, 6),
            "staged": (False,) if self.product.result.planes else (False, True),
        }

    def threads(self, config: Config) -> int:
        return 32 * int(config["warps_m"]) * int(config["warps_n"])

    def registers(self, config: Config) -> int:
        rows, columns = _own(config)
        copies = sum(x.size * x.type.bytes for x in self._layouts(config)) // (
            16 * self.threads(config)
        )
        return rows * columns // 32 + (rows + columns) // 2 + copies + 36

    def shared_bytes(self, config: Config) -> int:
        ring = [each.request(int(config["stages"])) for each in self._layouts(config)]
        return shared_bytes([ring, [self._staging(config).request()] * bool(config["staged"])])

    def why_misshapen(self, config: Config) -> str | None:
        return "a warp needs at least 16 rows and columns" if min(_own(config)) < 16 else None

    def rates(self, config: Config) -> tuple[float, float]:
        element = self.product.a.type.bytes
        reads = element * sum(_own(config)) * self.threads(config) / 32
        return cost.tensor_flops_per_us(self.target, element), reads

    def serial_us(self, config: Config) -> float:
        return super().serial_us(config) * (1 if config["staged"] else 1.3)

    def launch(
        self, b: Builder, partition: Partition, computed: Product, config: Config, overlaps: bool
    ) -> None:
        threads, (rows, columns), across = (
            self.threads(config),
            _own(config),
            int(config["warps_n"]),
        )
        with b.launch("matmul", partition.count, threads, overlaps=overlaps) as (block, thread):
            work, pipe = partition.work(b, block), Pipeline.of_copies(b, int(config["stages"]))
            corner = (
                b.let("warp_m", thread // 32 // across * rows),
                b.let("warp_n", thread // 32 % across * columns),
            )
            lane = b.let("lane", thread % 32)
            sides = [
                _Side(
                    layout.declare(b, f"{name}_tile", pipe.ring),
                    operand.k_major,
                    name == "a",
                    first,
                    lane,
                    b.local(f"{name}_fragments", U32, [2, count // 16, 4]),
                )
                for name, layout, operand, first, count in zip(
                    "ab",
                    self._layouts(config),
                    (computed.a, computed.b),
                    corner,
                    (rows, columns),
                    strict=True,
                )
            ]
            acc = b.local("sums", F32, [rows // 16, columns // 8, 4], fill=0.0)
            _Loop(b, partition, work, pipe, sides, acc, thread, threads).emit()
            fragments = Fragments(acc, *corner, 16, thread)
            if config["staged"]:
                write_staged(
                    b,
                    fragments,
                    computed,
                    work,
                    self._staging(config).declare(b, "staging"),
                    threads,
                )
            else:
                write_directly(b, fragments, computed, work)

    def _layouts(self, config: Config) -> list[Layout]:
        sides = ((self.product.a, "tile_m"), (self.product.b, "tile_n"))
        return [Layout.of(x, int(config[name]), int(config["tile_k"]), True) for x, name in sides]

    def _staging(self, config: Config) -> Layout:
        type = self.product.result.type if config["split_k"] == 1 else F32
        return staging_layout(type, int(config["tile_m"]), int(config["tile_n"]))


def _own(config: Config) -> tuple[int, int]:
    """The rows and columns of one warp."""
    rows, columns = (int(config[f"tile_{x}"]) // int(config[f"warps_{x}"]) for x in "mn")
    return rows, columns


@dataclass(frozen=True)
class _Loop:
    """The wait for the next tile comes before this tile's last products, which then hide it."""

    b: Builder
    partition: Partition
    work: Work
    pipe: Pipeline
    sides: list[_Side]
    acc: Tensor
    thread: Expr
    threads: int

    def emit(self) -> None:
        b, pipe, stages = self.b, self.pipe, self.pipe.ring.stages
        count = self.partition.k * self.partition.product.a.type.bytes // STEP_BYTES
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
        with self.pipe.filling():
            for side, window in zip(
                self.sides, self.work.windows(self.partition.product), strict=True
            ):
                fill(self.b, side.tile, window, k, self.thread, self.threads)

    def _load(self, buffer: int, step: int) -> None:
        for side in self.sides:
            side.load(self.b, buffer, step)

    def _multiply(self, buffer: int) -> None:
        b, (left, right) = self.b, (side.registers for side in self.sides)
        instruction = mma(self.partition.product.a.type)
        for i in b.unrolled("i", self.acc.shape[0]):
            for j in b.unrolled("j", self.acc.shape[1]):
                b.do(
                    instruction(
                        self.acc.at(i, j, 0),
                        left.at(buffer, i, 0),
                        right.at(buffer, j // 2, j % 2 * 2),
                    )
                )
