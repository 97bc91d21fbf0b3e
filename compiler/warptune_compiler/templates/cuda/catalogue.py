"""Every CUDA template, in the order of preference for a default schedule."""

from __future__ import annotations

from typing import Any

from warptune_compiler.parts.template import Template
from warptune_compiler.templates.cuda import matmul, winograd
from warptune_compiler.templates.cuda.depthwise import Depthwise
from warptune_compiler.templates.cuda.gemv import GemvSimt
from warptune_compiler.templates.cuda.gemv_mma import GemvMma
from warptune_compiler.templates.cuda.gemv_ring import GemvRing
from warptune_compiler.templates.cuda.int4_matmul import Int4Mma, Int4Wgmma

TEMPLATES: tuple[type[Template[Any, Any]], ...] = (
    Depthwise,
    Int4Wgmma,
    Int4Mma,
    GemvMma,
    GemvRing,
    GemvSimt,
    matmul.MatmulWgmma,
    matmul.MatmulMma,
    matmul.MatmulSimt,
    matmul.ImplicitGemmWgmma,
    matmul.ImplicitGemmMma,
    matmul.ImplicitGemmSimt,
    winograd.WinogradWgmma,
    winograd.WinogradMma,
    winograd.WinogradSimt,
)
