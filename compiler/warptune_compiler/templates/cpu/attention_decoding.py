"""Attention for a few rows, as in decoding. Vectors lie along `head_dim`.

The cache is read once, where it lies, so the kernel can be as fast as the memory. While it scores
a tile's keys it prefetches their values, and while it adds those up it prefetches the next keys.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from warptune.internal.dtypes import ITEM_BYTES
from warptune.internal.integers import cdiv, round_up
from warptune.operators.attention import Attention
from warptune_compiler.intrinsics.cpu import prefetch, prefetch_l2
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, broadcast, const, maximum, minimum, vector, wrap
from warptune_compiler.ir.intrinsic import Intrinsic
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.attention import LOWEST, Heads, inverse_of_total
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.attention_template import Block, CpuAttentionTemplate
from warptune_compiler.parts.cpu.instructions import FMA
from warptune_compiler.parts.cpu.microkernel import Microkernel
from warptune_compiler.parts.cpu.softmax import edge_biases
from warptune_compiler.parts.cpu.vectors import CACHE_LINE, Vectors
from warptune_compiler.parts.gating import UNGATED
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget

_MOST_ROWS = 32
_PREFETCHES = {"none": None, "l1": prefetch, "l2": prefetch_l2}


class CpuAttentionDecoding(CpuAttentionTemplate):
    name = "cpu_attention_decoding"

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        with self.launch(b, arguments, config, self.rows) as block:
            rows, size = _Rows(block, config, self.width), int(config["block_keys"])
            for first in b.loop("first", block.keys.end, block.keys.first, size):
                rows.add(first, b.let("count", minimum(block.keys.end - first, size)))
            rows.finish()

    # Its knobs

    @classmethod
    def applies(cls, workload: Attention, target: CpuTarget) -> bool:
        return workload.most_rows <= _MOST_ROWS

    def preferred(self) -> bool:
        return self.rows < 2 * Vectors(self.target).lanes

    def own_choices(self) -> Mapping[str, Sequence[Value]]:
        lanes = Vectors(self.target).lanes
        return {
            "rows": covering(self.rows, (1, 2, 3, 4, 5, 6, 7, 8)),
            "keys": covering(lanes, (1, 2, 4, 8, 16)),
            "vectors": covering(self.width // lanes, (1, 2, 3, 4, 5, 6, 8, 12, 16)),
            "block_keys": covering(self.workload.most_keys_seen, (16, 32, 64, 128, 256)),
            "prefetch": tuple(_PREFETCHES),
            "unroll": (1, 2, 4),
        }

    def registers(self, config: Config) -> int:
        rows = int(config["rows"])
        sides = (int(config["keys"]), int(config["vectors"]))
        return max(rows * side + min(rows, side) + 1 for side in sides)

    # Its default and its estimate

    def choose_default(self) -> Config:
        return self.fastest(
            rows=range(1, 9),
            keys=(2, 4, 8),
            vectors=(2, 3, 4, 8),
            block_keys=(32 if self.width <= 128 else 16,),
            unroll=(2,),
            prefetch=("l1",),
            split_keys=self.default_splits,
        )

    def work(self, config: Config) -> cost.Work:
        workload, lanes, size = self.workload, self.simd(config).lanes, int(config["block_keys"])
        rows, keys, vectors = (int(config[name]) for name in ("rows", "keys", "vectors"))
        across, tiles = self.width // lanes, self.matrices * cdiv(self.rows, rows)
        scoring = across * _step_cycles(rows, keys) / keys + 1.2 * rows
        adding = cdiv(across, vectors) * _step_cycles(rows, vectors)
        a_tile = rows * (40 + 2 * across)
        seen, key_bytes = (
            workload.most_keys_seen,
            2 * workload.head_dim * ITEM_BYTES[workload.dtype],
        )
        return cost.Work(
            blocks=self.blocks(config, self.rows),
            cycles=tiles * seen * (scoring + adding + a_tile / size) + self.joining_cycles(config),
            padded_flops=4 * tiles * rows * seen * self.width,
            traffic_bytes=workload.bytes_moved,
            inner_bytes=size * key_bytes,
            block_bytes=size * key_bytes + 8 * self.rows * self.width,
            bytes_in_flight=size * key_bytes / 2 * (config["prefetch"] != "none"),
            prefetches=config["prefetch"] != "none",
        )


def _step_cycles(rows: int, others: int) -> float:
    """Of a tile of multiply-adds: bound by the multipliers, their latency, or the loads."""
    return max(rows * others / 2, 4, (rows + others) / 2) + 0.1 * rows + 0.3 * others


@dataclass(frozen=True)
class _Lookahead:
    """Prefetches a tile of keys or values, at the pace at which the loops read another tile.

    Where a step takes several cache lines, they come from as many streams, which outrun one.
    """

    b: Builder
    instruction: Intrinsic | None
    heads: Heads
    first: Ref
    size: int  # of the tile, in keys
    passes: int  # that the loops make over a tile, one for each tile of rows
    current: Expr  # the number of this pass

    def fetch(self, done: Index, step: Expr, length: int) -> None:
        """For a loop that reads `length` elements a step, and starts with `done` of the tile."""
        if self.instruction is None:
            return
        head_dim, pitch, bytes = self.heads.head_dim, self.heads.pitch, self.first.type.bytes
        streams = min(
            1 << (cdiv(length * bytes, self.passes * CACHE_LINE) - 1).bit_length(), self.size
        )
        pace = streams * self.passes
        offset = (self.current * (self.size * head_dim) + done) // pace + step * cdiv(length, pace)
        if pitch != head_dim:
            offset = offset // head_dim * pitch + offset % head_dim
        place = self.first.shifted(self.b.let("ahead", offset))
        for key in range(0, self.size, self.size // streams):
            self.b.do(self.instruction(place, key * pitch * bytes))


class _Rows:
    """A block's queries and sums, and each row's greatest score and total weight."""

    def __init__(self, block: Block, config: Config, width: int) -> None:
        self._block, self._softmax = block, block.softmax
        self._prefetch, self._unroll = _PREFETCHES[str(config["prefetch"])], int(config["unroll"])
        self._b, self._simd = b, simd = block.softmax.b, block.softmax.simd
        self._head_dim = block.softmax.workload.head_dim
        self._rows, self._keys, self._vectors, self._size = (
            int(config[name]) for name in ("rows", "keys", "vectors", "block_keys")
        )
        count = round_up(block.rows.high, self._rows)
        self._queries, self._sums = (b.local(x, F32, [count, width]) for x in ("queries", "sums"))
        self._scores = b.local("scores", F32, [count, self._size])
        self._most, self._total = (b.local(x, F32, [count, simd.lanes]) for x in ("most", "total"))
        for i in b.loop("i", count):
            for column in b.loop("column", width, step=simd.lanes):
                query = self._load(block.matrix.query(block.row(i)), column)
                b.store(self._queries.at(i, column), query * self._softmax.query_scale)
                b.store(self._sums.at(i, column), simd.zero)
            b.store(self._most.at(i, 0), const(LOWEST, simd.type))
            b.store(self._total.at(i, 0), simd.zero)

    def add(self, first: Expr, count: Expr) -> None:
        """Takes in a tile of keys."""
        b, lanes, matrix = self._b, self._simd.lanes, self._block.matrix
        for top in b.loop("top", self._block.rows, step=self._rows):
            values = self._lookahead(matrix.tensors.v, matrix.value(first), top)
            next_keys = self._lookahead(matrix.tensors.k, matrix.key(first + self._size), top)
            whole = b.let("whole", count // lanes * lanes)
            for key in b.loop("key", whole, step=lanes):
                self._score(top, key, [first + key + i for i in range(lanes)], values)
            with b.when(whole < count):  # past the end, the last key is scored again
                keys = [first + minimum(whole + i, count - 1) for i in range(lanes)]
                self._score(top, whole, keys, None)
            for i in b.loop("i", self._rows):
                self._hide(top + i, first, count)
                self._weigh(top + i, count)
            for columns in self._column_runs():
                self._add_values(top, columns, first, count, next_keys)

    def finish(self) -> None:
        b, simd, block = self._b, self._simd, self._block
        for i in b.loop("i", block.rows):
            total = b.let("total", simd.reduce(b, simd.load(self._total.at(i, 0))))
            block.write_weights(block.row(i), self._most[i, 0], total)
            inverse = b.let("inverse", inverse_of_total(total))
            for column in b.loop("column", self._head_dim, step=simd.lanes):
                block.write(block.row(i), column, simd.load(self._sums.at(i, column)) * inverse)

    def _score(self, top: Expr, place: Expr, keys: list[Expr], ahead: _Lookahead | None) -> None:
        """A vector of scores for each row, from a few keys at a time."""
        b, simd, kernel, parts = self._b, self._simd, self._kernel(self._keys), []
        rows, whole = range(self._rows), self._head_dim // simd.lanes
        for start in range(0, simd.lanes, self._keys):
            acc = kernel.zeros(b)
            own = [self._block.matrix.key(key) for key in keys[start : start + self._keys]]
            for first, stop in ((0, whole), (whole, cdiv(self._head_dim, simd.lanes))):
                for step in b.loop("step", stop, first, unroll=self._unroll):
                    if ahead:
                        ahead.fetch((place + start) * self._head_dim, step, len(own) * simd.lanes)
                    column = step * simd.lanes
                    queries = [simd.load(self._queries.at(top + i, column)) for i in rows]
                    kernel.step(b, acc, queries, [self._load(key, column) for key in own])
            parts.append([simd.totals(b, [acc[i, j][()] for j in range(len(own))]) for i in rows])
        for i, row in enumerate(zip(*parts, strict=True)):
            b.store(self._scores.at(top + i, place), simd.totals(b, row, self._keys))

    def _hide(self, i: Expr, first: Expr, count: Expr) -> None:
        """Applies the edges and the mask to a row's scores."""
        b, simd, matrix = self._b, self._simd, self._block.matrix
        row = b.let("row", self._block.row(i))
        seen = matrix.seen(row)
        with b.when(~(seen.covers(first, count) & (count % simd.lanes).eq(0))):
            ends = (seen.first, minimum(seen.end, first + count))
            edges = [broadcast(each, simd.lanes) for each in ends]
            for key in b.loop("key", count, step=simd.lanes):
                keys = broadcast(first + key, simd.lanes) + vector(*map(const, range(simd.lanes)))
                self._add_to(self._scores.at(i, key), edge_biases(keys, *edges))
        if self._softmax.workload.mask != "none":
            for key in b.loop("key", count, step=simd.lanes):
                biases = self._softmax.mask_biases(matrix.mask(row, first + key), count - key)
                self._add_to(self._scores.at(i, key), biases)

    def _weigh(self, i: Expr, count: Expr) -> None:
        """Turns a row's scores into weights."""
        b, simd, most, total = self._b, self._simd, self._most.at(i, 0), self._total.at(i, 0)
        own = b.local("own", simd.type, fill=simd.load(most))
        for key in b.loop("key", count, step=simd.lanes):
            b.store(own.at(), maximum(own[()], simd.load(self._scores.at(i, key))))
        greatest = b.let("greatest", simd.reduce(b, own[()], maximum))
        with b.when(greatest > most.load()):  # rare, so the weights need not wait for the answer
            shrink = self._softmax.weight(simd.load(most), broadcast(greatest, simd.lanes))
            b.store(most, broadcast(greatest, simd.lanes))
            b.store(total, simd.load(total) * shrink)
            for column in b.loop("column", self._head_dim, step=simd.lanes):
                b.store(self._sums.at(i, column), simd.load(self._sums.at(i, column)) * shrink)
        for key in b.loop("key", count, step=simd.lanes):
            weight = self._softmax.weight(simd.load(self._scores.at(i, key)), simd.load(most))
            b.store(self._scores.at(i, key), weight)
            self._add_to(total, weight)

    def _column_runs(self) -> Iterator[range]:
        """The vectors of a head, as many at a time as the registers hold."""
        step = self._vectors * self._simd.lanes
        for start in range(0, self._head_dim, step):
            yield range(start, min(start + step, self._head_dim), self._simd.lanes)

    def _add_values(
        self, top: Expr, columns: range, first: Expr, count: Expr, ahead: _Lookahead
    ) -> None:
        b, simd, kernel = self._b, self._simd, self._kernel(len(columns))
        acc = kernel.zeros(b)
        for key in b.loop("key", count, unroll=self._unroll):
            ahead.fetch(self._size * columns.start, key, columns.stop - columns.start)
            value = self._block.matrix.value(first + key)
            weights = [broadcast(self._scores[top + i, key], simd.lanes) for i in range(self._rows)]
            kernel.step(b, acc, weights, [self._load(value, column) for column in columns])
        for (i, j), total in acc.items():
            self._add_to(self._sums.at(top + i, columns[j]), total[()])

    def _kernel(self, vectors: int) -> Microkernel:
        return Microkernel(self._simd, self._rows, vectors, 1, 0, UNGATED, FMA)

    def _lookahead(self, heads: Heads, first: Ref, top: Expr) -> _Lookahead:
        passes, current = cdiv(self._block.rows.high, self._rows), top // self._rows
        return _Lookahead(self._b, self._prefetch, heads, first, self._size, passes, current)

    def _load(self, first: Ref, column: Index) -> Expr:
        """A vector of one head, with zeros past `head_dim`."""
        return self._simd.load(first.shifted(column), self._simd.left(self._head_dim, wrap(column)))

    def _add_to(self, place: Ref, value: Expr) -> None:
        self._b.store(place, self._simd.load(place) + value)
