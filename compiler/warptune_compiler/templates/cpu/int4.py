"""GEMV with 4-bit weights on the CPU.

Weights are repacked so that a vector holds one word of each of its columns. A nibble is masked
where it stands and converted, and the activation is scaled to make up for its position. Zero
points come off once a group, times the group's sum of activations.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from warptune.internal.integers import cdiv, round_up
from warptune.workloads import Gemv
from warptune_compiler.intrinsics.cpu import prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, minimum, select
from warptune_compiler.ir.types import F32, I32, U32
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu import cost
from warptune_compiler.templates.cpu.base import CpuTemplate
from warptune_compiler.templates.cpu.microkernel import CACHE_LINE, Accumulators, Microkernel
from warptune_compiler.templates.cpu.vectors import Vectors
from warptune_compiler.templates.int4 import MLC_ZERO, Checkpoint
from warptune_compiler.templates.product import result_of
from warptune_compiler.templates.template import Arguments, covering

_LAST = 7  # this nibble holds the sign bit, so it is shifted down instead


class CpuInt4(CpuTemplate[Gemv]):
    name = "cpu_int4"
    operators = (Gemv,)

    @classmethod
    def applies(cls, workload: Gemv, target: CpuTarget) -> bool:
        return workload.quant is not None

    @cached_property
    def _largest(self) -> tuple[int, int]:
        _, m, n = self.sketch()["out"].shape
        return m.high, n.high

    def choices(self) -> Mapping[str, Sequence[Value]]:
        m, n = self._largest
        return {
            "rows": covering(m, (1, 2, 3, 4, 6, 8)),
            "vectors": covering(cdiv(n, Vectors(self.target).lanes), (1, 2, 3, 4, 6, 8)),
            "unroll": (1, 2, 4),
            "prefetch": (0, 4, 8, 16, 32),
            "balanced": (False, True),
        }

    def choose_default(self) -> Config:
        return self.fastest(rows=(1, 2, 4, 8), vectors=(1, 2, 4), prefetch=(8,))

    def why_invalid(self, config: Config) -> str | None:
        rows, vectors = int(config["rows"]), int(config["vectors"])
        if (rows + 1) * vectors + 3 > Vectors(self.target).registers:
            return "the sums do not fit in the vector registers"
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        (m, n), tile = self._largest, Microkernel.of(self.simd(config), config)
        k, panels = self.workload.groups * self.workload.group_size, cdiv(n, tile.columns)
        tiles = panels * cdiv(m, tile.rows)
        work = cost.Work(
            blocks=panels,
            cycles=tiles * k * max(4, tile.vectors * (tile.rows + 2) / 2.5 + tile.rows / 4),
            padded_flops=2 * tiles * tile.rows * tile.columns * k,
            useful_flops=self.workload.flops,
            traffic_bytes=self.workload.bytes_moved,
            compulsory_bytes=self.workload.bytes_moved,
            inner_bytes=4 * tile.rows * k,
            block_bytes=k * (4 * m + tile.columns / 2),
            bytes_in_flight=4 * tile.columns * max(tile.prefetch, 1),
        )
        return cost.features(self.simd(config).target, work)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        tile = Microkernel.of(self.simd(config), config)
        stages = _Stages(b, Checkpoint(self.workload, arguments), tile)
        stages.repack()
        stages.scale_activations()
        stages.multiply(bool(config["balanced"]))


class _Stages:
    def __init__(self, b: Builder, source: Checkpoint, tile: Microkernel) -> None:
        self._b, self._source, self._tile, self._simd = b, source, tile, tile.simd
        self._result = result_of(source.workload, source.arguments)
        _, self._m, self._n = self._result.tensor.shape
        self._groups = source.workload.groups
        self._length = min(source.workload.group_size, round_up(source.k, 8))
        self._panels, words = cdiv(self._n.high, tile.columns), self._length // 8
        self._words = b.workspace("words", U32, [self._panels, self._groups, words, tile.columns])
        factors = [self._panels, self._groups, 1 + source.has_zeros, tile.columns]
        self._factors = b.workspace("factors", F32, factors)
        self._a = b.workspace("scaled", F32, [self._m, self._groups, self._length])
        self._totals = b.workspace("totals", F32, [self._m, self._groups])

    def repack(self) -> None:
        b, source, columns = self._b, self._source, self._tile.columns
        threads, words = self._simd.target.threads, self._length // 8
        with b.launch("repack", self._panels, threads, prepares=True) as (panel, _):
            for group in b.loop("group", self._groups):
                for j in b.loop("j", columns):
                    column = b.let("column", minimum(panel * columns + j, self._n - 1))
                    b.store(
                        self._factors.at(panel, group, 0, j), cast(source.scale(column, group), F32)
                    )
                    if source.has_zeros:
                        b.store(
                            self._factors.at(panel, group, 1, j), source.zero_f32(column, group)
                        )
                    for i in b.loop("i", words):
                        b.store(
                            self._words.at(panel, group, i, j),
                            source.word(column, group * words + i),
                        )

    def scale_activations(self) -> None:
        """Zeros past the end of k are what masks a format's padding."""
        b, a, k = self._b, self._source.arguments["a"], self._source.k
        with b.launch("scale_activations", self._m, 1) as (row, _):
            shares = b.local("shares", F32, [8])
            for j in range(8):
                b.store(shares.at(j), 16.0 ** -(j % _LAST))
            for group in b.loop("group", self._groups):
                lanes = b.local("lanes", F32, [8], fill=0.0)
                for i in b.loop("i", self._length, step=8):
                    for n in b.loop("j", 8):
                        at = b.let("at", group * self._length + i + n)
                        value = b.let("value", select(at < k, cast(a[0, row, at], F32), 0.0))
                        b.store(lanes.at(n), lanes[n] + value)
                        b.store(self._a.at(row, group, i + n), value * shares[n])
                b.store(self._totals.at(row, group), sum((lanes[j] for j in range(1, 8)), lanes[0]))

    def multiply(self, balanced: bool) -> None:
        b, tile, simd, result = self._b, self._tile, self._simd, self._result
        with b.launch("gemv", self._panels, simd.target.threads, balanced=balanced) as (panel, _):
            for first in b.loop("first", self._m, step=tile.rows):
                rows = [b.let("row", minimum(first + i, self._m - 1)) for i in range(tile.rows)]
                outputs = b.local("outputs", simd.type, [tile.rows, tile.vectors], fill=simd.zero)
                for group in b.loop("group", self._groups):
                    for (i, j), part in self._group(panel, group, rows).items():
                        scale, zero = (
                            self._factors.at(panel, group, n, j * simd.lanes) for n in (0, 1)
                        )
                        offset = simd.load(zero) if self._source.has_zeros else float(MLC_ZERO)
                        centred = part[()] - self._totals[rows[i], group] * offset
                        b.store(outputs.at(i, j), outputs[i, j] + centred * simd.load(scale))
                start = panel * tile.columns
                for row in b.loop("i", minimum(self._m - first, tile.rows)):
                    for n in b.loop("j", minimum(self._n - start, tile.columns), step=simd.lanes):
                        total = outputs[row, n // simd.lanes]
                        value = simd.finish(b, result, [total], 0, first + row, start + n)
                        simd.store(
                            b,
                            result.at(0, first + row, start + n),
                            value,
                            simd.left(self._n, start + n),
                        )

    def _group(self, panel: Expr, group: Expr, rows: list[Expr]) -> Accumulators:
        b, tile, lanes = self._b, self._tile, self._simd.lanes
        acc = tile.zeros(b)
        for i in b.loop("i", self._length // 8, unroll=tile.unroll):
            first = self._words.at(panel, group, i, 0)
            for line in range(0, 4 * tile.columns if tile.prefetch else 0, CACHE_LINE):
                b.do(prefetch(first, 4 * tile.columns * tile.prefetch + line))
            words = [
                b.let("word", first.shifted(j * lanes).load(U32.x(lanes)))
                for j in range(tile.vectors)
            ]
            for nibble in range(8):
                values = [b.let("a", self._a[row, group, i * 8 + nibble]) for row in rows]
                for j, word in enumerate(words):
                    code = word >> 28 if nibble == _LAST else word & (15 << 4 * nibble)
                    weight = b.let("weight", cast(bitcast(code, I32.x(lanes)), self._simd.type))
                    for row, value in enumerate(values):
                        b.store(acc[row, j].at(), acc[row, j][()] + weight * value)
        return acc
