"""Writes the sums of a finished tile to a result whose columns lie side by side."""

from __future__ import annotations

from warptune_compiler.ir.expr import const, minimum
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.epilogue import is_short
from warptune_compiler.templates.cpu.blocking import Tile
from warptune_compiler.templates.cpu.microkernel import Accumulators
from warptune_compiler.templates.cpu.output import Output


def write_tile(output: Output, acc: Accumulators, tile: Tile) -> None:
    result, kernel = output.result, tile.kernel
    is_direct = const(is_short(result.epilogue))
    if not tile.has_all_rows:
        is_direct &= tile.row + kernel.rows <= result.rows
    if not tile.has_all_columns:
        is_direct &= tile.column + (kernel.columns - kernel.simd.lanes) < result.columns
    for holds in output.b.either(is_direct):
        (_from_registers if holds else _in_a_loop)(output, acc, tile)


def _from_registers(output: Output, acc: Accumulators, tile: Tile) -> None:
    """Only the last vector of a row may be cut short."""
    kernel, simd = tile.kernel, output.simd
    vectors = kernel.vectors // kernel.halves
    for i in range(kernel.rows):
        for j in range(vectors):
            sums = [acc[i, j + half * vectors][()] for half in range(kernel.halves)]
            column, is_whole = tile.column + j * simd.lanes, tile.has_all_columns or j < vectors - 1
            left = None if is_whole else simd.left(output.result.columns, column)
            output.write(sums, tile.row + i, column, left)


def _in_a_loop(output: Output, acc: Accumulators, tile: Tile) -> None:
    """For a tile at an edge, or an epilogue too long to repeat for each register."""
    b, simd, result, kernel = output.b, output.simd, output.result, tile.kernel
    spilled = b.local("spilled", F32, [kernel.rows, kernel.halves, kernel.columns])
    for (row, vector), total in acc.items():
        b.store(spilled.at(row, 0, vector * simd.lanes), total[()])
    columns = minimum(result.columns - tile.column, kernel.columns)
    for i in b.loop("i", minimum(result.rows - tile.row, kernel.rows)):
        for j in b.loop("j", columns, step=simd.lanes):
            sums = [simd.load(spilled.at(i, half, j)) for half in range(kernel.halves)]
            column = tile.column + j
            output.write(sums, tile.row + i, column, simd.left(result.columns, column))
