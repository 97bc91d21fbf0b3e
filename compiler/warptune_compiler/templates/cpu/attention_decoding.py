"""Attention for a few rows, as in decoding. Vectors lie along `head_dim`.

The cache is read once, where it lies, so the kernel can be as fast as the memory. While it scores
a tile's keys it prefetches their values, and while it adds those up it prefetches the next keys.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from warptune.internal.dtypes import ITEM_BYTES
from warptune.internal.integers import cdiv, round_up
from warptune.operators.attention import Attention
from warptune_compiler.intrinsics.cpu import prefetch, prefetch_l2
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, broadcast, const, maximum, minimum, vector, wrap
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.attention import LOWEST, inverse_of_total
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.attention_template import Block, CpuAttentionTemplate
from warptune_compiler.parts.cpu.instructions import FMA
from warptune_compiler.parts.cpu.microkernel import Accumulators, Microkernel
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
        return workload.largest[1] * workload.group <= _MOST_ROWS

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
            block_keys=(32,),
            prefetch=("l1",),
            split_keys=self.splits,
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
    return max(rows * others / 2, 4, (rows + others) / 2) + 0.1 * (rows + others)


class _Rows:
    """A block's queries and sums, and each row's greatest score and total weight."""

    def __init__(self, block: Block, config: Config, width: int) -> None:
        self._block, self._softmax = block, block.softmax
        self._b, self._simd = b, simd = block.softmax.b, block.softmax.simd
        self._head_dim, self._prefetch = (
            block.softmax.workload.head_dim,
            _PREFETCHES[str(config["prefetch"])],
        )
        self._rows, self._keys, self._vectors, self._size = (
            int(config[name]) for name in ("rows", "keys", "vectors", "block_keys")
        )
        count = round_up(block.rows.high, self._rows)
        self._queries, self._sums = (b.local(x, F32, [count, width]) for x in ("queries", "sums"))
        self._scores = b.local("scores", F32, [count, self._size])
        self._most, self._shrink = (
            b.local(x, F32, [count, simd.lanes]) for x in ("most", "shrink")
        )
        self._total = b.local("total", F32, [count, simd.lanes])
        for i in b.loop("i", count):
            for column in b.loop("column", width, step=simd.lanes):
                query = self._load(block.matrix.query(block.row(i)), column)
                b.store(self._queries.at(i, column), query * self._softmax.query_scale)
                b.store(self._sums.at(i, column), simd.zero)
            b.store(self._most.at(i, 0), const(LOWEST, simd.type))
            b.store(self._total.at(i, 0), simd.zero)

    def add(self, first: Expr, count: Expr) -> None:
        """Takes in a tile of keys."""
        b = self._b
        for top in b.loop("top", self._block.rows, step=self._rows):
            whole = b.let("whole", count // self._simd.lanes * self._simd.lanes)
            for key in b.loop("key", whole, step=self._simd.lanes):
                self._score(top, key, [first + key + i for i in range(self._simd.lanes)])
            with b.when(whole < count):  # past the end, the last key is scored again
                last = first + count - 1
                keys = [minimum(first + whole + i, last) for i in range(self._simd.lanes)]
                self._score(top, whole, keys)
            for i in b.loop("i", self._rows):
                self._weigh(top + i, first, count)
            for columns in self._column_runs():
                self._add_values(top, columns, first, count)

    def finish(self) -> None:
        b, simd, block = self._b, self._simd, self._block
        for i in b.loop("i", block.rows):
            total = b.let("total", simd.reduce(b, simd.load(self._total.at(i, 0))))
            block.write_weights(block.row(i), self._most[i, 0], total)
            inverse = b.let("inverse", inverse_of_total(total))
            for column in b.loop("column", self._head_dim, step=simd.lanes):
                block.write(block.row(i), column, simd.load(self._sums.at(i, column)) * inverse)

    def _score(self, top: Expr, place: Expr, keys: Sequence[Expr]) -> None:
        """A vector of scores for each row, from a few keys at a time."""
        b, simd, matrix, parts = self._b, self._simd, self._block.matrix, []
        for start in range(0, simd.lanes, self._keys):
            own = keys[start : start + self._keys]
            acc = self._zeros(len(own))
            for column in b.loop("column", self._head_dim, step=self._line, unroll=4):
                for key in own:
                    self._ask_for(matrix.value(key, column))
                for at in range(0, min(self._line, self._head_dim), simd.lanes):
                    with b.when(column + at < self._head_dim):
                        queries = [
                            simd.load(self._queries.at(top + i, column + at))
                            for i in range(self._rows)
                        ]
                        self._multiply(
                            acc, queries, [self._load(matrix.key(key), column + at) for key in own]
                        )
            parts.append(
                [
                    simd.totals(b, [acc[i, j][()] for j in range(len(own))])
                    for i in range(self._rows)
                ]
            )
        for i, row in enumerate(zip(*parts, strict=True)):
            b.store(self._scores.at(top + i, place), simd.totals(b, row, self._keys))

    def _weigh(self, i: Expr, first: Expr, count: Expr) -> None:
        """Turns a row's scores into weights."""
        b, simd, block, softmax = self._b, self._simd, self._block, self._softmax
        row, before = b.let("row", block.row(i)), b.let("before", simd.load(self._most.at(i, 0)))
        seen, most = block.matrix.seen(row), b.local("most", simd.type, fill=before)
        is_whole = seen.covers(first, count) & (count % simd.lanes).eq(0)
        with b.when(~is_whole):
            edges = [
                broadcast(x, simd.lanes) for x in (seen.first, minimum(seen.end, first + count))
            ]
            for key in b.loop("key", count, step=simd.lanes):
                keys = broadcast(first + key, simd.lanes) + vector(*map(const, range(simd.lanes)))
                self._add_to(self._scores.at(i, key), edge_biases(keys, *edges))
        for key in b.loop("key", count, step=simd.lanes):
            if softmax.workload.mask != "none":
                biases = softmax.mask_biases(block.matrix.mask(row, first + key), count - key)
                self._add_to(self._scores.at(i, key), biases)
            b.store(most.at(), maximum(most[()], simd.load(self._scores.at(i, key))))
        after = b.let("after", broadcast(simd.reduce(b, most[()], maximum), simd.lanes))
        shrink = softmax.weight(before, after)
        total = b.local("total", simd.type, fill=simd.load(self._total.at(i, 0)) * shrink)
        for key in b.loop("key", count, step=simd.lanes):
            weight = softmax.weight(simd.load(self._scores.at(i, key)), after)
            b.store(self._scores.at(i, key), weight)
            b.store(total.at(), total[()] + weight)
        for state, value in ((self._most, after), (self._shrink, shrink), (self._total, total[()])):
            b.store(state.at(i, 0), value)

    def _column_runs(self) -> Iterator[range]:
        """The vectors of a head, as many at a time as the registers hold."""
        step = self._vectors * self._simd.lanes
        for start in range(0, self._head_dim, step):
            yield range(start, min(start + step, self._head_dim), self._simd.lanes)

    def _add_values(self, top: Expr, columns: range, first: Expr, count: Expr) -> None:
        b, simd, matrix = self._b, self._simd, self._block.matrix
        acc = self._zeros(len(columns))
        for key in b.loop("key", count, unroll=2):
            for column in columns:
                if column % self._line == 0:
                    self._ask_for(matrix.key(first + key + self._size, column))
            weights = [broadcast(self._scores[top + i, key], simd.lanes) for i in range(self._rows)]
            self._multiply(
                acc, weights, [self._load(matrix.value(first + key), x) for x in columns]
            )
        for (i, j), total in acc.items():
            place, shrink = self._sums.at(top + i, columns[j]), self._shrink.at(top + i, 0)
            b.store(place, simd.load(place) * simd.load(shrink) + total[()])

    def _zeros(self, vectors: int) -> Accumulators:
        return self._kernel(vectors).zeros(self._b)

    def _multiply(self, acc: Accumulators, rows: Sequence[Expr], vectors: Sequence[Expr]) -> None:
        self._kernel(len(vectors)).step(self._b, acc, rows, vectors)

    def _kernel(self, vectors: int) -> Microkernel:
        return Microkernel(self._simd, self._rows, vectors, 1, 0, UNGATED, FMA)

    @property
    def _line(self) -> int:
        """The elements of a cache line."""
        return CACHE_LINE // self._block.matrix.tensors.k.tensor.type.bytes

    def _ask_for(self, place: Ref) -> None:
        if self._prefetch:
            self._b.do(self._prefetch(place, 0))

    def _load(self, first: Ref, column: Index) -> Expr:
        """A vector of one head, with zeros past `head_dim`."""
        return self._simd.load(first.shifted(column), self._simd.left(self._head_dim, wrap(column)))

    def _add_to(self, place: Ref, value: Expr) -> None:
        self._b.store(place, self._simd.load(place) + value)
