"""Algorithms turn an operator into one matrix product, with the launches before and after it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

from warptune.internal.dtypes import ERROR_BOUNDS
from warptune.operators.fused import FusedWorkload
from warptune.operators.product import ProductWorkload
from warptune.operators.signature import split_extent
from warptune.workloads import Conv2d, Workload
from warptune_compiler.intrinsics.async_copy import SIZES
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.types import DTYPES
from warptune_compiler.parts import winograd
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.elementwise import block_size
from warptune_compiler.parts.cuda.operands import GpuProduct, Matrix, on_gpu
from warptune_compiler.parts.cuda.repack import Repacking, needs_repacking
from warptune_compiler.parts.cuda.winograd_stages import Stages
from warptune_compiler.parts.epilogue import is_short
from warptune_compiler.parts.product import product_of, suits
from warptune_compiler.parts.template import Arguments, Choices, Template
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget

F = TypeVar("F", bound=FusedWorkload)
D = TypeVar("D", ProductWorkload, Conv2d)

# A default repacks only if the product is larger than the extra launch, and than the copy.
_FLOPS_OF_A_LAUNCH, _FLOPS_OF_A_BYTE = 2**26, 32


class Algorithm(ABC, Generic[F]):
    operator: ClassVar[type[Workload]]
    name: ClassVar[str | None] = None  # as a convolution's `algorithm` field has it
    splits_by_default: ClassVar[bool] = True

    def __init__(self, template: Template[F, CudaTarget]) -> None:
        self._template, self._target = template, template.target
        self._workload: F = template.workload

    @staticmethod
    @abstractmethod
    def suits(workload: F, target: CudaTarget) -> bool: ...

    @abstractmethod
    def choices(self) -> Choices: ...

    @abstractmethod
    def default_candidates(self) -> list[Config]:
        """The settings of its knobs that a default may have."""

    @abstractmethod
    def sketch(self, config: Config) -> GpuProduct:
        """The product, for rules and features. Knobs left out give the one with most choices."""

    @abstractmethod
    def time_us(self, config: Config) -> float:
        """An estimate for the launches other than the product's."""

    @abstractmethod
    def emit(
        self, b: Builder, arguments: Arguments, config: Config
    ) -> AbstractContextManager[GpuProduct]:
        """Writes those launches, around the product's."""

    @classmethod
    def operand_type(cls, workload: F) -> str:
        return workload.dtype

    @classmethod
    def is_exact(cls, workload: F) -> bool:
        return True

    def alignment(self) -> Mapping[str, int]:
        return {}

    def why_invalid(self, config: Config) -> str | None:
        return None

    def flops(self, config: Config) -> int:
        return self._workload.flops


class _Direct(Algorithm[D]):
    """The product reads the operator's own tensors, or with `repack`, aligned copies of them."""

    @staticmethod
    def suits(workload: D, target: CudaTarget) -> bool:
        return suits(workload)

    @abstractmethod
    def _repacked(self, repacking: Repacking, product: GpuProduct) -> GpuProduct: ...

    def alignment(self) -> Mapping[str, int]:
        workload: FusedWorkload = self._workload
        names = (spec.shape[-1] for spec in (*workload.inputs, workload.output))
        run = 16 // DTYPES[workload.dtype].bytes
        return {split_extent(name)[1]: run for name in names if isinstance(name, str)}

    def choices(self) -> Choices:
        """`tanh_approx` adds an error like that of rounding to float16."""
        has_sigmoid = not is_short(self._given.result.epilogue)
        is_coarse = self._workload.error_bound >= ERROR_BOUNDS["float16"]
        approximates = self._template.tensor_cores and has_sigmoid and is_coarse
        return {
            "repack": (False, True) if needs_repacking(self._any_size) else (False,),
            "tanh_approx": (False, True) if approximates else (False,),
        }

    def default_candidates(self) -> list[Config]:
        """The estimate decides only between asynchronous copies, and for no range of sizes."""
        p, repacks = self._given, self.choices()["repack"]
        is_estimated = needs_repacking(p) and min(p.a.run_bytes, p.b.run_bytes) in SIZES
        if True in repacks and not is_estimated:
            copied = self._repacking(self._any_size)[0].bytes
            repacks = (self._workload.flops >= max(_FLOPS_OF_A_LAUNCH, _FLOPS_OF_A_BYTE * copied),)
        return [{"repack": repack, "tanh_approx": True} for repack in repacks]

    def sketch(self, config: Config) -> GpuProduct:
        return self._aligned[1] if config.get("repack", True) else self._given

    def time_us(self, config: Config) -> float:
        repacking = self._aligned[0]
        return repacking.time_us(self._target, bool(config["overlap"])) if config["repack"] else 0

    @contextmanager
    def emit(self, b: Builder, arguments: Arguments, config: Config) -> Iterator[GpuProduct]:
        product = self._product(arguments)
        result = replace(product.result, tanh_approx=bool(config["tanh_approx"]))
        product, repacking = replace(product, result=result), Repacking(b, self._workload)
        if config["repack"]:
            product = self._repacked(repacking, product)
            repacking.emit(self._target, bool(config["overlap"]))
        yield product

    def _product(self, arguments: Arguments) -> GpuProduct:
        return on_gpu(product_of(self._workload, arguments))

    def _repacking(self, product: GpuProduct) -> tuple[Repacking, GpuProduct]:
        repacking = Repacking(Builder("sketch"), self._workload)
        return repacking, self._repacked(repacking, product)

    @cached_property
    def _given(self) -> GpuProduct:
        """The product at those sizes of a range that are aligned."""
        return self._product(self._template.sketch(self.alignment()))

    @cached_property
    def _any_size(self) -> GpuProduct:
        return self._product(self._template.sketch())

    @cached_property
    def _aligned(self) -> tuple[Repacking, GpuProduct]:
        return self._repacking(self._given)


class Matmul(_Direct[ProductWorkload]):
    operator = ProductWorkload

    def _repacked(self, repacking: Repacking, product: GpuProduct) -> GpuProduct:
        a, right = repacking.padded("a", Matrix(product.a.view)), repacking.padded("b", product.b)
        return replace(product, a=a, b=right)


class ImplicitGemm(_Direct[Conv2d]):
    """Output pixels by filters, with patches read from the image."""

    operator, name = Conv2d, "implicit_gemm"

    def _repacked(self, repacking: Repacking, product: GpuProduct) -> GpuProduct:
        return repacking.convolution(self._workload, product)


class Winograd(Algorithm[Conv2d]):
    """A product for each point of F(2x2, 3x3) or F(4x4, 3x3), between two transforms."""

    operator, name, splits_by_default = Conv2d, "winograd", False

    @staticmethod
    def suits(workload: Conv2d, target: CudaTarget) -> bool:
        return winograd.suits(workload)

    @classmethod
    def is_exact(cls, workload: Conv2d) -> bool:
        return False

    def choices(self) -> Choices:
        threads = [n for n in (32, 64, 128, 256) if n <= self._target.max_threads_per_block]
        return {
            "tile": (2, 4),
            "transform_threads": threads,
            "stage_input": (False, True),
            "stage_output": (False, True),
        }

    def default_candidates(self) -> list[Config]:
        """F(2x2), whose error is far inside the bound on any data."""
        planes = self._workload.layout == "nchw"
        return [{"tile": 2, "transform_threads": 128, "stage_input": True, "stage_output": planes}]

    def sketch(self, config: Config) -> GpuProduct:
        return self._sketches[int(config.get("tile", 2))]

    def why_invalid(self, config: Config) -> str | None:
        size, threads = int(config["tile"]), int(config["transform_threads"])
        staged = config["stage_input"] or config["stage_output"]
        if staged and Stages.shared_bytes(size + 2, threads) > self._target.max_shared_bytes:
            return "a transform's tiles do not fit in shared memory"
        return None

    def flops(self, config: Config) -> int:
        points, tiles, _, _ = self.sketch(config).largest
        return 2 * points * tiles * self._workload.in_channels * self._workload.out_channels

    def time_us(self, config: Config) -> float:
        product = self.sketch(config)
        points, tiles, n, k = product.largest
        moved = points * tiles * (k * product.a.type.bytes + 4 * n) + self._workload.bytes_moved
        launches_us = 2 * (cost.launch_us(bool(config["overlap"])) + cost.LATENCY_US)
        return launches_us + cost.streaming_us(self._target, moved)

    @contextmanager
    def emit(self, b: Builder, arguments: Arguments, config: Config) -> Iterator[GpuProduct]:
        stages = self._stages(b, int(config["tile"]), arguments)
        threads, overlaps = int(config["transform_threads"]), bool(config["overlap"])
        stages.transform_weights(block_size(self._target, 128))
        stages.transform_input(threads, bool(config["stage_input"]), overlaps)
        yield stages.product
        stages.transform_output(threads, bool(config["stage_output"]), overlaps)

    def _stages(self, b: Builder, size: int, arguments: Arguments) -> Stages:
        return Stages(b, winograd.Tiling(self._workload, size), arguments)

    @cached_property
    def _sketches(self) -> dict[int, GpuProduct]:
        arguments = self._template.sketch()
        return {x: self._stages(Builder("sketch"), x, arguments).product for x in (2, 4)}
