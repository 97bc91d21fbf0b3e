"""Every CPU template, in the order of preference for a default schedule."""

from __future__ import annotations

from typing import Any

from warptune_compiler.parts.template import Template
from warptune_compiler.templates.cpu.bfloat16 import CpuImplicitGemmBf16, CpuInt4Bf16, CpuMatmulBf16
from warptune_compiler.templates.cpu.depthwise import CpuDepthwise
from warptune_compiler.templates.cpu.gemv import CpuGemv
from warptune_compiler.templates.cpu.int4 import CpuInt4
from warptune_compiler.templates.cpu.matmul import CpuImplicitGemm, CpuMatmul
from warptune_compiler.templates.cpu.pointwise import CpuPointwise
from warptune_compiler.templates.cpu.winograd import CpuWinograd

TEMPLATES: tuple[type[Template[Any, Any]], ...] = (
    CpuInt4,
    CpuGemv,
    CpuMatmul,
    CpuDepthwise,
    CpuPointwise,
    CpuImplicitGemm,
    CpuWinograd,
    CpuMatmulBf16,
    CpuImplicitGemmBf16,
    CpuInt4Bf16,
)
