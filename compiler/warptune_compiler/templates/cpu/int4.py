"""Products of a few rows with 4-bit weights, which are decoded in registers as they are used.

Zero points come off once a group, times the group's sum of activations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from warptune.internal.integers import cdiv
from warptune.operators.fields import ends
from warptune.operators.product import MAX_GEMV_ROWS, ProductWorkload
from warptune_compiler.intrinsics.cpu import prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, broadcast, cast, ceil_div, minimum, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import BF16, F32, U32
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.instructions import DOT_PAIRS, FMA
from warptune_compiler.parts.cpu.microkernel import Accumulators, Microkernel, vector_choices
from warptune_compiler.parts.cpu.output import Output
from warptune_compiler.parts.cpu.template import CpuTemplate
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.cpu.weights import Strips, as_floats
from warptune_compiler.parts.int4 import Checkpoint
from warptune_compiler.parts.product import Result, result_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget

_CODES_A_WORD = 8
_LAST = 7  # this nibble holds the sign bit, so it is shifted down instead
_CODE_BIT, _SIXTEENS = 3, 0x41804180
_VECTORS = (1, 2, 3, 4, 6, 8)
_FEW_ROWS = 12  # with more, decoding a panel once for all of them is faster

ActivationWriter = Callable[[Ref, Expr, Expr], None]
"""Stores one: from the first of a word's activations, the nibble that it meets, and its value."""


class _Decoder:
    """Masks a nibble where it stands, and scales the activation to make up for its position."""

    instruction = FMA

    def weights(self, word: Expr, step: int) -> Expr:
        """What the instruction multiplies by at this step through a vector of words."""
        return as_floats(word >> 28 if step == _LAST else word & (15 << 4 * step))

    def zero(self, zero_point: Expr) -> Expr:
        """What a code of weight zero is multiplied as."""
        return zero_point

    def writer(self, b: Builder) -> ActivationWriter:
        shares = b.local("shares", F32, [_CODES_A_WORD])
        for j in range(_CODES_A_WORD):
            b.store(shares.at(j), 16.0 ** -(j % _LAST))
        return lambda first, nibble, value: b.store(first.shifted(nibble), value * shares[nibble])


class _PairDecoder(_Decoder):
    """One mask takes codes j and j + 4 of a word, into the top of the mantissas of two bfloat16.

    Under the exponent of 16.0, each is then exactly 16 + code, with no conversion.
    """

    instruction = DOT_PAIRS

    def weights(self, word: Expr, step: int) -> Expr:
        moved = word >> 4 * step - _CODE_BIT if step else word << _CODE_BIT
        return bitcast((moved & (0x000F000F << _CODE_BIT)) | _SIXTEENS, F32.x(word.type.lanes))

    def zero(self, zero_point: Expr) -> Expr:
        return zero_point + 16.0

    def writer(self, b: Builder) -> ActivationWriter:
        return lambda first, j, value: b.store(first.shifted(j % 4 * 2 + j // 4), cast(value, BF16))


class CpuInt4(CpuTemplate[ProductWorkload]):
    name = "cpu_int4"
    operators = (ProductWorkload,)
    decoder: ClassVar[_Decoder] = _Decoder()

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CpuTarget) -> bool:
        return workload.quant is not None and ends(workload.m)[0] <= MAX_GEMV_ROWS

    def preferred(self) -> bool:
        return self.workload.largest[1] <= _FEW_ROWS

    def choices(self) -> Mapping[str, Sequence[Value]]:
        _, m, n, _ = self.workload.largest
        return {
            "rows": covering(m, (1, 2, 3, 4, 6, 8)),
            "vectors": vector_choices(cdiv(n, Vectors(self.target).lanes), self.gating, _VECTORS),
            "unroll": (1, 2, 4),
            "prefetch": (0, 4, 8, 16, 32),
        }

    def choose_default(self) -> Config:
        return self.fastest(rows=(1, 2, 4, 8), vectors=(1, 2, 4), prefetch=(8,))

    def registers(self, config: Config) -> int:
        return (int(config["rows"]) + 1) * int(config["vectors"]) + 3

    def work(self, config: Config) -> cost.Work:
        (_, m, n, _), tile = self.workload.largest, self._tile(config)
        k, panels = self.workload.groups * self.workload.group_size, cdiv(n, tile.columns)
        tiles = panels * cdiv(m, tile.rows)
        step_cycles = max(4, tile.vectors * (tile.rows + 2) / 2.5 + tile.rows / 4)
        return cost.Work(
            blocks=panels,
            cycles=tiles * k / tile.steps * step_cycles,
            padded_flops=2 * tiles * tile.rows * tile.width * k,
            traffic_bytes=self.workload.bytes_moved,
            inner_bytes=4 * tile.rows * k,
            block_bytes=k * (4 * m + tile.width / 2),
            bytes_in_flight=4 * tile.width * max(tile.prefetch, 1),
        )

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        tile, result = self._tile(config), result_of(self.workload, arguments)
        weights = Strips(b, tile.simd, Checkpoint(self.workload, arguments))
        _Kernel(b, weights, tile, self.decoder, result).emit(bool(config["balanced"]))

    def _tile(self, config: Config) -> Microkernel:
        return Microkernel.of(self.simd(config), config, self.gating, self.decoder.instruction)


class CpuInt4Bf16(CpuInt4):
    """It takes any number of rows: decoding into a panel would round the scaled weights."""

    name, decoder = "cpu_int4_bf16", _PairDecoder()

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CpuTarget) -> bool:
        decoded = workload.types._replace(b=workload.types.a)
        return workload.quant is not None and cls.decoder.instruction.takes(decoded, target)


class _Kernel:
    """Two launches: one lays out the activations for the decoder, and the other multiplies."""

    def __init__(
        self, b: Builder, weights: Strips, tile: Microkernel, decoder: _Decoder, result: Result
    ) -> None:
        self._b, self._weights, self._tile, self._decoder = b, weights, tile, decoder
        self._output, self._m = Output(b, tile.simd, result), result.rows
        shape = self._m, weights.groups, weights.group_size
        self._a = b.workspace("scaled", tile.instruction.a, shape)
        self._totals = b.workspace("totals", F32, [self._m, weights.groups])

    def emit(self, balanced: bool) -> None:
        b, tile, simd, weights = self._b, self._tile, self._tile.simd, self._weights
        self._scale_activations()
        panels = ceil_div(self._output.result.columns, tile.columns)
        with b.launch("gemv", panels, simd.target.threads, balanced=balanced) as (panel, _):
            column = b.let("column", panel * tile.columns)
            strips = [weights.strip(tile, column, j) for j in range(tile.vectors)]
            for first in b.loop("first", self._m, step=tile.rows):
                rows = [b.let("row", minimum(first + i, self._m - 1)) for i in range(tile.rows)]
                outputs = b.local("outputs", simd.type, [tile.rows, tile.vectors], fill=simd.zero)
                for group in b.loop("group", weights.groups):
                    for (i, j), part in self._group(strips, group, rows).items():
                        zero = self._decoder.zero(weights.zero(strips[j], group))
                        offset = self._totals[rows[i], group] * zero
                        scaled = (part[()] - offset) * weights.scale(strips[j], group)
                        b.store(outputs.at(i, j), outputs[i, j] + scaled)
                self._output.write_vectors(outputs, tile, first, column)

    def _scale_activations(self) -> None:
        """In the order of the sorted rows. Zeros past the end of k mask a format's padding."""
        b, source, size = self._b, self._weights.source, self._weights.group_size
        with b.launch("scale_activations", self._m, 1) as (row, _):
            put = self._decoder.writer(b)
            for group in b.loop("group", self._weights.groups):
                lanes = b.local("lanes", F32, [_CODES_A_WORD], fill=0.0)
                for i in b.loop("i", size, step=_CODES_A_WORD):
                    for n in b.loop("j", _CODES_A_WORD):
                        at = b.let("at", group * size + i + n)
                        stored = cast(source.arguments["a"][0, row, source.row(at)], F32)
                        value = b.let("value", select(at < source.k, stored, 0.0))
                        b.store(lanes.at(n), lanes[n] + value)
                        put(self._a.at(row, group, i), n, value)
                total = sum((lanes[j] for j in range(1, _CODES_A_WORD)), lanes[0])
                b.store(self._totals.at(row, group), total)

    def _group(self, strips: list[Expr], group: Expr, rows: list[Expr]) -> Accumulators:
        """The sums of one group's codes times its activations."""
        b, tile, weights, lanes = self._b, self._tile, self._weights, self._tile.simd.lanes
        acc, instruction = tile.zeros(b), tile.instruction
        for i in b.loop("i", weights.group_size // _CODES_A_WORD, unroll=tile.unroll):
            places = [weights.words.at(strip, group, i, 0) for strip in strips]
            for place in places if tile.prefetch else ():
                b.do(prefetch(place, 4 * lanes * tile.prefetch))
            words = [b.let("word", place.load(U32.x(lanes))) for place in places]
            firsts = [self._a.at(row, group, i * _CODES_A_WORD) for row in rows]
            for step, k in enumerate(range(0, _CODES_A_WORD, instruction.a_steps)):
                a = [b.let("a", broadcast(each.shifted(k).load(F32), lanes)) for each in firsts]
                for j, word in enumerate(words):
                    weight = b.let("weight", self._decoder.weights(word, step))
                    for row, value in enumerate(a):
                        total = acc[row, j]
                        b.store(total.at(), instruction.multiply_add(total[()], value, weight))
        return acc
