"""The epilogue on a GPU, rounding, and the accesses that move runs of elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from warptune_compiler.intrinsics.scalar import exp2, pack_pair, reciprocal, tanh
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, lanes_of, select, vector
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F16, F32, U16, U32, Type, bits
from warptune_compiler.parts.epilogue import PLAIN, ColumnInput, Input, Run, evaluate
from warptune_compiler.parts.product import Result

RegisterRun = tuple[Expr, Expr, list[list[Ref]]]
"""A row and a column in a tile, and the registers of the sums from there on, for each half."""

RegisterRuns = Callable[[], Iterable[RegisterRun]]
"""Each call writes unrolled loops over a thread's runs."""


class Corner(NamedTuple):
    """Where a tile starts in the result."""

    batch: Expr
    row: Expr
    column: Expr


def finish(
    b: Builder,
    result: Result,
    acc: Sequence[Run],
    batch: Expr,
    row: Expr,
    column: Expr,
    residual: Callable[[], Run] | None = None,
) -> list[Expr]:
    """The epilogue of a run of sums from `column` on. `acc` has one run for each half.

    The residual is read from device memory, unless the caller has it closer at hand.
    """
    count = len(acc[0])

    def read(input: Input) -> Run:
        if isinstance(input, ColumnInput):
            first = result.input_at(input, batch, row, column)
            return read_floats(b, first, count, result.columns, column)
        if residual is not None:
            return residual()
        run, values = min(count, widest(result.type, result.contiguous)), []
        for i in range(0, count, run):
            source = result.input_at(input, batch, row, column + i)
            values += load_run(b, source, run, result.has(row, column + i))
        return values

    return apply(b, result, acc, read)


def apply(
    b: Builder, result: Result, acc: Sequence[Run], read: Callable[[Input], Run]
) -> list[Expr]:
    """The epilogue of any run of sums, given a way to read the inputs that go with it."""
    return evaluate(b, result.epilogue, acc, read, _by_tanh if result.tanh_approx else _by_exp2)


def _by_exp2(b: Builder, x: Expr, power: Expr) -> Expr:
    return x * reciprocal(exp2(power) + 1.0)


def _by_tanh(b: Builder, x: Expr, power: Expr) -> Expr:
    """One special-function instruction instead of two, and too coarse for float32."""
    half = b.let("half_x", x * 0.5)
    return half * tanh(power * (-math.log(2) / 2)) + half


def finish_in_place(
    b: Builder,
    result: Result,
    runs: RegisterRuns,
    corner: Corner,
    residual: Callable[[Expr, Expr], Run] | None = None,
) -> None:
    """Leaves the epilogue's values in the first half's registers."""
    if result.epilogue == PLAIN:
        return
    for row, column, halves in runs():
        acc = [[ref.load() for ref in refs] for refs in halves]
        at = corner.batch, corner.row + row, corner.column + column
        values = finish(b, result, acc, *at, partial(residual, row, column) if residual else None)
        for ref, value in zip(halves[0], values, strict=True):
            b.store(ref, value)


def write_run(
    b: Builder, result: Result, batch: Expr, row: Expr, column: Expr, acc: Sequence[Run]
) -> None:
    """Finish and store a run of sums, less what lies outside. Its length divides `column`."""
    with b.when(result.has(row, column)):
        store_inside(b, result, batch, row, column, finish(b, result, acc, batch, row, column))


def store_inside(
    b: Builder, result: Result, batch: Expr, row: Expr, column: Expr, values: Run
) -> None:
    run = min(len(values), widest(result.type, result.contiguous))
    for i in range(0, len(values), run):
        with b.when(result.has(row, column + i)):
            store_run(b, result.at(batch, row, column + i), values[i : i + run])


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
