"""Launch plans: what the compiler tells a launcher, as plain data."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict
from typing_extensions import TypeAliasType

Operator = Literal["+", "-", "*", "//", "%", "min", "max", "<", "<=", "==", "and", "or"]
Size = TypeAliasType("Size", "int | str | tuple[Operator, Size, Size]")
"""A number, the name of a dynamic dimension, or an operation on two sizes. True is 1."""

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
}


def evaluate(size: Size, dims: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, str):
        return dims[size]
    op, left, right = size
    return int(_OPERATORS[op](evaluate(left, dims), evaluate(right, dims)))


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class BufferArgument(_Data):
    """A pointer to an input, to the result (named `out`), or to a piece of workspace."""

    kind: Literal["buffer"] = "buffer"
    name: str
    written: bool = False


class SizeArgument(_Data):
    """A dynamic dimension, as a 32-bit integer."""

    kind: Literal["size"] = "size"
    name: str


class KeyArgument(_Data):
    """A random 64-bit number, new for each launch, so that no leftover in memory equals it."""

    kind: Literal["key"] = "key"
    name: str = "launch_key"


class Im2col(_Data):
    """Where a filter's first tap goes along each spatial axis, width first.

    It runs from `lower` to the extent plus `upper`, that excluded, in steps of `steps`.
    """

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


class TensorMapArgument(_Data):
    """A tensor map over a buffer, passed by value. Axes are listed innermost first."""

    kind: Literal["tensor_map"] = "tensor_map"
    name: str
    written: bool = False
    element_bytes: int
    extents: tuple[Size, ...]
    stride_bytes: tuple[Size, ...]  # of every axis but the innermost
    box: tuple[int, ...]
    swizzle_bytes: Literal[0, 32, 64, 128]
    im2col: Im2col | None = None  # if set, `box` is the channels of a pixel, and the pixels


Argument = BufferArgument | SizeArgument | TensorMapArgument | KeyArgument


class Launch(_Data):
    """One kernel launch over a one-dimensional grid.

    A CPU kernel is `void kernel(const int64_t *arguments)`, one word per argument. It runs its
    own blocks, on at most `threads` threads. `<kernel>_on(arguments, pool)` runs them on a host's
    pool instead: see the compiler's `codegen/threads.c`.
    """

    kernel: str
    arguments: tuple[Argument, ...]
    blocks: Size
    threads: int
    shared_bytes: int = 0
    cluster: int = 1  # compiled into the kernel, so the launch need not state it
    overlaps: bool = False  # may start before the previous launch ends; it waits by itself
    # Set on a launch that only packs or transforms inputs. Once these are bound it runs once,
    # and its results are kept. Launches with equal keys give equal results from equal inputs.
    prepares: str | None = None

    @property
    def buffers(self) -> list[BufferArgument | TensorMapArgument]:
        return [x for x in self.arguments if isinstance(x, BufferArgument | TensorMapArgument)]

    @property
    def written(self) -> set[str]:
        return {each.name for each in self.buffers if each.written}


class Scratch(_Data):
    """A piece of workspace, 256-byte aligned. It holds nothing at the start of a call."""

    name: str
    bytes: Size


class Plan(_Data):
    """How to run the calls whose dimensions satisfy `when`. The first such plan is taken."""

    when: Size = 1
    module: str  # the stem of this plan's files in the bundle
    workspace: tuple[Scratch, ...] = ()
    launches: tuple[Launch, ...]

    def without_overlap(self) -> Plan:
        """The same kernels, each started after the one before it has ended."""
        launches = tuple(each.model_copy(update={"overlaps": False}) for each in self.launches)
        return self.model_copy(update={"launches": launches})
