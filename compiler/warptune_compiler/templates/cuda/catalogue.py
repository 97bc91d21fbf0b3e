"""Every CUDA template, in the order of preference for a default schedule."""

from __future__ import annotations

from typing import Any

from warptune_compiler.parts.template import Template
from warptune_compiler.templates.cuda import int4, mma, simt, wgmma
from warptune_compiler.templates.cuda.attention import AttentionMma
from warptune_compiler.templates.cuda.attention_simt import AttentionSimt
from warptune_compiler.templates.cuda.depthwise import Depthwise
from warptune_compiler.templates.cuda.gemv_mma import GemvMma
from warptune_compiler.templates.cuda.gemv_ring import GemvRing
from warptune_compiler.templates.cuda.gemv_simt import GemvSimt

TEMPLATES: tuple[type[Template[Any, Any]], ...] = (
    Depthwise,
    int4.Int4Wgmma,
    int4.Int4Mma,
    GemvMma,
    GemvRing,
    GemvSimt,
    wgmma.MatmulWgmma,
    mma.MatmulMma,
    simt.MatmulSimt,
    wgmma.ScaledWgmma,
    mma.ScaledMma,
    wgmma.WidenedWgmma,
    mma.WidenedMma,
    simt.WidenedSimt,
    wgmma.ImplicitGemmWgmma,
    mma.ImplicitGemmMma,
    simt.ImplicitGemmSimt,
    wgmma.WinogradWgmma,
    mma.WinogradMma,
    simt.WinogradSimt,
    AttentionMma,
    AttentionSimt,
)
