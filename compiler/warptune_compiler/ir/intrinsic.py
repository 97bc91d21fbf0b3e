"""How an instruction describes itself. Passes learn about instructions only from here."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from warptune_compiler.ir.expr import Expr, ExprLike, wrap
from warptune_compiler.ir.types import Type

VOID = Type("void", 0)
FROM_SM_80, FROM_SM_90 = range(80, 1000), range(90, 1000)


class Queue(Enum):
    """What completes an asynchronous instruction."""

    COPY = "cp.async group"
    WGMMA = "wgmma group"
    STORE = "bulk store group"
    MBARRIER = "mbarrier"  # the wait on the ring that it writes to


@dataclass(frozen=True)
class Effect:
    """What one thread's instruction does to the memory behind a `Ref` or `TensorMap` argument."""

    argument: int
    reads: bool = False
    writes: bool = False
    bytes: int | None = None  # from the address on; None if it may be anywhere in the buffer
    align: int = 1
    remote: bool = False  # at that address in another block of the cluster


@dataclass(frozen=True)
class Intrinsic:
    name: str
    definition: str  # the C function called `name`; empty if the compiler has it built in
    result: Type = VOID
    effects: tuple[Effect, ...] = ()
    threads: int = 1  # how many must run it together: 32 for a warp, 128 for a warpgroup
    issues: Queue | None = None  # its effects last until this queue completes it
    commits: Queue | None = None  # closes a group of what was issued
    waits: Queue | None = None  # completes all of the closed groups but the newest `pending`
    pending: int = 0
    async_proxy: bool = False  # sees ordinary shared writes only after a proxy fence
    fences_proxy: bool = False
    hopper_only: bool = False  # needs sm_90a
    blocks: int = 1  # how many of a cluster's blocks receive what it writes
    capabilities: range = FROM_SM_80  # the compute capabilities on which it may be used
    prefetches: bool = False  # only warms a cache, so it may come before the wait for a launch
    votes_at: int | None = None  # its `threads` meet at this named barrier, and get one result

    def __call__(self, *arguments: ExprLike) -> Call:
        return Call(self.result, self, tuple(map(wrap, arguments)))


@dataclass(frozen=True)
class Call(Expr):
    intrinsic: Intrinsic
    arguments: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.arguments
