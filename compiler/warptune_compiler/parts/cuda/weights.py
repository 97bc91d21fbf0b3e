"""Weights as threads read them: one wide load at a time, from global memory or from a ring."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from warptune_compiler.intrinsics.eviction import load_once, prefetch_line
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, lanes_of, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import bits
from warptune_compiler.parts.cuda.operands import GpuProduct, Matrix, Window
from warptune_compiler.parts.cuda.packed_int4 import Factors
from warptune_compiler.parts.cuda.runs import unpack
from warptune_compiler.parts.cuda.streams import Stream
from warptune_compiler.parts.cuda.tiles import Layout, PlainLayout, Tile
from warptune_compiler.parts.cuda.tiling import Tiling, Work
from warptune_compiler.parts.gating import UNGATED
from warptune_compiler.targets import CudaTarget


@dataclass(frozen=True)
class Loaded:
    """A thread's weights for `depth` of k and `columns` columns of the result, in every half."""

    words: Sequence[Expr]
    factors: Sequence[Factors] = ()  # the scales and zero points of quantized weights


@dataclass(frozen=True)
class Stage:
    """The weights' buffers in the slot of a ring that holds the step from `k` on."""

    tiles: Sequence[Tile]
    depth: int
    k: Expr


class Weights(ABC):
    """A layer's weights in one storage format, with the activations that they multiply.

    A load gives a thread `depth` of k for `columns` columns of the result, in `loads` accesses.
    """

    product: GpuProduct
    activations: Matrix
    k_major: bool
    columns: int
    depth: int
    loads: int
    load_bytes: int  # of one access
    bytes_per_weight: float
    decoding: int  # the instructions that make a float32 of one weight
    is_aligned: bool  # so that a ring can copy them

    @abstractmethod
    def prepare(self, b: Builder, target: CudaTarget, overlaps: bool) -> None:
        """Writes the launches that pack the operands, if there are any."""

    @abstractmethod
    def places(self, batch: Expr, column: Expr, k: Expr) -> Iterator[tuple[Ref, Expr]]:
        """Each address of a load, and whether it is inside the weights."""

    @abstractmethod
    def load(self, b: Builder, batch: Expr, column: Expr, k: Expr, evict_first: bool) -> Loaded:
        """Loads from global memory."""

    @abstractmethod
    def read(self, b: Builder, stage: Stage, column: Expr, offset: Expr) -> Loaded:
        """Loads from a ring, with the column and k counted within a stage."""

    @abstractmethod
    def activation_runs(self, k: Expr) -> list[tuple[Expr, int]]:
        """Where the activations that match a load at `k` start, and how many there are of each."""

    @abstractmethod
    def floats(self, b: Builder, loaded: Loaded) -> list[list[Expr]]:
        """A list along k for each column, with the halves of a column side by side."""

    @abstractmethod
    def operands(self, b: Builder, loaded: Loaded) -> Iterator[list[Expr]]:
        """The four registers of each tensor-core instruction. A sum takes k in any order."""

    @abstractmethod
    def why_not_streamed(self, tiling: Tiling) -> str | None: ...

    @abstractmethod
    def layouts(self, tiling: Tiling) -> list[Layout]:
        """A stage's layout, for each of `streams`."""

    @abstractmethod
    def streams(self) -> list[Stream]: ...

    def prefetch(self, b: Builder, batch: Expr, column: Expr, k: Expr) -> None:
        """Asks L2 for what `load` will read there."""
        for place, valid in self.places(batch, column, k):
            with b.when(valid):
                b.do(prefetch_line(place))

    def _load(self, b: Builder, ref: Ref, valid: Expr, evict_first: bool) -> Expr:
        size = self.load_bytes
        words = load_once(size)(ref) if evict_first and size >= 4 else ref.load(bits(size))
        return b.let("words", select(valid, words, 0))


class PlainWeights(Weights):
    """Weights as the caller gives them. A load takes a run from each of one or two lines."""

    decoding = 1

    def __init__(self, p: GpuProduct, most_bytes: int, paired: bool) -> None:
        """`paired` loads two lines along k, as a tensor-core operand needs them."""
        self.product = p
        self.activations, self.is_aligned = Matrix(p.a.view), p.b.is_aligned
        self.k_major, self.bytes_per_weight = p.b.k_major, p.b.type.bytes
        self._rows = p.gating.columns(2) if paired else 1  # of each half
        self.load_bytes, self.loads = min(p.b.run_bytes, most_bytes), p.gating.sums(self._rows)
        run = self.load_bytes // p.b.type.bytes
        self.columns, self.depth = (self._rows, run) if self.k_major else (run, 1)

    def prepare(self, b: Builder, target: CudaTarget, overlaps: bool) -> None:
        pass

    def places(self, batch: Expr, column: Expr, k: Expr) -> Iterator[tuple[Ref, Expr]]:
        p = self.product
        for i in range(self._rows):
            for place in p.b.view.starts(batch, column + i, k):
                yield place, (column + i < p.n) & (k < p.k)

    def load(self, b: Builder, batch: Expr, column: Expr, k: Expr, evict_first: bool) -> Loaded:
        places = self.places(batch, column, k)
        return Loaded([self._load(b, *place, evict_first) for place in places])

    def read(self, b: Builder, stage: Stage, column: Expr, offset: Expr) -> Loaded:
        at = (column, offset) if self.k_major else (offset, column)
        return Loaded([b.let("words", tile.at(*at).load(bits(16))) for tile in stage.tiles])

    def activation_runs(self, k: Expr) -> list[tuple[Expr, int]]:
        return [(k, self.depth)]

    def floats(self, b: Builder, loaded: Loaded) -> list[list[Expr]]:
        type = self.product.b.type
        lines = [[b.let("weight", x) for x in unpack(words, type)] for words in loaded.words]
        return lines if self.k_major else [[x] for xs in zip(*lines, strict=True) for x in xs]

    def operands(self, b: Builder, loaded: Loaded) -> Iterator[list[Expr]]:
        first, second = map(lanes_of, loaded.words)
        for i in range(0, len(first), 2):
            yield [first[i], second[i], first[i + 1], second[i + 1]]

    def why_not_streamed(self, tiling: Tiling) -> str | None:
        if tiling.k * self.product.a.type.bytes % 16:
            return "a stage needs whole runs of 16 bytes along k"
        return None

    def layouts(self, tiling: Tiling) -> list[Layout]:
        shape = (tiling.n, tiling.k) if self.k_major else (tiling.k, tiling.n)
        return [PlainLayout(self.product.b.type, *shape, swizzled=False)] * self.loads

    def streams(self) -> list[Stream]:
        """Each half has a tile of its own, since a box of TMA must start at 128 bytes."""
        p = self.product

        def window(start: Expr, work: Work, k: Expr) -> Window:
            return Window(work.batch, start + work.n, start + p.n, k, work.k_end)

        whole = Matrix(replace(p.b.view, gating=UNGATED))
        return [Stream("weights", whole, partial(window, at)) for at in p.gating.starts(p.n)]
