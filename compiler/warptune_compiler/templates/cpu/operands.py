"""A product's operands as the CPU reads them, and how pieces of its weights are packed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, ceil_div, const
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.int4 import Checkpoint
from warptune_compiler.parts.product import (
    Dense,
    Operand,
    ProductOrConv,
    Result,
    product_of,
    result_of,
)
from warptune_compiler.parts.template import Arguments
from warptune_compiler.templates.cpu.channels_last import channels_last
from warptune_compiler.templates.cpu.int4_strips import Int4Strips
from warptune_compiler.templates.cpu.microkernel import Microkernel
from warptune_compiler.templates.cpu.packing import (
    Place,
    Runs,
    copy_block,
    extent,
    interleave_block,
    transpose_block,
)
from warptune_compiler.templates.cpu.vectors import PairVectors, Vectors


@dataclass(frozen=True)
class Operands:
    """Like `Product`, but an image is always `nhwc`, and the weights may be in 4 bits."""

    batch: Expr
    m: Expr
    n: Expr
    k: Expr
    a: Operand
    b: Dense | Int4Strips
    result: Result

    @cached_property
    def largest(self) -> tuple[int, int, int, int]:
        return self.batch.high, self.m.high, self.n.high, self.k.high

    @property
    def sorted_weights(self) -> Checkpoint | None:
        """The weights, if their rows were sorted by group, so that a must be permuted to match."""
        if isinstance(self.b, Int4Strips) and self.b.source.quant.act_order:
            return self.b.source
        return None

    def pack_panel(
        self, b: Builder, tile: Microkernel, to: Ref, at: tuple[Expr, Expr, Expr], depth: Expr
    ) -> None:
        """Writes a tile's weights as [depth, width], `at` a batch, column and k."""
        if isinstance(self.b, Int4Strips):
            self.b.decode(tile, to, at[1], at[2], depth)
            return
        (batch, n, k), source, simd, step = at, self.b, tile.simd, tile.step
        columns, rows = extent(b, "width", self.n, n, tile.columns), depth // step
        lanes = PairVectors(simd.target) if tile.pairs else simd
        for half in b.loop("half", tile.halves):
            packed = partial(_packed, to.shifted(half * tile.columns * step), tile)
            place = partial(_weight, source, (batch, n, k, half), step)
            if source.k_major:
                transpose_block(b, lanes, packed, place, rows, columns)
            elif tile.pairs:
                interleave_block(b, simd, packed, place, source.pitch, (rows, columns))
            else:
                copy_block(b, simd, packed, place, rows, columns)
            if tile.pairs:
                _pack_lone_row(b, packed, place, depth, columns)
            # Stale bits could be denormal, and slow.
            filled = ceil_div(columns, simd.lanes) * simd.lanes
            for column in b.loop("column", tile.columns, filled, simd.lanes):
                for row in b.loop("row", ceil_div(depth, step)):
                    lanes.store(b, packed(row, column), simd.zero)

    def stored_panel(self, tile: Microkernel, at: tuple[Expr, Expr, Expr], depth: int) -> Runs:
        """The memory that `pack_panel` reads."""
        batch, n, k = at
        if isinstance(self.b, Int4Strips):
            return self.b.stored_panel(tile, n, k, depth)
        firsts = [self.b.at(batch, n, k, half) for half in range(tile.halves)]
        length, count = (depth, tile.columns) if self.b.k_major else (tile.columns, depth)
        return Runs(firsts, length, count, self.b.pitch)


def _pack_lone_row(b: Builder, to: Place, source: Place, depth: Expr, columns: Expr) -> None:
    """Pairs the last weights of an odd depth with zeros."""
    with b.when(depth % 2 > 0):
        for column in b.loop("column", columns):
            pair = to(depth // 2, column)
            b.store(pair, source(depth // 2, column).load())
            b.store(pair.shifted(1), cast(const(0.0, F32), pair.type))


def _packed(first: Ref, tile: Microkernel, row: Expr, column: Expr) -> Ref:
    return first.shifted((row * tile.width + column) * tile.step)


def _weight(weights: Dense, corner: tuple[Expr, ...], step: int, row: Expr, column: Expr) -> Ref:
    batch, n, k, half = corner
    return weights.at(batch, n + column, k + row * step, half)


def prepare_operands(
    b: Builder, simd: Vectors, workload: ProductOrConv, arguments: Arguments
) -> Operands:
    """Writes the launches that transpose an `nchw` image or repack a checkpoint, if any."""
    result = result_of(workload, arguments)
    if isinstance(workload, Conv2d):
        p = product_of(*channels_last(b, simd, workload, arguments))
    elif workload.quant is None:
        p = product_of(workload, arguments)
    else:
        batch, m, n = arguments["out"].shape
        strips = Int4Strips(b, simd, Checkpoint(workload, arguments))
        a = Dense(arguments["a"], k_major=True)
        return Operands(batch, m, n, const(workload.terms), a, strips, result)
    return Operands(p.batch, p.m, p.n, p.k, p.a, p.b, result)
