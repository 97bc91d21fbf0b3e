"""int8 and fp8 weights, read as the checkpoint stores them and widened in registers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

from warptune.internal.integers import round_up
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.scalar import pack_pair
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, const, maximum, minimum
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.parts.cuda import bytes, cost
from warptune_compiler.parts.cuda.elementwise import block_size, elementwise
from warptune_compiler.parts.cuda.operands import GpuProduct, Matrix, on_gpu
from warptune_compiler.parts.cuda.repack import Repacking
from warptune_compiler.parts.cuda.rounding import Rounding
from warptune_compiler.parts.cuda.runs import store_run
from warptune_compiler.parts.cuda.weights import Loaded, PlainWeights
from warptune_compiler.parts.epilogue import with_column_scales
from warptune_compiler.parts.gating import Gating
from warptune_compiler.parts.product import Dense, Product, result_of
from warptune_compiler.parts.template import Arguments
from warptune_compiler.targets import CudaTarget

_THREADS = 256


def stored_product(workload: ProductWorkload, arguments: Arguments) -> GpuProduct:
    """The product of `a` and the weights' codes, with no scale."""
    a, (batch, m, n) = Dense(arguments["a"], True), arguments["out"].shape
    codes = arguments["qweight"].reshape(1, *arguments["qweight"].shape)
    right, k = Dense(codes, True, Gating.of(workload)), const(workload.terms)
    return on_gpu(Product(batch, m, n, k, a, right, result_of(workload, arguments)))


class Scales:
    """Each scale as a factor of its column, which the epilogue applies, times one of its group.

    The second is at most 2, so that a weight times it fits float16, whatever the scales are.
    """

    def __init__(self, b: Builder, workload: ProductWorkload, arguments: Arguments) -> None:
        assert workload.quant is not None
        self._workload, self._given, self._format = (
            workload,
            arguments["scales"],
            workload.quant.format,
        )
        self._of_columns, self._of_groups = self._given.reshape(workload.columns), None
        if workload.groups > 1:
            self._of_columns = b.workspace("column_scales", F32, [workload.columns])
            self._of_groups = b.workspace("group_scales", F32, self._given.shape)

    def emit(self, b: Builder, target: CudaTarget) -> None:
        """A launch that `bind` runs once. A column's factor is a power of two, which is exact."""
        if self._of_groups is None:
            return
        columns, groups = self._given.shape
        with elementwise(b, "split_scales", columns, block_size(target, 32), prepares=True) as n:
            largest = b.local("largest", F32, fill=2.0**-126)
            for group in b.loop("group", groups):
                b.store(largest.at(), maximum(largest[()], bytes.magnitude(self._given[n, group])))
            power = b.let("power", bitcast(bitcast(largest[()], U32) & 0x7F800000, F32))
            b.store(self._of_columns.at(n), power)
            for group in b.loop("group", groups):
                b.store(self._of_groups.at(n, group), self._given[n, group] / power)

    def applied_to(self, p: GpuProduct) -> GpuProduct:
        """The product, with the columns' factors in its epilogue."""
        epilogue = with_column_scales(p.result.epilogue, "column_scales")
        inputs = {**p.result.inputs, "column_scales": self._of_columns}
        return replace(p, result=replace(p.result, epilogue=epilogue, inputs=inputs))

    def of_groups(self, b: Builder, row: Expr, k: Expr, count: int) -> list[Expr]:
        """The groups' factors for a run of weights, each of which has an equal part of the run."""
        if self._of_groups is None:
            return []
        size, (rows, groups) = self._workload.group_size, self._of_groups.shape
        places = (minimum((k + i) // size, groups - 1) for i in range(0, count, gcd(size, count)))
        return [b.let("scale", self._of_groups[minimum(row, rows - 1), at]) for at in places]

    def widened(self, b: Builder, codes: Expr, factors: list[Expr]) -> list[Expr]:
        """A run of codes as float32, times `of_groups`."""
        values = bytes.decode(b, codes, self._format)
        if factors:
            values = [x * factors[i * len(factors) // len(values)] for i, x in enumerate(values)]
        return [b.let("weight", x) for x in values]


class ByteWeights(PlainWeights):
    """For few rows. The activations are rounded by a launch of their own, if at all."""

    decoding = 3

    def __init__(
        self, workload: ProductWorkload, arguments: Arguments, most_bytes: int, paired: bool
    ) -> None:
        self._workload, self._arguments = workload, arguments
        self._stored = stored_product(workload, arguments)
        super().__init__(self._stored, most_bytes, paired)
        self._declare(Builder("sketch"))

    def prepare(self, b: Builder, target: CudaTarget, overlaps: bool) -> None:
        rounding = self._declare(b)
        self._scales.emit(b, target)
        if rounding:
            rounding.emit(b, Matrix(self._stored.a.view), target, overlaps)

    def load(self, b: Builder, batch: Expr, column: Expr, k: Expr, evict_first: bool) -> Loaded:
        p, words = self.product, super().load(b, batch, column, k, evict_first).words
        rows = (column + i + at for i in range(self.columns) for at in p.gating.starts(p.n))
        return Loaded(words, [self._scales.of_groups(b, row, k, self.depth) for row in rows])

    def activation_runs(self, k: Expr) -> list[tuple[Expr, int]]:
        run = min(self.depth, 16 // self.activations.type.bytes)
        return [(k + i, run) for i in range(0, self.depth, run)]

    def floats(self, b: Builder, loaded: Loaded) -> list[list[Expr]]:
        lines = zip(loaded.words, loaded.factors, strict=True)
        return [self._scales.widened(b, codes, list(factors)) for codes, factors in lines]

    def operands(self, b: Builder, loaded: Loaded) -> Iterator[list[Expr]]:
        pack, lines = pack_pair(self.activations.type), self.floats(b, loaded)
        for i in range(0, self.depth, 4):
            yield [pack(*line[at : at + 2]) for at in (i, i + 2) for line in lines]

    def _declare(self, b: Builder) -> Rounding | None:
        self._scales = Scales(b, self._workload, self._arguments)
        self.product = self._scales.applied_to(self._stored)
        rounding = Rounding.if_asked(b, self._workload, self._arguments["a"])
        self.activations = rounding.rounded if rounding else self.activations
        return rounding


class Widening:
    """For many rows: launches first copy both operands, in the workload's own type."""

    def __init__(self, b: Builder, workload: ProductWorkload, arguments: Arguments) -> None:
        self._b, self._stored = b, stored_product(workload, arguments)
        self._scales, self._repacking = Scales(b, workload, arguments), Repacking(b, workload)
        self._given, type = Matrix(self._stored.a.view), self._stored.a.type
        self._rounding = Rounding.if_asked(b, workload, arguments["a"])
        a = self._rounding.rounded if self._rounding else self._repacking.padded("a", self._given)
        self._wide = b.workspace(
            "widened", type, [1, workload.columns, round_up(workload.terms, 8)]
        )
        right = Matrix(replace(self._stored.b.view, tensor=self._wide))
        self.product = self._scales.applied_to(replace(self._stored, a=a, b=right))

    def time_us(self, target: CudaTarget, overlaps: bool) -> float:
        widening_us = cost.launch_us(overlaps) + cost.streaming_us(
            target, 1.5 * self._wide.buffer.bytes
        )
        return widening_us + (self._rounding or self._repacking).time_us(target, overlaps)

    def emit(self, target: CudaTarget, overlaps: bool) -> None:
        b, (_, rows, length) = self._b, self._wide.shape
        self._scales.emit(b, target)
        if self._rounding:
            self._rounding.emit(b, self._given, target, overlaps)
        self._repacking.emit(target, overlaps)
        codes, across = Matrix(Dense(self._stored.b.view.tensor, True)), length // 8
        threads = block_size(target, _THREADS)
        with elementwise(b, "widen", rows * across, threads, overlaps=overlaps) as index:
            row, k = b.let("row", index // across), b.let("k", index % across * 8)
            factors = self._scales.of_groups(b, row, k, 8)
            values = self._scales.widened(b, codes.read(b, const(0), row, k, 8), factors)
            store_run(b, self._wide.at(0, row, k), values)
