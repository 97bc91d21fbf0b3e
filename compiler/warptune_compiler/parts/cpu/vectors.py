"""Float32 vectors of the target's width: loads, stores and transposes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import add

from warptune_compiler.intrinsics.cpu import (
    exchange,
    in_register,
    load_part,
    round_flushing,
    store_part,
    unzip,
)
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, const, constant, lane, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import BF16, F32, Type
from warptune_compiler.targets import CpuTarget

CACHE_LINE = 64
ROUNDER = 1.5 * 2**23  # adding this to a float32 leaves the nearest integer in the low bits

_LANES_AND_REGISTERS = {"avx512": (16, 32), "avx2": (8, 16), "sse2": (4, 16), "neon": (4, 32)}


@dataclass(frozen=True)
class Vectors:
    target: CpuTarget
    packs_alone: bool = False

    @property
    def packing_threads(self) -> int:
        """Of a launch that prepares weights. With one, it is the same launch in every schedule."""
        return 1 if self.packs_alone else self.target.threads

    @property
    def lanes(self) -> int:
        return _LANES_AND_REGISTERS[self.target.isa][0]

    @property
    def registers(self) -> int:
        return _LANES_AND_REGISTERS[self.target.isa][1]

    @property
    def type(self) -> Type:
        return F32.x(self.lanes)

    @property
    def zero(self) -> Expr:
        return const(0.0, self.type)

    def load(self, ref: Ref, left: Expr | None = None) -> Expr:
        """Elements from `ref` on, as float32. If fewer than a vector are `left`, zeros follow."""
        stored = self._stored(ref)
        value = ref.load(stored)
        if left is not None:
            part = load_part(self.target.isa, stored)(ref, left)
            value = select(self._is_whole(left), value, part)
        return cast(value, self.type)

    def store(self, b: Builder, ref: Ref, value: Expr, left: Expr | None = None) -> None:
        stored = self._stored(ref)
        if left is None:
            b.store(ref, self._rounded(value, stored))
            return
        rounded = b.let("rounded", self._rounded(value, stored))
        for whole in b.either(self._is_whole(left)):
            if whole:
                b.store(ref, rounded)
            else:
                b.do(store_part(self.target.isa, stored)(ref, rounded, left))

    def left(self, size: Expr | int, start: Expr) -> Expr | None:
        """What remains of `size` from a `start` inside it; None if that is whole vectors."""
        remaining = size - start
        return None if remaining.is_multiple_of(self.lanes) else remaining

    def each_vector(
        self, b: Builder, name: str, count: Expr, unroll: int | None = None
    ) -> Iterator[tuple[Expr, Expr | None]]:
        """Loops over `count` elements: each vector's first, and the length of a short last one."""
        full = b.let("full", count // self.lanes * self.lanes)
        for i in b.loop(name, full, step=self.lanes, unroll=unroll):
            yield i, None
        with b.when(count % self.lanes > 0):
            yield full, count % self.lanes

    def held(self, b: Builder, name: str, value: Expr) -> Expr:
        return b.let(
            name, in_register(self.lanes, "w" if self.target.isa == "neon" else "v")(value)
        )

    def transpose(self, b: Builder, rows: Sequence[Expr]) -> list[Expr]:
        rows = list(rows)
        for distance in (1 << i for i in range(self.lanes.bit_length() - 1)):
            for i in (i for i in range(self.lanes) if not i & distance):
                pair = rows[i], rows[i + distance]
                rows[i], rows[i + distance] = (
                    b.let("t", exchange(self.lanes, distance, upper)(*pair))
                    for upper in (False, True)
                )
        return rows

    def reduce(self, b: Builder, value: Expr, join: Callable[[Expr, Expr], Expr] = add) -> Expr:
        """The lanes, joined into one value."""
        for distance in (self.lanes >> i for i in range(1, self.lanes.bit_length())):
            value = b.let("sum", value)
            value = join(value, exchange(self.lanes, distance, True)(value, value))
        return lane(value, 0)

    def totals(self, b: Builder, vectors: Sequence[Expr], first_distance: int = 1) -> Expr:
        """Adds up each vector's lanes, for half the vectors in each of several rounds.

        Of as many vectors as there are lanes, one is left, whose lane i is vector i's total.
        Of fewer, it gives partial totals, which go on from a `first_distance` of their count.
        """
        vectors, distance = list(vectors), first_distance
        while len(vectors) > 1:
            halves = [
                unzip(self.lanes, second)
                if distance < 4
                else exchange(self.lanes, distance, second)
                for second in (False, True)
            ]
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [b.let("totals", halves[0](*pair) + halves[1](*pair)) for pair in pairs]
            distance *= 2
        return vectors[0]

    def _stored(self, ref: Ref) -> Type:
        return ref.type.x(self.lanes)

    def _rounded(self, value: Expr, stored: Type) -> Expr:
        return cast(value, stored)

    def _is_whole(self, left: Expr) -> Expr:
        """Whether to move a whole vector. AVX-512's masks cost less than asking at run time."""
        is_whole = left >= self.lanes
        return const(constant(is_whole) == 1) if self.target.isa == "avx512" else is_whole


class FlushingVectors(Vectors):
    """Rounds to bfloat16 in one instruction, which flushes subnormals as `vdpbf16ps` does."""

    def _rounded(self, value: Expr, stored: Type) -> Expr:
        is_bfloat16 = stored == BF16.x(self.lanes)
        return round_flushing(self.lanes)(value) if is_bfloat16 else cast(value, stored)


class WordVectors(Vectors):
    """Moves narrow elements as they are stored, several to a lane, as the bits of a float32."""

    def _stored(self, ref: Ref) -> Type:
        return self.type
