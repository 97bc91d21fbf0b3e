"""A panel of attention's rows, with a row in each lane, and the tiles of keys that it takes in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.intrinsics.cpu import prefetch_l2
from warptune_compiler.ir.expr import Expr, broadcast, const, maximum, minimum
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import F32, I32
from warptune_compiler.parts.attention import HIDDEN, LOWEST, Span, inverse_of_total
from warptune_compiler.parts.cpu.attention_template import Block
from warptune_compiler.parts.cpu.microkernel import Microkernel, Row
from warptune_compiler.parts.cpu.packing import copy_block, transpose_block
from warptune_compiler.parts.cpu.softmax import edge_biases
from warptune_compiler.parts.cpu.vectors import CACHE_LINE


class KeyTile(NamedTuple):
    """Some keys and their values, in float32."""

    keys: Span
    size: int  # the most keys that it has
    key: Callable[[Expr], Ref]
    value: Callable[[Expr], Ref]
    pitch: int


def key_tile(block: Block, keys: Span, size: int, copies: Tensor | None) -> KeyTile:
    """Where they lie, or widened and side by side in `copies`."""
    matrix, softmax = block.matrix, block.softmax
    if copies is None:
        return KeyTile(keys, size, matrix.key, matrix.value, matrix.tensors.v.pitch)

    def copied(half: int, source: Callable[[Expr, Expr], Ref]) -> Callable[[Expr], Ref]:
        copy_block(
            softmax.b,
            softmax.simd,
            lambda i, column: copies.at(block.thread, half, i, column),
            lambda i, column: source(keys.first + i, column),
            keys.end - keys.first,
            const(softmax.workload.head_dim),
        )
        return lambda key: copies.at(block.thread, half, key - keys.first, 0)

    return KeyTile(
        keys, size, copied(0, matrix.key), copied(1, matrix.value), copies.shape[-1].high
    )


class TileLookahead:
    """Prefetches during a tile: the next tile or, in the last, the result and the next block.

    Each of the tile's micro-kernels of scores asks for a few rows.
    """

    def __init__(self, block: Block, tile: KeyTile, kernel: Microkernel, block_rows: int) -> None:
        self._block, self._tile, self._block_rows = block, tile, block_rows
        self._steps = cdiv(tile.size, kernel.rows)  # of each panel
        self._turns = self._steps * block_rows // kernel.width

    def fetch(self, panel: Expr, step: Expr) -> None:
        block, following, end = self._block, self._block.following, self._tile.keys.end
        assert following is not None
        b = block.softmax.b
        turn = b.let("turn", panel * self._steps + step)
        for is_last in b.either(end >= block.keys.end):
            owner, first = (following, following.keys.first) if is_last else (block, end)
            for key in self._share(turn, self._tile.size):
                self._ask_for(owner.matrix.key(first + key), owner.matrix.value(first + key))
            for i in self._share(turn, self._block_rows) if is_last else ():
                query = following.matrix.query(following.top + i)
                self._ask_for(query, block.matrix.result(block.top + i))

    def _share(self, turn: Expr, count: int) -> Iterator[Expr]:
        each = cdiv(count, self._turns)
        return self._block.softmax.b.loop("ahead", minimum(turn * each + each, count), turn * each)

    def _ask_for(self, *rows: Ref) -> None:
        softmax = self._block.softmax
        for row in rows:
            for line in range(0, softmax.workload.head_dim * row.type.bytes, CACHE_LINE):
                softmax.b.do(prefetch_l2(row, line))


class RowPanel:
    """Its state lasts from tile to tile. Every line of it has an element for each of its rows."""

    def __init__(self, block: Block, kernel: Microkernel, state: Tensor, index: Expr) -> None:
        self._block, self._kernel, self._index = block, kernel, index
        self._b, self._simd, self._softmax = block.softmax.b, kernel.simd, block.softmax
        self._head_dim, self._first = block.softmax.workload.head_dim, index * kernel.width
        self._queries, self._sums = (state.at(block.thread, index, i, 0, 0) for i in range(2))
        self._most, self._total = (
            self._line(self._sums, state.shape[3] - i) for i in (1, 2)
        )  # after the sums

    def start(self) -> None:
        b, simd, block = self._b, self._simd, self._block
        transpose_block(
            b,
            simd,
            lambda element, i: self._line(self._queries, element).shifted(i),
            lambda element, i: block.matrix.query(block.row(self._first + i), element),
            const(self._head_dim),
            const(self._kernel.width),
        )
        for i in b.loop(
            "i", round_up(self._head_dim, simd.lanes) * self._kernel.width, 0, simd.lanes
        ):
            query = self._queries.shifted(i)
            b.store(query, simd.load(query) * self._softmax.query_scale)
            b.store(self._sums.shifted(i), simd.zero)
        for at in self._vectors:
            b.store(self._most.shifted(at), const(LOWEST, simd.type))
            b.store(self._total.shifted(at), simd.zero)

    def add(self, tile: KeyTile, lookahead: TileLookahead | None) -> None:
        """Takes in those of the tile's keys that any of its rows sees."""
        b, block, kernel = self._b, self._block, self._kernel
        ends = [b.let("row", block.row(self._first + i)) for i in (0, kernel.width - 1)]
        seen = block.matrix.seen_by_any(*ends)
        first = b.let("first", maximum(tile.keys.first, seen.first))
        count = b.let("keys", minimum(tile.keys.end, seen.end) - first)
        shape = [round_up(tile.size, kernel.rows) + self._simd.lanes, kernel.width]
        with b.when(count > 0):
            biases = (
                None if self._softmax.workload.mask == "none" else b.local("biases", F32, shape)
            )
            with b.when(const(True) if biases is None else self._read_mask(biases, first, count)):
                scores = b.local("scores", F32, shape)
                self._score(scores, tile, first, count, lookahead)
                with b.when(~block.matrix.seen_by_all(*ends).covers(first, count)):
                    self._hide_edges(scores, first, count)
                self._add_values(scores, tile, first, count, self._weigh(scores, biases, count))

    def finish(self) -> None:
        b, simd, block = self._b, self._simd, self._block
        rows = minimum(block.rows - self._first, self._kernel.width)
        for i in b.loop("i", rows):
            most, total = (each.shifted(i).load() for each in (self._most, self._total))
            block.write_weights(block.row(self._first + i), most, total)
        for i in b.loop("i", rows, step=simd.lanes):
            inverse = b.let("inverse", inverse_of_total(simd.load(self._total.shifted(i))))
            own = [b.let("row", block.row(self._first + i + j)) for j in range(simd.lanes)]
            for column in b.loop("column", self._head_dim, step=simd.lanes):
                places = (self._line(self._sums, column + j).shifted(i) for j in range(simd.lanes))
                lines = [b.let("line", simd.load(place) * inverse) for place in places]
                for row, values in zip(own, simd.transpose(b, lines), strict=True):
                    block.write(row, column, values)

    def _score(
        self,
        scores: Tensor,
        tile: KeyTile,
        first: Expr,
        count: Expr,
        lookahead: TileLookahead | None,
    ) -> None:
        b, kernel = self._b, self._kernel
        for i in b.loop("i", count, step=kernel.rows):
            if lookahead:
                lookahead.fetch(self._index, i // kernel.rows)
            keys = [b.let("key", first + minimum(i + j, count - 1)) for j in range(kernel.rows)]
            acc, rows = kernel.zeros(b), [Row(tile.key(key)) for key in keys]
            panel = kernel.panel_from(self._queries)
            kernel.accumulate(b, acc, rows, panel, const(self._head_dim), None)
            for (j, vector), total in acc.items():
                b.store(scores.at(i + j, vector * self._simd.lanes), total[()])

    def _weigh(self, scores: Tensor, biases: Tensor | None, count: Expr) -> list[Expr]:
        """Turns the scores into weights. Gives the factors by which the earlier sums shrink."""
        b, simd, softmax = self._b, self._simd, self._softmax
        before = [b.let("before", simd.load(self._most.shifted(i))) for i in self._vectors]
        most = [b.local("most", simd.type, fill=each) for each in before]
        for key in b.loop("key", count, unroll=2):
            for i, own in zip(self._vectors, most, strict=True):
                score = simd.load(scores.at(key, i))
                if biases is not None:
                    b.store(scores.at(key, i), score + simd.load(biases.at(key, i)))
                b.store(own.at(), maximum(own[()], score))
        shrinks = [softmax.weight(old, new[()]) for old, new in zip(before, most, strict=True)]
        for i, own, shrink in zip(self._vectors, most, shrinks, strict=True):
            total = b.local("total", simd.type, fill=simd.load(self._total.shifted(i)) * shrink)
            for key in b.loop("key", count, unroll=4):
                weight = softmax.weight(simd.load(scores.at(key, i)), own[()])
                b.store(scores.at(key, i), weight)
                b.store(total.at(), total[()] + weight)
            b.store(self._most.shifted(i), own[()])
            b.store(self._total.shifted(i), total[()])
        return shrinks

    def _add_values(
        self, weights: Tensor, tile: KeyTile, first: Expr, count: Expr, shrinks: Sequence[Expr]
    ) -> None:
        b, simd, size = self._b, self._simd, self._kernel.rows
        whole = self._head_dim // size * size
        for rows, start, stop in (
            (size, 0, whole),
            (self._head_dim - whole, whole, self._head_dim),
        ):
            kernel = replace(self._kernel, rows=rows)
            for column in b.loop("column", stop, start, size, unroll=1):
                places = {
                    (i, j): self._line(self._sums, column + i).shifted(j * simd.lanes)
                    for i in range(rows)
                    for j in range(kernel.vectors)
                }
                acc = kernel.zeros(b)
                values = [
                    Row(tile.value(first).shifted(column + i), tile.pitch) for i in range(rows)
                ]
                kernel.accumulate(b, acc, values, kernel.panel_from(weights.at(0, 0)), count, None)
                for at, place in places.items():
                    b.store(place, simd.load(place) * shrinks[at[1]] + acc[at][()])

    def _hide_edges(self, scores: Tensor, first: Expr, count: Expr) -> None:
        b, simd, block = self._b, self._simd, self._block
        edges = b.local("edges", I32, [2, self._kernel.width])
        for row in b.loop("row", self._kernel.width):
            for side, edge in enumerate(block.matrix.seen(block.row(self._first + row))):
                b.store(edges.at(side, row), edge)
        for key in b.loop("key", count):
            for i in self._vectors:
                own = (edges.at(side, i).load(I32.x(simd.lanes)) for side in range(2))
                bias = edge_biases(broadcast(first + key, simd.lanes), *own)
                b.store(scores.at(key, i), simd.load(scores.at(key, i)) + bias)

    def _read_mask(self, biases: Tensor, first: Expr, count: Expr) -> Expr:
        """Fills in the biases. Gives whether they leave any of these keys to any row."""
        b, simd, block, softmax = self._b, self._simd, self._block, self._softmax
        most, workload = (
            b.local("most", simd.type, fill=broadcast(HIDDEN, simd.lanes)),
            softmax.workload,
        )
        if "q" not in workload.mask_axes and ("h" not in workload.mask_axes or workload.group == 1):
            for key in b.loop("key", count):
                bias = softmax.mask_bias(block.matrix.mask(block.top, first + key))
                bias = b.let("bias", broadcast(bias, simd.lanes))
                b.store(most.at(), maximum(most[()], bias))
                for at in self._vectors:
                    b.store(biases.at(key, at), bias)
        else:
            for i in b.loop("i", self._kernel.width, step=simd.lanes):
                rows = [b.let("row", block.row(self._first + i + j)) for j in range(simd.lanes)]
                for key, left in simd.each_vector(b, "key", count):
                    places = (block.matrix.mask(row, first + key) for row in rows)
                    lines = [b.let("line", softmax.mask_biases(at, left)) for at in places]
                    for j, line in enumerate(simd.transpose(b, lines)):
                        b.store(most.at(), maximum(most[()], line))
                        b.store(biases.at(key + j, i), line)
        return simd.reduce(b, most[()], maximum) >= LOWEST

    @property
    def _vectors(self) -> range:
        """Where each vector of a line starts."""
        return range(0, self._kernel.width, self._simd.lanes)

    def _line(self, first: Ref, index: Index) -> Ref:
        return first.shifted(index * self._kernel.width)
