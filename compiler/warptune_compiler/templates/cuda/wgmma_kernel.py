"""Hopper's main loop: wgmma on tiles that TMA or cp.async brings, one step always in flight."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from warptune_compiler.intrinsics import wgmma as instruction
from warptune_compiler.intrinsics.eviction import Eviction
from warptune_compiler.intrinsics.scalar import first_lane
from warptune_compiler.intrinsics.tma import proxy_fence
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, minimum
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F32
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda.boxes import BoxLoader, Multicast
from warptune_compiler.templates.cuda.fragments import Fragments
from warptune_compiler.templates.cuda.mma import STEP_BYTES
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.split_k import Output
from warptune_compiler.templates.cuda.staging import StagedWriter
from warptune_compiler.templates.cuda.tiles import Layout, fill, fill_branches

WARPGROUP = 128


@dataclass(frozen=True)
class Design:
    layouts: list[Layout]  # of a and b
    staging: Layout | None
    stages: int
    consumers: int  # the warpgroups that share a tile
    ping_pong: bool  # two consumers take alternate tiles, so one multiplies while the other writes
    producer_threads: int
    registers: tuple[int, int] | None  # of a consumer and of the producer, after reallocation
    resident_blocks: int
    most_blocks: int | None  # if blocks persist from tile to tile
    evictions: tuple[Eviction, Eviction]
    prefetch_steps: int
    overlaps: bool


class WgmmaKernel:
    def __init__(self, b: Builder, cut: Partition, design: Design) -> None:
        self._b, self._cut, self._product, self._design = b, cut, cut.product, design
        self._output = Output(b, cut)
        self._threads = WARPGROUP * design.consumers  # of one tile
        self._roles = 2 if design.ping_pong else 1
        self._clusters = cut.count  # each has one piece at a time
        if design.most_blocks:
            self._clusters = minimum(cut.count, max(design.most_blocks // cut.piece_tiles, 1))

    def emit(self, target: CudaTarget) -> None:
        cut, design = self._cut, self._design
        with self._b.launch(
            "matmul",
            self._clusters * cut.piece_tiles,
            self._roles * self._threads + design.producer_threads,
            cluster=cut.cluster_blocks,
            resident_blocks=design.resident_blocks,
            overlaps=design.overlaps,
        ) as (block, self._thread):
            self._first_piece, self._rank = block // cut.piece_tiles, block % cut.piece_tiles
            if design.producer_threads:
                self._with_producer()
            else:
                self._with_copies()
        self._output.close(target, design.overlaps)

    def _with_producer(self) -> None:
        b, cut, design = self._b, self._cut, self._design
        stage_bytes = sum(layout.size * layout.type.bytes for layout in design.layouts)
        self._pipe = Pipeline.of_boxes(
            b, design.stages, stage_bytes, self._threads // 32, cut.piece_tiles, design.ping_pong
        )
        self._declare_tiles()
        if design.prefetch_steps:
            cut.prefetch_b(b, cut.work(b, self._first_piece, self._rank), design.prefetch_steps)
        consumer_registers, producer_registers = design.registers or (None, None)
        for role in range(self._roles):
            with b.role(
                f"consumers_{role}", role * self._threads, self._threads, consumer_registers
            ):
                self._consume_tiles(role)
        first = self._roles * self._threads
        with (
            b.role("producer", first, design.producer_threads, producer_registers),
            b.when(self._thread.eq(first)),
        ):
            self._produce()
        self._pipe.drain()

    def _pieces(self, role: int = 0, roles: int = 1) -> Iterator[Expr]:
        """A loop over the block's pieces, or over those of one of its alternating consumers."""
        if not self._design.most_blocks:
            return iter([self._first_piece])
        first = self._first_piece + self._clusters * role
        return self._b.loop("index", self._cut.count, first, self._clusters * roles, unroll=1)

    def _produce(self) -> None:
        b, cut, p, rank = self._b, self._cut, self._product, self._rank
        # Blocks side by side have the same a, and blocks one above the other the same b.
        down, across = rank % cut.cluster, rank // cut.cluster
        a_mask = b_mask = None
        if cut.cluster > 1 and cut.cluster_n > 1:
            a_mask = const(sum(1 << i * cut.cluster for i in range(cut.cluster_n))) << down
            b_mask = const((1 << cut.cluster) - 1) << across * cut.cluster
        shares = Multicast(cut.cluster_n, across, a_mask), Multicast(cut.cluster, down, b_mask)
        left, right = (
            BoxLoader(b, *each)
            for each in zip(
                "ab", (p.a, p.b), self._tiles, shares, self._design.evictions, strict=True
            )
        )
        for index in self._pieces():
            work = cut.work(b, index, rank)
            for step in b.loop("step", cut.steps, unroll=1):
                k = b.let("k0", work.k + step * cut.k)
                with self._pipe.filling():
                    left.load(self._pipe.full_barrier, work.batch, work.m, k)
                    right.load(self._pipe.full_barrier, work.batch, work.n, k)

    def _consume_tiles(self, role: int) -> None:
        b, pipe = self._b, self._pipe
        writer = self._writer(leader=role * self._threads)
        for index in self._pieces(role, self._roles):
            work, acc = self._cut.work(b, index, self._rank), self._start_sums()
            with self._in_order(role, index):
                pipe.wait()
                self._multiply(acc, const(False))
                for _ in b.loop("step", self._cut.steps, 1, unroll=1):
                    pipe.wait()
                    self._multiply(acc, const(True))
                    b.do(instruction.wgmma_wait(1)())
                    pipe.release()
            self._finish_sums(acc)
            pipe.release()
            self._write(acc, work, writer)
        if writer:
            writer.wait()

    def _in_order(self, role: int, index: Expr) -> AbstractContextManager[None]:
        """With ping-pong, a tile's main loop starts when that of the tile before has ended."""
        if not self._design.ping_pong:
            return nullcontext()
        first, last = index < self._clusters, index + self._clusters >= self._cut.count
        return self._pipe.consuming(role, self._cut.steps, first, last)

    def _with_copies(self) -> None:
        b, cut, design = self._b, self._cut, self._design
        work, self._pipe = cut.work(b, self._first_piece), Pipeline.of_copies(b, design.stages)
        self._declare_tiles()
        cut.prefetch_b(b, work, design.prefetch_steps)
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
        writer = self._writer(leader=0)
        self._write(acc, work, writer)
        if writer:
            writer.wait()

    def _writer(self, leader: int) -> StagedWriter | None:
        if (layout := self._design.staging) is None:
            return None
        return StagedWriter(self._b, layout, self._output.stored, self._thread.eq(leader))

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
        return self._b.local("sums", F32, [self._down, self._cut.b_rows // 8, 4])

    def _finish_sums(self, acc: Tensor) -> None:
        self._b.do(instruction.wgmma_wait(0)())
        for i in self._b.unrolled("i", acc.buffer.size):
            self._b.do(instruction.pin_register(Ref(F32, acc.buffer, i)))

    def _multiply(self, acc: Tensor, adds: Expr) -> None:
        b, p, (left, right) = self._b, self._product, self._tiles
        of_a, of_b = _descriptor(left.layout, p.a.k_major), _descriptor(right.layout, p.b.k_major)
        piece_bytes = 64 * left.layout.span if p.a.k_major else of_a.panel_bytes
        own = left.storage.at(self._group * (self._down * piece_bytes // p.a.type.bytes))
        multiply = instruction.wgmma(p.a.type, self._cut.b_rows, of_a, of_b)
        b.do(instruction.wgmma_fence())
        for k in b.unrolled("k", self._cut.k * p.a.type.bytes // STEP_BYTES):
            for i in b.unrolled("i", self._down):
                operands = own, i * piece_bytes + _offset(of_a, k), right.panel(0), _offset(of_b, k)
                b.do(multiply(acc.at(i, 0, 0), *operands, adds | (k > 0)))
        b.do(instruction.wgmma_commit())

    def _write(self, acc: Tensor, work: Work, writer: StagedWriter | None) -> None:
        b, thread = self._b, self._b.group.thread % self._threads
        row = b.let("warp_m", thread // WARPGROUP * (64 * self._down) + thread // 32 % 4 * 16)
        fragments = Fragments(acc, row, const(0), 64, thread, self._product.halves)
        if writer:
            writer.write(fragments, work)
        else:
            self._output.write_registers(work, lambda: fragments.runs(b))


def _descriptor(layout: Layout, k_major: bool) -> instruction.Descriptor:
    return instruction.Descriptor(k_major, layout.span, layout.outer * layout.span)


def _offset(operand: instruction.Descriptor, step: Expr) -> Expr:
    """The bytes from a tile's start to the k of this instruction."""
    if not operand.k_major:
        return step * (16 * operand.swizzle_bytes)
    steps = operand.swizzle_bytes // STEP_BYTES  # in a panel
    return step // steps * operand.panel_bytes + step % steps * STEP_BYTES
