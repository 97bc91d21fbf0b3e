"""GEMV along the weights' contiguous axis, read in place. `cpu_matmul` covers the other axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from warptune.internal.integers import cdiv
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.cpu import prefetch
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, minimum
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.output import Output
from warptune_compiler.parts.cpu.template import CpuTemplate
from warptune_compiler.parts.product import Product, product_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget


class CpuGemv(CpuTemplate[ProductWorkload]):
    name = "cpu_gemv"
    operators = (ProductWorkload,)

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CpuTarget) -> bool:
        in_place = workload.layout == "nt" and not workload.quant and not workload.pack_once
        return in_place and workload.has_few_rows

    def preferred(self) -> bool:
        """Each result ends with a sum across a vector, which only a long k makes up for."""
        _, m, n, k = self.workload.largest
        most_rows = 3 if "b" in self.workload.constants else 8  # constants are packed for free
        return (m <= most_rows or n < 16) and k >= 16 * min(m, 8)

    def choices(self) -> Mapping[str, Sequence[Value]]:
        _, m, n, _ = self.workload.largest
        return {
            "rows": covering(m, (1, 2, 3, 4, 6, 8)),
            "streams": covering(n, (1, 2, 3, 4, 6, 8, 12, 16)),
            "unroll": (1, 2, 4),
            "prefetch_bytes": (0, 256, 512, 1024, 2048),
            "block_n": covering(n, (4, 16, 64, 256, 1024, 4096)),
            "spread": (False, True),
        }

    def choose_default(self) -> Config:
        return self.fastest(
            rows=(1, 2, 4),
            streams=(2, 4, 8),
            prefetch_bytes=(512,),
            block_n=(4, 64, 256),
            spread=(False, True),
        )

    def registers(self, config: Config) -> int:
        return int(config["rows"]) * (self.gating.sums(int(config["streams"])) + 1) + 1

    def work(self, config: Config) -> cost.Work:
        batch, m, n, k = self.workload.largest
        rows, streams, simd = int(config["rows"]), int(config["streams"]), self.simd(config)
        tiles = batch * cdiv(m, rows) * cdiv(n, streams)
        run = k * (self._block(config) // streams if config["spread"] else 1)  # of one stream
        streams = self.gating.sums(streams)
        step = max(rows * streams / 2, 4, 0.7 * (rows + streams))
        return cost.Work(
            blocks=batch * cdiv(n, self._block(config)),
            cycles=tiles * (cdiv(k, simd.lanes) * step + 8 * rows * streams),
            padded_flops=2 * tiles * rows * streams * k,
            traffic_bytes=self.workload.bytes_moved * (0.85 + 128 / run + 0.3 / streams),
            inner_bytes=4 * rows * k,
            block_bytes=4 * (m + streams) * k,
            bytes_in_flight=streams * max(int(config["prefetch_bytes"]), 64),
            prefetches=m <= rows,  # else the memory waits while later rows use the same weights
        )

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
        return cost.evened(self.workload.largest[2], int(config["block_n"]), int(config["streams"]))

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
        simd, distance = self.simd(config), int(config["prefetch_bytes"])
        vectors = [p.a.locate(batch, row, const(0), const(0))[0] for row in rows]
        by_column = (p.b.starts(batch, column, 0) for column in columns)
        weights = [ref for refs in zip(*by_column, strict=True) for ref in refs]
        acc = [[b.local("sum", simd.type, fill=simd.zero) for _ in weights] for _ in rows]
        for k, left in simd.each_vector(b, "k", p.k, int(config["unroll"])):
            values = [b.let("a", simd.load(ref.shifted(k), left)) for ref in vectors]
            for j, ref in enumerate(weights):
                if distance:
                    b.do(prefetch(ref.shifted(k), distance))
                weight = simd.held(b, "weight", simd.load(ref.shifted(k), left))
                for line, value in zip(acc, values, strict=True):
                    b.store(line[j].at(), line[j][()] + value * weight)
        for row, line in zip(rows, acc, strict=True):
            for column, totals in zip(columns, p.gating.by_column(line), strict=True):
                sums = [simd.reduce(b, each[()]) for each in totals]
                Output(b, simd, p.result, batch).write_element(sums, row, column)
