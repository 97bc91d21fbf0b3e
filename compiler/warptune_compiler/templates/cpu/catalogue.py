"""Every CPU template, in the order of preference for a default schedule.

Those that use `vdpbf16ps` come last, so only a search ever chooses one.
"""

from __future__ import annotations

from typing import Any

from warptune_compiler.parts.template import Template
from warptune_compiler.templates.cpu import depthwise, gemv, int4, int8, matmul, winograd
from warptune_compiler.templates.cpu.attention import CpuAttention
from warptune_compiler.templates.cpu.attention_decoding import CpuAttentionDecoding

TEMPLATES: tuple[type[Template[Any, Any]], ...] = (
    int8.CpuInt8,
    int4.CpuInt4,
    gemv.CpuGemv,
    matmul.CpuMatmul,
    depthwise.CpuDepthwise,
    matmul.CpuPointwise,
    matmul.CpuImplicitGemm,
    winograd.CpuWinograd,
    CpuAttentionDecoding,
    CpuAttention,
    matmul.CpuMatmulBf16,
    matmul.CpuImplicitGemmBf16,
    int4.CpuInt4Bf16,
)
