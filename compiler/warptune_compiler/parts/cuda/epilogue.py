"""The epilogue on a GPU, applied to runs of sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from warptune_compiler.intrinsics.scalar import exp2, reciprocal, tanh
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Ref
from warptune_compiler.parts.cuda.runs import load_run, read_floats, store_run, widest
from warptune_compiler.parts.epilogue import PLAIN, ColumnInput, Input, Run, evaluate
from warptune_compiler.parts.product import Result

RegisterRun = tuple[Expr, Expr, Sequence[Sequence[Ref]]]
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
