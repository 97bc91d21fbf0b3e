"""Products of int8 activations with 8-bit or 4-bit weights, in integer instructions.

One launch rounds the activations. The other multiplies them by the weights' unsigned codes, in
segments of a group that are short enough for their sums to be exact. Each segment's sums then lose
the zero point, times the segment's sum of activations, and take both scales.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.cpu import prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, broadcast, ceil_div, const, minimum
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32, U32
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.instructions import IntegerInstruction, integer_instruction
from warptune_compiler.parts.cpu.microkernel import Accumulators, Microkernel, vector_choices
from warptune_compiler.parts.cpu.output import Output
from warptune_compiler.parts.cpu.packing import extent
from warptune_compiler.parts.cpu.rounding import Activations
from warptune_compiler.parts.cpu.template import CpuTemplate
from warptune_compiler.parts.cpu.vectors import ROUNDER, Vectors
from warptune_compiler.parts.cpu.weights import Strips, as_floats
from warptune_compiler.parts.int8 import checkpoint_of
from warptune_compiler.parts.product import result_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget

_ROWS_TO_SHARE = 8  # from which threads share the rounding of the activations


class CpuInt8(CpuTemplate[ProductWorkload]):
    name = "cpu_int8"
    operators = (ProductWorkload,)
    takes_8_bits = True

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CpuTarget) -> bool:
        return workload.types.a == "int8"

    @cached_property
    def _instruction(self) -> IntegerInstruction:
        assert self.workload.quant is not None
        return integer_instruction(self.target, self.workload.quant.bits)

    def choices(self) -> Mapping[str, Sequence[Value]]:
        (_, m, n, _), lanes = self.workload.largest, Vectors(self.target).lanes
        return {
            "rows": covering(m, (1, 2, 3, 4, 5, 6, 8, 10, 12)),
            "vectors": vector_choices(cdiv(n, lanes), self.gating, (1, 2, 3, 4, 6, 8)),
            "unroll": (1, 2, 4),
            "prefetch": (0, 4, 8, 16, 32),
            "block_m": covering(m, (16, 32, 64, 128, 256)),
        }

    def choose_default(self) -> Config:
        return self.fastest(
            rows=(1, 2, 3, 4, 5, 6, 8),
            vectors=(1, 2, 3, 4),
            unroll=(4,),
            prefetch=(16 if self.workload.largest[1] <= _ROWS_TO_SHARE else 0,),
            block_m=(32, 64, 128),
        )

    def registers(self, config: Config) -> int:
        return (int(config["rows"]) + 2) * int(config["vectors"]) + 1

    def work(self, config: Config) -> cost.Work:
        (_, m, n, k), tile = self.workload.largest, self._tile(config)
        panels, down = cdiv(n, tile.columns), cdiv(m, self._block_rows(config))
        tiles, sums = panels * cdiv(m, tile.rows), tile.rows * tile.vectors
        segments = k / min(self.workload.group_size, self._instruction.longest_sum)
        step = max(sums / 2 + 0.4 * tile.vectors + 0.1 * tile.rows, 2)
        if self.registers(config) + 3 > tile.simd.registers:  # GCC then keeps some sums in memory
            step *= 1.15
        a_bytes = k * self._instruction.a.bytes  # of a row
        passes = down if self.workload.bytes_moved > self.target.l2_bytes else 1
        return cost.Work(
            blocks=panels * down,
            cycles=tiles * (k / self._instruction.a_steps * step + segments * (2 * sums + 4))
            + m * k,
            padded_flops=2 * tiles * tile.rows * tile.width * k,
            traffic_bytes=self.workload.bytes_moved + (passes - 1) * self.workload.constant_bytes,
            inner_bytes=tile.rows * a_bytes + tile.width * k,
            block_bytes=self._block_rows(config) * a_bytes + tile.width * k,
            bytes_in_flight=4 * tile.width * max(tile.prefetch, 1),
        )

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        tile, instruction = self._tile(config), self._instruction
        source = checkpoint_of(self.workload, arguments)
        weights = Strips(b, tile.simd, source, instruction.a_steps)
        output = Output(b, tile.simd, result_of(self.workload, arguments))
        kernel = _Kernel(b, weights, tile, instruction, output)
        kernel.round_activations()
        kernel.multiply(self._block_rows(config), bool(config["balanced"]))

    def _tile(self, config: Config) -> Microkernel:
        return Microkernel.of(self.simd(config), config, self.gating, self._instruction)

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
        self._rows = ceil_div(self._m, tile.rows) * tile.rows  # the last is repeated to fill a tile
        self._segment = min(instruction.longest_sum, weights.group_size)
        pitch = weights.groups * weights.group_size + tile.simd.lanes
        self._a = b.workspace("rounded_a", instruction.a, [self._rows, pitch])
        segments = cdiv(weights.group_size, self._segment)
        self._scales = b.workspace("a_scales", F32, [self._rows, weights.groups])
        self._totals = b.workspace("a_totals", F32, [self._rows, weights.groups, segments])

    def round_activations(self) -> None:
        """A group's last vector may spill into the next group, which is written after it."""
        b, simd, size = self._b, self._simd, self._weights.group_size
        source = Activations(b, simd, self._weights.source)
        threads = simd.target.threads if self._m.high >= _ROWS_TO_SHARE else 1
        with b.launch("round_activations", self._rows, threads) as (row, _):
            given = b.let("given", minimum(row, self._m - 1))
            for group in b.loop("group", self._weights.groups):
                scale = source.scale(given, group)
                b.store(self._scales.at(row, group), scale)
                for start, length in self._each_segment():
                    total = b.local("total", simd.type, fill=simd.zero)
                    for i in b.loop("i", start + length, start, simd.lanes):
                        shifted = b.let("shifted", source.scaled(given, group, i, scale) + ROUNDER)
                        b.store(total.at(), total[()] + (shifted - ROUNDER))
                        codes = bitcast(shifted, U32.x(simd.lanes))
                        simd.store(b, self._a.at(row, group * size + i), codes)
                    to = self._totals.at(row, group, start // self._segment)
                    b.store(to, simd.reduce(b, total[()]))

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
                outputs = b.local("outputs", simd.type, [tile.rows, tile.vectors], fill=simd.zero)
                for group in b.loop("group", self._weights.groups):
                    self._add_group(outputs, strips, row, group)
                self._output.write_vectors(outputs, tile, row, column)

    def _each_segment(self) -> Iterator[tuple[Expr, Expr]]:
        """Loops over a group's segments: where each starts in the group, and its length."""
        size = const(self._weights.group_size)
        for start in self._b.loop("start", size, step=self._segment):
            yield start, extent(self._b, "length", size, start, self._segment)

    def _add_group(self, outputs: Tensor, strips: list[Expr], row: Expr, group: Expr) -> None:
        b, weights = self._b, self._weights
        for start, length in self._each_segment():
            for (i, j), part in self._sums(strips, row, group, start, length).items():
                total = self._totals[row + i, group, start // self._segment]
                exact = as_floats(self._instruction.widen(part[()]))
                exact -= (weights.zero(strips[j], group) - self._instruction.code_offset) * total
                scale = weights.scale(strips[j], group) * self._scales[row + i, group]
                b.store(outputs.at(i, j), outputs[i, j] + exact * scale)

    def _sums(
        self, strips: list[Expr], row: Expr, group: Expr, start: Expr, length: Expr
    ) -> Accumulators:
        b, tile, weights, lanes = self._b, self._tile, self._weights, self._simd.lanes
        acc, steps = tile.zeros(b), self._instruction.a_steps
        for i in b.loop("i", length // weights.codes_a_word, unroll=tile.unroll):
            word = start // weights.codes_a_word + i
            places = [weights.words.at(strip, group, word, 0) for strip in strips]
            for place in places if tile.prefetch else ():
                b.do(prefetch(place, 4 * lanes * tile.prefetch))
            first = group * weights.group_size + word * weights.codes_a_word
            for k in range(0, weights.codes_a_word, steps):
                codes = [
                    b.let("codes", weights.codes(place.load(U32.x(lanes)), k)) for place in places
                ]
                for r in range(tile.rows):
                    a = b.let("a", broadcast(self._a.at(row + r, first + k).load(U32), lanes))
                    for j, each in enumerate(codes):
                        b.store(
                            acc[r, j].at(), tile.instruction.multiply_add(acc[r, j][()], a, each)
                        )
        return acc
