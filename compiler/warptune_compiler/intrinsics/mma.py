"""Warp-wide tensor-core instructions: mma.sync, ldmatrix and stmatrix."""

from __future__ import annotations

from functools import cache

from warptune_compiler.intrinsics.spelling import asm, device, elements, registers, shared
from warptune_compiler.ir.intrinsic import Effect, Intrinsic
from warptune_compiler.ir.types import F32, Type


def ptx_type(operand: Type) -> str:
    return "tf32" if operand == F32 else operand.scalar


@cache
def mma(operand: Type) -> Intrinsic:
    """(d, a, b): d[4] += a[4] x b[2], for a 16x8 tile and 32 bytes of k. a and b are u32."""
    kind = ptx_type(operand)
    name = f"mma_{kind}"
    shape = f"m16n8k{32 // operand.bytes}"
    total = registers(0, 4)
    statement = asm(
        f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 "
        f"{total}, {registers(4, 4)}, {registers(8, 2)}, {total};",
        elements("+f", "d", 4),
        elements("r", "a", 4) + elements("r", "b", 2),
    )
    return Intrinsic(
        name,
        device(f"void {name}(f32* d, const u32* a, const u32* b)", statement),
        effects=(
            Effect(0, reads=True, writes=True, bytes=16),
            Effect(1, reads=True, bytes=16),
            Effect(2, reads=True, bytes=8),
        ),
        threads=32,
    )


@cache
def load_matrices(count: int, transposed: bool = False) -> Intrinsic:
    """(to, row): lane 8j + r names row r of matrix j, and register j receives that matrix."""
    name, modifier = f"load_matrices_{count}", ""
    if transposed:
        name, modifier = f"{name}_transposed", ".trans"
    statement = asm(
        f"ldmatrix.sync.aligned.m8n8.x{count}{modifier}.shared.b16 "
        f"{registers(0, count)}, [%{count}];",
        elements("=r", "to", count),
        [shared("row")],
        memory=True,
    )
    return Intrinsic(
        name,
        device(f"void {name}(u32* to, const void* row)", statement),
        effects=(
            Effect(0, writes=True, bytes=4 * count),
            Effect(1, reads=True, bytes=16, align=16),
        ),
        threads=32,
    )


store_matrices = Intrinsic(
    "store_matrices",
    device(
        "void store_matrices(void* row, u32 a, u32 b, u32 c, u32 d)",
        asm(
            f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {registers(1, 4)};",
            inputs=[shared("row"), '"r"(a)', '"r"(b)', '"r"(c)', '"r"(d)'],
            memory=True,
        ),
    ),
    effects=(Effect(0, writes=True, bytes=16, align=16),),
    threads=32,
    hopper_only=True,
)
