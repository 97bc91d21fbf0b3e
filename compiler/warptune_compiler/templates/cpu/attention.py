"""Attention for many rows, such as a prompt's. Each lane of a vector has a row of its own.

So the softmax never adds across lanes, and keys and values are broadcast from where they lie. Both
products are the matmul's micro-kernel: k times the transposed queries, and the transposed v times
the weights. A *panel* is the rows that one micro-kernel holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from warptune.internal.dtypes import ITEM_BYTES
from warptune.internal.integers import cdiv, round_up
from warptune_compiler.intrinsics.cpu import prefetch_l2
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, broadcast, ceil_div, const, maximum, minimum
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import F32, I32
from warptune_compiler.parts.attention import HIDDEN, LOWEST, Span, inverse_of_total
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.attention_template import Block, CpuAttentionTemplate
from warptune_compiler.parts.cpu.instructions import FMA
from warptune_compiler.parts.cpu.microkernel import Microkernel, Row
from warptune_compiler.parts.cpu.packing import copy_block, odd_lines, transpose_block
from warptune_compiler.parts.cpu.softmax import edge_biases
from warptune_compiler.parts.cpu.vectors import CACHE_LINE, Vectors
from warptune_compiler.parts.gating import UNGATED
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value

_SOFTMAX_CYCLES = 7  # for a vector of scores
_TRANSPOSING_CYCLES = 5  # for a vector


class CpuAttention(CpuAttentionTemplate):
    name = "cpu_attention"

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        kernel, size, threads = self._kernel(config), self._keys(config), int(config["threads"])
        block_rows = self._block_rows(config)
        shape = [threads, block_rows // kernel.width, 2, self.width + 2, kernel.width]
        state, copies = b.workspace("panels", F32, shape), None
        if config["copy"]:
            copies = b.workspace("copies", F32, [threads, 2, size, odd_lines(self.width)])
        with self.launch(b, arguments, config, block_rows) as block:
            count = b.let("count", ceil_div(block.rows, kernel.width))

            def panels() -> Iterator[_Panel]:
                return (_Panel(block, kernel, state, i) for i in b.loop("panel", count))

            for panel in panels():
                panel.start()
            for start in b.loop("start", block.keys.end, block.keys.first, size):
                keys = Span(start, b.let("end", minimum(start + size, block.keys.end)))
                tile = _tile(block, keys, size, copies)
                lookahead = (
                    _Lookahead(block, tile, kernel, block_rows) if config["prefetch"] else None
                )
                for panel in panels():
                    panel.add(tile, lookahead)
            for panel in panels():
                panel.finish()

    # Its knobs

    def own_choices(self) -> Mapping[str, Sequence[Value]]:
        vectors = cdiv(self.rows, Vectors(self.target).lanes)
        return {
            "rows": (4, 5, 6, 8, 12, 14),
            "vectors": covering(vectors, (1, 2, 3, 4)),
            "unroll": (1, 2, 4, 8),
            "block_rows": covering(self.rows, (16, 32, 64, 128, 256, 512, 1024)),
            "block_keys": covering(self.workload.most_keys_seen, (32, 48, 64, 96, 128, 192, 256)),
            "copy": (False, True) if self.workload.dtype == "float32" else (True,),
            "prefetch": (False, True),
        }

    def registers(self, config: Config) -> int:
        return self._kernel(config).registers

    def _kernel(self, config: Config) -> Microkernel:
        return Microkernel.of(self.simd(config), {**config, "prefetch": 0}, UNGATED, FMA)

    def _block_rows(self, config: Config) -> int:
        return cost.evened(self.rows, int(config["block_rows"]), self._kernel(config).width)

    def _keys(self, config: Config) -> int:
        """Of a tile."""
        keys = self.workload.most_keys_seen
        return cost.evened(keys, int(config["block_keys"]), int(config["rows"]))

    # Its default and its estimate

    def choose_default(self) -> Config:
        return self.fastest(
            rows=(4, 6, 8, 12),
            vectors=(1, 2, 3, 4),
            unroll=(2,),
            block_rows=(32, 128, 512),
            block_keys=(96,),
            copy=(self._is_strided,),
            prefetch=(True,),
            split_keys=self.splits,
        )

    @property
    def _is_strided(self) -> bool:
        return (self.workload.kv_layout or self.workload.layout) != "bhld"

    def work(self, config: Config) -> cost.Work:
        workload, kernel, size = self.workload, self._kernel(config), self._keys(config)
        block_rows, head_dim = self._block_rows(config), workload.head_dim
        blocks, splits = self.blocks(config, block_rows), int(config["split_keys"])
        panels = self.matrices * cdiv(self.rows, kernel.width)
        keys, copied = self.keys_a_row, self.keys_a_row
        if workload.causal:  # rows that go together also take the keys along their diagonal
            keys += min(kernel.width, self.rows) / workload.group / 2
            copied += min(block_rows, self.rows) / workload.group / 2
        step = kernel.cycles(kernel.rows, 0.5) / kernel.rows
        a_key = 2 * head_dim * step + kernel.vectors * (_SOFTMAX_CYCLES + 2 * head_dim / size)
        ends = 2 * self.width * kernel.vectors * _TRANSPOSING_CYCLES * splits
        key_bytes = 2 * head_dim * ITEM_BYTES[workload.dtype]
        traffic = blocks / splits * copied * key_bytes
        copying = traffic / 16 if config["copy"] else 0.0
        if self._is_strided and not config["copy"]:
            a_key *= 1.1
        return cost.Work(
            blocks=blocks,
            cycles=panels * (keys * a_key + ends) + copying + self.joining_cycles(config),
            padded_flops=4 * panels * kernel.width * keys * head_dim,
            traffic_bytes=traffic + self.matrices * self.rows * key_bytes,
            inner_bytes=4 * (kernel.width * (size + head_dim) + size * head_dim),
            block_bytes=8 * self.width * (block_rows + size),
            bytes_in_flight=size * key_bytes * int(config["prefetch"]),
            prefetches=bool(config["prefetch"]),
        )


class _Tile(NamedTuple):
    """Some keys and their values, in float32."""

    keys: Span
    size: int  # the most keys that it has
    key: Callable[[Expr], Ref]
    value: Callable[[Expr], Ref]
    pitch: int


def _tile(block: Block, keys: Span, size: int, copies: Tensor | None) -> _Tile:
    """Where they lie, or widened and side by side in `copies`."""
    matrix, softmax = block.matrix, block.softmax
    if copies is None:
        return _Tile(keys, size, matrix.key, matrix.value, matrix.tensors.v.pitch)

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

    return _Tile(keys, size, copied(0, matrix.key), copied(1, matrix.value), copies.shape[-1].high)


class _Lookahead:
    """Prefetches during a tile: the next tile or, in the last, the result and the next block.

    Each of the tile's micro-kernels of scores asks for a few rows.
    """

    def __init__(self, block: Block, tile: _Tile, kernel: Microkernel, block_rows: int) -> None:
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


class _Panel:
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
        for i in self._vectors:
            b.store(self._most.shifted(i), const(LOWEST, simd.type))
            b.store(self._total.shifted(i), simd.zero)

    def add(self, tile: _Tile, lookahead: _Lookahead | None) -> None:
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
        self, scores: Tensor, tile: _Tile, first: Expr, count: Expr, lookahead: _Lookahead | None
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
        self, weights: Tensor, tile: _Tile, first: Expr, count: Expr, shrinks: Sequence[Expr]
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
        for i in b.loop("i", self._kernel.width):
            for side, edge in enumerate(block.matrix.seen(block.row(self._first + i))):
                b.store(edges.at(side, i), edge)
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
                for i in self._vectors:
                    b.store(biases.at(key, i), bias)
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
