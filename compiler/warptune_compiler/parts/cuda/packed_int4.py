"""The one packing of 4-bit weights that every CUDA template reads, and its decoding.

Columns go in pairs: two neighbours, or a gated layer's two halves of one column. Eight pairs and
64 of k make a *fragment* of 512 bytes, in which lane 4 g + q of a warp has 16 bytes of pair g. Its
word j is the left operand of a tensor-core instruction: the code of column c of the pair, at
k = 16 j + 8 s + 2 q + h, is at bit 16 h + 8 s + 4 c. For TF32 a word is two operands, and its
k is 16 j + 8 s + q + 4 h.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from operator import or_
from typing import NamedTuple

from warptune.internal.integers import cdiv
from warptune.operators.int4 import MLC_ZERO
from warptune.operators.product import ProductWorkload
from warptune_compiler.intrinsics.scalar import fma_pair, mask_and_set, permute_bytes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, bitcast, cast, const, lanes_of, minimum, vector
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import DTYPES, F16, F32, U16, U32, Type, bits
from warptune_compiler.parts.cuda.elementwise import elementwise
from warptune_compiler.parts.cuda.runs import unpack
from warptune_compiler.parts.gating import Gating, N
from warptune_compiler.parts.int4 import Checkpoint

FRAGMENT_PAIRS, FRAGMENT_DEPTH, FRAGMENT_WORDS = 8, 64, 128

Factors = Sequence[Expr]
"""The words with a pair's two scales in one group, then, if there are any, its zero points."""

_NEGATIVE_ZEROS = 0x80008000
_BOTH_HALVES = (0x1010, 0x3232)  # selectors that fill a word with its low half, or its high


class _Magic(NamedTuple):
    """Pairs of 16-bit floats, such that `(word & mask | exponent) * unit` is `base` + code."""

    mask: int
    exponent: int
    unit: int
    base: int
    zero_shift: int  # of the bit of `base` that is worth one


_FLOAT16_LOW = _Magic(0x000F000F, 0x64006400, 0x3C003C00, 0x64006400, 0)  # 1024 + code
_FLOAT16_HIGH = _Magic(0x00F000F0, 0x64006400, 0x2C002C00, 0x54005400, 4)  # (1024 + 16 code) / 16
_BFLOAT16 = _Magic(0x000F000F, 0x43004300, 0x3F803F80, 0x43004300, 0)  # 128 + code


@dataclass(frozen=True)
class PackedTensors:
    codes: Tensor  # [1, strip, word]: a strip is the fragments of eight pairs, along k
    factors: Tensor  # [1, group, word]: for each strip, 16 scales and then 16 bytes of zero points
    order: Tensor | None  # as a `Checkpoint` has it


@dataclass(frozen=True)
class Packing:
    """It depends on no schedule, so the buckets of a record share one packed copy."""

    workload: ProductWorkload

    @cached_property
    def type(self) -> Type:
        return DTYPES[self.workload.dtype]

    @cached_property
    def has_zeros(self) -> bool:
        assert self.workload.quant is not None
        return self.workload.quant.format != "mlc"

    @cached_property
    def scale_words(self) -> int:
        """Of a pair, in one group."""
        return self.type.bytes // 2

    @cached_property
    def strip_factor_words(self) -> int:
        return FRAGMENT_PAIRS * self.scale_words + (4 if self.has_zeros else 0)

    @cached_property
    def group_size(self) -> int | None:
        """None if there is only one group."""
        return self.workload.group_size if self.workload.groups > 1 else None

    @cached_property
    def factor_span(self) -> int:
        """How much of a fragment's k is sure to lie in one group."""
        return math.gcd(self.group_size or 0, FRAGMENT_DEPTH)

    @cached_property
    def bytes_per_weight(self) -> float:
        return 0.5 + self.strip_factor_words / (4 * self.workload.group_size)

    def lane_runs(self, q: Expr) -> list[tuple[Expr, int]]:
        """The k of lane q's codes in a fragment, as the start and length of each run."""
        length = 1 if self.workload.allow_tf32 else 2
        return [(q * length + k, length) for k in range(0, FRAGMENT_DEPTH, 4 * length)]

    @cached_property
    def strip_columns(self) -> int:
        """The columns of the result that one strip gives."""
        return FRAGMENT_PAIRS * Gating.of(self.workload).columns(2)

    def words(self, k: N) -> N:
        """A strip's words, for the whole fragments in this much of k."""
        return k // FRAGMENT_DEPTH * FRAGMENT_WORDS

    def pair_of(self, column: Expr) -> tuple[Expr, Expr]:
        """The strip of a column of the result, and its pair within that."""
        pair = column // (self.strip_columns // FRAGMENT_PAIRS)
        return pair // FRAGMENT_PAIRS, pair % FRAGMENT_PAIRS

    def position(self, column: Expr, k: Expr) -> tuple[Expr, Expr]:
        """The strip and the first word of a lane's load."""
        strip, g = self.pair_of(column)
        return strip, self.words(k) + g * 16 + k // 16 % 4 * 4

    def group_of(self, k: Expr) -> Expr:
        return k // self.group_size if self.group_size else const(0)

    def groups_within(self, depth: int) -> int:
        """The most that a step of `depth` can touch."""
        if self.group_size is None:
            return 1
        latest_start = self.group_size - math.gcd(depth, self.group_size)
        return cdiv(latest_start + depth, self.group_size)

    def pack(self, b: Builder, checkpoint: Checkpoint, threads: int) -> PackedTensors:
        """Emits the launches that `bind` runs once."""
        checkpoint = checkpoint.sort_rows(b)
        strips = cdiv(self.workload.columns, 2 * FRAGMENT_PAIRS)
        words = cdiv(checkpoint.k, FRAGMENT_DEPTH) * FRAGMENT_WORDS
        codes = b.workspace("codes", U32, [1, strips, words])
        with elementwise(b, "pack_codes", strips * words, threads, prepares=True) as index:
            strip, word = b.let("strip", index // words), b.let("word", index % words)
            b.store(codes.at(0, strip, word), self._word(b, checkpoint, strip, word))
        groups = self.workload.groups
        factors = b.workspace("factors", U32, [1, groups, strips * self.strip_factor_words])
        with elementwise(b, "pack_factors", groups * strips * 4, threads, prepares=True) as index:
            group, quad = b.let("group", index // (strips * 4)), index % (strips * 4)
            self._pack_factors(b, checkpoint, factors, group, b.let("quad", quad))
        return PackedTensors(codes, factors, checkpoint.order)

    def read_factors(self, b: Builder, strip: Ref, g: Expr) -> Factors:
        """Of pair `g`, from where its strip's factors start."""
        scales = strip.shifted(g * self.scale_words).load(bits(4 * self.scale_words))
        words = lanes_of(b.let("scales", scales))
        if self.has_zeros:
            zeros = strip.shifted(FRAGMENT_PAIRS * self.scale_words + g // 2).load()
            words.append(b.let("zeros", zeros >> g % 2 * 16))
        return words

    def operands(self, b: Builder, word: Expr, factors: Sequence[Factors]) -> list[list[Expr]]:
        """A word as four registers of weights for each instruction that it feeds.

        `factors` are those of its two halves of k. A code becomes a float under a fixed exponent,
        so the zero point comes off exactly.
        """
        if self.type == F32:
            columns = [self.floats(b, word, factors, c) for c in range(2)]
            registers = [bitcast(x, U32) for pair in zip(*columns, strict=True) for x in pair]
            return [registers[:4], registers[4:]]
        fma, registers = fma_pair(self.type), []
        for s, c in product(range(2), repeat=2):
            magic, shift = _BFLOAT16, 8 * s + 4 * c
            if self.type == F16:  # whose fraction is wide enough to decode a nibble where it stands
                magic, shift = (_FLOAT16_LOW, _FLOAT16_HIGH)[c], 8 * s
            codes = mask_and_set(word >> shift, const(magic.mask, U32), const(magic.exponent, U32))
            zeros = self._zero(factors[s], c) * (0x10001 << magic.zero_shift)
            centred = fma(codes, const(magic.unit, U32), zeros + (magic.base | _NEGATIVE_ZEROS))
            scales = permute_bytes(factors[s][0], const(0, U32), const(_BOTH_HALVES[c], U32))
            registers.append(b.let("pair", fma(centred, scales, const(_NEGATIVE_ZEROS, U32))))
        return [registers]

    def floats(self, b: Builder, word: Expr, factors: Sequence[Factors], c: int) -> list[Expr]:
        """The same as float32, for one column of the pair, in the order of k."""
        values = []
        for s, h in product(range(2), repeat=2):
            shift = 8 * s + 4 * c
            exponent = (150 - shift) << 23  # under which the bit at `shift` is worth one
            code = mask_and_set(word >> 16 * h, const(15 << shift, U32), const(exponent, U32))
            zero = self._zero(factors[s], c) << shift | exponent
            scale = unpack(vector(*factors[s][: self.scale_words]), self.type)[c]
            values.append(b.let("weight", (bitcast(code, F32) - bitcast(zero, F32)) * scale))
        return values

    def _zero(self, factors: Factors, c: int) -> Expr:
        return factors[-1] >> 8 * c & 0xFF if self.has_zeros else const(MLC_ZERO, U32)

    def _column(self, b: Builder, pair: Expr, c: Index) -> Expr:
        """In the checkpoint. The last strip is padded with copies."""
        columns = self.workload.columns
        if self.workload.gated:
            return b.let("column", minimum(pair, columns // 2 - 1) + c * (columns // 2))
        return b.let("column", minimum(pair * 2 + c, columns - 1))

    def _word(self, b: Builder, checkpoint: Checkpoint, strip: Expr, word: Expr) -> Expr:
        fragment, lane, j = word // FRAGMENT_WORDS, word // 4 % 32, word % 4
        k = b.let("k", fragment * FRAGMENT_DEPTH + j * 16)
        q_step, h_step = (1, 4) if self.workload.allow_tf32 else (2, 1)
        codes = b.local("packed", U32, fill=0)
        for nibble in b.loop("nibble", 8, unroll=1):
            h, s, c = nibble // 4, nibble // 2 % 2, nibble % 2
            column = self._column(b, strip * FRAGMENT_PAIRS + lane // 4, c)
            code = checkpoint.code(column, k + 8 * s + lane % 4 * q_step + h * h_step)
            b.store(codes.at(), codes[()] | code << 4 * nibble)
        return codes[()]

    def _pack_factors(
        self, b: Builder, checkpoint: Checkpoint, factors: Tensor, group: Expr, quad: Expr
    ) -> None:
        """Of four columns, whose zero points fill one word."""
        columns = [self._column(b, quad * 2 + i // 2, i % 2) for i in range(4)]
        strip = factors.at(0, group, quad // 4 * self.strip_factor_words)
        scales = [bitcast(checkpoint.scale(each, group), bits(self.type.bytes)) for each in columns]
        if scales[0].type == U16:
            scales = [cast(scales[i], U32) | cast(scales[i + 1], U32) << 16 for i in (0, 2)]
        b.store(strip.shifted(quad % 4 * len(scales)), vector(*scales))
        if self.has_zeros:
            zeros = (checkpoint.zero(each, group) << 8 * i for i, each in enumerate(columns))
            b.store(strip.shifted(FRAGMENT_PAIRS * self.scale_words + quad % 4), reduce(or_, zeros))
