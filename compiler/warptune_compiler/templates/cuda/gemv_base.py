"""What the GEMV templates share: limits, features, and the last step of a block's reduction."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from warptune.workloads import Gemv
from warptune_compiler.allocator import Request, shared_bytes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.epilogue import write
from warptune_compiler.templates.cuda.main_loop import Choices
from warptune_compiler.templates.cuda.matmul import overlaps
from warptune_compiler.templates.cuda.partition import SPLITS, Partition, Work
from warptune_compiler.templates.cuda.weights import Weights, weights_of
from warptune_compiler.templates.product import Product
from warptune_compiler.templates.template import Arguments, Template, covering

_BURST_BYTES = 64  # of device memory


@dataclass(frozen=True)
class Shape:
    """What a schedule makes of a block."""

    cut: Partition  # its k is what the block covers in one turn of its loop
    threads: int
    layers: int  # of partial sums, which meet in shared memory
    registers: int
    instructions: float  # of one thread, in one turn
    loads: int  # the same
    run_bytes: int  # what neighbouring threads read of one line together
    staged: Request = (0, 16)

    @property
    def shared_bytes(self) -> int:
        return shared_bytes([[self.staged], [(4 * self.layers * self.cut.m * self.cut.n, 16)]])


class GemvTemplate(Template[Gemv, CudaTarget]):
    operators = (Gemv,)

    @abstractmethod
    def own_choices(self) -> Choices: ...

    @abstractmethod
    def shape(self, weights: Weights, config: Config) -> Shape: ...

    @abstractmethod
    def accumulate(
        self, b: Builder, weights: Weights, work: Work, thread: Expr, config: Config
    ) -> Tensor:
        """Returns the block's partial sums, as [layer, row, column] in shared memory."""

    def alignment(self) -> Mapping[str, int]:
        return {
            "k" if self.workload.layout == "nt" else "n": 4
            if self.workload.dtype == "float32"
            else 8
        }

    @cached_property
    def _sketches(self) -> dict[int, Weights]:
        return {
            size: weights_of(self.workload, self.sketch(self.alignment()), size)
            for size in (4, 8, 16)
        }

    @property
    def largest(self) -> tuple[int, int, int, int]:
        return self._sketches[16].product.largest

    def choices(self) -> Choices:
        splits = covering(self.largest[3] // 128, SPLITS)
        return {**self.own_choices(), "split_k": splits, "overlap": overlaps(self.target)}

    def why_invalid(self, config: Config) -> str | None:
        shape = self.shape(self._sketches[_load_bytes(config)], config)
        if not 32 <= shape.threads <= self.target.max_threads_per_block:
            return f"a block has from 32 to {self.target.max_threads_per_block} threads"
        if shape.registers > cost.register_limit(shape.threads):
            return "the sums and loads do not fit in the registers"
        if shape.shared_bytes > self.target.max_shared_bytes:
            return cost.too_much_shared(self.target, shape.shared_bytes)
        if config["overlap"] and config["split_k"] == 1:
            return "with one launch there is nothing to overlap"
        return shape.cut.why_invalid()

    def features(self, config: Config) -> Mapping[str, float]:
        weights = self._sketches[_load_bytes(config)]
        shape, (_, m, n, _) = self.shape(weights, config), self.largest
        cut, busy = shape.cut, shape.threads * min(1, n / shape.cut.n)
        iteration_bytes, iterations = busy * shape.loads * weights.load_bytes, cut.most.steps
        vector_bytes = min(cut.m, m) * cut.k * cut.product.a.type.bytes
        waste = max(1.0, _BURST_BYTES / shape.run_bytes)
        launch = cost.Launch(
            blocks=cut.most.pieces,
            threads=shape.threads,
            registers=shape.registers,
            shared_bytes=shape.shared_bytes,
            flops=2 * shape.threads * shape.instructions * iterations,
            flops_per_us=cost.SIMT_FLOPS_PER_US,
            traffic_bytes=iterations * (iteration_bytes * waste + vector_bytes / 4),
            shared_traffic_bytes=iterations
            * (iteration_bytes + vector_bytes * shape.threads / 32 / shape.layers),
            bytes_in_flight=iteration_bytes,
            useful_flops=self.workload.flops / (16 if self.tensor_cores else 1),
            compulsory_bytes=self.workload.bytes_moved * cut.most.down * waste**0.5,
            serial_us=cost.LATENCY_US + 0.02 * shape.layers,
        )
        return cost.features(
            self.target, launch, cut.adding_us(self.target, bool(config["overlap"]))
        )

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        weights = weights_of(self.workload, arguments, _load_bytes(config))
        weights.prepare(b, min(256, self.target.max_threads_per_block))
        shape = self.shape(weights, config)
        computed = shape.cut.redirected(b)
        with b.launch("gemv", shape.cut.count, shape.threads) as (block, thread):
            work = shape.cut.work(b, block)
            partial = self.accumulate(b, weights, work, thread, config)
            _add_layers(b, partial, computed, work, thread, shape.threads)
        shape.cut.add_shares(b, self.target, computed, bool(config["overlap"]))


def _load_bytes(config: Config) -> int:
    return int(config.get("load_bytes", 16))


def _add_layers(
    b: Builder, partial: Tensor, product: Product, work: Work, thread: Expr, threads: int
) -> None:
    layers, rows, columns = partial.shape
    for index in b.loop("index", rows * columns, thread, threads):
        row, column = b.let("row", index // columns), b.let("column", index % columns)
        total = b.local("total", F32, fill=0.0)
        for layer in b.unrolled("layer", layers):
            b.store(total.at(), total[()] + partial[layer, row, column])
        write(b, product, work.slot, work.m + row, work.n + column, [total[()]])
