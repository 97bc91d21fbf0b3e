"""GPU arithmetic and lane exchange."""

from __future__ import annotations

from functools import cache

from warptune_compiler.intrinsics.spelling import asm, device
from warptune_compiler.ir.intrinsic import Intrinsic
from warptune_compiler.ir.types import F32, I32, U32, Type


def _unary(name: str, instruction: str) -> Intrinsic:
    statement = asm(f"{instruction} %0, %1;", ['"=f"(y)'], ['"f"(x)'], volatile=False)
    return Intrinsic(name, device(f"f32 {name}(f32 x)", "f32 y;", statement, "return y;"), F32)


# Both are within two units in the last place.
exp2 = _unary("fast_exp2", "ex2.approx.ftz.f32")
reciprocal = _unary("fast_reciprocal", "rcp.approx.ftz.f32")
# Its relative error is up to 2^-11, which is as much as rounding to float16 adds.
tanh = _unary("fast_tanh", "tanh.approx.f32")


def _ternary(name: str, instruction: str, a: str, b: str, c: str) -> Intrinsic:
    inputs = [f'"r"({each})' for each in (a, b, c)]
    statement = asm(f"{instruction} %0, %1, %2, %3;", ['"=r"(y)'], inputs, volatile=False)
    signature = f"u32 {name}(u32 {a}, u32 {b}, u32 {c})"
    return Intrinsic(name, device(signature, "u32 y;", statement, "return y;"), U32)


# (low, high, selector): byte i of the result is the pair's byte that hex digit i names, 0 to 7.
permute_bytes = _ternary("permute_bytes", "prmt.b32", "low", "high", "selector")


@cache
def pack_pair(half: Type) -> Intrinsic:
    """(low, high): two float32 values, rounded into one word."""
    name = f"pack_{half}"
    statement = asm(
        f"cvt.rn.{half}x2.f32 %0, %1, %2;", ['"=r"(y)'], ['"f"(high)', '"f"(low)'], volatile=False
    )
    body = "u32 y;", statement, "return y;"
    return Intrinsic(name, device(f"u32 {name}(f32 low, f32 high)", *body), U32)


@cache
def fma_pair(half: Type) -> Intrinsic:
    """(a, b, c): a b + c, on both halves of each word."""
    return _ternary(f"fma_{half}x2", f"fma.rn.{half}x2", "a", "b", "c")


# (x, mask, bits): (x & mask) | bits. With two constants, the compiler would take two instructions.
mask_and_set = Intrinsic(
    "mask_and_set",
    device(
        "u32 mask_and_set(u32 x, u32 mask, u32 bits)",
        "u32 y;",
        asm(
            "lop3.b32 %0, %1, %2, %3, 0xea;",
            ['"=r"(y)'],
            ['"r"(x)', '"r"(mask)', '"r"(bits)'],
            volatile=False,
        ),
        "return y;",
    ),
    U32,
)

shuffle_xor = Intrinsic(
    "shuffle_xor",
    device("f32 shuffle_xor(f32 x, int mask)", "return __shfl_xor_sync(0xffffffffu, x, mask);"),
    F32,
    threads=32,
)

# Tells the compiler that a value is the same across the warp, so it may use uniform registers.
first_lane = Intrinsic(
    "first_lane",
    device("int first_lane(int x)", "return __shfl_sync(0xffffffffu, x, 0);"),
    I32,
    threads=32,
)

sync_warp = Intrinsic("sync_warp", device("void sync_warp()", "__syncwarp();"), threads=32)
