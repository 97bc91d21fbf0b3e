"""Two ways for blocks to add up their partial sums within one launch, in a fixed order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warptune_compiler.intrinsics.grid import arrives_last, load_from_block
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, lanes_of
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.ir.stmt import Barrier
from warptune_compiler.ir.types import U64


class Counters:
    """A piece of workspace that counts the blocks which have finished each tile.

    Declare it before the launch. It needs no clearing, whatever the workspace holds.
    """

    def __init__(self, b: Builder, tiles: Index) -> None:
        self._b = b
        self._counters = b.workspace("counters", U64, [tiles])

    @contextmanager
    def last_to_arrive(self, tile: Expr, blocks: Index) -> Iterator[None]:
        """Code for the last of a tile's `blocks` blocks, which may read what all of them stored.

        Every thread of the block, or of the role, must come here, once for each tile.
        """
        b, group = self._b, self._b.group
        arrive = arrives_last(group.barrier, group.threads)
        last = arrive(self._counters.at(tile), b.launch_key, blocks, group.thread.eq(0))
        with b.when(b.let("last", last)):
            yield


def cluster_sums(
    b: Builder, count: Index, at: Callable[[Expr], Ref], run: int = 4
) -> Iterator[tuple[Expr, list[Expr]]]:
    """A loop over sums across the cluster, which its blocks and their threads share out.

    Each block has stored `count` runs of `run` floats in its shared memory, run i at `at(i)`. The
    loop gives i and that run's sums. Every thread of the block, or of the role, must come here.
    """
    group = b.group
    b.add(Barrier(cluster=True))
    share = ceil_div(count, group.cluster)
    for own in b.loop("own", share, group.thread, group.threads):
        index = b.let("index", group.rank * share + own)
        with b.when(index < count):
            place = at(index)
            parts = [b.let("part", load_from_block(run)(place, i)) for i in range(group.cluster)]
            lanes = zip(*map(lanes_of, parts), strict=True)
            yield index, [b.let("sum", sum(rest, first)) for first, *rest in lanes]
    # No block may reuse its bytes, or end, while another still reads them.
    b.add(Barrier(cluster=True))
