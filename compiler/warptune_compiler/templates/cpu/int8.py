"""Products of int8 activations with 8-bit or 4-bit weights, in integer instructions.

One launch rounds the activations. The other multiplies them by the weights' unsigned codes, in
segments of a group that are short enough for their sums to be exact. Each segment's sums lose
the zero point, times the segment's sum of activations, and then take both scales.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.cpu import prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, minimum
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import U32
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.instructions import IntegerInstruction, integer_instructions
from warptune_compiler.parts.cpu.integer_activations import (
    ROWS_TO_SHARE,
    IntegerActivations,
    Segment,
)
from warptune_compiler.parts.cpu.microkernel import Accumulators, Microkernel, vector_choices
from warptune_compiler.parts.cpu.output import Output
from warptune_compiler.parts.cpu.template import CpuTemplate
from warptune_compiler.parts.cpu.vectors import CACHE_LINE, Vectors
from warptune_compiler.parts.cpu.weights import Strips, as_floats
from warptune_compiler.parts.int8 import checkpoint_of
from warptune_compiler.parts.product import result_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget

_SHORT_COLUMN = 640  # bytes of weights


class CpuInt8(CpuTemplate[ProductWorkload]):
    name = "cpu_int8"
    operators = (ProductWorkload,)
    takes_8_bits = True

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CpuTarget) -> bool:
        return workload.types.a == "int8"

    @cached_property
    def _instructions(self) -> Mapping[str, IntegerInstruction]:
        assert self.workload.quant is not None
        return integer_instructions(self.target, self.workload.quant.bits)

    def choices(self) -> Mapping[str, Sequence[Value]]:
        (_, m, n, _), lanes = self.workload.largest, Vectors(self.target).lanes
        return {
            "instruction": tuple(self._instructions),
            "rows": covering(m, (1, 2, 3, 4, 5, 6, 8, 10, 12)),
            "vectors": vector_choices(cdiv(n, lanes), self.gating, (1, 2, 3, 4, 6, 8)),
            "unroll": (1, 2, 4),
            "prefetch": (0, 4, 8, 16, 32),
            "block_m": covering(m, (16, 32, 64, 128, 256)),
        }

    def choose_default(self) -> Config:
        return self.fastest(
            instruction=self._instructions,
            rows=(1, 2, 3, 4, 5, 6, 8),
            vectors=(1, 2, 3, 4),
            unroll=(4,),
            prefetch=(16 if self.workload.largest[1] <= ROWS_TO_SHARE else 0,),
            block_m=(32, 64, 128),
        )

    def registers(self, config: Config) -> int:
        vectors = int(config["vectors"])
        spare = 3 if self._instruction(config).needs_small_pairs else vectors + 1
        return (int(config["rows"]) + 1) * vectors + spare

    def work(self, config: Config) -> cost.Work:
        (_, m, n, k), tile = self.workload.largest, self._tile(config)
        instruction = self._instruction(config)
        panels, down = cdiv(n, tile.columns), cdiv(m, self._block_rows(config))
        tiles, sums = panels * cdiv(m, tile.rows), tile.rows * tile.vectors
        length = min(self.workload.group_size, instruction.longest_sum)
        step = max(sums / 2 + 0.4 * tile.vectors + 0.1 * tile.rows, 2)
        if instruction.needs_small_pairs:  # a second multiply, and the outliers of normal values
            step = max(sums + 0.1 * (tile.vectors + tile.rows), 2) * (1.03 + 14 / length)
        elif self.registers(config) + 3 > tile.simd.registers:  # GCC keeps some sums in memory
            step *= 1.15
        a_bytes = k * instruction.a.bytes  # of a row
        passes = down if self.workload.bytes_moved > self.target.l2_bytes else 1
        return cost.Work(
            blocks=panels * down,
            cycles=tiles * (k / instruction.a_steps * step + k / length * (2 * sums + 4)) + m * k,
            padded_flops=2 * tiles * tile.rows * tile.width * k,
            traffic_bytes=self.workload.bytes_moved + (passes - 1) * self.workload.constant_bytes,
            inner_bytes=tile.rows * a_bytes + tile.width * k,
            block_bytes=self._block_rows(config) * a_bytes + tile.width * k,
            bytes_in_flight=4 * tile.width * max(tile.prefetch, 1),
        )

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        tile, instruction = self._tile(config), self._instruction(config)
        source = checkpoint_of(self.workload, arguments)
        weights = Strips(b, tile.simd, source, instruction.a_steps)
        output = Output(b, tile.simd, result_of(self.workload, arguments))
        kernel = _Kernel(b, weights, tile, instruction, output)
        kernel.multiply(self._block_rows(config), bool(config["balanced"]))

    def _instruction(self, config: Config) -> IntegerInstruction:
        return self._instructions[str(config["instruction"])]

    def _tile(self, config: Config) -> Microkernel:
        return Microkernel.of(self.simd(config), config, self.gating, self._instruction(config))

    def _block_rows(self, config: Config) -> int:
        return cost.evened(self.workload.largest[1], int(config["block_m"]), int(config["rows"]))


class _Kernel:
    def __init__(
        self,
        b: Builder,
        weights: Strips,
        tile: Microkernel,
        instruction: IntegerInstruction,
        output: Output,
    ) -> None:
        self._b, self._weights, self._tile, self._instruction = b, weights, tile, instruction
        self._simd, self._output, self._m = tile.simd, output, output.result.rows
        self._a = IntegerActivations(b, tile.simd, weights, instruction, tile.rows)

    def multiply(self, block_rows: int, balanced: bool) -> None:
        """A block is one panel of weights, for some rows. Neighbouring blocks share those rows."""
        b, tile, simd, m = self._b, self._tile, self._simd, self._m
        panels = ceil_div(self._output.result.columns, tile.columns)
        blocks = panels * ceil_div(m, block_rows)
        with b.launch("multiply", blocks, simd.target.threads, balanced=balanced) as (block, _):
            column = b.let("column", block % panels * tile.columns)
            top = b.let("top", block // panels * block_rows)
            strips = [self._weights.strip(tile, column, j) for j in range(tile.vectors)]
            for row in b.loop("row", minimum(top + block_rows, m), top, tile.rows):
                for i in range(tile.rows):
                    self._output.prefetch(row + i, column, tile.columns)
                outputs = b.local("outputs", simd.type, [tile.rows, tile.vectors], fill=simd.zero)
                for group in b.loop("group", self._weights.groups):
                    for segment in self._a.each_segment(group):
                        self._add_segment(outputs, strips, row, segment)
                self._output.write_vectors(outputs, tile, row, column)

    def _add_segment(
        self, outputs: Tensor, strips: list[Expr], row: Expr, segment: Segment
    ) -> None:
        b, weights, group = self._b, self._weights, segment.group
        for strip in strips if self._tile.prefetch else ():
            place = weights.factors.at(strip, group, 0, 0)
            b.do(prefetch(place, self._ahead(weights.factors, 4 * CACHE_LINE)))
        acc = self._tile.zeros(b)
        for (i, _), part in acc.items():
            b.store(part.at(), self._a.first_sum(row + i, segment))
        self._accumulate(acc, strips, row, segment)
        self._add_outliers(acc, strips, row, segment)
        for (i, j), part in acc.items():
            exact = as_floats(self._instruction.widen(part[()]))
            if weights.source.has_zeros:
                exact -= weights.zero(strips[j], group) * self._a.total(row + i, segment)
            scale = weights.scale(strips[j], group) * self._a.scale(row + i, group)
            b.store(outputs.at(i, j), outputs[i, j] + exact * scale)

    def _ahead(self, strips: Tensor, usual: int) -> int:
        """The bytes to fetch ahead. A short strip's neighbour is being read already."""
        strip = strips.at(1, 0, 0, 0).index.high * strips.type.bytes
        is_short = self._weights.bytes_each * self._weights.source.k <= _SHORT_COLUMN
        return strip * self._tile.columns // self._simd.lanes if is_short else usual

    def _add_outliers(
        self, acc: Accumulators, strips: list[Expr], row: Expr, segment: Segment
    ) -> None:
        for outlier in self._a.each_outlier(row // self._tile.rows, segment):
            for j, strip in enumerate(strips):
                place = self._weights.words.at(strip, 0, 0, outlier.offset)
                self._multiply(acc[outlier.row, j], outlier.codes, place.load(outlier.codes.type))

    def _multiply(self, total: Tensor, a: Expr, codes: Expr) -> None:
        self._b.store(total.at(), self._instruction.multiply_add(total[()], a, codes))

    def _accumulate(
        self, acc: Accumulators, strips: list[Expr], row: Expr, segment: Segment
    ) -> None:
        b, tile, weights, lanes = self._b, self._tile, self._weights, self._simd.lanes
        for i in b.loop("i", segment.length // weights.codes_a_word, unroll=tile.unroll):
            word = segment.start // weights.codes_a_word + i
            places = [weights.words.at(strip, segment.group, word, 0) for strip in strips]
            for place in places if tile.prefetch else ():
                b.do(prefetch(place, self._ahead(weights.words, 4 * lanes * tile.prefetch)))
            first = segment.group * weights.group_size + word * weights.codes_a_word
            for k in range(0, weights.codes_a_word, self._instruction.a_steps):
                codes = [
                    b.let("codes", weights.codes(place.load(U32.x(lanes)), k)) for place in places
                ]
                for r in range(tile.rows):
                    a = b.let("a", self._a.codes(row + r, first + k))
                    for j, each in enumerate(codes):
                        self._multiply(acc[r, j], a, each)
