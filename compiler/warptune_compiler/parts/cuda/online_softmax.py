"""The softmax of a warp's rows, taken a tile of keys at a time, on tensor-core fragments."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from warptune.operators.attention import Attention
from warptune_compiler.intrinsics.scalar import exp2, shuffle_xor
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, maximum, minimum, select
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import F32, U8, U32, bits
from warptune_compiler.parts.attention import HIDDEN, LOG2_E, LOWEST, RowMatrix, Span, masked
from warptune_compiler.parts.cuda.runs import unpack


class OnlineSoftmax:
    """Each row's greatest score so far, the total of its weights, and its weighted values.

    A thread has two rows in each strip of 16, and in them two columns of every 8. The weights are
    relative to the greatest score, so the total and the sums shrink whenever that grows.
    """

    def __init__(self, b: Builder, matrix: RowMatrix, top: Expr, strips: int, width: int) -> None:
        self._b, self._matrix, self._top = b, matrix, top
        self._lane = b.group.thread % 32
        self.sums = b.local("sums", F32, [strips, width // 8, 4], fill=0.0)
        self._most = b.local("most", F32, [2 * strips], fill=LOWEST)
        self._total = b.local("total", F32, [2 * strips], fill=0.0)
        self._workload = matrix.tensors.workload

    def row(self, own: Index) -> Expr:
        """One of the thread's rows. It may be past the last."""
        return self._top + self._lane // 4 + own * 8

    def hide(self, scores: Tensor, key: Expr, seen_by_all: Span) -> None:
        """Applies the mask and the edges to the scores of the keys from `key` on."""
        b = self._b
        if _scales_first(self._workload):
            flat = scores.reshape(scores.buffer.size)
            for at in b.unrolled("at", scores.buffer.size):
                b.store(flat.at(at), flat[at] * self._workload.score_scale)
        if self._workload.mask != "none":
            self._apply_mask(scores, key)
        with b.when(~seen_by_all.covers(key, scores.shape[1] * 8)):
            for own in self._rows():
                seen = Span(*(b.let("edge", x) for x in self._matrix.seen(self.row(own))))
                for column, pair in self._pairs(scores, own):
                    for i, ref in enumerate(pair):
                        b.store(ref, select(seen.has(key + column + i), ref.load(), HIDDEN))

    def update(self, scores: Tensor) -> None:
        """Turns the scores into weights, in place."""
        b, scale = self._b, exponent_scale(self._workload)
        for own in self._rows():
            most, total = self._most.at(own), self._total.at(own)
            before = b.let("before", most.load())
            for _, (left, right) in self._pairs(scores, own):
                b.store(most, maximum(most.load(), maximum(left.load(), right.load())))
            self._across_row(most, maximum)
            shrink = b.let("shrink", exp2((before - most.load()) * scale))
            b.store(total, total.load() * shrink)
            for _, pair in self._pairs(scores, own):
                for ref in pair:
                    b.store(ref, exp2((ref.load() - most.load()) * scale))
                b.store(total, total.load() + (pair[0].load() + pair[1].load()))
            for _, pair in self._pairs(self.sums, own):
                for ref in pair:
                    b.store(ref, ref.load() * shrink)

    def finished_rows(self) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """A loop over the thread's rows that exist: each one's number, row, maximum and total."""
        for own in self._rows():
            self._across_row(self._total.at(own), lambda ours, theirs: ours + theirs)
            row = self._b.let("row", self.row(own))
            with self._b.when(row < self._matrix.tensors.rows):
                yield own, row, self._most[own], self._total[own]

    def sums_of(self, own: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        """A loop over the thread's pairs of neighbouring sums in one row, with their columns."""
        for column, pair in self._pairs(self.sums, own):
            yield column, [ref.load() for ref in pair]

    def _apply_mask(self, scores: Tensor, key: Expr) -> None:
        b, tensors = self._b, self._matrix.tensors
        run = 2 if tensors.keys.is_multiple_of(2) else 1
        for own in self._rows():
            row = b.let("row", minimum(self.row(own), tensors.rows - 1))
            for column, pair in self._pairs(scores, own):
                for i in range(0, 2, run):
                    # Past the end it reads the last elements again, and the edges then hide them.
                    place = self._matrix.mask(row, minimum(key + column + i, tensors.keys - run))
                    for ref, value in zip(pair[i:], mask_elements(b, place, run), strict=False):
                        b.store(ref, masked(ref.load(), value))

    def _rows(self) -> Iterator[Expr]:
        return self._b.unrolled("own", self._most.shape[0])

    def _pairs(self, fragments: Tensor, own: Expr) -> Iterator[tuple[Expr, list[Ref]]]:
        for j in self._b.unrolled("j", fragments.shape[1]):
            pair = [fragments.at(own // 2, j, own % 2 * 2 + i) for i in range(2)]
            yield self._lane % 4 * 2 + j * 8, pair

    def _across_row(self, value: Ref, join: Callable[[Expr, Expr], Expr]) -> None:
        """Joins the values of the four lanes that share a row."""
        for distance in (1, 2):
            other = self._b.let("other", shuffle_xor(value.load(), distance))
            self._b.store(value, join(value.load(), other))


def exponent_scale(workload: Attention) -> float:
    """A weight is 2 to the power of this times its score's distance from the greatest."""
    return LOG2_E * (1 if _scales_first(workload) else workload.score_scale)


def _scales_first(workload: Attention) -> bool:
    """Otherwise the scale keeps the scores' order, and can join the change to base 2."""
    return workload.mask == "additive" or workload.score_scale < 0


def mask_elements(b: Builder, place: Ref, count: int) -> list[Expr]:
    """One or two neighbouring elements of a mask, as `masked` takes them."""
    word = b.let("elements", place.load(bits(count * place.type.bytes)))
    if place.type != U8:
        return unpack(word, place.type)
    return [cast(word, U32) & (0xFF << 8 * i) for i in range(count)]
