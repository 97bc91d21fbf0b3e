"""Matmul and implicit-GEMM convolution on the CPU, in blocks for the caches and register tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar

from warptune.internal.integers import cdiv, round_up
from warptune.operators.fields import ends
from warptune.operators.product import ProductWorkload
from warptune.workloads import Conv2d, Workload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, constant, minimum
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.parts.cpu import cost, microkernel
from warptune_compiler.parts.cpu.blocked_cost import BlockedCost
from warptune_compiler.parts.cpu.blocking import Block, Blocking, PackB, Tile
from warptune_compiler.parts.cpu.channels_last import channels_last
from warptune_compiler.parts.cpu.instructions import DOT_PAIRS, FMA, FMA_ON_PAIRS, Instruction
from warptune_compiler.parts.cpu.lookahead import TileLookahead
from warptune_compiler.parts.cpu.microkernel import Accumulators, Lookahead, Microkernel, Panel, Row
from warptune_compiler.parts.cpu.operands import Image, Matrix, PermutedMatrix, RowRun, Rows
from warptune_compiler.parts.cpu.output import Output
from warptune_compiler.parts.cpu.packing import extent, odd_lines
from warptune_compiler.parts.cpu.rounding import rounded_to_fp8
from warptune_compiler.parts.cpu.template import CpuTemplate
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.cpu.weights import Corner, CpuProduct, DenseWeights, Strips
from warptune_compiler.parts.epilogue import ColumnInput, Input, epilogue_of
from warptune_compiler.parts.int8 import checkpoint_of
from warptune_compiler.parts.product import (
    Dense,
    Patches,
    Product,
    ProductOrConv,
    Result,
    is_pointwise,
    least,
    product_of,
    result_of,
)
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget

_FEWEST_DECODED_ROWS = 8  # with fewer, 4-bit weights are not worth decoding into a panel
_MANY_MULTIPLIES = 1 << 22
_MANY_PIXELS = 512  # in an image, from which its last, partial tile wastes little
_ROWS: dict[type, Callable[..., Rows]] = {Dense: Matrix, Patches: Image}


def _suits(instruction: Instruction, workload: ProductOrConv, target: CpuTarget) -> bool:
    """Under `pack_once`, every bucket must be able to read an image in the instruction's steps."""
    channels = workload.in_channels // workload.groups if isinstance(workload, Conv2d) else 0
    splits_steps = workload.pack_once and channels % instruction.b_steps
    return instruction.takes(workload.types, target) and not splits_steps


class CpuMatmul(CpuTemplate[ProductOrConv]):
    name = "cpu_matmul"
    operators: ClassVar[tuple[type[Workload], ...]] = (ProductWorkload,)
    instruction: ClassVar[Instruction] = FMA
    takes_8_bits = True

    @classmethod
    def applies(cls, workload: ProductOrConv, target: CpuTarget) -> bool:
        if not _suits(cls.instruction, workload, target):
            return False
        if isinstance(workload, Conv2d):
            is_free = workload.algorithm == "auto" and not workload.is_depthwise
            return is_free or workload.algorithm == "implicit_gemm"
        is_int4 = workload.quant is not None and workload.quant.bits == 4
        return not is_int4 or ends(workload.m)[1] >= _FEWEST_DECODED_ROWS

    @cached_property
    def _instruction(self) -> Instruction:
        """The one layout that buckets share must also suit those that use `vdpbf16ps`."""
        shares = self.workload.pack_once and _suits(DOT_PAIRS, self.workload, self.target)
        return FMA_ON_PAIRS if shares and self.instruction is FMA else self.instruction

    @cached_property
    def _product(self) -> CpuProduct:
        return self._prepare(Builder(self.name), Vectors(self.target), self.sketch())

    def _prepare(self, b: Builder, simd: Vectors, arguments: Arguments) -> CpuProduct:
        """The product, after the launches that transpose an `nchw` image or repack a checkpoint."""
        workload, result = self.workload, result_of(self.workload, arguments)
        if isinstance(workload, Conv2d):
            workload, arguments = channels_last(b, simd, workload, arguments)
        elif workload.quant:
            strips = Strips(b, simd, checkpoint_of(workload, arguments))
            rounds = workload.quant.rounds_activations
            given = rounded_to_fp8(b, simd, strips.source) if rounds else arguments["a"]
            a = Matrix(Dense(given, k_major=True), FMA)
            if workload.quant.act_order:
                a = PermutedMatrix(a.source, FMA, strips.source)
            batch, m, n = arguments["out"].shape
            return Product(batch, m, n, const(workload.terms), a, strips, result)
        p = product_of(workload, arguments)
        rows = _ROWS[type(p.a)](p.a, self._instruction)
        return Product(p.batch, p.m, p.n, p.k, rows, DenseWeights(p.b, p.n), result)

    def choices(self) -> Mapping[str, Sequence[Value]]:
        p = self._product
        _, m, n, k = p.largest
        return {
            "rows": sorted({*covering(m, microkernel.ROWS), min(m, microkernel.ROWS[-1])}),
            "vectors": self._vector_choices(),
            "unroll": (1, 2, 4),
            "prefetch": microkernel.PREFETCHES,
            "block_m": covering(m, (16, 32, 64, 128, 256, 512, 1024)),
            "block_n": covering(n, (32, 64, 128, 256, 512, 1024, 2048)),
            "block_k": covering(k, (16, 64, 128, 256, 512, 1024, 4096)),
            "pack_a": (False, True) if p.a.can_read_in_place else (True,),
            "pack_b": self._packings,
            "rows_outside": (False, True),
            "lookahead": (True, False),
        }

    @property
    def _packings(self) -> Sequence[str]:
        return self._product.b.packings(self._instruction, self.workload.pack_once)

    def _vector_choices(self) -> Sequence[int]:
        p, simd = self._product, Vectors(self.target)
        offered = microkernel.vector_choices(cdiv(p.n.high, simd.lanes), self.gating)
        if not self.workload.pack_once or PackB.BY_BLOCK in self._packings:
            return offered
        # Every schedule has the same panels: the widest that leave room for six rows.
        widest = 4 if simd.registers == 32 else 2
        return (widest if constant(p.n) is None else min(widest, offered[-1]),)

    def choose_default(self) -> Config:
        config = self._estimated_default()
        if self.target.amd and self._blocking(config).streams_b(self._product.m):
            # Zen reads one unbroken stream fastest, with no prefetches but its own.
            whole_k = self.choices()["block_k"][-1]
            return {**config, "lookahead": False, "prefetch": 0, "block_k": whole_k}
        return config

    def _estimated_default(self) -> Config:
        """The tile first and then the blocks, since all combinations would take long to rank."""
        if streaming := self._single_tile_defaults():
            return self.least_estimated(streaming)
        has_few_rows = self._product.m.high <= 8  # so reading the weights takes all of the time
        operands: dict[str, Sequence[Value]] = {
            "block_k": (16, 128, 1024) if has_few_rows else (256, 512, 1024),
            "pack_a": (False, True),
            "pack_b": (PackB.WIDENED, PackB.COMPACT)
            if self._b_is_constant
            else (PackB.BY_BLOCK, PackB.NONE),
        }
        tile = self.fastest(
            rows=(1, 2, 4, 5, 6, 8),
            vectors=(1, 2, 3, 4, 5, 8),
            block_m=(256,),
            block_n=(256,),
            balanced=(False,),
            threads=(1,),
            **operands,
        )
        return self.fastest(
            rows=(tile["rows"],),
            vectors=(tile["vectors"],),
            unroll=(self._default_unroll,),
            prefetch=(0, 8) if has_few_rows else (0,),
            block_m=(32, 128, 256),
            block_n=(64, 128, 256) if self._b_is_constant else (64, 128, 256, 512),
            rows_outside=(False,) if self._b_is_constant else (False, True),
            # In a model, constant weights are met cold, however small they are.
            lookahead=(True,) if self._b_is_constant else (True, False),
            **operands,
        )

    def _single_tile_defaults(self) -> list[Config]:
        """For rows that just fit one narrow tile, which then reads each weight only once."""
        m, is_cold = constant(self._product.m), self.workload.cold_weights
        is_own = self._b_is_constant and not self.workload.pack_once
        if m is None or not 8 < m <= microkernel.ROWS[-1] or not is_own or len(self._packings) == 1:
            return []
        return self.combinations(
            rows=(m,),
            vectors=(2,),
            unroll=(self._default_unroll,),
            prefetch=(8 if is_cold else 64 if PackB.COMPACT in self._packings else 24,),
            block_n=(64, 128, 256),
            block_k=(4096,),
            pack_a=(False, True),
            pack_b=(PackB.WIDENED, PackB.COMPACT),
            balanced=(False, True),
            lookahead=(is_cold,),
            threads=(self.target.threads, 1),
        )

    @property
    def _default_unroll(self) -> int:
        """Unrolling gains a few percent, which in a small kernel is not worth the longer build."""
        return 4 if math.prod(self._product.largest) >= _MANY_MULTIPLIES else 1

    def why_invalid(self, config: Config) -> str | None:
        tile = self._tile(config)
        if not config["pack_a"] and least(self._product.m) < tile.rows:
            return "a has fewer rows than the tile, so it must be packed"
        if config["pack_b"] == PackB.NONE and least(self._product.n) < tile.columns:
            return "b has fewer columns than the tile, so it must be packed"
        return super().why_invalid(config)

    def registers(self, config: Config) -> int:
        return self._tile(config).registers

    def work(self, config: Config) -> cost.Work:
        return BlockedCost(self._product, self._blocking(config), self._b_is_constant).work()

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        size = self._blocking(config)
        _Kernel(b, self._prepare(b, size.tile.simd, arguments), size).emit()

    @property
    def _b_is_constant(self) -> bool:
        return self.workload.inputs[1].name in self.workload.constants

    def _k_step(self, config: Config) -> int:
        """Whole runs of an image make loops of a fixed length."""
        run = None if config["pack_a"] else self._product.a.run_length
        return run if run and run <= int(config["block_k"]) else 16

    def _tile(self, config: Config) -> Microkernel:
        simd = self.simd(config, self._instruction.vectors)
        return Microkernel.of(simd, config, self.gating, self._instruction)

    def _blocking(self, config: Config) -> Blocking:
        tile, (_, m, n, k) = self._tile(config), self._product.largest
        return Blocking(
            tile,
            cost.evened(m, int(config["block_m"]), tile.rows),
            cost.evened(n, int(config["block_n"]), tile.columns),
            cost.evened(k, int(config["block_k"]), self._k_step(config)),
            bool(config["pack_a"]),
            str(config["pack_b"]),
            bool(config["rows_outside"]),
            bool(config["balanced"]),
            bool(config["lookahead"]),
        )


class CpuImplicitGemm(CpuMatmul):
    name = "cpu_implicit_gemm"
    operators = (Conv2d,)
    algorithm = "implicit_gemm"


class CpuMatmulBf16(CpuMatmul):
    name, instruction = "cpu_matmul_bf16", DOT_PAIRS


class CpuImplicitGemmBf16(CpuImplicitGemm):
    name, instruction = "cpu_implicit_gemm_bf16", DOT_PAIRS


class CpuPointwise(CpuImplicitGemm):
    """A 1x1 convolution in `nchw`, as the weights times each image: nothing is transposed."""

    name = "cpu_pointwise"

    @classmethod
    def applies(cls, workload: ProductOrConv, target: CpuTarget) -> bool:
        if not isinstance(workload, Conv2d) or workload.layout != "nchw" or workload.pack_once:
            return False
        return is_pointwise(workload) and workload.groups == 1

    def preferred(self) -> bool:
        return self._product.n.high >= _MANY_PIXELS

    @property
    def _b_is_constant(self) -> bool:
        return "x" in self.workload.constants

    def _prepare(self, b: Builder, simd: Vectors, arguments: Arguments) -> CpuProduct:
        images, channels, height, width = arguments["out"].shape
        pixels, sources = height * width, const(self.workload.terms)
        weights = _SharedMatrix(arguments["w"].reshape(1, channels, sources), k_major=True)
        image = Dense(arguments["x"].reshape(images, sources, pixels), k_major=False)
        out = arguments["out"].reshape(images, channels, pixels)
        result = _ChannelRows(out, epilogue_of(self.workload), arguments.tensors)
        operands = Matrix(weights, FMA), DenseWeights(image, pixels)
        return Product(images, channels, pixels, sources, *operands, result)


class _SharedMatrix(Dense):
    """One matrix for the whole batch."""

    def at(self, batch: Index, row: Index, k: Index, half: Index = 0) -> Ref:
        return super().at(0, row, k, half)


class _ChannelRows(Result):
    """A result whose rows are the channels, so that the bias has an element for each row."""

    runs_along_pixels = True

    def input_at(self, input: Input, batch: Index, row: Expr, column: Expr) -> Ref:
        if isinstance(input, ColumnInput):
            return self.inputs[input.name].at(row)
        return super().input_at(input, batch, row, column)


class _Kernel:
    """Threads share out the blocks. A block packs what its schedule says, and runs its tiles."""

    def __init__(self, b: Builder, product: CpuProduct, blocking: Blocking) -> None:
        self._b, self._product, self._blocking = b, product, blocking
        self._tile, self._simd = blocking.tile, blocking.tile.simd
        self._threads = self._simd.target.threads
        self._panel_type = blocking.panel_type(product.a.source.type)

    def emit(self) -> None:
        b, p, size = self._b, self._product, self._blocking
        if size.packs_all_of_b:
            self._pack_all_of_b()
        self._declare_workspace()
        self._rows = p.a if size.pack_a else p.a.in_place(b, self._simd)
        down, across = ceil_div(p.m, size.m), ceil_div(p.n, size.n)
        blocks = p.batch * down * across
        with b.launch("multiply", blocks, self._threads, balanced=size.balanced) as (block, thread):
            batch = b.let("item", block // (down * across))
            m, n = b.let("m0", block % down * size.m), b.let("n0", block // down % across * size.n)
            rows, columns = extent(b, "rows", p.m, m, size.m), extent(b, "columns", p.n, n, size.n)
            for k in b.loop("k0", p.k, step=size.k):
                depth = extent(b, "depth", p.k, k, size.k)
                self._multiply(Block(thread, batch, m, n, k, rows, columns, depth))
            if p.result.planes:
                output = Output(b, self._simd, p.result, batch)
                output.write_planes(lambda i, j: self._staged(thread, i, j), m, n, rows, columns)

    def _declare_workspace(self) -> None:
        b, p, size, tile = self._b, self._product, self._blocking, self._tile
        lanes, threads, sums = self._simd.lanes, self._threads, tile.instruction.sums
        if size.pack_a:
            shape = [threads, round_up(size.m, lanes), odd_lines(size.k + lanes)]
            self._a = b.workspace("packed_a", tile.instruction.a, shape)
        if size.pack_b == PackB.BY_BLOCK:
            panels = size.n // tile.columns if size.rows_outside else 1
            shape = [threads, panels, round_up(size.k, lanes * tile.steps), tile.width]
            self._panels = b.workspace("packed_b", self._panel_type, shape)
        if p.k.high > size.k:
            self._partial = b.workspace("partial", sums, [threads, size.m * p.gating.sums(size.n)])
        if p.result.planes:
            shape = [threads, tile.rows + size.m, odd_lines(tile.columns + size.n)]
            self._sums = b.workspace("sums", sums, shape)

    def _staged(self, thread: Expr, i: Expr, j: Expr) -> Ref:
        """A block's finished sum, before it is transposed. Tiles moved back use the margins."""
        return self._sums.at(thread, i + self._tile.rows, j + self._tile.columns)

    def _pack_all_of_b(self) -> None:
        b, p, tile, lanes = self._b, self._product, self._tile, self._simd.lanes
        count, unit = ceil_div(p.n, tile.columns), lanes * tile.steps
        shape = p.batch, count, ceil_div(p.k, unit) * unit, tile.width
        self._panels = b.workspace("packed_b", self._panel_type, shape)
        threads = self._simd.packing_threads
        with b.launch("pack_b", p.batch * count, threads, prepares=True) as (block, _):
            batch, panel = b.let("item", block // count), b.let("panel", block % count)
            at = Corner(batch, panel * tile.columns, const(0))
            p.b.pack_panel(b, tile, self._panels.at(batch, panel, 0, 0), at, p.k)

    def _pack_a(self, at: Block) -> None:
        """The block's rows, with zeros up to whole tiles and whole lanes."""
        b, tile, simd = self._b, self._tile, self._simd
        self._product.a.pack(b, simd, partial(self._a.at, at.thread), at)
        with b.when(at.depth % tile.steps > 0):
            for row in b.loop("row", at.rows):
                simd.store(b, self._a.at(at.thread, row, at.depth), simd.zero)
        for row in b.loop("row", ceil_div(at.rows, tile.rows) * tile.rows, at.rows):
            for k in b.loop("k", at.depth, step=simd.lanes):
                simd.store(b, self._a.at(at.thread, row, k), simd.zero)

    def _multiply(self, at: Block) -> None:
        b, size, tile = self._b, self._blocking, self._tile
        if size.pack_a:
            self._pack_a(at)
        for j in b.loop("j", at.columns, step=tile.columns):
            if size.pack_b == PackB.BY_BLOCK:
                start = Corner(at.batch, at.n + j, at.k)
                self._product.b.pack_panel(b, tile, self._packed(at, j, const(0)), start, at.depth)
            if not size.rows_outside:
                for kernel in self._each_width(at, j):
                    for i, rows in self._each_row_of_tiles(at):
                        self._one_tile(self._place(replace(kernel, rows=rows), at, i, j))
        if size.rows_outside:
            for i, rows in self._each_row_of_tiles(at):
                for j in b.loop("j", at.columns, step=tile.columns):
                    for kernel in self._each_width(at, j):
                        self._one_tile(self._place(replace(kernel, rows=rows), at, i, j))

    def _each_row_of_tiles(self, at: Block) -> Iterator[tuple[Expr, int]]:
        """Its first row in the block, and its height."""
        tile, last = self._tile, self._blocking.last_rows(self._product.m)
        for i in self._b.loop("i", at.rows, step=tile.rows):
            for is_full in self._b.either(at.rows - i > last if last else const(True)):
                yield i, tile.rows if is_full else last

    def _each_width(self, at: Block, j: Expr) -> Iterator[Microkernel]:
        tile, last = self._tile, self._blocking.last_tile(self._product.n)
        for is_full in self._b.either(at.columns - j >= tile.columns if last else const(True)):
            yield tile if is_full or last is None else last

    def _place(self, kernel: Microkernel, at: Block, i: Expr, j: Expr) -> Tile:
        b, p, size, row, column = self._b, self._product, self._blocking, at.m + i, at.n + j
        all_rows = size.fits_rows(p.m)
        all_columns = size.fits_columns(p.n, kernel)
        if not all_rows and not size.pack_a:
            row, all_rows = minimum(row, p.m - kernel.rows), True
        if not all_columns and size.pack_b == PackB.NONE:
            column, all_columns = minimum(column, p.n - kernel.columns), True
        row, column = b.let("row", row), b.let("column", column)
        return Tile(kernel, at, i, j, row, column, all_rows, all_columns)

    def _packed(self, at: Block, j: Expr, k: Expr) -> Ref:
        """A row of the panel at `j` in the block."""
        size, columns = self._blocking, self._tile.columns
        if size.packs_all_of_b:
            return self._panels.at(at.batch, (at.n + j) // columns, at.k + k, 0)
        return self._panels.at(at.thread, j // columns if size.rows_outside else 0, k, 0)

    def _panel(self, tile: Tile, start: Expr) -> Panel:
        """The tile's weights, from `start` in the block's stretch of k."""
        at, weights = tile.block, self._product.b
        if self._blocking.pack_b == PackB.NONE:  # a row of the panel, where it is stored
            corner = partial(Corner, at.batch, tile.column)
            return lambda k: weights.stored_panel(tile.kernel, corner(at.k + start + k), 1).firsts
        return self._tile.panel_from(self._packed(at, tile.j, start))

    def _one_tile(self, tile: Tile) -> None:
        b, p, size, at = self._b, self._product, self._blocking, tile.block
        acc = tile.kernel.zeros(b)
        if p.k.high <= size.k:
            self._accumulate(acc, tile)
            self._write(acc, tile)
            return
        within = p.gating.sums(tile.i * size.n + tile.j * self._tile.rows)
        kept = self._partial.at(at.thread, within)
        places = {key: kept.shifted(n * self._simd.lanes) for n, key in enumerate(acc)}
        with b.when(at.k > 0):
            for key, total in acc.items():
                b.store(total.at(), self._simd.load(places[key]))
        self._accumulate(acc, tile)
        for more in b.either(at.k + size.k < p.k):
            if not more:
                self._write(acc, tile)
                continue
            for key, total in acc.items():
                b.store(places[key], total[()])

    def _accumulate(self, acc: Accumulators, tile: Tile) -> None:
        b, size, kernel = self._b, self._blocking, tile.kernel
        if size.streams_b(self._product.m):
            for start, depth, rows in self._each_run(tile):
                kernel.accumulate_in_streams(b, acc, rows, self._panel(tile, start), depth)
            return
        packed = self._panels if size.packs_all_of_b else None
        ahead = TileLookahead(b, self._product, size, tile, packed) if size.lookahead else None
        for start, depth, rows in self._each_run(tile):
            fetch = Lookahead(partial(ahead.fetch, rows, start), ahead.spacing) if ahead else None
            kernel.accumulate(b, acc, rows, self._panel(tile, start), depth, fetch)

    def _each_run(self, tile: Tile) -> Iterator[RowRun]:
        if not self._blocking.pack_a:
            yield from self._rows.runs(self._b, tile)
            return
        firsts = (self._a.at(tile.block.thread, tile.i + i, 0) for i in range(tile.kernel.rows))
        yield const(0), tile.block.depth, [Row(first) for first in firsts]

    def _write(self, acc: Accumulators, tile: Tile) -> None:
        b, result, at, lanes = self._b, self._product.result, tile.block, self._simd.lanes
        if not result.planes:
            Output(b, self._simd, result, at.batch).write_tile(acc, tile)
            return
        top, left = tile.row - at.m, tile.column - at.n
        for (i, j), total in acc.items():
            b.store(self._staged(at.thread, top + i, left + j * lanes), total[()])
