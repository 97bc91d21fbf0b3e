"""Rounds a product's activations to 8 bits, with a scale for each row and group."""

from __future__ import annotations

from warptune.operators.quant import LARGEST
from warptune_compiler.intrinsics.cpu import prefetch_l2
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, maximum, minimum, select
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.parts.cpu.vectors import ROUNDER, Vectors
from warptune_compiler.parts.int4 import Checkpoint


class Activations:
    """`a` in the order of the weights' rows. With `act_order`, making one writes a launch."""

    def __init__(self, b: Builder, simd: Vectors, weights: Checkpoint) -> None:
        self._b, self._simd, self._k, self._a = b, simd, weights.k, weights.arguments["a"]
        self._size = min(weights.workload.group_size, weights.k)
        self._largest = LARGEST[weights.quant.activations]
        if weights.quant.act_order:
            given, self._a = self._a, b.workspace("sorted_a", F32, self._a.shape)
            with b.launch("sort_activations", given.shape[1], simd.target.threads) as (row, _):
                for k in b.loop("k", self._k, unroll=4):
                    b.store(self._a.at(0, row, k), cast(given[0, row, weights.row(k)], F32))

    def scale(self, row: Expr, group: Expr) -> Expr:
        b, simd = self._b, self._simd
        most = b.local("most", simd.type, fill=simd.zero)
        for i in b.loop("i", self._size, step=simd.lanes):
            b.store(most.at(), maximum(_masked(self._load(row, group, i), 0x7FFFFFFF), most[()]))
        return b.let("scale", simd.reduce(b, most[()], maximum) / self._largest)

    def scaled(self, row: Expr, group: Expr, i: Expr, scale: Expr) -> Expr:
        """The vector at `i` in the group, ready to be rounded. Past the group's end it has zeros.

        A reciprocal would be faster, but would round values near a tie the other way.
        """
        here = self._a.at(0, row, group * self._size + i)
        self._b.do(prefetch_l2(here, self._k * here.type.bytes))  # the next row
        value = self._load(row, group, i) / select(scale.eq(0.0), 1.0, scale)
        return self._b.let("scaled", minimum(maximum(value, -self._largest), self._largest))

    def _load(self, row: Expr, group: Expr, i: Expr) -> Expr:
        size, first = self._size, group * self._size
        is_even = self._k % size == 0 and size % self._simd.lanes == 0
        left = None if is_even else minimum(self._k - first, size) - i
        return self._simd.load(self._a.at(0, row, first + i), left)


def rounded_to_fp8(b: Builder, simd: Vectors, weights: Checkpoint) -> Tensor:
    """Writes a launch that gives what the activations stand for in fp8, in float32."""
    source, workload, shape = (
        Activations(b, simd, weights),
        weights.workload,
        weights.arguments["a"].shape,
    )
    rounded, size = b.workspace("rounded_a", F32, shape), workload.group_size
    with b.launch("round_activations", shape[1], simd.target.threads) as (row, _):
        for group in b.loop("group", workload.groups):
            scale, count = source.scale(row, group), minimum(weights.k - group * size, size)
            for i in b.loop("i", count, step=simd.lanes):
                x = source.scaled(row, group, i, scale)
                # The sum has room for three bits below the leading one of x, or of 2^-6.
                rounder = b.let("rounder", maximum(_masked(x, 0x7F800000), 2.0**-6) * (ROUNDER / 8))
                value = (b.let("shifted", x + rounder) - rounder) * scale
                simd.store(b, rounded.at(0, row, group * size + i), value, count - i)
    return rounded


def _masked(x: Expr, mask: int) -> Expr:
    return bitcast(bitcast(x, U32.x(x.type.lanes)) & mask, x.type)
