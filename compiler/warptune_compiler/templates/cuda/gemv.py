"""GEMV on the CUDA cores, for either layout and for int4.

Each weight is read once for all of the block's rows. Sums go through registers, then shuffles,
then shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.scalar import shuffle_xor
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, minimum, select
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32, bits
from warptune_compiler.space import Config
from warptune_compiler.templates.cuda.epilogue import load_run, read_floats, widest
from warptune_compiler.templates.cuda.gemv_base import GemvTemplate, Shape
from warptune_compiler.templates.cuda.main_loop import Choices
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.weights import Loaded, Weights
from warptune_compiler.templates.template import covering

_MOST_UNROLLED = 2048  # multiply-adds in a turn; more would take long to compile, and gain nothing


class GemvSimt(GemvTemplate):
    name = "gemv_simt"

    def preferred(self) -> bool:
        tensor_cores = self.workload.dtype != "float32" and not self.workload.quant
        return self.largest[1] <= (4 if tensor_cores else 16) or self.workload.quant is not None

    def own_choices(self) -> Choices:
        _, m, n, k = self.largest
        return {
            "batch_rows": covering(m, (1, 2, 3, 4, 6, 8, 12, 16)),
            "rows_per_thread": covering(n, (1, 2, 4, 8)),
            "threads_k": covering(max(k, 32), (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)),
            "threads_n": covering(n, (1, 2, 4, 8, 16, 32, 64)),
            "load_bytes": (16,) if self.workload.quant else (16, 8, 4),
            "in_flight": (1, 2, 4, 8),
            "stage_vector": (False, True),
        }

    def choose_default(self) -> Config:
        knob = self.knobs[0]
        rows = next(
            (value for value in knob.values if int(value) >= self.largest[1]), knob.values[-1]
        )
        along_k = self.workload.layout == "nt" or self.workload.quant
        return self.fastest(
            batch_rows=(rows,),
            rows_per_thread=(1, 2) if along_k else (1,),
            threads_k=(32, 128, 512) if along_k else (4, 16, 32),
            threads_n=(1, 4) if along_k else (1, 8, 16),
            in_flight=(1, 2, 4),
            split_k=(1, 2, 4, 8, 16),
        )

    def why_invalid(self, config: Config) -> str | None:
        weights = self._sketches[int(config["load_bytes"])]
        loads = int(config["rows_per_thread"]) * int(config["in_flight"])
        if loads * weights.columns * weights.depth * int(config["batch_rows"]) > _MOST_UNROLLED:
            return "a turn of the loop is too long"
        return super().why_invalid(config)

    def shape(self, weights: Weights, config: Config) -> Shape:
        rows, own, along, across, flight = (int(config[name]) for name in _SIZES)
        columns, depth = own * weights.columns, along * flight * weights.depth
        cut = Partition(weights.product, rows, across * columns, depth, int(config["split_k"]))
        layers = cdiv(along, 32) if self._k_fastest else along // min(along, max(32 // across, 1))
        decoding = 4 if self.workload.quant else 1
        staged = rows * cut.most.steps * depth * weights.product.a.type.bytes
        return Shape(
            cut,
            along * across,
            layers,
            rows * columns
            + own * flight * cdiv(weights.load_bytes, 4)
            + (columns + 1) * weights.depth
            + 32,
            flight * weights.depth * (columns * (rows + decoding) + rows) + 10,
            own * flight,
            weights.load_bytes * (along if self._k_fastest else across),
            (staged * bool(config["stage_vector"]), 16),
        )

    @property
    def _k_fastest(self) -> bool:
        """Neighbouring threads follow the weights' contiguous axis."""
        return self.workload.layout == "nt" or self.workload.quant is not None

    def accumulate(
        self, b: Builder, weights: Weights, work: Work, thread: Expr, config: Config
    ) -> Tensor:
        shape, (rows, own, along, across, flight) = (
            self.shape(weights, config),
            (int(config[n]) for n in _SIZES),
        )
        z, x = (
            (thread % along, thread // along)
            if self._k_fastest
            else (thread // across, thread % across)
        )
        z, x = b.let("z", z), b.let("x", x)
        staged = _stage_vector(b, shape, work, thread) if config["stage_vector"] else None
        acc = b.local("sums", F32, [rows, own, weights.columns], fill=0.0)
        iteration = _Iteration(b, weights, work, acc, staged)
        columns = [b.let("column", work.n + (x + i * across) * weights.columns) for i in range(own)]
        for step in b.loop("step", shape.cut.steps, unroll=1):
            offsets = [
                b.let("offset", step * shape.cut.k + (z + i * along) * weights.depth)
                for i in range(flight)
            ]
            loaded = [[iteration.load(column, offset) for column in columns] for offset in offsets]
            for offset, each in zip(offsets, loaded, strict=True):
                iteration.multiply(offset, each)
        partial = b.shared("partial", F32, [shape.layers, rows, shape.cut.n])
        together, stride = along // shape.layers, 1 if self._k_fastest else across
        for i in b.unrolled("i", rows):
            for j in b.unrolled("j", own):
                for c in b.unrolled("c", weights.columns):
                    total = acc[i, j, c]
                    for bit in range(together.bit_length() - 1):
                        total = b.let("total", total + shuffle_xor(total, stride << bit))
                    with b.when((z % together).eq(0)):
                        b.store(
                            partial.at(z // together, i, (x + j * across) * weights.columns + c),
                            total,
                        )
        return partial


_SIZES = ("batch_rows", "rows_per_thread", "threads_k", "threads_n", "in_flight")


@dataclass(frozen=True)
class _Iteration:
    b: Builder
    weights: Weights
    work: Work
    acc: Tensor
    staged: Tensor | None

    def load(self, column: Expr, offset: Expr) -> Loaded:
        p, k = self.weights.product, self.work.k + offset
        return self.weights.load(self.b, self.work.batch, column, k, (column < p.n) & (k < p.k))

    def multiply(self, offset: Expr, loaded: list[Loaded]) -> None:
        b, weights, acc, depth = self.b, self.weights, self.acc, self.weights.depth
        decoded = [weights.floats(b, each) for each in loaded]
        for i in b.unrolled("i", acc.shape[0]):
            values = [b.let("a", value) for value in self._activations(i, offset)]
            for j, floats in enumerate(decoded):
                for c in range(weights.columns):
                    terms = zip(values, floats[c * depth : (c + 1) * depth], strict=True)
                    b.store(
                        acc.at(i, j, c),
                        reduce(lambda total, term: total + term[0] * term[1], terms, acc[i, j, c]),
                    )

    def _activations(self, i: Expr, offset: Expr) -> list[Expr]:
        p, work, depth = self.weights.product, self.work, self.weights.depth
        if self.staged is not None:
            return load_run(self.b, self.staged.at(i, offset), depth)
        first, _ = p.a.locate(work.batch, minimum(work.m + i, p.m - 1), work.k, offset)
        return read_floats(self.b, first, depth, p.k, work.k + offset)


def _stage_vector(b: Builder, shape: Shape, work: Work, thread: Expr) -> Tensor:
    p, cut = shape.cut.product, shape.cut
    staged = b.shared("vector", p.a.type, [cut.m, cut.most.steps * cut.k])
    run = widest(p.a.type, p.k, cut.k)
    for i in b.loop("i", cut.m):
        for offset in b.loop("offset", cut.steps * cut.k, thread * run, shape.threads * run):
            source, _ = p.a.locate(work.batch, minimum(work.m + i, p.m - 1), work.k, offset)
            b.store(
                staged.at(i, offset),
                select(work.k + offset < p.k, source.load(bits(run * p.a.type.bytes)), 0),
            )
    return staged
