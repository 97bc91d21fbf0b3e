"""Hopper's main loop: wgmma on tiles that TMA or cp.async brings, one step always in flight."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warptune_compiler.intrinsics import wgmma as instruction
from warptune_compiler.intrinsics.scalar import first_lane
from warptune_compiler.intrinsics.tma import prefetch_map, proxy_fence, tma_load
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, minimum
from warptune_compiler.ir.memory import Ref, Tensor, TensorMap
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F32
from warptune_compiler.templates.cuda.fragments import (
    Fragments,
    finish_tma,
    write_by_tma,
    write_directly,
)
from warptune_compiler.templates.cuda.mma import STEP_BYTES
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.tiles import Layout, Tile, fill, fill_branches
from warptune_compiler.templates.product import Dense, Product

WARPGROUP = 128
_PRODUCER_REGISTERS = 40


@dataclass(frozen=True)
class Design:
    layouts: list[Layout]  # of a and b
    staging: Layout | None  # for TMA stores
    stages: int
    consumers: int
    producer_threads: int
    consumer_registers: int | None  # after reallocation
    most_blocks: int | None  # if blocks persist from tile to tile


class WgmmaKernel:
    def __init__(self, b: Builder, partition: Partition, computed: Product, design: Design) -> None:
        self._b, self._cut, self._product, self._design = b, partition, computed, design
        self._threads = WARPGROUP * design.consumers
        self._teams = partition.count  # of `cluster` blocks each
        if design.producer_threads and design.most_blocks:
            self._teams = minimum(self._teams, max(design.most_blocks // partition.cluster, 1))

    def emit(self, overlaps: bool) -> None:
        design, cluster = self._design, self._cut.cluster
        # Reallocation needs a launch that has given out fewer registers than the consumers take.
        resident = 2 if design.consumer_registers and design.consumers == 1 else 1
        options = {"cluster": cluster, "resident_blocks": resident, "overlaps": overlaps}
        threads = self._threads + design.producer_threads
        with self._b.launch("matmul", self._teams * cluster, threads, **options) as (block, thread):
            self._block, self._thread = block, thread
            if design.producer_threads:
                self._with_producer()
            else:
                self._with_copies()

    def _with_producer(self) -> None:
        b, design, cluster = self._b, self._design, self._cut.cluster
        stage_bytes = sum(layout.size * layout.type.bytes for layout in design.layouts)
        self._pipe = Pipeline.of_boxes(b, design.stages, stage_bytes, self._threads // 32, cluster)
        self._declare_tiles()
        staging = self._declare_staging()
        with b.role("consumers", 0, self._threads, design.consumer_registers):
            for work in self._each_work():
                acc = self._start_sums()
                self._consume(acc, const(False))
                for _ in b.loop("step", self._cut.steps, 1, unroll=1):
                    self._consume(acc, const(True))
                    b.do(instruction.wgmma_wait(1)())
                    self._pipe.release()
                self._finish_sums(acc)
                self._pipe.release()
                self._write(acc, work, staging)
            if staging:
                finish_tma(b, self._thread)
        registers = design.consumer_registers and _PRODUCER_REGISTERS
        with (
            b.role("producer", self._threads, design.producer_threads, registers),
            b.when(self._thread.eq(self._threads)),
        ):
            self._produce()
        self._pipe.drain()

    def _each_work(self) -> Iterator[Work]:
        b, cut = self._b, self._cut
        team, rank = self._block // cut.cluster, self._block % cut.cluster
        indices = (
            b.loop("index", cut.count, team, self._teams, 1) if self._design.most_blocks else [team]
        )
        for index in indices:
            yield cut.work(b, index, rank)

    def _produce(self) -> None:
        b, cut, (a_tile, b_tile) = self._b, self._cut, self._tiles
        a, right = self._product.a, self._product.b
        assert isinstance(a, Dense)
        a_map = _tensor_map(b, "a_map", a.tensor, a_tile.layout)
        b_map = _tensor_map(b, "b_map", right.tensor, b_tile.layout, cut.cluster)
        b.do(prefetch_map(a_map))
        b.do(prefetch_map(b_map))
        for work in self._each_work():
            for step in b.loop("step", cut.steps, unroll=1):
                k = b.let("k0", work.k + step * cut.k)
                with self._pipe.filling():
                    self._load(a_tile, a_map, a.k_major, work.m, k, work.batch, 0, 1)
                    # The cluster's blocks have the same b. Each brings a part of it to all.
                    for is_first in b.either((self._block % cut.cluster).eq(0)):
                        self._load(
                            b_tile,
                            b_map,
                            right.k_major,
                            work.n,
                            k,
                            work.batch,
                            int(not is_first),
                            cut.cluster,
                        )

    def _load(
        self,
        tile: Tile,
        map: TensorMap,
        k_major: bool,
        row: Expr,
        k: Expr,
        batch: Expr,
        part: int,
        parts: int,
    ) -> None:
        layout, (outer, inner) = tile.layout, (row, k) if k_major else (k, row)
        lines = layout.outer // parts
        load = tma_load(3, lines * layout.span, layout.align, parts)
        for panel in range(layout.inner // layout.width):
            corner = inner + panel * layout.width, outer + part * lines, batch
            self._b.do(load(tile.panel(panel, part * lines), map, self._pipe.full_barrier, *corner))

    def _consume(self, acc: Tensor, adds: Expr) -> None:
        self._pipe.wait()
        self._multiply(acc, adds)

    def _with_copies(self) -> None:
        b, cut, design = self._b, self._cut, self._design
        work, self._pipe = cut.work(b, self._block), Pipeline.of_copies(b, design.stages)
        self._declare_tiles()
        # ptxas loses track of a wgmma that is in flight across branches, and serialises them all.
        operands = zip(design.layouts, (self._product.a, self._product.b), strict=True)
        loads_first = any(fill_branches(*each, self._threads) for each in operands)
        # Steps of wgmma that are left in flight, each of which holds a slot.
        lag = int(design.stages > 2 and not loads_first)
        ahead = design.stages - 1 - lag

        def load(step: Expr) -> None:
            k = b.let("k0", work.k + step * cut.k)
            with self._pipe.filling():
                for tile, window in zip(self._tiles, work.windows(self._product), strict=True):
                    fill(b, tile, window, k, self._thread, self._threads)

        def advance(step: Expr) -> None:
            self._pipe.wait(ahead - 1)
            b.do(proxy_fence())
            if loads_first:
                load(step + ahead)
            self._multiply(acc, step > 0)
            if not loads_first:
                load(step + ahead)

        for step in b.loop("step", ahead, unroll=1):
            load(step)
        acc = self._start_sums()
        if lag:
            advance(const(0))
        for step in b.loop("step", cut.steps, lag, unroll=1):
            advance(step)
            b.do(instruction.wgmma_wait(lag)())
            self._pipe.release()
        self._finish_sums(acc)
        self._pipe.drain()
        self._write(acc, work, self._declare_staging())
        if design.staging:
            finish_tma(b, self._thread)

    def _declare_staging(self) -> Tile | None:
        layout = self._design.staging
        return layout.declare(self._b, "staging") if layout else None

    def _declare_tiles(self) -> None:
        layouts = zip("ab", self._design.layouts, strict=True)
        self._tiles = [x.declare(self._b, f"{name}_tile", self._pipe.ring) for name, x in layouts]
        # From lane 0, so that descriptors are worked out in uniform registers.
        self._group = self._b.let(
            "group", first_lane(self._thread // WARPGROUP) if self._design.consumers > 1 else 0
        )

    @property
    def _down(self) -> int:
        """How many pieces of 64 rows a consumer has."""
        return self._cut.m // self._design.consumers // 64

    def _start_sums(self) -> Tensor:
        """They need no zeros, since the first wgmma does not add."""
        return self._b.local("sums", F32, [self._down, self._cut.n // 8, 4])

    def _finish_sums(self, acc: Tensor) -> None:
        self._b.do(instruction.wgmma_wait(0)())
        self._pin(acc)

    def _pin(self, acc: Tensor) -> None:
        for i in self._b.unrolled("i", acc.buffer.size):
            self._b.do(instruction.pin_register(Ref(F32, acc.buffer, i)))

    def _multiply(self, acc: Tensor, adds: Expr) -> None:
        b, p, (left, right) = self._b, self._product, self._tiles
        described = [
            instruction.Descriptor(
                x.k_major, tile.layout.span, tile.layout.outer * tile.layout.span
            )
            for x, tile in ((p.a, left), (p.b, right))
        ]
        a_step, b_step = (STEP_BYTES if x.k_major else 16 * x.swizzle_bytes for x in described)
        piece_bytes = 64 * left.layout.span if p.a.k_major else described[0].panel_bytes
        own = left.storage.at(self._group * (self._down * piece_bytes // p.a.type.bytes))
        multiply = instruction.wgmma(p.a.type, self._cut.n, *described)
        b.do(instruction.wgmma_fence())
        for k in b.unrolled("k", self._cut.k * p.a.type.bytes // STEP_BYTES):
            for i in b.unrolled("i", self._down):
                b.do(
                    multiply(
                        acc.at(i, 0, 0),
                        own,
                        i * piece_bytes + k * a_step,
                        right.panel(0),
                        k * b_step,
                        adds | (k > 0),
                    )
                )
        b.do(instruction.wgmma_commit())

    def _write(self, acc: Tensor, work: Work, staging: Tile | None) -> None:
        b, warp = self._b, self._thread % self._threads // 32
        row = b.let("warp_m", warp // 4 * (64 * self._down) + warp % 4 * 16)
        fragments = Fragments(acc, row, const(0), 64, self._thread)
        if staging is None:
            write_directly(b, fragments, self._product, work)
            return
        to = _tensor_map(b, "out_map", self._product.result.tensor, staging.layout)
        write_by_tma(b, fragments, self._product, work, staging, to)


def _tensor_map(b: Builder, name: str, tensor: Tensor, layout: Layout, parts: int = 1) -> TensorMap:
    batch, outer, inner = tensor.shape
    box = (layout.width, layout.outer // parts, 1)
    return TensorMap(
        tensor.type,
        b.fresh(name),
        tensor.buffer,
        (inner, outer, batch),
        (inner, inner * outer),
        box,
        layout.span,
    )
