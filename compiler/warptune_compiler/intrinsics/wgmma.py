"""Hopper's asynchronous warpgroup matmul."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from warptune_compiler.intrinsics.mma import TensorOp
from warptune_compiler.intrinsics.spelling import asm, c_type, device, elements, registers, updated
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


def _multiply(op: TensorOp, n: int, a: list[str], described: list[Descriptor]) -> str:
    """The instruction. `a` is its inputs for that operand: a descriptor, or four registers."""
    kind, count = op.ptx, n // 2
    left, b = f"%{count}" if len(a) == 1 else registers(count, len(a)), count + len(a)
    signs = ", 1, 1" if op.sums.is_float else ""
    transposes = "".join(f", {int(not x.k_major)}" for x in described if op.transposes)
    return asm(
        f"{{ .reg .pred adds; setp.ne.b32 adds, %{b + 1}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{n}k{op.depth}.{op.ptx_sums}.{kind}.{kind} "
        f"{registers(0, count)}, {left}, %{b}, adds{signs}{transposes}; }}",
        elements(updated(op.sums), "d", count),
        [*a, '"l"(b_descriptor)', '"r"(adds)'],
        memory=True,
    )


@cache
def wgmma(op: TensorOp, n: int, a: Descriptor, b: Descriptor) -> Intrinsic:
    """(d, a, a_step, b, b_step, adds): d[n/2] = a x b, plus d if it adds; 64 x n, 32 bytes of k.

    Each operand starts `step` bytes after its pointer, before swizzling.
    """
    name, count = f"wgmma_{op.ptx}_n{n}", n // 2
    statement = _multiply(op, n, ['"l"(a_descriptor)'], [a, b])
    operands = "const void* a, u32 a_step, const void* b, u32 b_step"
    signature = f"void {name}({c_type(op.sums)}* d, {operands}, int adds)"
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


@cache
def wgmma_from_registers(op: TensorOp, n: int, b: Descriptor) -> Intrinsic:
    """(d, a, b, b_step, adds): as `wgmma`, with a[4] as mma.sync takes it for the warp's 16 rows.

    Pin the words of `a` before the fence, and leave its buffer alone until the wait.
    """
    name, count = f"wgmma_{op.ptx}_n{n}_from_registers", n // 2
    statement = _multiply(op, n, elements("r", "a", 4), [b])
    signature = (
        f"void {name}({c_type(op.sums)}* d, const u32* a, const void* b, u32 b_step, int adds)"
    )
    return Intrinsic(
        name,
        device(signature, _describe("b", b), statement),
        effects=(
            Effect(0, reads=True, writes=True, bytes=4 * count),
            Effect(1, reads=True, bytes=16),
            Effect(2, reads=True, align=8 * b.swizzle_bytes),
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


@cache
def pin(type: Type) -> Intrinsic:
    """(register): keeps the compiler from moving its accesses across a fence or a wait."""
    name, statement = f"pin_{type}", asm("", [f'"{updated(type)}"(*x)'], memory=True)
    return Intrinsic(
        name,
        device(f"void {name}({c_type(type)}* x)", statement),
        effects=(Effect(0, reads=True, writes=True, bytes=4),),
    )
