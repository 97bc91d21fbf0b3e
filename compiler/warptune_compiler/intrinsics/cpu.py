"""What C's vector types have no operator for."""

from __future__ import annotations

from functools import cache

from warptune_compiler.intrinsics.spelling import inline
from warptune_compiler.ir.intrinsic import Effect, Intrinsic
from warptune_compiler.ir.types import F32, Type


@cache
def exchange(lanes: int, distance: int, upper: bool) -> Intrinsic:
    """(a, b): one half of swapping a's odd runs of `distance` lanes with b's even runs."""
    picks = [
        (i + lanes if i & distance else i + distance)
        if upper
        else (i - distance + lanes if i & distance else i)
        for i in range(lanes)
    ]
    type, name = F32.x(lanes), f"exchange_{distance}_{'upper' if upper else 'lower'}"
    listed = ", ".join(map(str, picks))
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
def load_part(type: Type) -> Intrinsic:
    """(from, count): the first `count` lanes, and zeros. It touches no others."""
    name = f"load_part_{type}"
    copy = f"__builtin_memcpy(&y, from, count * {type.scalar_bytes});"
    body = f"{type} y = {{0}};", f"if (count > 0) {copy}", "return y;"
    definition = inline(f"{type} {name}(const void* from, int count)", *body)
    return Intrinsic(name, definition, type, (Effect(0, reads=True),))


@cache
def store_part(type: Type) -> Intrinsic:
    """(to, value, count)."""
    name = f"store_part_{type}"
    body = f"if (count > 0) __builtin_memcpy(to, &x, count * {type.scalar_bytes});"
    definition = inline(f"void {name}(void* to, {type} x, int count)", body)
    return Intrinsic(name, definition, effects=(Effect(0, writes=True),))


# (address, bytes ahead). A hint, which cannot fault.
prefetch = Intrinsic(
    "prefetch",
    inline(
        "void prefetch(const void* at, i64 ahead)",
        "__builtin_prefetch((const void*)((u64)at + ahead));",
    ),
)


@cache
def in_register(lanes: int, constraint: str) -> Intrinsic:
    """The value itself. It keeps the compiler from loading it again for each use."""
    type = F32.x(lanes)
    body = f'__asm__("" : "+{constraint}"(x));', "return x;"
    return Intrinsic("in_register", inline(f"{type} in_register({type} x)", *body), type)
