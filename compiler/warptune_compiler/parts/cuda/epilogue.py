"""The epilogue on a GPU, applied to runs of sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from warptune_compiler.intrinsics.scalar import exp2, reciprocal, tanh
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.parts.cuda.runs import load_run, read_floats, store_run, widest
from warptune_compiler.parts.epilogue import PLAIN, ColumnInput, Input, Run, evaluate
from warptune_compiler.parts.product import Result

RegisterRun = tuple[Expr, Expr, Sequence[Sequence[Ref]]]
"""A row and a column in a tile, and the registers of the sums from there on, for each half."""

RegisterRuns = Callable[[], Iterable[RegisterRun]]
"""Each call writes unrolled loops over a thread's runs."""


class Corner(NamedTuple):
    """Where a tile or a run starts in the result."""

    batch: Expr
    row: Expr
    column: Expr

    def moved(self, rows: Index, columns: Index) -> Corner:
        return Corner(self.batch, self.row + rows, self.column + columns)


def finish(
    b: Builder, result: Result, acc: Sequence[Run], at: Corner, residual: Run | None = None
) -> list[Expr]:
    """The epilogue of a run of sums. `acc` has one run for each half.

    The residual is read from device memory, unless the caller has it closer at hand.
    """
    count = len(acc[0])

    def read(input: Input) -> Run:
        if isinstance(input, ColumnInput):
            return read_floats(b, result.input_at(input, *at), count, result.columns, at.column)
        if residual is not None:
            return residual
        run, values = min(count, widest(result.type, result.contiguous)), []
        for each in (at.moved(0, i) for i in range(0, count, run)):
            values += load_run(b, result.input_at(input, *each), run, result.has(*each[1:]))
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
        given = residual(row, column) if residual else None
        values = finish(b, result, acc, corner.moved(row, column), given)
        for ref, value in zip(halves[0], values, strict=True):
            b.store(ref, value)


def write_run(b: Builder, result: Result, at: Corner, acc: Sequence[Run]) -> None:
    """Finish and store a run of sums, less what lies outside. Its length divides its column."""
    with b.when(result.has(at.row, at.column)):
        store_inside(b, result, at, finish(b, result, acc, at))


def store_inside(b: Builder, result: Result, at: Corner, values: Run) -> None:
    run = min(len(values), widest(result.type, result.contiguous))
    for i in range(0, len(values), run):
        with b.when(result.has(at.row, at.column + i)):
            store_run(b, result.at(*at.moved(0, i)), values[i : i + run])
