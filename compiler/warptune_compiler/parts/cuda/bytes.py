"""int8 and fp8 (e4m3) values: from float32 to their codes, and back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from warptune.operators.quant import LARGEST
from warptune_compiler.intrinsics.scalar import permute_bytes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, const, lanes_of, maximum, minimum, select
from warptune_compiler.ir.types import F32, I32, U32

_SIGN, _EXPONENT, _NAN = 0x80000000, 0x7F800000, 0x7FC00000
_UNITS = 1.5 * 2.0**23  # a float32 of this size has no fraction, so adding it rounds
_FP8_BIAS = 2.0**120  # fp8's bits, put at the top of a float32's, are this much too small
_FP8_LEAST_NORMAL = 2.0**-6


def magnitude(x: Expr) -> Expr:
    return bitcast(bitcast(x, U32) & (_SIGN - 1), F32)


def rounded(b: Builder, x: Expr, format: str) -> Expr:
    """The format's nearest value, with ties to even, as a float32."""
    x = b.let("clamped", minimum(maximum(x, -LARGEST[format]), LARGEST[format]))
    shift: Expr = const(_UNITS)
    if format == "fp8":  # its step is an eighth of the power of two below
        power = maximum(bitcast(bitcast(x, U32) & _EXPONENT, F32), _FP8_LEAST_NORMAL)
        shift = b.let("shift", power * (_UNITS / 8))
    return b.let("rounded", b.let("shifted", x + shift) - shift)


def encode(values: Sequence[Expr], format: str) -> Expr:
    """A word of the codes of four `rounded` values."""

    def code(x: Expr) -> Expr:
        if format == "int8":
            return cast(cast(x, I32), U32) & 0xFF
        return bitcast(x, U32) >> 24 & 0x80 | bitcast(x * (1 / _FP8_BIAS), U32) >> 20 & 0x7F

    return reduce(or_, (code(x) << 8 * i for i, x in enumerate(values)))


def decode(b: Builder, words: Expr, format: str) -> list[Expr]:
    """The codes in a value of `bits(...)` type, as float32."""
    count = min(words.type.bytes, 4)
    whole = (b.let("codes", cast(word, U32)) for word in lanes_of(words))
    return [_DECODERS[format](b, word, i) for word in whole for i in range(count)]


def _int8(b: Builder, word: Expr, i: int) -> Expr:
    """Under the exponent of 2^23, a byte is its own value. That is faster than a conversion."""
    placed = permute_bytes(word ^ 0x80808080, const(0x4B000000, U32), const(0x7440 + i, U32))
    return bitcast(placed, F32) - (2.0**23 + 128)


def _fp8(b: Builder, word: Expr, i: int) -> Expr:
    top = b.let("top", word << 24 - 8 * i)
    size = b.let("size", top >> 4 & 0x07F00000)
    value = bitcast(top & _SIGN | size, F32) * _FP8_BIAS
    return select(size.eq(0x07F00000), bitcast(const(_NAN, U32), F32), value)


_DECODERS = {"int8": _int8, "fp8": _fp8}
