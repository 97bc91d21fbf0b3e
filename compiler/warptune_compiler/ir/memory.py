"""Buffers, and the expressions that point into them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from warptune.internal.integers import round_up
from warptune.internal.plan import Im2col
from warptune_compiler.ir.expr import Expr, cast, const, wrap
from warptune_compiler.ir.types import I64, U8, Type

Index = Expr | int


class Scope(Enum):
    GLOBAL = "global"
    SHARED = "shared"
    LOCAL = "local"  # a thread's own: registers, if every index is known after unrolling


@dataclass(frozen=True, eq=False)
class Ring:
    """A pipeline of `stages` slots, driven by `RingStep` statements.

    A write to one of its buffers goes to the slot last acquired, and a read comes from the slot
    last waited for. Without `barriers`, all threads both fill and use the slots, through cp.async
    groups and block barriers. With them, one role fills by TMA and another uses.
    """

    name: str
    stages: int
    barriers: Buffer | None = None  # an mbarrier per stage for "full", then one for "empty"
    stage_bytes: int = 0  # what TMA delivers to one slot, from all blocks together
    consumer_warps: int = 0  # in one block
    cluster: int = 1  # this many blocks write to each other's slots
    alternates: bool = False  # two roles of `consumer_warps` each use the slots of alternate tiles


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat storage. Two buffers are the same only if they are one object."""

    name: str
    type: Type
    size: Expr  # in elements; of one slot, if it belongs to a ring
    scope: Scope
    align: int = 16
    ring: Ring | None = None

    @property
    def slot_bytes(self) -> int:
        """The distance between a ring's slots, each of which keeps the alignment."""
        return round_up(self.size.high * self.type.bytes, self.align)

    @property
    def bytes(self) -> int:
        if self.ring is None:
            return self.size.high * self.type.bytes
        return self.ring.stages * self.slot_bytes


@dataclass(frozen=True)
class Ref(Expr):
    """The address of an element. `type` is the element's."""

    buffer: Buffer
    index: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.index,)

    def shifted(self, elements: Index) -> Ref:
        return Ref(self.type, self.buffer, self.index + elements)

    def load(self, type: Type | None = None) -> Expr:
        """Read here; as another type if given, such as a vector. A GPU needs it aligned."""
        return Load(type or self.type, self)


@dataclass(frozen=True)
class Load(Expr):
    ref: Ref

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.ref,)


@dataclass(frozen=True, eq=False)
class TensorMap(Expr):
    """A TMA descriptor of a global buffer, made by the launcher. Axes are innermost first."""

    name: str
    buffer: Buffer
    extents: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in elements, of every axis but the innermost
    box: tuple[int, ...]
    swizzle_bytes: Literal[0, 32, 64, 128]
    im2col: Im2col | None = None  # if set, `box` is the channels of a pixel, and the pixels


@dataclass(frozen=True)
class Tensor:
    """A row-major view of a buffer."""

    buffer: Buffer
    shape: tuple[Expr, ...]

    @property
    def type(self) -> Type:
        return self.buffer.type

    def at(self, *indices: Index) -> Ref:
        if len(indices) != len(self.shape):
            raise TypeError(f"{self.buffer.name} has {len(self.shape)} axes, not {len(indices)}")
        huge = self.buffer.size.high >= 2**31
        offset = const(0)
        for index, extent in zip(map(wrap, indices), self.shape, strict=True):
            # An index with a known range widens by itself.
            offset = offset * extent + (cast(index, I64) if huge and not index.facts else index)
        return Ref(self.type, self.buffer, offset)

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Expr:
        return self.at(*(indices if isinstance(indices, tuple) else (indices,))).load()

    def reshape(self, *shape: Index) -> Tensor:
        return Tensor(self.buffer, tuple(map(wrap, shape)))


def product(factors: Sequence[Index]) -> Expr:
    result = const(1)
    for factor in factors:
        result = result * factor
    return result


def arena(size: int, align: int) -> Buffer:
    """The bytes of a kernel's one dynamic allocation."""
    return Buffer("shared_memory", U8, const(size), Scope.SHARED, align)
