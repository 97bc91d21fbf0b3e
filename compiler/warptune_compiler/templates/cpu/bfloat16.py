"""Products that multiply bfloat16 as it is stored, two steps of k at a time.

`vdpbf16ps` does twice the work of a float32 instruction on some CPUs, and less on others. So these
templates are only ever a search's choice, and never a default. It flushes subnormals to zero.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.cpu import dot_pairs
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, broadcast, cast
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import BF16, F32
from warptune_compiler.parts.product import Patches, ProductOrConv
from warptune_compiler.parts.template import Arguments
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu.image import PairPatches
from warptune_compiler.templates.cpu.int4 import ActivationWriter, CpuInt4, Int4Stages
from warptune_compiler.templates.cpu.int4_strips import CODES_A_WORD, Int4Strips
from warptune_compiler.templates.cpu.matmul import (
    CpuImplicitGemm,
    CpuMatmul,
    can_use_pairs,
    has_odd_taps,
)
from warptune_compiler.templates.cpu.microkernel import Accumulators, Microkernel
from warptune_compiler.templates.cpu.operands import Operands
from warptune_compiler.templates.cpu.vectors import FlushingVectors, Vectors

_PAIRS_A_WORD = CODES_A_WORD // 2
# A code in the top four bits of the mantissa of 16.0 makes exactly 16 + code, with no conversion.
_CODE_OFFSET, _CODE_BIT = 16.0, 3
_OFFSETS, _CODE_MASKS = 0x41804180, 0x000F000F << _CODE_BIT


class CpuMatmulBf16(CpuMatmul):
    name = "cpu_matmul_bf16"
    vector_kind = FlushingVectors

    @classmethod
    def applies(cls, workload: ProductOrConv, target: CpuTarget) -> bool:
        return can_use_pairs(workload, target) and super().applies(workload, target)

    def preferred(self) -> bool:
        return False

    def choices(self) -> Mapping[str, Sequence[Value]]:
        a_in_place = self._product.a.k_major and not has_odd_taps(self.workload)
        return {
            **super().choices(),
            "pack_a": (False, True) if a_in_place else (True,),
            "pack_b": ("compact",) if self.workload.pack_once else ("block", "compact"),
        }

    def _operands(self, b: Builder, simd: Vectors, arguments: Arguments) -> Operands:
        found = super()._operands(b, simd, arguments)
        if isinstance(found.a, Patches):
            return replace(found, a=PairPatches(found.a.conv, found.a.image))
        return found

    def _tile(self, config: Config) -> Microkernel:
        return replace(super()._tile(config), pairs=True, dots=True)


class CpuImplicitGemmBf16(CpuMatmulBf16, CpuImplicitGemm):
    name = "cpu_implicit_gemm_bf16"


class CpuInt4Bf16(CpuInt4):
    """It takes any number of rows: decoding into a panel would round the scaled weights."""

    name = "cpu_int4_bf16"

    @classmethod
    def applies(cls, workload: ProductWorkload, target: CpuTarget) -> bool:
        return target.bf16 and workload.dtype == "bfloat16" and workload.quant is not None

    def preferred(self) -> bool:
        return False

    def _tile(self, config: Config) -> Microkernel:
        return replace(super()._tile(config), pairs=True, dots=True)

    def _stages(self, b: Builder, weights: Int4Strips, tile: Microkernel) -> Int4Stages:
        return _PairStages(b, weights, tile)


class _PairStages(Int4Stages):
    """One mask takes a nibble from each half of a word, so codes j and j + 4 make a pair."""

    activation_type = BF16

    def _activation_writer(self) -> ActivationWriter:
        def put(first: Ref, nibble: Expr, value: Expr) -> None:
            place = nibble % _PAIRS_A_WORD * 2 + nibble // _PAIRS_A_WORD
            self._b.store(first.shifted(place), cast(value, BF16))

        return put

    def _zero(self, strip: Expr, group: Expr) -> Expr:
        return super()._zero(strip, group) + _CODE_OFFSET

    def _multiply_words(self, acc: Accumulators, firsts: list[Ref], words: list[Expr]) -> None:
        b, simd = self._b, self._simd
        for pair in range(_PAIRS_A_WORD):
            values = [
                b.let("a", broadcast(first.shifted(2 * pair).load(F32), simd.lanes))
                for first in firsts
            ]
            for j, word in enumerate(words):
                moved = word >> 4 * pair - _CODE_BIT if pair else word << _CODE_BIT
                weight = b.let("weight", bitcast((moved & _CODE_MASKS) | _OFFSETS, simd.type))
                for row, value in enumerate(values):
                    b.store(acc[row, j].at(), dot_pairs(simd.lanes)(acc[row, j][()], value, weight))
