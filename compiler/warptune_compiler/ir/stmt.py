"""Statements. A name is visible from its statement to the end of the enclosing block."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from warptune_compiler.ir.expr import Expr, Var
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Buffer, Ref, Ring


@dataclass(frozen=True, eq=False)
class Stmt:
    """Statements compare by identity, so an analysis can key on them."""


Block = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Writes all of the value's bytes, whatever the buffer's type."""

    ref: Ref
    value: Expr


@dataclass(frozen=True, eq=False)
class Do(Stmt):
    call: Call


@dataclass(frozen=True, eq=False)
class For(Stmt):
    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Block
    unroll: int | None = None  # copies of the body; None leaves it to the C compiler


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False)
class Allocate(Stmt):
    """A local buffer, or a shared one that has not been merged yet."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class DynamicShared(Stmt):
    """The kernel's dynamic shared memory.

    The hardware promises 16-byte alignment. For more, the base is rounded up at run time, so the
    last `arena.align - 16` bytes may not be there to use.
    """

    arena: Buffer


@dataclass(frozen=True, eq=False)
class View(Stmt):
    """A shared buffer, placed `offset` bytes after the aligned base of the dynamic allocation."""

    buffer: Buffer
    arena: Buffer
    offset: int


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """Joins the block; or `threads` threads, at a named barrier; or the whole cluster."""

    name: int = 0
    threads: int | None = None
    cluster: bool = False


class Step(Enum):
    OPEN = "open"  # by the whole block, before any other step
    ACQUIRE = "acquire"  # take the next slot to fill
    COMMIT = "commit"  # all of its writes have been issued
    WAIT = "wait"  # for the oldest slot not yet waited for
    RELEASE = "release"  # done reading the oldest slot not yet released
    TAKE_OVER = "take_over"  # wait for the other consumer, and skip the slots of its tile
    HAND_OVER = "hand_over"  # the other consumer may start on its tile
    DRAIN = "drain"  # by the whole block: nothing is in flight after it


@dataclass(frozen=True, eq=False)
class RingStep(Stmt):
    """A step of a ring's protocol. On a cp.async ring the block barriers are separate."""

    ring: Ring
    step: Step
    pending: int = 0  # for a cp.async ring's wait: how many newer commits may stay in flight
    consumer: int = 0  # which of two alternating consumers takes or hands over
    value: Expr | None = None  # the slots to skip, 0 for the first tile; or whether a tile follows


@dataclass(frozen=True, eq=False)
class Role:
    name: str
    first_thread: int
    threads: int
    body: Block
    registers: int | None = None  # per thread, after reallocation


@dataclass(frozen=True, eq=False)
class Roles(Stmt):
    """Ranges of a block's warps that run different code at the same time."""

    roles: tuple[Role, ...]


@dataclass(frozen=True, eq=False)
class Region(Stmt):
    """Code for the device: `blocks` blocks of `threads` threads.

    On the CPU a block runs wholly on one of `threads` workers, and `thread` says which.
    """

    name: str
    blocks: Expr
    threads: int
    block: Var
    thread: Var
    body: Block
    cluster: int = 1
    resident_blocks: int = 1  # per multiprocessor: caps the registers of a thread
    overlaps: bool = False  # may be started while the previous launch ends
    prepares: bool = False  # only packs or transforms inputs, so `bind` runs it once
    balanced: bool = False  # CPU workers take blocks as they come free, not in fixed shares
