"""Runs of neighbouring elements: the wide accesses that move them, and their rounding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from warptune_compiler.intrinsics.scalar import pack_pair
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, lanes_of, select, vector
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F16, F32, U16, U32, Type, bits


def read_floats(b: Builder, ref: Ref, count: int, extent: Expr, start: Expr) -> list[Expr]:
    """`count` elements from position `start` of a line of `extent`, and zeros past its end."""
    run = min(count, widest(ref.type, extent))
    pieces = (load_run(b, ref.shifted(i), run, start + i < extent) for i in range(0, count, run))
    return [value for piece in pieces for value in piece]


def widest(type: Type, *extents: Expr | int) -> int:
    """The longest run, of at most 16 bytes, that divides all of these extents."""
    run = 16 // type.bytes
    for extent in extents:
        while not (extent % run == 0 if isinstance(extent, int) else extent.is_multiple_of(run)):
            run //= 2
    return run


def pack(values: Sequence[Expr], type: Type) -> Expr:
    """Float32 values, rounded to `type`, as one value to store."""
    if type == F32 or len(values) == 1:
        return vector(*(cast(value, type) for value in values))
    pairs = zip(values[::2], values[1::2], strict=True)
    return vector(*(pack_pair(type)(low, high) for low, high in pairs))


def unpack(words: Expr, type: Type) -> list[Expr]:
    """The elements in a value of `bits(...)` type, as float32."""
    if type == F32:
        return [bitcast(word, F32) for word in lanes_of(words)]
    if words.type == U16:
        return [cast(bitcast(words, type), F32)]
    return [half for word in lanes_of(words) for half in _halves(word, type)]


def _halves(word: Expr, type: Type) -> list[Expr]:
    if type == F16:
        return [cast(half, F32) for half in lanes_of(bitcast(word, F16.x(2)))]
    assert word.type == U32
    return [bitcast(word << 16, F32), bitcast(word & 0xFFFF0000, F32)]


def load_run(b: Builder, ref: Ref, count: int, valid: Expr | None = None) -> list[Expr]:
    """`count` elements from an address aligned to them, as float32; zeros unless `valid`."""
    step = min(count, 16 // ref.type.bytes)
    values: list[Expr] = []
    for start in range(0, count, step):
        words = ref.shifted(start).load(bits(step * ref.type.bytes))
        words = b.let("run", words if valid is None else select(valid, words, 0))
        values += unpack(words, ref.type)
    return values


def store_run(b: Builder, ref: Ref, values: Sequence[Expr]) -> None:
    """Round float32 values and store them at an address aligned to them."""
    step = 16 // ref.type.bytes
    for start in range(0, len(values), step):
        b.store(ref.shifted(start), pack(values[start : start + step], ref.type))


def join_bits(parts: Sequence[Expr]) -> Expr:
    """Values of one `bits(...)` type, side by side as one value."""
    if len(parts) == 1:
        return parts[0]
    size = parts[0].type.bytes
    if size < 4:
        words = [parts[i : i + 4 // size] for i in range(0, len(parts), 4 // size)]
        parts = [
            reduce(or_, (cast(x, U32) << 8 * size * i for i, x in enumerate(w))) for w in words
        ]
    return vector(*(word for part in parts for word in lanes_of(part)))
