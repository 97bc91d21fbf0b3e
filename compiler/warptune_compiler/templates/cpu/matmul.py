"""Batch matmul, GEMV and implicit-GEMM convolution on the CPU, in blocks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from warptune.internal.integers import cdiv
from warptune.operators.fields import ends
from warptune.operators.product import ProductWorkload
from warptune.workloads import Conv2d, Workload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import constant
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.product import Dense, Patches, ProductOrConv, least
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu import cost
from warptune_compiler.templates.cpu.base import CpuTemplate
from warptune_compiler.templates.cpu.blocked import BlockedProduct
from warptune_compiler.templates.cpu.blocking import Blocking
from warptune_compiler.templates.cpu.image import run_length
from warptune_compiler.templates.cpu.matmul_cost import BlockedCost
from warptune_compiler.templates.cpu.microkernel import (
    PREFETCHES,
    ROWS,
    Microkernel,
    vector_choices,
)
from warptune_compiler.templates.cpu.operands import Operands, prepare_operands
from warptune_compiler.templates.cpu.vectors import Vectors

_FEWEST_DECODED_ROWS = 8  # with fewer, 4-bit weights are not worth decoding into a panel
_MANY_MULTIPLIES = 1 << 22


def has_odd_taps(workload: ProductOrConv) -> bool:
    """Whether a pair of steps of k can start in one pixel of an image, and end in another."""
    return isinstance(workload, Conv2d) and workload.in_channels // workload.groups % 2 == 1


def can_use_pairs(workload: ProductOrConv, target: CpuTarget) -> bool:
    """Whether a blocked product may use `vdpbf16ps`."""
    is_dense = isinstance(workload, Conv2d) or workload.quant is None
    fits_layout = not (workload.pack_once and has_odd_taps(workload))
    return target.bf16 and workload.dtype == "bfloat16" and is_dense and fits_layout


class CpuMatmul(CpuTemplate[ProductOrConv]):
    name = "cpu_matmul"
    operators: ClassVar[tuple[type[Workload], ...]] = (ProductWorkload,)

    @classmethod
    def applies(cls, workload: ProductOrConv, target: CpuTarget) -> bool:
        if isinstance(workload, Conv2d):
            if workload.algorithm == "auto":
                return not workload.is_depthwise
            return workload.algorithm == "implicit_gemm"
        return workload.quant is None or ends(workload.m)[1] >= _FEWEST_DECODED_ROWS

    @cached_property
    def _product(self) -> Operands:
        return self._operands(Builder(self.name), Vectors(self.target), self.sketch())

    def _operands(self, b: Builder, simd: Vectors, arguments: Arguments) -> Operands:
        return prepare_operands(b, simd, self.workload, arguments)

    def choices(self) -> Mapping[str, Sequence[Value]]:
        p = self._product
        _, m, n, k = p.largest
        a_in_place = isinstance(p.a, Patches) or (p.a.type == F32 and not p.sorted_weights)
        return {
            "rows": sorted({*covering(m, ROWS), min(m, ROWS[-1])}),
            "vectors": self._vector_choices(),
            "unroll": (1, 2, 4),
            "prefetch": PREFETCHES,
            "block_m": covering(m, (16, 32, 64, 128, 256, 512, 1024)),
            "block_n": covering(n, (32, 64, 128, 256, 512, 1024, 2048)),
            "block_k": covering(k, (16, 64, 128, 256, 512, 1024, 4096)),
            "pack_a": (False, True) if a_in_place else (True,),
            "pack_b": self._pack_b_choices(),
            "rows_outside": (False, True),
            "balanced": (False, True),
            "lookahead": (True, False),
        }

    def _vector_choices(self) -> Sequence[int]:
        p, simd = self._product, Vectors(self.target)
        offered = vector_choices(cdiv(p.n.high, simd.lanes), p.result.halves)
        if not self.workload.pack_once or not isinstance(p.b, Dense):
            return offered
        # Every schedule has the same panels: the widest that leave room for six rows.
        widest = 4 if simd.registers == 32 else 2
        return (widest if constant(p.n) is None else min(widest, offered[-1]),)

    def _pack_b_choices(self) -> Sequence[str]:
        weights = self._product.b
        if not isinstance(weights, Dense):
            return ["block"]
        if self.workload.pack_once:
            return ["whole" if weights.type == F32 else "compact"]
        offered = ["block", "whole"]
        if not weights.k_major:
            offered.append("none")
        if weights.type != F32:
            offered.append("compact")
        return offered

    def choose_default(self) -> Config:
        config = self._estimated_default()
        if self.target.amd and self._blocking(config).streams_b(self._product.m):
            # Zen reads one unbroken stream fastest, with no prefetches but its own.
            whole_k = self.choices()["block_k"][-1]
            return {**config, "lookahead": False, "prefetch": 0, "block_k": whole_k}
        return config

    def _estimated_default(self) -> Config:
        """The tile first and then the blocks, since all combinations would take long to rank."""
        if streaming := self._single_tile_defaults():
            return self.least_estimated(streaming)
        has_few_rows = self._product.m.high <= 8  # so reading the weights takes all of the time
        operands: dict[str, Sequence[Value]] = {
            "block_k": (16, 128, 1024) if has_few_rows else (256, 512, 1024),
            "pack_a": (False, True),
            "pack_b": ("whole", "compact") if self._b_is_constant else ("block", "none"),
        }
        tile = self.fastest(
            rows=(1, 2, 4, 5, 6, 8),
            vectors=(1, 2, 3, 4, 5, 8),
            block_m=(256,),
            block_n=(256,),
            threads=(1,),
            **operands,
        )
        return self.fastest(
            rows=(tile["rows"],),
            vectors=(tile["vectors"],),
            unroll=(self._default_unroll,),
            prefetch=(0, 8) if has_few_rows else (0,),
            block_m=(32, 128, 256),
            block_n=(64, 128, 256) if self._b_is_constant else (64, 128, 256, 512),
            rows_outside=(False,) if self._b_is_constant else (False, True),
            balanced=(False, True),
            # In a model, constant weights are met cold, however small they are.
            lookahead=(True,) if self._b_is_constant else (True, False),
            **operands,
        )

    def _single_tile_defaults(self) -> list[Config]:
        """For rows that just fit one narrow tile, which then reads each weight only once."""
        m, is_cold = constant(self._product.m), self.workload.cold_weights
        weights, is_own = self._product.b, self._b_is_constant and not self.workload.pack_once
        if m is None or not 8 < m <= ROWS[-1] or not is_own or not isinstance(weights, Dense):
            return []
        return self.combinations(
            rows=(m,),
            vectors=(2,),
            unroll=(self._default_unroll,),
            prefetch=(8 if is_cold else 24 if weights.type == F32 else 64,),
            block_n=(64, 128, 256),
            block_k=(4096,),
            pack_a=(False, True),
            pack_b=("whole", "compact"),
            balanced=(False, True),
            lookahead=(is_cold,),
            threads=(self.target.threads, 1),
        )

    @property
    def _default_unroll(self) -> int:
        """Unrolling gains a few percent, which in a small kernel is not worth the longer build."""
        return 4 if math.prod(self._product.largest) >= _MANY_MULTIPLIES else 1

    def why_invalid(self, config: Config) -> str | None:
        tile = self._tile(config)
        if not config["pack_a"] and least(self._product.m) < tile.rows:
            return "a has fewer rows than the tile, so it must be packed"
        if config["pack_b"] == "none" and least(self._product.n) < tile.columns:
            return "b has fewer columns than the tile, so it must be packed"
        return tile.why_invalid()

    def features(self, config: Config) -> Mapping[str, float]:
        size = self._blocking(config)
        work = BlockedCost(self.workload, self._product, size, self._b_is_constant).work()
        return cost.features(size.tile.simd.target, work)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        operands = self._operands(b, self.simd(config), arguments)
        BlockedProduct(b, operands, self._blocking(config)).emit()

    @property
    def _b_is_constant(self) -> bool:
        return self.workload.inputs[1].name in self.workload.constants

    def _k_step(self, config: Config) -> int:
        """Whole runs of an image make loops of a fixed length."""
        a = self._product.a
        if not isinstance(a, Patches) or config["pack_a"] or run_length(a) > int(config["block_k"]):
            return 16
        return run_length(a)

    def _tile(self, config: Config) -> Microkernel:
        tile = Microkernel.of(self.simd(config), config, self._product.result.halves)
        # The one layout that buckets share must also suit those that use `vdpbf16ps`.
        pairs = self.workload.pack_once and can_use_pairs(self.workload, self.target)
        return replace(tile, pairs=pairs)

    def _blocking(self, config: Config) -> Blocking:
        tile, (_, m, n, k) = self._tile(config), self._product.largest
        return Blocking(
            tile,
            cost.evened(m, int(config["block_m"]), tile.rows),
            cost.evened(n, int(config["block_n"]), tile.columns),
            cost.evened(k, int(config["block_k"]), self._k_step(config)),
            bool(config["pack_a"]),
            str(config["pack_b"]),
            bool(config["rows_outside"]),
            bool(config["balanced"]),
            bool(config["lookahead"]),
        )


class CpuImplicitGemm(CpuMatmul):
    name = "cpu_implicit_gemm"
    operators = (Conv2d,)
    algorithm = "implicit_gemm"
