"""4-bit weights as threads read them, in the packing of `packed_int4`."""

from __future__ import annotations

from collections.abc import Iterator

from warptune.internal.integers import round_up
from warptune.operators.product import ProductWorkload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, lanes_of, minimum
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import I32, U32, bits
from warptune_compiler.parts.cuda.elementwise import block_size
from warptune_compiler.parts.cuda.operands import Matrix, Permuted, Window, on_gpu
from warptune_compiler.parts.cuda.packed_int4 import FRAGMENT_DEPTH, Factors, Packing
from warptune_compiler.parts.cuda.repack import Repacking
from warptune_compiler.parts.cuda.rounding import Rounding
from warptune_compiler.parts.cuda.streams import Stream
from warptune_compiler.parts.cuda.tiles import LARGEST_BOX, Layout, PlainLayout
from warptune_compiler.parts.cuda.tiling import Tiling, Work
from warptune_compiler.parts.cuda.weights import Loaded, Stage, Weights
from warptune_compiler.parts.int4 import Checkpoint
from warptune_compiler.parts.product import Dense, Product, result_of
from warptune_compiler.parts.template import Arguments
from warptune_compiler.targets import CudaTarget


class Int4Weights(Weights):
    """Packed in fragments. A load is one lane's 16 bytes, and `k` counts 16 for each such load.

    Past the end of k the activations are zero, so any finite weight will do there.
    """

    depth, load_bytes, loads, decoding = 16, 16, 1, 3
    k_major = is_aligned = True

    def __init__(self, workload: ProductWorkload, arguments: Arguments, repacks: bool) -> None:
        """If it `repacks`, a launch of its own first permutes and pads the activations."""
        self.packing, self._checkpoint = Packing(workload), Checkpoint(workload, arguments)
        a, result = Dense(arguments["a"], True), result_of(workload, arguments)
        self.columns = result.gating.columns(2)
        self.bytes_per_weight = self.packing.bytes_per_weight
        self._given = Permuted(a) if self._checkpoint.quant.act_order else Matrix(a)
        # Only sizes and the result are taken from this, so `a` stands in for the weights.
        k = const(round_up(workload.terms, FRAGMENT_DEPTH))
        batch, m, n = arguments["out"].shape
        self.product = on_gpu(Product(batch, m, n, k, a, a, result))
        self._repacks = repacks
        self._declare(Builder("sketch"))  # until `prepare` runs, this tells how they are aligned

    def prepare(self, b: Builder, target: CudaTarget, overlaps: bool) -> None:
        self._packed = self.packing.pack(b, self._checkpoint, block_size(target, 256))
        if self._packed.order:
            self._given = Permuted(self._given.view, self._packed.order)
        rounding, repacking = self._declare(b)
        if rounding:
            rounding.emit(b, self._given, target, overlaps)
        repacking.emit(target, overlaps)

    def _declare(self, b: Builder) -> tuple[Rounding | None, Repacking]:
        """Either launch leaves the activations aligned, and in the weights' order."""
        workload = self.packing.workload
        rounding = Rounding.if_asked(b, workload, self._given.view.tensor)
        repacking, self.activations = Repacking(b, workload), self._given
        if rounding:
            self.activations = rounding.rounded
        elif self._repacks:
            self.activations = repacking.padded("a", self._given)
        return rounding, repacking

    def places(self, batch: Expr, column: Expr, k: Expr) -> Iterator[tuple[Ref, Expr]]:
        p = self.product
        yield (
            self._packed.codes.at(0, *self.packing.position(column, k)),
            (column < p.n) & (k < p.k),
        )

    def load(self, b: Builder, batch: Expr, column: Expr, k: Expr, evict_first: bool) -> Loaded:
        packing, ((place, valid),) = self.packing, self.places(batch, column, k)
        words, factors = self._load(b, place, valid, evict_first), []
        strip, g = self.packing.pair_of(minimum(column, self.product.n - 1))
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

    def why_not_streamed(self, tiling: Tiling) -> str | None:
        if tiling.k % FRAGMENT_DEPTH or tiling.n % self.packing.strip_columns:
            return "a stage needs whole fragments of 16 columns and 64 of k"
        if self.packing.groups_within(tiling.k) > LARGEST_BOX:
            return f"a stage spans at most {LARGEST_BOX} groups"
        return None

    def layouts(self, tiling: Tiling) -> list[Layout]:
        packing, strips = self.packing, tiling.n // self.packing.strip_columns
        codes = strips, packing.words(tiling.k)
        factors = packing.groups_within(tiling.k), strips * packing.strip_factor_words
        return [PlainLayout(U32, *shape, swizzled=False) for shape in (codes, factors)]

    def streams(self) -> list[Stream]:
        packing, zero = self.packing, const(0)
        codes, factors = self._packed.codes, self._packed.factors

        def of_codes(work: Work, k: Expr) -> Window:
            strip, word = self.packing.position(work.n, k)
            end = packing.words(work.k_end)
            return Window(zero, strip, codes.shape[1], word, end)

        def of_factors(work: Work, k: Expr) -> Window:
            left = self.packing.pair_of(work.n)[0] * packing.strip_factor_words
            groups = minimum(packing.group_of(work.k_end - 1) + 1, factors.shape[1])
            return Window(zero, packing.group_of(k), groups, left, factors.shape[2])

        return [
            Stream("codes", Matrix(Dense(codes, True)), of_codes),
            Stream("factors", Matrix(Dense(factors, True)), of_factors),
        ]

    def read(self, b: Builder, stage: Stage, column: Expr, offset: Expr) -> Loaded:
        packing, (codes, factors), (strip, g) = (
            self.packing,
            stage.tiles,
            self.packing.pair_of(column),
        )
        words = b.let("words", codes.at(*self.packing.position(column, offset)).load(bits(16)))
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

    def _factor_positions(self, k: Expr) -> list[Expr]:
        first = k // FRAGMENT_DEPTH * FRAGMENT_DEPTH
        return [first + offset for offset in range(0, FRAGMENT_DEPTH, self.packing.factor_span)]

    def _words(self, loaded: Loaded) -> Iterator[tuple[Expr, list[Factors]]]:
        span = self.packing.factor_span
        for j, word in enumerate(lanes_of(loaded.words[0])):
            yield word, [loaded.factors[(16 * j + offset) // span] for offset in (0, 8)]
