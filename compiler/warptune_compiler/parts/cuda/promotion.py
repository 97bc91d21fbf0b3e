"""Takes the sums of 8-bit operands to float32, and applies their scales.

The tensor cores add up codes. Before a sum would mix two groups, overflow, or lose too many bits,
it is promoted: added to a float32 total, and begun again.
"""

from __future__ import annotations

from collections.abc import Callable
from math import gcd

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, minimum
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cuda.fragments import Fragments
from warptune_compiler.parts.cuda.runs import load_run, widest
from warptune_compiler.parts.cuda.tiling import Tiling, Work


def promotion_span(tiling: Tiling) -> int | None:
    """The part of a step's k after which sums are promoted, unless the whole loop needs none."""
    p = tiling.product
    if p.scales is None or (p.scales.group_size is None and p.k.high <= p.op.most_terms):
        return None
    return gcd(tiling.k, p.scales.group_size or 0, p.op.most_terms)


def promotion_registers(tiling: Tiling, sums: int) -> int:
    """What promotion adds to a thread that has this many sums."""
    return sums + 16 if promotion_span(tiling) else 0


class Promotion:
    """The totals of one work. `place` says where in the tile an array of sums lies."""

    def __init__(self, b: Builder, work: Work, acc: Tensor, place: Callable[[Tensor], Fragments]):
        self._b, self._work, self._acc, self._place = b, work, acc, place
        self._scales, self.span = work.tiling.product.scales, promotion_span(work.tiling)
        if self._scales:
            shape = [each.high for each in acc.shape]
            self._totals = b.local("totals", F32, shape, fill=0.0 if self.span else None)

    def promote(self, k: Expr) -> None:
        """Adds the sums of the span that starts at `k` to the totals."""
        assert self._scales is not None
        size, groups = self._scales.group_size, self._scales.of_rows.shape[0]
        self._update(self._acc, size and minimum(k // size, groups - 1), adds=True)

    def fragments(self) -> Fragments:
        """The finished sums, after the last step."""
        if self._scales is None:
            return self._place(self._acc)
        if self._scales.group_size is None:
            self._update(self._totals if self.span else self._acc, 0, adds=False)
        return self._place(self._totals)

    def _update(self, source: Tensor, group: Expr | int | None, adds: bool) -> None:
        """Stores the source, times the scales of the `group` if there is one, in the totals."""
        b = self._b
        for row, column, halves in self._place(source).runs():
            factors = None if group is None else self._factors(group, row, column)
            for half, refs in enumerate(halves):
                for i, ref in enumerate(refs):
                    total, value = self._totals.reshape(self._totals.buffer.size), ref.load()
                    value = cast(value, F32) * factors[half][i] if factors else cast(value, F32)
                    b.store(total.at(ref.index), total[ref.index] + value if adds else value)

    def _factors(self, group: Expr | int, row: Expr, column: Expr) -> list[list[Expr]]:
        """The scales' products for a pair of sums, in each half. Edges repeat the last scale."""
        assert self._scales is not None
        b, work, p, scales = self._b, self._work, self._work.tiling.product, self._scales
        of_row = b.let("row_scale", scales.of_rows[group, minimum(work.m + row, p.m - 1)])
        run = min(widest(F32, p.n), 2)
        columns = [minimum(work.n + column + i, p.n - run) for i in range(0, 2, run)]
        return [
            [
                x * of_row
                for n in columns
                for x in load_run(b, scales.of_columns.at(group, at + n), run)
            ]
            for at in p.gating.starts(p.n)
        ]
