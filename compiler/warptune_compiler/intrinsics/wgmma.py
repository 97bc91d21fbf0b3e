"""Hopper's asynchronous warpgroup matmul."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from warptune_compiler.intrinsics.mma import ptx_type
from warptune_compiler.intrinsics.spelling import asm, device, elements, registers
from warptune_compiler.ir.intrinsic import Effect, Intrinsic, Queue
from warptune_compiler.ir.types import Type

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Descriptor:
    """The constant part of a shared operand's description."""

    k_major: bool
    swizzle_bytes: int
    panel_bytes: int  # between panels of `swizzle_bytes` columns

    @property
    def low_word(self) -> int:
        return 0 if self.k_major else self.panel_bytes >> 4 << 16

    @property
    def high_word(self) -> int:
        return 8 * self.swizzle_bytes >> 4 | _SWIZZLE_CODES[self.swizzle_bytes] << 30


def _describe(name: str, descriptor: Descriptor) -> str:
    # Shared addresses have 18 bits, so adding the step cannot carry into the next field.
    low = f"((shared_address({name}) & 0x3ffff) >> 4) + ({name}_step >> 4)"
    high = f"{descriptor.high_word:#x}ull << 32"
    return f"const u64 {name}_descriptor = {high} | ({low} + {descriptor.low_word:#x});"


@cache
def wgmma(operand: Type, n: int, a: Descriptor, b: Descriptor) -> Intrinsic:
    """(d, a, a_step, b, b_step, adds): d[n/2] = a x b, plus d if it adds; 64 x n, 32 bytes of k.

    Each operand starts `step` bytes after its pointer, before swizzling.
    """
    kind, count = ptx_type(operand), n // 2
    name = f"wgmma_{kind}_n{n}"
    transposes = "" if kind == "tf32" else f", {int(not a.k_major)}, {int(not b.k_major)}"
    statement = asm(
        f"{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{n}k{32 // operand.bytes}.f32.{kind}.{kind} "
        f"{registers(0, count)}, %{count}, %{count + 1}, adds, 1, 1{transposes}; }}",
        elements("+f", "d", count),
        ['"l"(a_descriptor)', '"l"(b_descriptor)', '"r"(adds)'],
        memory=True,
    )
    operands = "const void* a, u32 a_step, const void* b, u32 b_step"
    signature = f"void {name}(f32* d, {operands}, int adds)"
    return Intrinsic(
        name,
        device(signature, _describe("a", a), _describe("b", b), statement),
        effects=(
            Effect(0, reads=True, writes=True, bytes=4 * count),
            Effect(1, reads=True, align=8 * a.swizzle_bytes),
            Effect(3, reads=True, align=8 * b.swizzle_bytes),
        ),
        threads=128,
        issues=Queue.WGMMA,
        async_proxy=True,
        hopper_only=True,
    )


def _control(name: str, instruction: str) -> str:
    return device(f"void {name}()", asm(f"wgmma.{instruction};", memory=True))


wgmma_fence = Intrinsic(
    "wgmma_fence", _control("wgmma_fence", "fence.sync.aligned"), threads=128, hopper_only=True
)
wgmma_commit = Intrinsic(
    "wgmma_commit",
    _control("wgmma_commit", "commit_group.sync.aligned"),
    threads=128,
    commits=Queue.WGMMA,
    hopper_only=True,
)


@cache
def wgmma_wait(pending: int) -> Intrinsic:
    name = f"wgmma_wait_{pending}"
    definition = _control(name, f"wait_group.sync.aligned {pending}")
    return Intrinsic(
        name, definition, threads=128, waits=Queue.WGMMA, pending=pending, hopper_only=True
    )


# Keeps the compiler from moving an accumulator's accesses across the fence or the wait.
pin_register = Intrinsic(
    "pin_register",
    device("void pin_register(f32* x)", asm("", ['"+f"(*x)'], memory=True)),
    effects=(Effect(0, reads=True, writes=True, bytes=4),),
)
