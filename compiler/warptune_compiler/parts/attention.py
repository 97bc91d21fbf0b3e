"""Attention's tensors as every target's kernels see them, whatever their layouts.

The heads that share a kv head are one matrix of *rows*, so that a tile of keys is read once for
all of them. Row r is the query at position `r // group`, of the kv head's head `r % group`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from warptune.operators.attention import Attention, ordered
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, ceil_div, const, maximum, minimum, select
from warptune_compiler.ir.facts import Facts
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import F32, I32, U32
from warptune_compiler.parts.template import Arguments

LOG2_E = math.log2(math.e)

HIDDEN = bitcast(const(0xFF800000, U32), F32)
"""The score of a key that is not seen: minus infinity."""

LOWEST = -3.4028234663852886e38
"""Where a row's running maximum starts. It is finite, so that `HIDDEN` less it is no NaN."""


@dataclass(frozen=True)
class Heads:
    """Some heads of a tensor, from its head `first` on."""

    tensor: Tensor
    layout: str
    first: int = 0

    @property
    def head_dim(self) -> int:
        return self.tensor.shape[3].high

    @property
    def pitch(self) -> int:
        """The elements from one position to the next."""
        return self.head_dim * (1 if self.layout == "bhld" else self.tensor.shape[2].high)

    def at(self, item: Index, head: Index, position: Index, element: Index = 0) -> Ref:
        return self.tensor.at(*ordered((item, head + self.first, position, element), self.layout))


class Span(NamedTuple):
    """The keys from `first` up to `end`, that excluded."""

    first: Expr
    end: Expr

    def has(self, key: Expr) -> Expr:
        return (self.first <= key) & (key < self.end)

    def covers(self, key: Expr, count: Index) -> Expr:
        return (self.first <= key) & (key + count <= self.end)

    def share(self, b: Builder, index: Expr, shares: int, step: int) -> Span:
        """One of about equal shares, each of which starts at a multiple of `step`."""
        first = b.let("first_key", self.first // step * step)
        if shares == 1:
            return Span(first, b.let("end_key", self.end))
        each = b.let("each", ceil_div(self.end - first, step * shares) * step)
        first = b.let("first_key", first + index * each)
        return Span(first, b.let("end_key", maximum(minimum(first + each, self.end), first)))


class AttentionTensors:
    def __init__(self, workload: Attention, arguments: Arguments) -> None:
        self.workload, self.arguments = workload, arguments
        self.out = Heads(arguments["out"], workload.layout)
        if workload.layout == "packed":
            starts = (0, workload.heads, workload.heads + workload.key_heads)
            self.q, self.k, self.v = (Heads(arguments["qkv"], "blhd", at) for at in starts)
        else:
            layout = workload.key_layout
            self.q = Heads(arguments["q"], workload.layout)
            self.k, self.v = Heads(arguments["k"], layout), Heads(arguments["v"], layout)
        self.batch, _, self.queries, _ = ordered(self.q.tensor.shape, self.q.layout)
        self.keys = ordered(self.k.tensor.shape, self.k.layout)[2]
        self.matrices = self.batch * workload.key_heads
        self.rows = self.queries * workload.group  # of each matrix

    def matrix(self, b: Builder, index: Expr) -> RowMatrix:
        """The rows of one kv head of one batch item."""
        kv_heads, index = self.workload.key_heads, b.let("matrix", index)
        item, kv_head = b.let("item", index // kv_heads), b.let("kv_head", index % kv_heads)
        return RowMatrix(self, index, item, kv_head, b.let("length", self._length(item)))

    def _length(self, item: Expr) -> Expr:
        """A length outside the tensors is cut to them."""
        if not self.workload.lengths:
            return self.keys
        stated = bitcast(self.arguments["lengths"][item], I32)
        return replace(minimum(maximum(stated, 0), self.keys), facts=Facts(0, self.keys.high))


@dataclass(frozen=True)
class RowMatrix:
    tensors: AttentionTensors
    index: Expr  # among all of the call's matrices
    item: Expr
    kv_head: Expr
    length: Expr  # how many keys exist

    def query(self, row: Expr, element: Index = 0) -> Ref:
        return self.tensors.q.at(self.item, *self._place(row), element)

    def result(self, row: Expr, element: Index = 0) -> Ref:
        return self.tensors.out.at(self.item, *self._place(row), element)

    def key(self, position: Index, element: Index = 0) -> Ref:
        return self.tensors.k.at(self.item, self.kv_head, position, element)

    def value(self, position: Index, element: Index = 0) -> Ref:
        return self.tensors.v.at(self.item, self.kv_head, position, element)

    def mask(self, row: Expr, key: Index = 0) -> Ref:
        axes, indices = self.tensors.workload.mask_axes, (self.item, *self._place(row), key)
        pairs = zip("bhqk", indices, strict=True)
        return self.tensors.arguments["mask"].at(*(i if axis in axes else 0 for axis, i in pairs))

    def seen(self, row: Expr) -> Span:
        """What `lengths`, causality and the window leave to a row. Later rows see later keys."""
        workload, end = self.tensors.workload, self.length
        if workload.causal:
            later = self.tensors.queries - 1 - row // workload.group
            end = maximum(end - maximum(later, 0), 0)
        return Span(maximum(end - workload.window, 0) if workload.window else const(0), end)

    def seen_by_any(self, first_row: Expr, last_row: Expr) -> Span:
        return Span(self.seen(first_row).first, self.seen(last_row).end)

    def seen_by_all(self, first_row: Expr, last_row: Expr) -> Span:
        return Span(self.seen(last_row).first, self.seen(first_row).end)

    def _place(self, row: Expr) -> tuple[Expr, Expr]:
        """A row's head and position."""
        group = self.tensors.workload.group
        return self.kv_head * group + row % group, row // group


def masked(score: Expr, mask: Expr) -> Expr:
    """A scaled score with an element of the mask, which is a float32 or else a byte."""
    return score + mask if mask.type == F32 else select(mask.eq(0), HIDDEN, score)


def inverse_of_total(total: Expr) -> Expr:
    """A row's greatest weight is 1. So a smaller total is 0, of a row that is to give zeros."""
    return 1.0 / maximum(total, 1.0)
