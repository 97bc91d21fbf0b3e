"""What C's vector types have no operator for."""

from __future__ import annotations

from functools import cache

from warptune_compiler.intrinsics.spelling import inline
from warptune_compiler.ir.intrinsic import Effect, Intrinsic
from warptune_compiler.ir.types import BF16, F32, I32, U8, U32, U64, Type


@cache
def exchange(lanes: int, distance: int, upper: bool) -> Intrinsic:
    """(a, b): one half of swapping a's odd runs of `distance` lanes with b's even runs."""
    picks = [
        (i + lanes if i & distance else i + distance)
        if upper
        else (i - distance + lanes if i & distance else i)
        for i in range(lanes)
    ]
    return _shuffle(f"exchange_{distance}_{'upper' if upper else 'lower'}", picks)


@cache
def unzip(lanes: int, odd: bool) -> Intrinsic:
    """(a, b): in each run of four lanes, a's two even or odd ones and then b's."""
    picks = [i // 4 * 4 + i % 2 * 2 + odd + (lanes if i & 2 else 0) for i in range(lanes)]
    return _shuffle(f"unzip_{'odd' if odd else 'even'}", picks)


def _shuffle(name: str, picks: list[int]) -> Intrinsic:
    """(a, b): these lanes of a followed by b."""
    type, listed = F32.x(len(picks)), ", ".join(map(str, picks))
    body = (
        "#ifdef __clang__",
        f"return __builtin_shufflevector(a, b, {listed});",
        "#else",
        f"typedef int picks __attribute__((vector_size({type.bytes})));",
        f"return __builtin_shuffle(a, b, (picks){{{listed}}});",
        "#endif",
    )
    return Intrinsic(name, inline(f"{type} {name}({type} a, {type} b)", *body), type)


@cache
def pick_lanes(lanes: int) -> Intrinsic:
    """(x, picks): the vector whose lane i is `x[picks[i]]`."""
    type = F32.x(lanes)
    body = (
        "#ifdef __clang__",
        f"return ({type}){{{', '.join(f'x[picks[{i}]]' for i in range(lanes))}}};",
        "#else",
        "return __builtin_shuffle(x, picks);",
        "#endif",
    )
    signature = f"{type} pick_lanes({type} x, {I32.x(lanes)} picks)"
    return Intrinsic("pick_lanes", inline(signature, *body), type)


EXTENSION_OF = {"dot_pairs": "bf16", "dot_bytes": "int8_dot"}
"""The intrinsics that only some CPUs have, each with the target's field that offers it."""

# GCC gets its builtin: around assembly, it spills the sums of an unrolled loop.
_GCC_BF16 = """\
#if !defined WARPTUNE_PLAIN_BF16 && !defined __clang__
#pragma GCC target("avx512bf16")
#if __GNUC__ >= 13
#define WT_BF16 __bf16
#else
#define WT_BF16 short
#endif
#endif
"""


@cache
def dot_pairs(lanes: int) -> Intrinsic:
    """(sum, a, b): `vdpbf16ps`. A lane of a and of b holds two bfloat16, and adds both products.

    With WARPTUNE_PLAIN_BF16 defined it is the instruction's meaning, in C that runs anywhere.
    """
    type = F32.x(lanes)
    body = (
        "#ifdef WARPTUNE_PLAIN_BF16",
        f"typedef u32 bits __attribute__((vector_size({type.bytes})));",
        "#define IS_NORMAL(x) (bits)(((bits)(x) & 0x7f800000) != 0)",
        f"#define FLUSHED(x) ({type})((bits)(x) & (IS_NORMAL(x) | 0x80000000))",
        "for (int shift = 0; shift <= 16; shift += 16) {",
        "  const bits x = (bits)a << shift & 0xffff0000, y = (bits)b << shift & 0xffff0000;",
        "  sum = FLUSHED(sum) + FLUSHED(x) * FLUSHED(y);",
        "}",
        "return FLUSHED(sum);",
        "#elif defined __clang__",
        '__asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));',
        "return sum;",
        "#else",
        f"typedef WT_BF16 pairs __attribute__((vector_size({type.bytes})));",
        "return __builtin_ia32_dpbf16ps_v16sf(sum, (pairs)a, (pairs)b);",
        "#endif",
    )
    signature = f"{type} dot_pairs({type} sum, {type} a, {type} b)"
    return Intrinsic("dot_pairs", _GCC_BF16 + inline(signature, *body), type)


@cache
def round_flushing(lanes: int) -> Intrinsic:
    """`vcvtneps2bf16`: to the nearest bfloat16, but a subnormal to zero. Also in plain C."""
    type, result = F32.x(lanes), BF16.x(lanes)
    body = (
        f"{result} y;",
        "#ifdef WARPTUNE_PLAIN_BF16",
        f"typedef u32 bits __attribute__((vector_size({type.bytes})));",
        f"for (int i = 0; i < {lanes}; ++i) {{",
        "  const u32 w = ((bits)x)[i], rounded = w + 0x7fff + (w >> 16 & 1);",
        "  y[i] = (x[i] != x[i] ? w | 0x400000 : w & 0x7f800000 ? rounded : w & 0x80000000) >> 16;",
        "}",
        "#else",
        '__asm__("vcvtneps2bf16 %1, %0" : "=v"(y) : "v"(x));',
        "#endif",
        "return y;",
    )
    return Intrinsic("round_flushing", inline(f"{result} round_flushing({type} x)", *body), result)


@cache
def multiply_integers(isa: str, type: Type, bits: int) -> Intrinsic:
    """(sums, a, b): multiplies neighbouring integers of `bits`, and adds each two to one sum.

    `a` is signed, and `b` unsigned. With 16 bits, which is `pmaddwd`, b must be under 2^15. With 8,
    which is `pmaddubsw`, the sums have 16 bits, and two products must fit in them.
    """
    name, signed = f"multiply_{bits}_bits", f"int __attribute__((vector_size({type.bytes})))"
    if isa in ("avx2", "avx512"):
        multiply, add = ("vpmaddwd", "vpaddd") if bits == 16 else ("vpmaddubsw", "vpaddw")
        text = f"{multiply} %2, %3, %1\\n{add} %1, %0, %0"
        operands = '"+v"(sums), "=&v"(products) : "v"(a), "v"(b)'
        body = [f"{type} products;", f'__asm__("{text}" : {operands});', "return sums;"]
    else:
        assert bits == 16
        low, high = f"({type})((ints)(a << 16) >> 16)", f"({type})((ints)a >> 16)"
        body = [
            f"typedef {signed} ints;",
            f"return sums + {low} * (b & 0xffff) + {high} * (b >> 16);",
        ]
    return Intrinsic(name, inline(f"{type} {name}({type} sums, {type} a, {type} b)", *body), type)


@cache
def dot_small_pairs(type: Type) -> Intrinsic:
    """(sums, a, b): as `dot_bytes`, on any x86 with AVX2, if no two products pass 16 bits."""
    text = "vpmaddubsw %2, %3, %1\\nvpmaddwd %4, %1, %1\\nvpaddd %1, %0, %0"
    body = (
        f"{type} products, ones = ({type}){{0}} + 0x10001;",
        f'__asm__("{text}" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b), "v"(ones));',
        "return sums;",
    )
    signature = f"{type} dot_small_pairs({type} sums, {type} a, {type} b)"
    return Intrinsic("dot_small_pairs", inline(signature, *body), type)


@cache
def low_bytes(isa: str, lanes: int) -> Intrinsic:
    """The low byte of each lane. For AVX2, GCC 12 would move them one by one."""
    type, result = U32.x(lanes), U8.x(lanes)
    body = [f"return __builtin_convertvector(x, {result});"]
    if isa == "avx2":
        text = "vpshufb %2, %0, %0\\nvextracti128 $1, %0, %x1\\nvpunpckldq %x1, %x0, %x0"
        body = [
            f"{type} high, picks = ({type}){{0}} + 0x0c080400;",
            f'__asm__("{text}" : "+x"(x), "=&x"(high) : "xm"(picks));',
            "typedef u64 quarters __attribute__((vector_size(32)));",
            f"return ({result})((quarters)x)[0];",
        ]
    return Intrinsic("low_bytes", inline(f"{result} low_bytes({type} x)", *body), result)


_GCC_ARM_DOT = """\
#if defined __aarch64__ && !defined __ARM_FEATURE_DOTPROD && !defined __clang__
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif
"""
_DOT_BYTES = {
    "avx512": ("vpdpbusd %1, %2, %0", "v"),
    "avx2": ("%{vex%} vpdpbusd %1, %2, %0", "x"),
    "neon": (".arch_extension dotprod\\nsdot %0.4s, %1.16b, %2.16b", "w"),
}


@cache
def dot_bytes(isa: str, type: Type) -> Intrinsic:
    """(sums, a, b): adds the four products of each lane's bytes to its sum, with no saturation.

    `a` is signed. `b` is unsigned for x86's `vpdpbusd`, and signed for ARM's `sdot`. With
    WARPTUNE_PLAIN_DOT defined it is the instruction's meaning, in C that runs anywhere.
    """
    text, register = _DOT_BYTES[isa]
    b = "(signed char)" if isa == "neon" else "(u8)"
    body = (
        "#ifdef WARPTUNE_PLAIN_DOT",
        f"for (int i = 0; i < {type.lanes}; ++i)",
        "  for (int bit = 0; bit < 32; bit += 8)",
        f"    sums[i] += (signed char)(a[i] >> bit) * {b}(b[i] >> bit);",
        "#else",
        f'__asm__("{text}" : "+{register}"(sums) : "{register}"(a), "{register}"(b));',
        "#endif",
        "return sums;",
    )
    signature = f"{type} dot_bytes({type} sums, {type} a, {type} b)"
    return Intrinsic("dot_bytes", _GCC_ARM_DOT + inline(signature, *body), type)


@cache
def add_halves(type: Type) -> Intrinsic:
    """The sum of each lane's two signed halves, on x86."""
    body = (
        f"const {type} ones = ({type}){{0}} + 0x10001;",
        '__asm__("vpmaddwd %1, %0, %0" : "+v"(x) : "vm"(ones));',
        "return x;",
    )
    return Intrinsic("add_halves", inline(f"{type} add_halves({type} x)", *body), type)


def _has_masks(isa: str, type: Type) -> bool:
    """Whether one instruction moves a part of such a vector."""
    return isa == "avx512" or (isa == "avx2" and type.scalar == "f32")


def _masked_move(isa: str, type: Type, loads: bool) -> list[str]:
    """As assembly, since including immintrin.h would double the time of a build."""
    elements = f"{type.x(1)} (*)[{type.lanes}]"
    memory = f"*(const {elements})from" if loads else f"*({elements})to"
    if isa == "avx512":
        mask = "const u16 mask = (1 << (count < 0 ? 0 : count < 16 ? count : 16)) - 1;"
        text = f"vmovdqu{8 * type.scalar_bytes} %1, %0%{{%2%}}" + ("%{z%}" if loads else "")
        constraint = "Yk"
    else:
        integers = "int __attribute__((vector_size(32)))"
        mask = f"const {integers} lanes = {{0, 1, 2, 3, 4, 5, 6, 7}}, mask = lanes < count;"
        text, constraint = "vmaskmovps %1, %2, %0", "v"
    operands = f'"=v"(y) : "m"({memory})' if loads else f'"+m"({memory}) : "v"(x)'
    return [mask, f'__asm__("{text}" : {operands}, "{constraint}"(mask));']


@cache
def load_part(isa: str, type: Type) -> Intrinsic:
    """(from, count): the first `count` lanes, and zeros. It touches no others.

    Without masks, `count` must be less than the lanes.
    """
    name = f"load_part_{type}"
    copy = [f"if (count > 0) __builtin_memcpy(&y, from, count * {type.scalar_bytes});"]
    move = _masked_move(isa, type, loads=True) if _has_masks(isa, type) else copy
    signature = f"{type} {name}(const void* from, int count)"
    definition = inline(signature, f"{type} y = {{0}};", *move, "return y;")
    return Intrinsic(name, definition, type, (Effect(0, reads=True),))


@cache
def store_part(isa: str, type: Type) -> Intrinsic:
    """(to, value, count), with the same limit."""
    name = f"store_part_{type}"
    copy = [f"if (count > 0) __builtin_memcpy(to, &x, count * {type.scalar_bytes});"]
    move = _masked_move(isa, type, loads=False) if _has_masks(isa, type) else copy
    definition = inline(f"void {name}(void* to, {type} x, int count)", *move)
    return Intrinsic(name, definition, effects=(Effect(0, writes=True),))


@cache
def load_bytes(isa: str, lanes: int) -> Intrinsic:
    """(from): a byte for each lane, without its sign. GCC 12 would widen them one by one."""
    type = U32.x(lanes)
    widen = f"for (int i = 0; i < {lanes}; ++i) y[i] = from[i];"
    if isa in ("avx2", "avx512"):
        widen = f'__asm__("vpmovzxbd %1, %0" : "=v"(y) : "m"(*(const u8 (*)[{lanes}])from));'
    definition = inline(f"{type} load_bytes(const u8* from)", f"{type} y;", widen, "return y;")
    return Intrinsic("load_bytes", definition, type, (Effect(0, reads=True),))


def _prefetch(name: str, locality: int) -> Intrinsic:
    body = f"__builtin_prefetch((const void*)((u64)at + ahead), 0, {locality});"
    return Intrinsic(name, inline(f"void {name}(const void* at, i64 ahead)", body))


# (address, bytes ahead): into the first-level cache, or the second. A hint cannot fault.
prefetch = _prefetch("prefetch", 3)
prefetch_l2 = _prefetch("prefetch_l2", 2)

# Addresses as integers, so that a loop can read either an image or the zeros of its padding.
address_of = Intrinsic(
    "address_of",
    inline("u64 address_of(const void* at)", "return (u64)at;"),
    U64,
    (Effect(0, reads=True),),
)
float_at = Intrinsic(  # (address, bytes further)
    "float_at",
    inline(
        "f32 float_at(u64 first, i64 bytes)",
        "typedef f32 any __attribute__((aligned(1), may_alias));",
        "return *(const any*)((const char*)first + bytes);",
    ),
    F32,
)


@cache
def address_of_zeros(count: int) -> Intrinsic:
    name = f"address_of_{count}_zeros"
    body = f"static f32 zeros[{count}];", "return (u64)zeros;"
    return Intrinsic(name, inline(f"u64 {name}(void)", *body), U64)


@cache
def in_register(lanes: int, constraint: str) -> Intrinsic:
    """The value itself. It keeps the compiler from loading it again for each use."""
    type = F32.x(lanes)
    body = f'__asm__("" : "+{constraint}"(x));', "return x;"
    return Intrinsic("in_register", inline(f"{type} in_register({type} x)", *body), type)
