"""The arithmetic of attention's softmax on vectors: weights, and the biases that hide keys.

A bias is added to a score. It is 0 for a key that is seen, and minus infinity for one that is not.
"""

from __future__ import annotations

from dataclasses import dataclass

from warptune.operators.attention import Attention
from warptune_compiler.intrinsics.cpu import load_bytes, load_part
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, maximum, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32, U8, U32
from warptune_compiler.parts.attention import LOG2_E
from warptune_compiler.parts.cpu.vectors import Vectors

_ROUNDER = (
    1.5 * 2**23 + 127
)  # adding this leaves the nearest integer, as an exponent, in the low bits
_POWER_SERIES = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151279, 0.00132647273)
"""A minimax fit to 2^x from -0.5 to 0.5, within 1e-7."""


@dataclass(frozen=True)
class Softmax:
    b: Builder
    simd: Vectors
    workload: Attention

    @property
    def query_scale(self) -> float:
        """Scores are in base 2, unless a mask is added: its lowest number would then overflow."""
        return self.workload.score_scale * (1 if self.workload.mask == "additive" else LOG2_E)

    def weight(self, score: Expr, most: Expr) -> Expr:
        """Relative to that of the score `most`, which is no less. A tiny one is exactly zero."""
        b, distance = self.b, score - most
        if self.workload.mask == "additive":
            distance = distance * LOG2_E
        power = b.let("power", maximum(distance, -127.0))
        rounded = b.let("rounded", power + _ROUNDER)
        fraction = b.let("fraction", power - (rounded - _ROUNDER))
        *terms, second, first = _POWER_SERIES
        series = fraction * first + second
        while terms:
            series = series * fraction + terms.pop()
        whole = bitcast(bitcast(rounded, U32.x(power.type.lanes)) << 23, power.type)
        return b.let("weight", series * whole)

    def mask_biases(self, place: Ref, left: Expr | None) -> Expr:
        """Of a vector of the mask's elements, of which only `left` may be read."""
        if place.type != U8:
            return self.simd.load(place, left)
        isa, lanes = self.simd.target.isa, self.simd.lanes
        seen: Expr = load_bytes(isa, lanes)(place)
        if left is not None:
            part = cast(load_part(isa, U8.x(lanes))(place, left), seen.type)
            seen = select(left >= lanes, seen, part)
        return _hiding_zeros(seen)

    def mask_bias(self, place: Ref) -> Expr:
        """Of one element of the mask."""
        if place.type != U8:
            return cast(place.load(), F32)
        return _hiding_zeros(cast(place.load(), U32))


def edge_biases(keys: Expr, first: Expr, end: Expr) -> Expr:
    """Hides the lanes whose key is not from `first` up to `end`. All are vectors of integers."""
    is_outside = ((keys - first) | (end - keys - 1)) >> 31
    return bitcast(is_outside << 23, F32.x(keys.type.lanes))


def _hiding_zeros(seen: Expr) -> Expr:
    return bitcast((seen - 1) & 0xFF800000, F32.x(seen.type.lanes))
