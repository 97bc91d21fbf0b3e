"""Stores attention's rows, and joins those whose keys were split among warps or blocks."""

from __future__ import annotations

from collections.abc import Sequence

from warptune.internal.integers import round_up
from warptune_compiler.intrinsics.scalar import exp2
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, maximum
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.attention import LOWEST, AttentionTensors, RowMatrix, inverse_of_total
from warptune_compiler.parts.cuda.online_softmax import OnlineSoftmax
from warptune_compiler.parts.cuda.runs import load_run, store_run, widest

JOINED_RUN = 4  # the columns that one thread joins
_PARTS_IN_FLIGHT = 8


def write_rows(b: Builder, matrix: RowMatrix, softmax: OnlineSoftmax) -> None:
    """The result of a warp that has seen all of its rows' keys."""
    for own, row, _, total in softmax.finished_rows():
        inverse = b.let("inverse", inverse_of_total(total))
        for column, sums in softmax.sums_of(own):
            _write(b, matrix, row, column, [each * inverse for each in sums])


def _write(b: Builder, matrix: RowMatrix, row: Expr, column: Expr, values: Sequence[Expr]) -> None:
    head_dim = matrix.tensors.workload.head_dim
    run = min(len(values), widest(matrix.tensors.out.tensor.type, head_dim))
    for i in range(0, len(values), run):
        with b.when(column + i < head_dim):
            store_run(b, matrix.result(row, column + i), values[i : i + run])


class PartialRows:
    """Workspace with each part's maximum, total and sums of each row. Declare it first."""

    def __init__(self, b: Builder, tensors: AttentionTensors, parts: int) -> None:
        self._b, self._parts = b, parts
        self.width = round_up(tensors.workload.head_dim, 16)
        shape = tensors.matrices, tensors.rows, parts
        self._sums = b.workspace("partial_sums", F32, [*shape, self.width])
        self._weights = b.workspace("partial_weights", F32, [*shape, 2])

    def put(self, matrix: RowMatrix, part: Expr, softmax: OnlineSoftmax) -> None:
        b = self._b
        for own, row, most, total in softmax.finished_rows():
            with b.when((b.group.thread % 4).eq(0)):
                store_run(b, self._weights.at(matrix.index, row, part, 0), [most, total])
            for column, sums in softmax.sums_of(own):
                store_run(b, self._sums.at(matrix.index, row, part, column), sums)

    def join(self, matrix: RowMatrix, row: Expr, column: Expr, exponent_scale: float) -> None:
        """Writes `JOINED_RUN` columns of a row. The parts are added in their own order."""
        b, unroll = self._b, min(self._parts, _PARTS_IN_FLIGHT)
        most, total = b.local("most", F32, fill=LOWEST), b.local("total", F32, fill=0.0)
        joined = b.local("joined", F32, [JOINED_RUN], fill=0.0)
        for part in b.loop("part", self._parts, unroll=unroll):
            b.store(most.at(), maximum(most[()], self._weights[matrix.index, row, part, 0]))
        for part in b.loop("part", self._parts, unroll=unroll):
            own_most, own_total = load_run(b, self._weights.at(matrix.index, row, part, 0), 2)
            sums = load_run(b, self._sums.at(matrix.index, row, part, column), JOINED_RUN)
            weight = b.let("weight", exp2((own_most - most[()]) * exponent_scale))
            b.store(total.at(), total[()] + own_total * weight)
            for i, each in enumerate(sums):
                b.store(joined.at(i), joined[i] + each * weight)
        inverse = b.let("inverse", inverse_of_total(total[()]))
        _write(b, matrix, row, column, [joined[i] * inverse for i in range(JOINED_RUN)])
