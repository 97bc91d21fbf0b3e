"""The register-tiled main loop, for float32 that must not be rounded to TF32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from warptune_compiler.allocator import shared_bytes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F32
from warptune_compiler.space import Config
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.epilogue import load_run, write
from warptune_compiler.templates.cuda.main_loop import Choices, MainLoop
from warptune_compiler.templates.cuda.partition import Partition
from warptune_compiler.templates.cuda.tiles import Layout, Tile, fill
from warptune_compiler.templates.product import Product
from warptune_compiler.templates.template import covering

_QUAD = 4  # floats in the widest load


@dataclass(frozen=True)
class _Side:
    """A thread's rows of one operand: runs of `run`, interleaved with the other threads' runs."""

    tile: Tile
    k_major: bool
    position: Expr
    threads: int
    count: int

    @property
    def run(self) -> int:
        return 1 if self.k_major else min(self.count, _QUAD)

    def row(self, index: Expr) -> Expr:
        """The first row of the thread's run with this number."""
        return (index * self.threads + self.position) * self.run

    def load(self, b: Builder, k: Expr) -> Tensor:
        """Four steps of k for each row."""
        values = b.local("values", F32, [self.count, _QUAD])
        for i in b.unrolled("i", self.count // self.run):
            if self.k_major:
                apart = self.threads % 8 == 0
                line = (
                    self.tile.at(self.position, k, i * self.threads)
                    if apart
                    else self.tile.at(self.row(i), k)
                )
                for j, value in enumerate(load_run(b, line, _QUAD)):
                    b.store(values.at(i, j), value)
                continue
            for step in b.unrolled("step", _QUAD):
                for j, value in enumerate(
                    load_run(b, self.tile.at(k + step, self.row(i)), self.run)
                ):
                    b.store(values.at(i * self.run + j, step), value)
        return values


class Simt(MainLoop):
    default_candidates: ClassVar[Choices] = {
        "tile_m": (16, 32, 64, 128),
        "tile_n": (16, 32, 64, 128),
        "tile_k": (8, 16),
        "threads_m": (4, 8, 16),
        "threads_n": (8, 16),
        "stages": (2, 3),
        "split_k": (1, 4, 16),
        "group_m": (8,),
    }

    def own_choices(self) -> Choices:
        _, m, n, k = self.product.largest
        return {
            "tile_m": covering(m, (8, 16, 32, 64, 128, 256)),
            "tile_n": covering(n, (8, 16, 32, 64, 128, 256)),
            "tile_k": covering(k, (8, 16, 32)),
            "threads_m": covering(max(m, 8), (4, 8, 16, 32)),
            "threads_n": covering(max(n, 8), (4, 8, 16, 32)),
            "stages": (1, 2, 3, 4),  # with 1, plain guarded loads fill the tiles
        }

    def threads(self, config: Config) -> int:
        return int(config["threads_m"]) * int(config["threads_n"])

    def registers(self, config: Config) -> int:
        rows, columns = _own(config)
        return rows * columns + _QUAD * (rows + columns) + 40

    def shared_bytes(self, config: Config) -> int:
        return shared_bytes(
            [[each.request(int(config["stages"])) for each in self._layouts(config)]]
        )

    def why_misshapen(self, config: Config) -> str | None:
        return (
            None
            if all(_own(config))
            else "there are more threads than the tile has rows or columns"
        )

    def rates(self, config: Config) -> tuple[float, float]:
        # Threads that share a row are served by one broadcast.
        rows, columns = _own(config)
        filling = 2 * (int(config["tile_m"]) + int(config["tile_n"])) / self.threads(config)
        rate = (
            cost.SIMT_FLOPS_PER_US
            * rows
            * columns
            / (rows * columns + (rows + columns) / 2 + filling + 1)
        )
        return rate, 2 * (rows + columns) * self.threads(config)

    def launch(
        self, b: Builder, partition: Partition, computed: Product, config: Config, overlaps: bool
    ) -> None:
        threads, stages, (rows, columns) = self.threads(config), int(config["stages"]), _own(config)
        across, p = int(config["threads_n"]), self.product
        with b.launch("matmul", partition.count, threads, overlaps=overlaps) as (block, thread):
            work = partition.work(b, block)
            pipe = Pipeline.of_copies(b, stages) if stages > 1 else None
            tiles = [
                x.declare(b, f"{name}_tile", pipe.ring if pipe else None)
                for name, x in zip("ab", self._layouts(config), strict=True)
            ]
            left = _Side(
                tiles[0], p.a.k_major, b.let("y", thread // across), threads // across, rows
            )
            right = _Side(tiles[1], p.b.k_major, b.let("x", thread % across), across, columns)
            acc = b.local("sums", F32, [rows, columns], fill=0.0)

            def load(step: Expr) -> None:
                k = b.let("k0", work.k + step * partition.k)
                for tile, window in zip(tiles, work.windows(p), strict=True):
                    fill(b, tile, window, k, thread, threads)

            for _ in _ready_stretches(b, pipe, partition.steps, load):
                _accumulate(b, acc, left, right, partition.k)
            for i in b.unrolled("i", rows):
                row = b.let("row", work.m + left.row(i // left.run) + i % left.run)
                for j in b.unrolled("j", columns // right.run):
                    run = [acc[i, j * right.run + x] for x in range(right.run)]
                    write(b, computed, work.slot, row, b.let("column", work.n + right.row(j)), run)

    def _layouts(self, config: Config) -> list[Layout]:
        sides = ((self.product.a, "tile_m"), (self.product.b, "tile_n"))
        return [
            Layout.of(x, int(config[name]), int(config["tile_k"]), x.k_major) for x, name in sides
        ]


def _own(config: Config) -> tuple[int, int]:
    """The rows and columns of one thread."""
    rows, columns = (int(config[f"tile_{x}"]) // int(config[f"threads_{x}"]) for x in "mn")
    return rows, columns


def _ready_stretches(
    b: Builder, pipe: Pipeline | None, steps: Expr, load: Callable[[Expr], None]
) -> Iterator[None]:
    """The loop over k. Its body runs with the tiles filled."""
    if pipe is None:
        for step in b.loop("step", steps, unroll=1):
            load(step)
            yield
        return
    ahead = pipe.ring.stages - 1
    for step in b.loop("step", ahead, unroll=1):
        with pipe.filling():
            load(step)
    for step in b.loop("step", steps, unroll=1):
        pipe.wait(ahead - 1)
        with pipe.filling():
            load(step + ahead)
        yield
        pipe.release()
    pipe.drain()


def _accumulate(b: Builder, acc: Tensor, left: _Side, right: _Side, depth: int) -> None:
    for k in b.loop("k", depth, step=_QUAD, unroll=min(depth // _QUAD, 4)):
        x, y = left.load(b, k), right.load(b, k)
        for step in b.unrolled("step", _QUAD):
            for i in b.unrolled("i", left.count):
                for j in b.unrolled("j", right.count):
                    b.store(acc.at(i, j), acc[i, j] + x[i, step] * y[j, step])
