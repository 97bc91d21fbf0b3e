"""Batch matmul, unquantised GEMV and implicit-GEMM convolution, over each main loop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from warptune.internal.dtypes import ERROR_BOUNDS
from warptune.operators.product import ProductWorkload
from warptune.operators.signature import split_extent
from warptune.workloads import Conv2d, Gemv, Workload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.parts.epilogue import is_short
from warptune_compiler.parts.product import Product, ProductOrConv, product_of, suits
from warptune_compiler.parts.template import Arguments, Template
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda.main_loop import Choices, MainLoop, deepened
from warptune_compiler.templates.cuda.mma import Mma
from warptune_compiler.templates.cuda.repack import Repacking, needs_repacking
from warptune_compiler.templates.cuda.simt import Simt
from warptune_compiler.templates.cuda.wgmma import Wgmma

_LEAST_FOR_WGMMA = (256, 96 << 10)  # threads and shared bytes
# A default repacks only if the product is larger than the extra launch, and than the copy.
_FLOPS_OF_A_LAUNCH, _FLOPS_OF_A_BYTE = 2**26, 32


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
        product = cls(workload, target)._product
        few_rows = isinstance(workload, Gemv) and product.m.high <= 16
        return cls.loop is not Wgmma or (Wgmma.can_read(product) and not few_rows)

    def preferred(self) -> bool:
        _, m, n, k = self._product.largest
        large = m > 32 and n >= 32 and k >= 64
        return is_precise_enough(self.loop, self.workload) and (self.loop is not Wgmma or large)

    def alignment(self) -> Mapping[str, int]:
        specs = (*self.workload.inputs, self.workload.output)
        run = 4 if self.workload.dtype == "float32" else 8
        names = (spec.shape[-1] for spec in specs)
        return {split_extent(name)[1]: run for name in names if isinstance(name, str)}

    @cached_property
    def _product(self) -> Product:
        return product_of(self.workload, self.sketch(self.alignment()))

    @cached_property
    def _repacking(self) -> Repacking:
        return Repacking(Builder(self.name), self.workload, self._product)

    @cached_property
    def _loops(self) -> dict[bool, MainLoop]:
        """By the value of `repack`, which is on offer if any size is unaligned."""
        loops = {False: self.loop(self.target, self._product)}
        if needs_repacking(product_of(self.workload, self.sketch())):
            loops[True] = self.loop(self.target, self._repacking.product)
        return loops

    def choices(self) -> Choices:
        # Repacking only ever adds choices.
        return {
            **self._loops[max(self._loops)].choices(),
            "overlap": overlaps(self.target),
            "repack": tuple(self._loops),
            "tanh_approx": (False, True) if self._allows_tanh_approx() else (False,),
        }

    def _allows_tanh_approx(self) -> bool:
        """Its error is like that of rounding to float16."""
        has_sigmoid = not is_short(self._product.result.epilogue)
        coarse = self.workload.error_bound >= ERROR_BOUNDS["float16"]
        return self.tensor_cores and has_sigmoid and coarse

    def choose_default(self) -> Config:
        own = {"overlap": (True,), "tanh_approx": (True,)}
        configs = (
            config
            for repack in self._default_repacks()
            for candidates in self._loops[repack].default_candidates()
            for config in self.combinations(**candidates, **own, repack=(repack,))
            if not self._loops[repack].may_spill(config)
        )
        return deepened(self, self.least_estimated(configs))

    def _default_repacks(self) -> tuple[bool, ...]:
        """The estimate decides only between asynchronous copies, and for no range of sizes."""
        estimated = needs_repacking(self._product) and self._loops[False].copies_asynchronously
        if estimated or True not in self._loops:
            return tuple(self._loops)
        any_size = product_of(self.workload, self.sketch())
        copied = Repacking(Builder(self.name), self.workload, any_size).bytes
        return (self.workload.flops >= max(_FLOPS_OF_A_LAUNCH, _FLOPS_OF_A_BYTE * copied),)

    def why_invalid(self, config: Config) -> str | None:
        return self._loops[bool(config["repack"])].why_invalid(config)

    def features(self, config: Config) -> Mapping[str, float]:
        if not config["repack"]:
            return self._loops[False].features(config)
        extra_us = self._repacking.time_us(self.target, bool(config["overlap"]))
        return self._loops[True].features(config, extra_us)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        product = product_of(self.workload, arguments)
        result = replace(product.result, tanh_approx=bool(config["tanh_approx"]))
        product = replace(product, result=result)
        if config["repack"]:
            repacking = Repacking(b, self.workload, product)
            repacking.emit(self.target, bool(config["overlap"]))
            product = repacking.product
        b_is_constant = self.workload.inputs[1].name in self.workload.constants
        self.loop(self.target, product, b_is_constant).emit(b, config)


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
