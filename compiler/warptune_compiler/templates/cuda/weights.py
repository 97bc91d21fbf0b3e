"""A GEMV's weights as threads read them: one wide load at a time, then decoded in registers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_

from warptune.internal.integers import cdiv, round_up
from warptune.workloads import Gemv
from warptune_compiler.intrinsics.scalar import fma_pair, mask_and_set
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import (
    Expr,
    bitcast,
    cast,
    ceil_div,
    const,
    lanes_of,
    minimum,
    select,
)
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F16, F32, U8, U16, U32, bits
from warptune_compiler.templates.cuda.epilogue import unpack, widest
from warptune_compiler.templates.int4 import MLC_ZERO, Checkpoint
from warptune_compiler.templates.product import Dense, Product, product_of, result_of
from warptune_compiler.templates.template import Arguments

_CHUNK = 32  # 4-bit codes in a 16-byte load
_NEGATIVE_ZEROS = 0x80008000


@dataclass(frozen=True)
class Loaded:
    words: Expr
    factors: tuple[tuple[Expr, Expr], ...] = ()  # each word's scale and zero point


class PlainWeights:
    """One load holds `depth` steps of k for each of `columns` columns; one of the two is 1."""

    def __init__(self, gemv: Gemv, arguments: Arguments, most_bytes: int = 16) -> None:
        self.product = product_of(gemv, arguments)
        operand = self.product.b
        self._run = min(widest(operand.type, operand.contiguous), most_bytes // operand.type.bytes)
        self.columns, self.depth = (1, self._run) if operand.k_major else (self._run, 1)
        self.load_bytes = self._run * operand.type.bytes

    def prepare(self, b: Builder, threads: int) -> None:
        """They are read in place."""

    def load(self, b: Builder, batch: Expr, column: Expr, k: Expr, valid: Expr) -> Loaded:
        words = self.product.b.at(batch, column, k).load(bits(self.load_bytes))
        return Loaded(b.let("words", select(valid, words, 0)))

    def floats(self, b: Builder, loaded: Loaded) -> list[Expr]:
        return [b.let("weight", value) for value in unpack(loaded.words, self.product.b.type)]

    def pairs(self, b: Builder, loaded: Loaded) -> list[Expr]:
        return lanes_of(loaded.words)


class Int4Weights:
    """Every format is repacked to [n, k/8] words that have the even k in their low halves.

    So a shift and a mask give two neighbouring codes, each in the low bits of a 16-bit float.
    """

    columns, depth, load_bytes = 1, _CHUNK, 16

    def __init__(self, gemv: Gemv, arguments: Arguments) -> None:
        self._source, a, out = Checkpoint(gemv, arguments), arguments["a"], arguments["out"]
        self._type, self._gemv = a.type, gemv
        # The main loops take only sizes and the activations from this.
        left = Dense(a, True)
        batch, m, n = out.shape
        self.product = Product(batch, m, n, a.shape[2], left, left, result_of(gemv, arguments))

    def prepare(self, b: Builder, threads: int) -> None:
        source, n, groups = self._source, self.product.n, self._gemv.groups
        count = cdiv(source.k, _CHUNK) * 4
        self._words = b.workspace("words", U32, [n, count])
        self._scales = b.workspace("row_scales", self._type, [n, groups])
        self._zeros: Tensor | None = (
            b.workspace("row_zeros", U8, [n, round_up(groups, 2)]) if source.has_zeros else None
        )
        with b.launch("repack", ceil_div(n * count, threads), threads, prepares=True) as (
            block,
            thread,
        ):
            index = b.let("index", block * threads + thread)
            column, i = b.let("column", index // count), b.let("word", index % count)
            with b.when(column < n):
                word = b.let("codes", source.word(column, i))
                moved = (((word >> 4 * j) & 15) << (j % 2 * 16 + j // 2 * 4) for j in range(8))
                b.store(self._words.at(column, i), reduce(or_, moved))
                with b.when(i < groups):
                    b.store(self._scales.at(column, i), source.scale(column, i))
                # Two at a time, so that no two blocks write halves of one 16-bit unit.
                if self._zeros is not None:
                    with b.when(i * 2 < groups):
                        low, high = (
                            source.zero(column, minimum(i * 2 + x, groups - 1)) for x in (0, 1)
                        )
                        b.store(self._zeros.at(column, i * 2), cast(low | high << 8, U16))

    def load(self, b: Builder, batch: Expr, column: Expr, k: Expr, valid: Expr) -> Loaded:
        """Past the end of k the activations are zero, so any finite weight will do."""
        words = b.let("words", select(valid, self._words.at(column, k // 8).load(bits(16)), 0))
        size, groups = self._gemv.group_size, self._gemv.groups
        factors = []
        for offset in (0,) if size % _CHUNK == 0 or groups == 1 else range(0, _CHUNK, 8):
            group = b.let("group", minimum((k + offset) // size, groups - 1))
            scale = b.let("scale", select(valid, self._scales[column, group], 0.0))
            zero = const(MLC_ZERO, U32)
            if self._zeros is not None:
                zero = b.let("zero", cast(select(valid, self._zeros[column, group], 0), U32))
            factors.append((scale, zero))
        return Loaded(words, tuple(factors * (4 // len(factors))))

    def floats(self, b: Builder, loaded: Loaded) -> list[Expr]:
        """Under the exponent of 2^23, a code's bits are worth exactly their integer value."""
        values = []
        for word, (scale, zero) in zip(lanes_of(loaded.words), loaded.factors, strict=True):
            for j in range(8):
                shift = j // 2 * 4
                exponent = (150 - shift) << 23
                code = mask_and_set(
                    word >> 16 if j % 2 else word, const(15 << shift, U32), const(exponent, U32)
                )
                centred = bitcast(code, F32) - bitcast(zero << shift | exponent, F32)
                values.append(b.let("weight", centred * cast(scale, F32)))
        return values

    def pairs(self, b: Builder, loaded: Loaded) -> list[Expr]:
        """The same on two halves at once: under 1024 for float16, and 128 for bfloat16."""
        exponent, one = (0x64006400, 0x3C003C00) if self._type == F16 else (0x43004300, 0x3F803F80)
        fma, values = fma_pair(self._type), []
        for word, (scale, zero) in zip(lanes_of(loaded.words), loaded.factors, strict=True):
            scales = b.let("scales", cast(bitcast(scale, U16), U32) * 0x10001)
            offsets = b.let("offsets", zero * 0x10001 | (exponent | _NEGATIVE_ZEROS))
            for shift in range(0, 16, 4):
                codes = mask_and_set(word >> shift, const(0xF000F, U32), const(exponent, U32))
                centred = fma(codes, const(one, U32), offsets)
                values.append(b.let("pair", fma(centred, scales, const(_NEGATIVE_ZEROS, U32))))
        return values


Weights = PlainWeights | Int4Weights


def weights_of(gemv: Gemv, arguments: Arguments, most_bytes: int = 16) -> Weights:
    return Int4Weights(gemv, arguments) if gemv.quant else PlainWeights(gemv, arguments, most_bytes)
