"""GEMV along the weights' contiguous axis, read in place. `cpu_matmul` covers the other axis."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.cpu import prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, minimum
from warptune_compiler.ir.memory import Ref
from warptune_compiler.parts.product import Product, product_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu import cost
from warptune_compiler.templates.cpu.base import CpuTemplate
from warptune_compiler.templates.cpu.microkernel import Accumulators
from warptune_compiler.templates.cpu.output import Output
from warptune_compiler.templates.cpu.vectors import Vectors


class CpuGemv(CpuTemplate[ProductWorkload]):
    name = "cpu_gemv"
    operators = (ProductWorkload,)

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CpuTarget) -> bool:
        in_place = workload.layout == "nt" and not workload.quant and not workload.pack_once
        return in_place and workload.has_few_rows

    def preferred(self) -> bool:
        _, m, n, _ = self._largest
        most_rows = 3 if "b" in self.workload.constants else 8  # constants are packed for free
        return m <= most_rows or n < 16

    @cached_property
    def _largest(self) -> tuple[int, int, int, int]:
        return product_of(self.workload, self.sketch()).largest

    @property
    def _halves(self) -> int:
        return 2 if self.workload.gated else 1

    def choices(self) -> Mapping[str, Sequence[Value]]:
        _, m, n, _ = self._largest
        return {
            "rows": covering(m, (1, 2, 3, 4, 6, 8)),
            "streams": covering(n, (1, 2, 3, 4, 6, 8, 12, 16)),
            "unroll": (1, 2, 4),
            "prefetch_bytes": (0, 256, 512, 1024, 2048),
            "block_n": covering(n, (4, 16, 64, 256, 1024, 4096)),
            "spread": (False, True),
            "balanced": (False, True),
        }

    def choose_default(self) -> Config:
        return self.fastest(
            rows=(1, 2, 4),
            streams=(2, 4, 8),
            prefetch_bytes=(512,),
            block_n=(4, 64, 256),
            spread=(False, True),
            balanced=(False, True),
        )

    def why_invalid(self, config: Config) -> str | None:
        rows, streams = int(config["rows"]), int(config["streams"])
        if rows * streams * self._halves + rows + 1 > Vectors(self.target).registers:
            return "the sums do not fit in the vector registers"
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        batch, m, n, k = self._largest
        rows, streams, lanes = (
            int(config["rows"]),
            int(config["streams"]),
            Vectors(self.target).lanes,
        )
        tiles = batch * cdiv(m, rows) * cdiv(n, streams)
        run = k * (self._block(config) // streams if config["spread"] else 1)  # of one stream
        streams *= self._halves
        step = max(rows * streams / 2, 4, 0.7 * (rows + streams))
        work = cost.Work(
            blocks=batch * cdiv(n, self._block(config)),
            cycles=tiles * (cdiv(k, lanes) * step + 8 * rows * streams),
            padded_flops=2 * tiles * rows * streams * k,
            useful_flops=self.workload.flops,
            traffic_bytes=self.workload.bytes_moved * (0.85 + 128 / run + 0.3 / streams),
            compulsory_bytes=self.workload.bytes_moved,
            inner_bytes=4 * rows * k,
            block_bytes=4 * (m + streams) * k,
            bytes_in_flight=streams * max(int(config["prefetch_bytes"]), 64),
            balanced=bool(config["balanced"]),
            prefetches=m <= rows,  # else the memory waits while later rows use the same weights
        )
        return cost.features(self.simd(config).target, work)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        p, size = product_of(self.workload, arguments), self._block(config)
        rows, streams, count = int(config["rows"]), int(config["streams"]), ceil_div(p.n, size)
        # Spread out, each stream runs on from one row into the next without a restart.
        step, gap = (1, size // streams) if config["spread"] else (streams, 1)
        threads, balanced = int(config["threads"]), bool(config["balanced"])
        with b.launch("gemv", p.batch * count, threads, balanced=balanced) as (block, _):
            batch, start = b.let("item", block // count), b.let("start", block % count * size)
            stop = minimum(start + size // streams * step, p.n)
            for n in b.loop("column", stop, start, step):
                columns = [b.let("column", minimum(n + j * gap, p.n - 1)) for j in range(streams)]
                for m in b.loop("row", p.m, step=rows):
                    lines = [b.let("row", minimum(m + i, p.m - 1)) for i in range(rows)]
                    self._tile(b, p, batch, lines, columns, config)

    def _block(self, config: Config) -> int:
        return cost.evened(self._largest[2], int(config["block_n"]), int(config["streams"]))

    def _tile(
        self,
        b: Builder,
        p: Product,
        batch: Expr,
        rows: list[Expr],
        columns: list[Expr],
        config: Config,
    ) -> None:
        """Past an edge the last row or column is computed again, which is harmless."""
        simd = self.simd(config)
        acc: Accumulators = {
            (i, j): b.local("sum", simd.type, fill=simd.zero)
            for i in range(len(rows))
            for j in range(len(columns) * p.halves)
        }
        vectors = [p.a.locate(batch, row, const(0), const(0))[0] for row in rows]
        weights = [p.b.at(batch, column, 0, half) for half in range(p.halves) for column in columns]

        def step(k: Expr, left: Expr | None) -> None:
            values = [b.let("a", simd.load(ref.shifted(k), left)) for ref in vectors]
            for j, ref in enumerate(weights):
                _fetch_ahead(b, ref.shifted(k), int(config["prefetch_bytes"]))
                weight = simd.held(b, "weight", simd.load(ref.shifted(k), left))
                for i, value in enumerate(values):
                    b.store(acc[i, j].at(), acc[i, j][()] + value * weight)

        whole = b.let("whole", p.k // simd.lanes * simd.lanes)
        for k in b.loop("k", whole, step=simd.lanes, unroll=int(config["unroll"])):
            step(k, None)
        with b.when(p.k % simd.lanes > 0):
            step(whole, p.k % simd.lanes)
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            halves = (acc[i, j + half * len(columns)][()] for half in range(p.halves))
            sums = [simd.total(b, each) for each in halves]
            Output(b, simd, p.result, batch).write_element(sums, row, column)


def _fetch_ahead(b: Builder, ref: Ref, distance: int) -> None:
    if distance:
        b.do(prefetch(ref, distance))
