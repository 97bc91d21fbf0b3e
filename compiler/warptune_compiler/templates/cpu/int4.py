"""Products of a few rows with 4-bit weights, which are decoded in registers as they are used.

A nibble is masked where it stands and converted, and the activation is scaled to make up for its
position. Zero points come off once a group, times the group's sum of activations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from warptune.internal.integers import cdiv
from warptune.operators.fields import ends
from warptune.operators.product import MAX_GEMV_ROWS, ProductWorkload
from warptune_compiler.intrinsics.cpu import prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, ceil_div, minimum, select
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.parts.int4 import Checkpoint
from warptune_compiler.parts.product import result_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu import cost
from warptune_compiler.templates.cpu.base import CpuTemplate
from warptune_compiler.templates.cpu.int4_strips import CODES_A_WORD, Int4Strips
from warptune_compiler.templates.cpu.microkernel import Accumulators, Microkernel, vector_choices
from warptune_compiler.templates.cpu.output import Output
from warptune_compiler.templates.cpu.vectors import Vectors

_LAST = 7  # this nibble holds the sign bit, so it is shifted down instead
_VECTORS = (1, 2, 3, 4, 6, 8)
_FEW_ROWS = 12  # with more, decoding a panel once for all of them is faster

ActivationWriter = Callable[[Ref, Expr, Expr], None]
"""Stores one: from the first of a word's activations, the nibble that it meets, and its value."""


class CpuInt4(CpuTemplate[ProductWorkload]):
    name = "cpu_int4"
    operators = (ProductWorkload,)

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CpuTarget) -> bool:
        return workload.quant is not None and ends(workload.m)[0] <= MAX_GEMV_ROWS

    def preferred(self) -> bool:
        return self._largest[0] <= _FEW_ROWS

    @property
    def _halves(self) -> int:
        return 2 if self.workload.gated else 1

    @cached_property
    def _largest(self) -> tuple[int, int]:
        _, m, n = self.sketch()["out"].shape
        return m.high, n.high

    def choices(self) -> Mapping[str, Sequence[Value]]:
        m, n = self._largest
        return {
            "rows": covering(m, (1, 2, 3, 4, 6, 8)),
            "vectors": vector_choices(cdiv(n, Vectors(self.target).lanes), self._halves, _VECTORS),
            "unroll": (1, 2, 4),
            "prefetch": (0, 4, 8, 16, 32),
            "balanced": (False, True),
        }

    def choose_default(self) -> Config:
        return self.fastest(
            rows=(1, 2, 4, 8), vectors=(1, 2, 4), prefetch=(8,), balanced=(False, True)
        )

    def why_invalid(self, config: Config) -> str | None:
        rows, vectors = int(config["rows"]), int(config["vectors"])
        if (rows + 1) * vectors + 3 > Vectors(self.target).registers:
            return "the sums do not fit in the vector registers"
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        (m, n), tile = self._largest, self._tile(config)
        k, panels = self.workload.groups * self.workload.group_size, cdiv(n, tile.columns)
        tiles = panels * cdiv(m, tile.rows)
        step_cycles = max(4, tile.vectors * (tile.rows + 2) / 2.5 + tile.rows / 4)
        work = cost.Work(
            blocks=panels,
            cycles=tiles * k / tile.step * step_cycles,
            padded_flops=2 * tiles * tile.rows * tile.width * k,
            useful_flops=self.workload.flops,
            traffic_bytes=self.workload.bytes_moved,
            compulsory_bytes=self.workload.bytes_moved,
            inner_bytes=4 * tile.rows * k,
            block_bytes=k * (4 * m + tile.width / 2),
            bytes_in_flight=4 * tile.width * max(tile.prefetch, 1),
            balanced=bool(config["balanced"]),
        )
        return cost.features(self.simd(config).target, work)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        tile = self._tile(config)
        weights = Int4Strips(b, tile.simd, Checkpoint(self.workload, arguments))
        stages = self._stages(b, weights, tile)
        stages.scale_activations()
        stages.multiply(bool(config["balanced"]))

    def _tile(self, config: Config) -> Microkernel:
        return Microkernel.of(self.simd(config), config, self._halves)

    def _stages(self, b: Builder, weights: Int4Strips, tile: Microkernel) -> Int4Stages:
        return Int4Stages(b, weights, tile)


class Int4Stages:
    """The two launches. A subclass may store the activations, and multiply a word, its own way."""

    activation_type = F32

    def __init__(self, b: Builder, weights: Int4Strips, tile: Microkernel) -> None:
        self._b, self._weights, self._tile, self._simd = b, weights, tile, tile.simd
        self._result = result_of(weights.source.workload, weights.source.arguments)
        _, self._m, self._n = self._result.tensor.shape
        shape = self._m, weights.groups, weights.group_size
        self._a = b.workspace("scaled", self.activation_type, shape)
        self._totals = b.workspace("totals", F32, [self._m, weights.groups])

    def scale_activations(self) -> None:
        """In the order of the sorted rows. Zeros past the end of k mask a format's padding."""
        b, source, size = self._b, self._weights.source, self._weights.group_size
        with b.launch("scale_activations", self._m, 1) as (row, _):
            put = self._activation_writer()
            for group in b.loop("group", self._weights.groups):
                lanes = b.local("lanes", F32, [CODES_A_WORD], fill=0.0)
                for i in b.loop("i", size, step=CODES_A_WORD):
                    for n in b.loop("j", CODES_A_WORD):
                        at = b.let("at", group * size + i + n)
                        stored = cast(source.arguments["a"][0, row, source.row(at)], F32)
                        value = b.let("value", select(at < source.k, stored, 0.0))
                        b.store(lanes.at(n), lanes[n] + value)
                        put(self._a.at(row, group, i), n, value)
                total = sum((lanes[j] for j in range(1, CODES_A_WORD)), lanes[0])
                b.store(self._totals.at(row, group), total)

    def _activation_writer(self) -> ActivationWriter:
        b = self._b
        shares = b.local("shares", F32, [CODES_A_WORD])
        for j in range(CODES_A_WORD):
            b.store(shares.at(j), 16.0 ** -(j % _LAST))
        return lambda first, nibble, value: b.store(first.shifted(nibble), value * shares[nibble])

    def _zero(self, strip: Expr, group: Expr) -> Expr:
        """What a code of weight zero is multiplied as."""
        return self._weights.zero(strip, group)

    def multiply(self, balanced: bool) -> None:
        b, tile, simd, weights = self._b, self._tile, self._simd, self._weights
        panels = ceil_div(self._n, tile.columns)
        with b.launch("gemv", panels, simd.target.threads, balanced=balanced) as (panel, _):
            column = b.let("column", panel * tile.columns)
            strips = [weights.strip(tile, column, j) for j in range(tile.vectors)]
            for first in b.loop("first", self._m, step=tile.rows):
                rows = [b.let("row", minimum(first + i, self._m - 1)) for i in range(tile.rows)]
                outputs = b.local("outputs", simd.type, [tile.rows, tile.vectors], fill=simd.zero)
                for group in b.loop("group", weights.groups):
                    for (i, j), part in self._group(strips, group, rows).items():
                        offset = self._totals[rows[i], group] * self._zero(strips[j], group)
                        scaled = (part[()] - offset) * weights.scale(strips[j], group)
                        b.store(outputs.at(i, j), outputs[i, j] + scaled)
                self._write(outputs, first, column)

    def _group(self, strips: list[Expr], group: Expr, rows: list[Expr]) -> Accumulators:
        b, tile, weights, type = self._b, self._tile, self._weights, U32.x(self._simd.lanes)
        acc = tile.zeros(b)
        for i in b.loop("i", weights.group_size // CODES_A_WORD, unroll=tile.unroll):
            places = [weights.words.at(strip, group, i, 0) for strip in strips]
            for place in places if tile.prefetch else ():
                b.do(prefetch(place, type.bytes * tile.prefetch))
            words = [b.let("word", place.load(type)) for place in places]
            firsts = [self._a.at(row, group, i * CODES_A_WORD) for row in rows]
            self._multiply_words(acc, firsts, words)
        return acc

    def _multiply_words(self, acc: Accumulators, firsts: list[Ref], words: list[Expr]) -> None:
        """`firsts` are each row's activations for these words."""
        b = self._b
        for nibble in range(CODES_A_WORD):
            values = [b.let("a", first.shifted(nibble).load()) for first in firsts]
            for j, word in enumerate(words):
                code = word >> 28 if nibble == _LAST else word & (15 << 4 * nibble)
                weight = b.let("weight", self._weights.as_floats(code))
                for row, value in enumerate(values):
                    b.store(acc[row, j].at(), acc[row, j][()] + weight * value)

    def _write(self, outputs: Tensor, first: Expr, column: Expr) -> None:
        b, tile, simd = self._b, self._tile, self._simd
        output, each = Output(b, simd, self._result), tile.columns // simd.lanes
        for i in b.loop("i", minimum(self._m - first, tile.rows)):
            for j in b.loop("j", minimum(self._n - column, tile.columns), step=simd.lanes):
                sums = [outputs[i, j // simd.lanes + half * each] for half in range(tile.halves)]
                output.write(sums, first + i, column + j, simd.left(self._n, column + j))
