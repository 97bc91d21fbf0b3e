"""Weights as threads read them: one wide load at a time, from global memory or from a ring."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warptune.internal.integers import round_up
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.eviction import load_once
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, lanes_of, minimum, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import I32, U32, bits
from warptune_compiler.parts.int4 import Checkpoint
from warptune_compiler.parts.product import Dense, Product, product_of, result_of
from warptune_compiler.parts.template import Arguments
from warptune_compiler.templates.cuda.epilogue import unpack, widest
from warptune_compiler.templates.cuda.packed_int4 import (
    FRAGMENT_DEPTH,
    FRAGMENT_PAIRS,
    FRAGMENT_WORDS,
    Factors,
    Packing,
)
from warptune_compiler.templates.cuda.partition import Partition, Work
from warptune_compiler.templates.cuda.streams import LARGEST_BOX, PlainLayout, Source, Stream
from warptune_compiler.templates.cuda.tiles import Layout, Tile


@dataclass(frozen=True)
class Loaded:
    """A thread's weights for `depth` of k and `columns` columns of the result, in every half."""

    words: Sequence[Expr]
    factors: Sequence[Factors] = ()  # of 4-bit weights, for each `factor_span` of the fragment


@dataclass(frozen=True)
class Stage:
    """The weights' buffers in the slot of a ring that holds the step from `k` on."""

    tiles: Sequence[Tile]
    depth: int
    k: Expr


class PlainWeights:
    """As the caller gives them. A load takes a contiguous run from each of one or two lines."""

    def __init__(
        self, workload: ProductWorkload, arguments: Arguments, run: int, paired: bool = False
    ) -> None:
        """`paired` loads two lines along k, as a tensor-core operand needs them."""
        self.product = p = product_of(workload, arguments)
        self.activations = Source(arguments["a"], p.k)
        self.source = Source(p.b.tensor, p.b.contiguous)
        self.k_major, self.bytes_per_weight = p.b.k_major, p.b.type.bytes
        lines = 2 if paired else p.halves
        self._lines = [divmod(line, p.halves) for line in range(lines)]  # (column, half)
        self.columns, self.depth = (lines // p.halves, run) if self.k_major else (run, 1)
        self.load_bytes, self.loads = run * p.b.type.bytes, lines

    @staticmethod
    def in_place(workload: ProductWorkload, arguments: Arguments, most_bytes: int) -> PlainWeights:
        """With the longest run that their alignment in global memory allows."""
        operand = product_of(workload, arguments).b
        run = min(widest(operand.type, operand.contiguous), most_bytes // operand.type.bytes)
        return PlainWeights(workload, arguments, run)

    def prepare(self, b: Builder, threads: int, overlaps: bool) -> None:
        """They need no packing."""

    def places(self, batch: Expr, column: Expr, k: Expr) -> Iterator[tuple[Ref, Expr]]:
        """Each address of a load, and whether it is inside the weights."""
        p = self.product
        for i, half in self._lines:
            yield p.b.at(batch, column + i, k, half), (column + i < p.n) & (k < p.k)

    def load(self, b: Builder, batch: Expr, column: Expr, k: Expr, evict_first: bool) -> Loaded:
        places = self.places(batch, column, k)
        return Loaded([_load(b, *place, self.load_bytes, evict_first) for place in places])

    def activation_runs(self, k: Expr) -> list[tuple[Expr, int]]:
        """Where the activations that match a load at `k` start, and how many there are of each."""
        return [(k, self.depth)]

    def floats(self, b: Builder, loaded: Loaded) -> list[list[Expr]]:
        """A list along k for each column, with the halves of a column side by side."""
        type = self.product.b.type
        lines = [[b.let("weight", x) for x in unpack(words, type)] for words in loaded.words]
        return lines if self.k_major else [[x] for xs in zip(*lines, strict=True) for x in xs]

    def operands(self, b: Builder, loaded: Loaded) -> Iterator[list[Expr]]:
        """The four registers of each tensor-core instruction. A sum takes k in any order."""
        first, second = map(lanes_of, loaded.words)
        for i in range(0, len(first), 2):
            yield [first[i], second[i], first[i + 1], second[i + 1]]

    def why_not_streamed(self, cut: Partition) -> str | None:
        if cut.k * self.product.a.type.bytes % 16:
            return "a stage needs whole runs of 16 bytes along k"
        return None

    def layouts(self, cut: Partition) -> list[Layout]:
        shape = (cut.n, cut.k) if self.k_major else (cut.k, cut.n)
        return [PlainLayout(self.product.b.type, *shape, swizzled=False)] * self.product.halves

    def streams(self, work: Work) -> list[Stream]:
        def stream(half: int) -> Stream:
            column = work.n + self.product.n * half
            if self.k_major:
                return Stream("weights", self.source, lambda k: (work.batch, column, k))
            return Stream("weights", self.source, lambda k: (work.batch, k, column))

        return [stream(half) for half in range(self.product.halves)]

    def read(self, b: Builder, stage: Stage, column: Expr, offset: Expr) -> Loaded:
        """As `load`, with the column and k counted within a stage."""
        at = (column, offset) if self.k_major else (offset, column)
        return Loaded([b.let("words", tile.at(*at).load(bits(16))) for tile in stage.tiles])


class Int4Weights:
    """Packed in fragments. A load is one lane's 16 bytes, and `k` counts 16 for each such load.

    Past the end of k the activations are zero, so any finite weight will do there.
    """

    depth, load_bytes, loads, k_major = 16, 16, 1, True

    def __init__(self, workload: ProductWorkload, arguments: Arguments, repacks: bool) -> None:
        """If it `repacks`, a launch of its own first permutes and pads the activations."""
        self.packing = Packing(workload)
        self._checkpoint = checkpoint = Checkpoint(workload, arguments)
        a, result = Dense(arguments["a"], True), result_of(workload, arguments)
        self.columns, self.bytes_per_weight = 2 // result.halves, self.packing.bytes_per_weight
        # Only sizes and the result are taken from this, so `a` stands in for the weights.
        k = const(round_up(workload.terms, FRAGMENT_DEPTH))
        batch, m, n = arguments["out"].shape
        self.product = Product(batch, m, n, k, a, a, result)
        self._repacks, self.permutes_in_loop = repacks, checkpoint.quant.act_order and not repacks
        # Until `prepare` has run, this only tells how they are aligned.
        contiguous = k if repacks else const(1) if self.permutes_in_loop else a.contiguous
        self.activations = Source(a.tensor, contiguous)

    def prepare(self, b: Builder, threads: int, overlaps: bool) -> None:
        self._packed, a = self.packing.pack(b, self._checkpoint, threads), self.activations.tensor
        self.activations = Source(a, a.shape[2], self._packed.order)
        if self._repacks:
            self.activations = self.activations.repacked(b, self.product.k.high, threads, overlaps)

    def places(self, batch: Expr, column: Expr, k: Expr) -> Iterator[tuple[Ref, Expr]]:
        p = self.product
        yield self._packed.codes.at(0, *self._position(column, k)), (column < p.n) & (k < p.k)

    def load(self, b: Builder, batch: Expr, column: Expr, k: Expr, evict_first: bool) -> Loaded:
        packing, ((place, valid),) = self.packing, self.places(batch, column, k)
        words, factors = _load(b, place, valid, 16, evict_first), []
        strip, g = self._pair(minimum(column, self.product.n - 1))
        for position in self._factor_positions(k):
            group = minimum(packing.group_of(position), packing.workload.groups - 1)
            first = self._packed.factors.at(0, group, strip * packing.strip_factor_words)
            factors.append(packing.read_factors(b, first, g))
        return Loaded([words], factors)

    def activation_runs(self, k: Expr) -> list[tuple[Expr, int]]:
        first = k // FRAGMENT_DEPTH * FRAGMENT_DEPTH
        return [(first + start, count) for start, count in self.packing.lane_runs(k // 16 % 4)]

    def floats(self, b: Builder, loaded: Loaded) -> list[list[Expr]]:
        return [
            [x for each in self._words(loaded) for x in self.packing.floats(b, *each, c)]
            for c in range(2)
        ]

    def operands(self, b: Builder, loaded: Loaded) -> Iterator[list[Expr]]:
        for word, factors in self._words(loaded):
            yield from self.packing.operands(b, word, factors)

    def why_not_streamed(self, cut: Partition) -> str | None:
        if cut.k % FRAGMENT_DEPTH or cut.n % (FRAGMENT_PAIRS * self.columns):
            return "a stage needs whole fragments of 16 columns and 64 of k"
        if self.packing.groups_within(cut.k) > LARGEST_BOX:
            return f"a stage spans at most {LARGEST_BOX} groups"
        return None

    def layouts(self, cut: Partition) -> list[Layout]:
        packing, strips = self.packing, cut.n // (FRAGMENT_PAIRS * self.columns)
        codes = strips, cut.k // FRAGMENT_DEPTH * FRAGMENT_WORDS
        factors = packing.groups_within(cut.k), strips * packing.strip_factor_words
        return [PlainLayout(U32, *shape, swizzled=False) for shape in (codes, factors)]

    def streams(self, work: Work) -> list[Stream]:
        packing, (strip, _) = self.packing, self._pair(work.n)
        codes, factors = (Source(x, x.shape[2]) for x in (self._packed.codes, self._packed.factors))
        left = strip * packing.strip_factor_words
        return [
            Stream("codes", codes, lambda k: (const(0), *self._position(work.n, k))),
            Stream("factors", factors, lambda k: (const(0), packing.group_of(k), left)),
        ]

    def read(self, b: Builder, stage: Stage, column: Expr, offset: Expr) -> Loaded:
        packing, (codes, factors), (strip, g) = self.packing, stage.tiles, self._pair(column)
        words = b.let("words", codes.at(*self._position(column, offset)).load(bits(16)))
        start, found = self._start_in_group(b, stage), []
        for position in self._factor_positions(offset):
            line = packing.group_of(start + position)
            first = factors.at(line, strip * packing.strip_factor_words)
            found.append(packing.read_factors(b, first, g))
        return Loaded([words], found)

    def _start_in_group(self, b: Builder, stage: Stage) -> Expr:
        """How far into its group a stage starts, where that changes the groups inside it."""
        size = self.packing.group_size
        if size is None or size % stage.depth == 0 or stage.depth % size == 0:
            return const(0)
        # In a variable, or the verifier would follow the addresses through every step of k.
        return b.local("start", I32, fill=stage.k % size)[()]

    def _pair(self, column: Expr) -> tuple[Expr, Expr]:
        """The strip of a column of the result, and its pair within that."""
        pair = column // self.columns
        return pair // FRAGMENT_PAIRS, pair % FRAGMENT_PAIRS

    def _position(self, column: Expr, k: Expr) -> tuple[Expr, Expr]:
        """The strip and the first word of a load."""
        strip, g = self._pair(column)
        return strip, k // FRAGMENT_DEPTH * FRAGMENT_WORDS + g * 16 + k // 16 % 4 * 4

    def _factor_positions(self, k: Expr) -> list[Expr]:
        first = k // FRAGMENT_DEPTH * FRAGMENT_DEPTH
        return [first + offset for offset in range(0, FRAGMENT_DEPTH, self.packing.factor_span)]

    def _words(self, loaded: Loaded) -> Iterator[tuple[Expr, list[Factors]]]:
        span = self.packing.factor_span
        for j, word in enumerate(lanes_of(loaded.words[0])):
            yield word, [loaded.factors[(16 * j + offset) // span] for offset in (0, 8)]


Weights = PlainWeights | Int4Weights


def _load(b: Builder, ref: Ref, valid: Expr, size: int, evict_first: bool) -> Expr:
    words = load_once(size)(ref) if evict_first and size >= 4 else ref.load(bits(size))
    return b.let("words", select(valid, words, 0))
