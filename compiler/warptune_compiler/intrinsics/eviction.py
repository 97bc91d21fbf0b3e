"""Global loads with a hint of how long L2 should keep the line, and prefetches into L2."""

from __future__ import annotations

from functools import cache
from typing import Literal

from warptune_compiler.intrinsics.spelling import asm, device, registers, vector_operands
from warptune_compiler.ir.intrinsic import Effect, Intrinsic
from warptune_compiler.ir.types import bits

Eviction = Literal["normal", "first"]


def make_policy(evict: Eviction) -> str:
    """C statements that define `policy`. They are pure, so the compiler lifts them out of loops."""
    text = f"createpolicy.fractional.L2::evict_{evict}.b64 %0, 1.0;"
    return "u64 policy; " + asm(text, ['"=l"(policy)'], volatile=False)


def hinted(
    name: str, parameters: str, text: str, inputs: list[str], evict: Eviction
) -> tuple[str, str]:
    """The name and definition of a copy. `text` has `{hint}` where the qualifier goes."""
    if evict == "normal":
        statement = asm(text.replace("{hint}", "") + ";", inputs=inputs, memory=True)
        return name, device(f"void {name}({parameters})", statement)
    name = f"{name}_evict_{evict}"
    text = text.replace("{hint}", ".L2::cache_hint") + f", %{len(inputs)};"
    statement = asm(text, inputs=[*inputs, '"l"(policy)'], memory=True)
    return name, device(f"void {name}({parameters})", make_policy(evict), statement)


@cache
def load_once(size: int) -> Intrinsic:
    """(from): 4, 8 or 16 bytes as `bits(size)`, which L1 does not keep and L2 evicts first.

    The kernel must not write the buffer, since the compiler may move other accesses past this one.
    """
    name, result, count = f"load_once_{size}", bits(size), size // 4
    vector, outputs = vector_operands("=r", "y", count)
    statement = asm(
        f"ld.global.L1::no_allocate.L2::cache_hint{vector}.b32 "
        f"{registers(0, count)}, [%{count}], %{count + 1};",
        outputs,
        ['"l"(from)', '"l"(policy)'],
    )
    body = make_policy("first"), f"{result} y;", statement, "return y;"
    return Intrinsic(
        name,
        device(f"{result} {name}(const void* from)", *body),
        result,
        effects=(Effect(0, reads=True, bytes=size, align=size),),
    )


# (address): brings its line into L2.
prefetch_line = Intrinsic(
    "prefetch_line",
    device(
        "void prefetch_line(const void* address)",
        asm("prefetch.global.L2 [%0];", inputs=['"l"(address)']),
    ),
    prefetches=True,
)
