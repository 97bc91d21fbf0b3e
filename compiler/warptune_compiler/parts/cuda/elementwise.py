"""Launches in which each thread has one element, or one run of elements."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div
from warptune_compiler.ir.memory import Index
from warptune_compiler.targets import CudaTarget


def block_size(target: CudaTarget, wanted: int) -> int:
    return min(wanted, target.max_threads_per_block // 32 * 32)


@contextmanager
def elementwise(
    b: Builder, name: str, count: Index, threads: int, **options: bool
) -> Iterator[Expr]:
    """A launch whose body runs once for each index under `count`."""
    with b.launch(name, ceil_div(count, threads), threads, **options) as (block, thread):
        index = b.let("index", block * threads + thread)
        with b.when(index < count):
            yield index
