"""What the CPU's attention templates share: the blocks, and the joining of split keys."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from warptune.internal.integers import cdiv, round_up
from warptune.operators.attention import Attention
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, broadcast, ceil_div, maximum, minimum
from warptune_compiler.ir.memory import Index, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.attention import (
    LOWEST,
    AttentionTensors,
    RowMatrix,
    Span,
    inverse_of_total,
)
from warptune_compiler.parts.cpu.softmax import Softmax
from warptune_compiler.parts.cpu.template import ThreadedTemplate
from warptune_compiler.parts.cpu.vectors import CACHE_LINE, Vectors
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_SPLIT_ROWS = 256
_EVEN_ENOUGH = 0.9  # of the threads' time, spent on blocks
_FEWEST_KEYS = 32  # in a share


@dataclass(frozen=True)
class Block:
    """Some rows of one matrix, and a share of the keys that they see."""

    softmax: Softmax
    matrix: RowMatrix
    top: Expr
    rows: Expr
    keys: Span
    thread: Expr
    share: Expr
    partial: Tensor | None  # where its rows go, if the keys are split
    following: Block | None  # the one that this thread is likely to take next

    def row(self, index: Index) -> Expr:
        """One of its rows. Past the last, it is the last again."""
        return self.top + minimum(index, self.rows - 1)

    def write_weights(self, row: Expr, most: Expr, total: Expr) -> None:
        """The greatest score of a row, and the total of its weights."""
        if self.partial is not None:
            width = self.partial.shape[-1]
            for column, value in ((width - 2, most), (width - 1, total)):
                self.softmax.b.store(self.partial.at(*self._place(row), column), value)

    def write(self, row: Expr, column: Expr, values: Expr) -> None:
        """A vector of a row's sums, times `inverse_of_total` of its total."""
        if self.partial is None:
            _write(self.softmax, self.matrix, row, column, values)
        else:
            self.softmax.b.store(self.partial.at(*self._place(row), column), values)

    def _place(self, row: Expr) -> tuple[Expr, Expr, Expr]:
        return self.matrix.index, self.share, row


class CpuAttentionTemplate(ThreadedTemplate[Attention]):
    operators = (Attention,)

    @abstractmethod
    def own_choices(self) -> Mapping[str, Sequence[Value]]: ...

    @cached_property
    def rows(self) -> int:
        """Of each matrix, at the sizes that are tuned."""
        return self.workload.sizes[1] * self.workload.group

    @cached_property
    def matrices(self) -> int:
        return self.workload.sizes[0] * self.workload.key_heads

    @cached_property
    def width(self) -> int:
        """`head_dim`, in whole vectors."""
        return round_up(self.workload.head_dim, Vectors(self.target).lanes)

    @cached_property
    def keys_a_row(self) -> float:
        """How many keys a row sees, on average."""
        return self.workload.flops / (4 * self.workload.head_dim * self.matrices * self.rows)

    @cached_property
    def splits(self) -> tuple[int, ...]:
        """Into how many shares it is worth splitting the keys."""
        most = min(2 * self.target.threads, self.workload.most_keys_seen // _FEWEST_KEYS)
        return covering(most, _SPLITS) if self.workload.most_rows <= _MOST_SPLIT_ROWS else (1,)

    @property
    def default_splits(self) -> tuple[int, int]:
        """None, and the fewest that keep the threads about equally busy."""

        def fill(splits: int) -> float:
            blocks = self.matrices * splits
            return min(blocks / round_up(blocks, self.target.threads), _EVEN_ENOUGH)

        return 1, max(self.splits, key=fill)

    def choices(self) -> Mapping[str, Sequence[Value]]:
        return {**self.own_choices(), "split_keys": self.splits}

    def blocks(self, config: Config, block_rows: int) -> int:
        return self.matrices * cdiv(self.rows, block_rows) * int(config["split_keys"])

    def joining_cycles(self, config: Config) -> float:
        """One thread joins the shares, so it counts for all of them."""
        splits, threads = int(config["split_keys"]), int(config["threads"])
        row = splits * (20 + self.width / 2) * threads
        return self.matrices * self.rows * row if splits > 1 else 0.0

    @contextmanager
    def launch(
        self, b: Builder, arguments: Arguments, config: Config, block_rows: int
    ) -> Iterator[Block]:
        """The launch of the blocks, and then the one that joins their shares, if any."""
        tensors, splits = AttentionTensors(self.workload, arguments), int(config["split_keys"])
        softmax, partial = Softmax(b, self.simd(config), self.workload), None
        if splits > 1:
            shape = tensors.matrices, splits, tensors.rows, self.width + CACHE_LINE // 4
            partial = b.workspace("partial", F32, shape)
        tiles, threads = ceil_div(tensors.rows, block_rows), int(config["threads"])
        blocks, balanced = tensors.matrices * tiles * splits, bool(config["balanced"])
        with b.launch("attention", blocks, threads, balanced=balanced) as (index, thread):

            def block(index: Expr, following: Block | None) -> Block:
                # The last rows see the most keys, so their tiles start first.
                top = b.let("top", (tiles - 1 - index // splits % tiles) * block_rows)
                rows = b.let("rows", minimum(tensors.rows - top, block_rows))
                matrix, share = tensors.matrix(b, index // splits // tiles), index % splits
                keys = matrix.seen_by_any(top, top + rows - 1).share(b, share, splits, 1)
                return Block(softmax, matrix, top, rows, keys, thread, share, partial, following)

            yield block(index, block(b.let("next", minimum(index + 1, blocks - 1)), None))
        if partial is not None:
            with b.launch("join", tensors.matrices, 1) as (index, _):
                matrix = tensors.matrix(b, index)
                for row in b.loop("row", tensors.rows):
                    _join(softmax, partial, matrix, row)


def _join(softmax: Softmax, partial: Tensor, matrix: RowMatrix, row: Expr) -> None:
    """The mean of the shares' results, each weighted by its total, in the shares' order."""
    b, simd, (_, splits, _, width) = softmax.b, softmax.simd, partial.shape
    most, total = b.local("most", F32, fill=LOWEST), b.local("total", F32, fill=0.0)
    totals = b.local("totals", F32, [splits.high])
    for share in b.loop("share", splits):
        b.store(most.at(), maximum(most[()], partial[matrix.index, share, row, width - 2]))
    for share in b.loop("share", splits):
        own_most, own_total = (partial[matrix.index, share, row, width - i] for i in (2, 1))
        b.store(totals.at(share), own_total * softmax.weight(own_most, most[()]))
        b.store(total.at(), total[()] + totals[share])
    inverse = b.let("inverse", inverse_of_total(total[()]))
    for column in b.loop("column", softmax.workload.head_dim, step=simd.lanes):
        sums = b.local("sums", simd.type, fill=simd.zero)
        for share in b.loop("share", splits):
            own = simd.load(partial.at(matrix.index, share, row, column))
            b.store(sums.at(), sums[()] + own * broadcast(totals[share], simd.lanes))
        _write(softmax, matrix, row, column, sums[()] * inverse)


def _write(softmax: Softmax, matrix: RowMatrix, row: Expr, column: Expr, values: Expr) -> None:
    simd = softmax.simd
    left = simd.left(softmax.workload.head_dim, column)
    simd.store(softmax.b, matrix.result(row, column), values, left)
