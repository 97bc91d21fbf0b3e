"""Batch matmul, unquantised GEMV and implicit-GEMM convolution, over each main loop."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

from warptune.operators.product import ProductWorkload
from warptune.workloads import Conv2d, Gemv, Workload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda.main_loop import Choices, MainLoop
from warptune_compiler.templates.cuda.mma import Mma
from warptune_compiler.templates.cuda.simt import Simt
from warptune_compiler.templates.cuda.wgmma import Wgmma
from warptune_compiler.templates.product import ProductOrConv, product_of, suits
from warptune_compiler.templates.template import Arguments, Template

_LEAST_FOR_WGMMA = (256, 96 << 10)  # threads and shared bytes


def can_use(loop: type[MainLoop], workload: ProductOrConv, target: CudaTarget) -> bool:
    if loop is Simt:
        return workload.dtype == "float32"
    if workload.dtype == "float32" and not workload.allow_tf32:
        return False
    threads, shared = _LEAST_FOR_WGMMA
    roomy = target.max_threads_per_block >= threads and target.max_shared_bytes >= shared
    return loop is Mma or (target.is_hopper and roomy)


def is_precise_enough(loop: type[MainLoop], workload: ProductOrConv) -> bool:
    """For a default, which no device checks before it is served."""
    rounds = workload.dtype == "float32" and loop is not Simt
    return not rounds or workload.error_bound >= workload.default_error_bound


def overlaps(target: CudaTarget) -> tuple[bool, ...]:
    """The choices of programmatic dependent launch."""
    return (False, True) if target.capability >= 90 else (False,)


class _OverProduct(Template[ProductOrConv, CudaTarget]):
    operators: ClassVar[tuple[type[Workload], ...]] = (ProductWorkload,)
    loop: ClassVar[type[MainLoop]]

    @classmethod
    def applies(cls, workload: ProductOrConv, target: CudaTarget) -> bool:
        if not suits(workload) or not can_use(cls.loop, workload, target):
            return False
        product = cls(workload, target)._loop.product
        few_rows = isinstance(workload, Gemv) and product.m.high <= 16
        return cls.loop is not Wgmma or (Wgmma.can_read(product) and not few_rows)

    def preferred(self) -> bool:
        _, m, n, k = self._loop.product.largest
        large = m >= 64 and n >= 32 and k >= 64
        return is_precise_enough(self.loop, self.workload) and (self.loop is not Wgmma or large)

    def alignment(self) -> Mapping[str, int]:
        specs = (*self.workload.inputs, self.workload.output)
        run = 4 if self.workload.dtype == "float32" else 8
        return {spec.shape[-1]: run for spec in specs if isinstance(spec.shape[-1], str)}

    @cached_property
    def _loop(self) -> MainLoop:
        return self.loop(self.target, product_of(self.workload, self.sketch(self.alignment())))

    def choices(self) -> Choices:
        return {**self._loop.choices(), "overlap": overlaps(self.target)}

    def choose_default(self) -> Config:
        return self.fastest(**self.loop.default_candidates)

    def why_invalid(self, config: Config) -> str | None:
        if config["overlap"] and config["split_k"] == 1:
            return "with one launch there is nothing to overlap"
        return self._loop.why_invalid(config)

    def features(self, config: Config) -> Mapping[str, float]:
        return self._loop.features(config)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        self.loop(self.target, product_of(self.workload, arguments)).emit(b, config)


class MatmulSimt(_OverProduct):
    name, loop = "matmul_simt", Simt


class MatmulMma(_OverProduct):
    name, loop, tensor_cores = "matmul_mma", Mma, True


class MatmulWgmma(_OverProduct):
    name, loop, tensor_cores = "matmul_wgmma", Wgmma, True


class ImplicitGemmSimt(MatmulSimt):
    name, algorithm = "implicit_gemm_simt", "implicit_gemm"
    operators = (Conv2d,)


class ImplicitGemmMma(MatmulMma):
    name, algorithm = "implicit_gemm_mma", "implicit_gemm"
    operators = (Conv2d,)


class ImplicitGemmWgmma(MatmulWgmma):
    name, algorithm = "implicit_gemm_wgmma", "implicit_gemm"
    operators = (Conv2d,)
