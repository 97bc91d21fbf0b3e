"""The register-tiled main loop, for float32 that must not be rounded to TF32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warptune_compiler.allocator import shared_bytes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.template import covering
from warptune_compiler.space import Config
from warptune_compiler.templates.cuda import cost, split_k
from warptune_compiler.templates.cuda.epilogue import RegisterRun, RegisterRuns, load_run
from warptune_compiler.templates.cuda.main_loop import Choices, MainLoop, evictions
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.tiles import Layout, Tile, fill

_QUAD = 4  # floats in the widest load


@dataclass(frozen=True)
class _Side:
    """A thread's rows of one operand: runs of `run`, interleaved with the other threads' runs."""

    tile: Tile
    k_major: bool
    position: Expr
    threads: int
    count: int
    halves: int = 1  # its first runs are of the weights' first half, and the rest of the second

    @property
    def run(self) -> int:
        return 1 if self.k_major else min(self.count // self.halves, _QUAD)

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
    def own_choices(self) -> Choices:
        _, m, n, k = self.product.largest
        return {
            "tile_m": covering(m, (8, 16, 32, 64, 128, 256)),
            "tile_n": covering(max(n, 8) * self.product.halves, (8, 16, 32, 64, 128, 256)),
            "tile_k": covering(k, (8, 16, 32)),
            "threads_m": covering(max(m, 8), (4, 8, 16, 32)),
            "threads_n": covering(max(n, 8), (4, 8, 16, 32)),
            "stages": (1, 2, 3, 4, 5, 6),  # with 1, plain guarded loads fill the tiles
            "evict_first": self.copy_evictions,
        }

    def default_candidates(self) -> list[Choices]:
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

    def threads(self, config: Config) -> int:
        return int(config["threads_m"]) * int(config["threads_n"])

    def registers(self, config: Config) -> int:
        rows, columns = _own(config)
        return rows * columns + _QUAD * (rows + columns) + 40

    def shared_bytes(self, config: Config) -> int:
        ring = [each.request(int(config["stages"])) for each in self._layouts(config)]
        return shared_bytes([ring, [split_k.shared_request(self.partition(config))]])

    def why_misshapen(self, config: Config) -> str | None:
        rows, columns = _own(config)
        if not rows or columns < self.product.halves:
            return "there are more threads than the tile has rows or columns"
        if config["stages"] == 1 and config["evict_first"] != "none":
            return "eviction hints need cp.async"
        return None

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

    def launch(self, b: Builder, cut: Partition, config: Config) -> None:
        output, overlaps = split_k.Output(b, cut), bool(config["overlap"])
        with b.launch(
            "matmul", cut.count, self.threads(config), cluster=cut.cluster_blocks, overlaps=overlaps
        ) as (block, _):
            work = cut.work(b, block)
            cut.prefetch_b(b, work, self.prefetch_steps(config))
            output.write_registers(work, self._sums(b, cut, work, config))
        output.close(self.target, overlaps)

    def _sums(self, b: Builder, cut: Partition, work: Work, config: Config) -> RegisterRuns:
        p, thread, threads = self.product, b.group.thread, b.group.threads
        stages, across, (rows, columns) = (
            int(config["stages"]),
            int(config["threads_n"]),
            _own(config),
        )
        pipe = Pipeline.of_copies(b, stages) if stages > 1 else None
        tiles = [
            x.declare(b, f"{name}_tile", pipe.ring if pipe else None)
            for name, x in zip("ab", self._layouts(config), strict=True)
        ]
        left = _Side(tiles[0], p.a.k_major, b.let("y", thread // across), threads // across, rows)
        right = _Side(tiles[1], p.b.k_major, b.let("x", thread % across), across, columns, p.halves)
        acc = b.local("sums", F32, [rows, columns], fill=0.0)

        def load(step: Expr) -> None:
            k = b.let("k0", work.k + step * cut.k)
            for tile, window, evict in zip(tiles, work.windows(p), evictions(config), strict=True):
                fill(b, tile, window, k, thread, threads, evict)

        for _ in _filled_steps(b, pipe, cut.steps, load):
            _accumulate(b, acc, left, right, cut.k)
        return lambda: _runs(b, acc, left, right)

    def _layouts(self, config: Config) -> list[Layout]:
        sides = ((self.product.a, "tile_m"), (self.product.b, "tile_n"))
        return [
            Layout.of(x, int(config[name]), int(config["tile_k"]), x.k_major) for x, name in sides
        ]


def _own(config: Config) -> tuple[int, int]:
    """The rows and columns of one thread."""
    rows, columns = (int(config[f"tile_{x}"]) // int(config[f"threads_{x}"]) for x in "mn")
    return rows, columns


def _filled_steps(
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


def _runs(b: Builder, acc: Tensor, left: _Side, right: _Side) -> Iterator[RegisterRun]:
    each = right.count // right.halves
    for i in b.unrolled("i", left.count):
        row = b.let("row", left.row(i // left.run) + i % left.run)
        for j in b.unrolled("j", each // right.run):
            firsts = (acc.at(i, j * right.run + half * each) for half in range(right.halves))
            halves = [[first.shifted(x) for x in range(right.run)] for first in firsts]
            yield row, b.let("column", right.row(j)), halves


def _accumulate(b: Builder, acc: Tensor, left: _Side, right: _Side, depth: int) -> None:
    for k in b.loop("k", depth, step=_QUAD, unroll=min(depth // _QUAD, 4)):
        x, y = left.load(b, k), right.load(b, k)
        for step in b.unrolled("step", _QUAD):
            for i in b.unrolled("i", left.count):
                for j in b.unrolled("j", right.count):
                    b.store(acc.at(i, j), acc[i, j] + x[i, step] * y[j, step])
