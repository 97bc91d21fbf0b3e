"""Blocked products that multiply bfloat16 as it is stored, two steps of k at a time.

`vdpbf16ps` does twice the work of a float32 instruction on some CPUs, and less on others. So these
templates are only ever a search's choice, and never a default. It flushes subnormals to zero.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu.image import PairPatches
from warptune_compiler.templates.cpu.matmul import CpuImplicitGemm, CpuMatmul
from warptune_compiler.templates.cpu.microkernel import Microkernel
from warptune_compiler.templates.cpu.operands import Operands
from warptune_compiler.templates.cpu.vectors import Vectors
from warptune_compiler.templates.product import Patches, ProductOrConv
from warptune_compiler.templates.template import Arguments


def _has_pairs(workload: ProductOrConv) -> bool:
    """Whether each two steps of k lie side by side in a, so that it can be read in place."""
    if isinstance(workload, Conv2d):
        return workload.in_channels // workload.groups % 2 == 0
    is_even = isinstance(workload.k, int) and workload.k % 2 == 0
    return is_even and workload.layout[0] == "n" and workload.quant is None


class CpuMatmulBf16(CpuMatmul):
    name = "cpu_matmul_bf16"

    @classmethod
    def applies(cls, workload: ProductOrConv, target: CpuTarget) -> bool:
        suits = target.bf16 and workload.dtype == "bfloat16" and not workload.pack_once
        return suits and _has_pairs(workload) and super().applies(workload, target)

    def preferred(self) -> bool:
        return False

    def choices(self) -> Mapping[str, Sequence[Value]]:
        return {**super().choices(), "pack_a": (False,), "pack_b": ("block", "compact")}

    def _operands(self, b: Builder, simd: Vectors, arguments: Arguments) -> Operands:
        found = super()._operands(b, simd, arguments)
        if isinstance(found.a, Patches):
            return replace(found, a=PairPatches(found.a.conv, found.a.image))
        return found

    def _tile(self, config: Config) -> Microkernel:
        return replace(super()._tile(config), pairs=True)


class CpuImplicitGemmBf16(CpuMatmulBf16, CpuImplicitGemm):
    name = "cpu_implicit_gemm_bf16"
