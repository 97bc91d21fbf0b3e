"""The CPU's multiply instructions, as values. Loops ask one for its types and its layouts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from warptune.operators.fused import ProductTypes
from warptune_compiler.intrinsics.cpu import (
    add_halves,
    dot_bytes,
    dot_pairs,
    dot_small_pairs,
    multiply_integers,
)
from warptune_compiler.ir.expr import Expr, bitcast
from warptune_compiler.ir.types import BF16, DTYPES, F32, U8, U16, U32, Type
from warptune_compiler.parts.cpu.vectors import FlushingVectors, Vectors, WordVectors
from warptune_compiler.targets import CpuTarget


@dataclass(frozen=True)
class Instruction:
    """A vector multiply-add. A 32-bit lane of each operand holds as many steps of k as fit."""

    a: Type
    b: Type
    sums: Type
    multiply_add: Callable[[Expr, Expr, Expr], Expr]  # of vectors of the sums, of a and of b
    runs_on: Callable[[CpuTarget], bool] = lambda target: True
    unpack: Callable[[Expr], list[Expr]] = lambda b: [b]  # into a vector for each lane of a
    vectors: type[Vectors] = Vectors  # how the kernel around it rounds

    @property
    def a_steps(self) -> int:
        return 4 // self.a.bytes

    @property
    def b_steps(self) -> int:
        return 4 // self.b.bytes

    def takes(self, types: ProductTypes, target: CpuTarget) -> bool:
        """Whether it multiplies such operands there. Any operand can be widened to float32."""
        fits = self.a in (F32, DTYPES[types.a]) and self.b in (F32, DTYPES[types.b])
        return fits and self.sums == DTYPES[types.sums] and self.runs_on(target)

    def panel_vectors(self, simd: Vectors) -> Vectors:
        """What moves b. Several steps in a lane stay as they are stored."""
        return WordVectors(simd.target) if self.b_steps > 1 else simd


@dataclass(frozen=True, kw_only=True)
class IntegerInstruction(Instruction):
    """It multiplies signed activations, from -127 to 127, by unsigned codes."""

    longest_sum: int = 8192  # steps of k. Sums of 4-bit codes are then exact in float32 too.
    sum_mask: int = 0xFFFFFFFF  # the bits of a lane's first sum
    needs_small_pairs: bool = False  # two neighbouring activations may add up to 128 at most
    widen: Callable[[Expr], Expr] = lambda sums: sums  # to one int32 for each lane
    code_offset: int = 0  # it multiplies by this much less than each code


def _widen_pairs(pairs: Expr) -> list[Expr]:
    words = bitcast(pairs, U32.x(pairs.type.lanes))
    return [bitcast(words << 16, pairs.type), bitcast(words & 0xFFFF0000, pairs.type)]


FMA = Instruction(F32, F32, F32, lambda total, a, b: total + a * b)

FMA_ON_PAIRS = replace(FMA, b=BF16, unpack=_widen_pairs)
"""FMA, on weights that are laid out for `DOT_PAIRS`."""

DOT_PAIRS = Instruction(
    BF16,
    BF16,
    F32,
    lambda total, a, b: dot_pairs(total.type.lanes)(total, a, b),
    runs_on=lambda target: target.bf16,
    vectors=FlushingVectors,
)
"""`vdpbf16ps`. It flushes subnormals to zero, and only some CPUs gain by it."""


def integer_instructions(target: CpuTarget, bits: int) -> dict[str, IntegerInstruction]:
    """Those that are exact for codes of this many bits, and worth trying, by their names."""
    lanes, has_avx = U32.x(Vectors(target).lanes), target.isa in ("avx2", "avx512")
    if target.int8_dot:
        dot = dot_bytes(target.isa, lanes)
        exact = IntegerInstruction(U8, U8, U32, dot)
        if bits == 8 and target.isa == "neon":
            # ARM's takes signed bytes, and flipping a code's top bit takes 128 from it.
            exact = replace(
                exact, multiply_add=lambda s, a, b: dot(s, a, b ^ 0x80808080), code_offset=128
            )
        return {"dot": exact}
    if bits == 4 and has_avx:
        multiply, widen = multiply_integers(target.isa, lanes, 8), add_halves(lanes)
        narrow = IntegerInstruction(U8, U8, U32, multiply, longest_sum=32, widen=widen)
        return {"bytes": replace(narrow, sum_mask=0xFFFF)}
    found = {"words": IntegerInstruction(U16, U16, U32, multiply_integers(target.isa, lanes, 16))}
    if has_avx:
        multiply = dot_small_pairs(lanes)
        found["bytes"] = IntegerInstruction(U8, U8, U32, multiply, needs_small_pairs=True)
    return found
