"""The two ways to multiply many rows by int8 or fp8 weights."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from warptune.internal.dtypes import ERROR_BOUNDS
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.mma import STEP_BYTES, TENSOR_OPS
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cuda.algorithms import Algorithm
from warptune_compiler.parts.cuda.byte_weights import Widening, stored_product
from warptune_compiler.parts.cuda.elementwise import block_size, elementwise
from warptune_compiler.parts.cuda.operands import GpuProduct, GroupScales, Matrix
from warptune_compiler.parts.cuda.repack import Repacking
from warptune_compiler.parts.cuda.rounding import Rounding
from warptune_compiler.parts.template import Arguments, Choices
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget


class Quantizing:
    """Launches that round the activations to codes, and lay the weights out to match."""

    def __init__(self, b: Builder, workload: ProductWorkload, arguments: Arguments) -> None:
        self._b, self._given, self._stored = (
            b,
            arguments["scales"],
            stored_product(workload, arguments),
        )
        self._rounding = Rounding.declare(b, workload, arguments["a"], as_codes=True)
        self._repacking, shape = Repacking(b, workload), (workload.groups, workload.columns)
        is_grouped = workload.groups > 1
        of_columns = (
            b.workspace("by_group", F32, shape) if is_grouped else self._given.reshape(*shape)
        )
        assert self._rounding.scales is not None
        size = workload.group_size if is_grouped else None
        self._scales = GroupScales(self._rounding.scales, of_columns, size)
        self.product = replace(
            self._stored,
            a=self._rounding.rounded,
            b=self._repacking.padded("qweight", self._stored.b),
            op=TENSOR_OPS[workload.types.a],
            scales=self._scales,
        )

    def time_us(self, target: CudaTarget, overlaps: bool) -> float:
        return self._rounding.time_us(target, overlaps)

    def emit(self, target: CudaTarget, overlaps: bool) -> None:
        b, to, (columns, groups) = self._b, self._scales.of_columns, self._given.shape
        if self._scales.group_size:
            threads = block_size(target, 256)
            with elementwise(b, "transpose_scales", columns * groups, threads, prepares=True) as i:
                b.store(to.at(i // columns, i % columns), self._given[i % columns, i // columns])
        self._repacking.emit(target, overlaps)
        self._rounding.emit(b, Matrix(self._stored.a.view), target, overlaps)


class _ByteAlgorithm(Algorithm[ProductWorkload]):
    operator = ProductWorkload

    @abstractmethod
    def _launches(self, b: Builder, arguments: Arguments) -> Quantizing | Widening: ...

    def choices(self) -> Choices:
        return {}

    def default_candidates(self) -> list[Config]:
        return [{}]

    def sketch(self, config: Config) -> GpuProduct:
        return self._sketch.product

    def time_us(self, config: Config) -> float:
        return self._sketch.time_us(self._target, bool(config["overlap"]))

    @contextmanager
    def emit(self, b: Builder, arguments: Arguments, config: Config) -> Iterator[GpuProduct]:
        launches = self._launches(b, arguments)
        launches.emit(self._target, bool(config["overlap"]))
        yield launches.product

    @cached_property
    def _sketch(self) -> Quantizing | Widening:
        return self._launches(Builder("sketch"), self._template.sketch())


class Scaled(_ByteAlgorithm):
    """Both operands are 8 bits on the tensor cores, and the scales are applied to the sums."""

    @staticmethod
    def suits(workload: ProductWorkload, target: CudaTarget) -> bool:
        quant = workload.quant
        if quant is None or quant.bits != 8 or not quant.rounds_activations:
            return False
        op = TENSOR_OPS[workload.types.a]
        has_whole_steps = workload.groups == 1 or workload.group_size % STEP_BYTES == 0
        is_fine = not op.sums.is_float or workload.error_bound >= ERROR_BOUNDS["float16"]
        return target.capability in op.capabilities and has_whole_steps and is_fine

    @classmethod
    def operand_type(cls, workload: ProductWorkload) -> str:
        return workload.types.a

    @classmethod
    def is_exact(cls, workload: ProductWorkload) -> bool:
        """Sums of fp8 are not, even of small integers."""
        return not TENSOR_OPS[workload.types.a].sums.is_float

    def _launches(self, b: Builder, arguments: Arguments) -> Quantizing:
        return Quantizing(b, self._workload, arguments)


class Widened(_ByteAlgorithm):
    """Each call widens the weights to the workload's type, where `Scaled` does not suit."""

    @staticmethod
    def suits(workload: ProductWorkload, target: CudaTarget) -> bool:
        has_bytes = workload.quant is not None and workload.quant.bits == 8
        return has_bytes and not Scaled.suits(workload, target)

    def _launches(self, b: Builder, arguments: Arguments) -> Widening:
        return Widening(b, self._workload, arguments)
