"""Warp-wide tensor-core instructions: mma.sync, ldmatrix and stmatrix."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from warptune_compiler.intrinsics.spelling import (
    asm,
    c_type,
    device,
    elements,
    registers,
    shared,
    updated,
)
from warptune_compiler.ir.intrinsic import FROM_SM_80, Effect, Intrinsic
from warptune_compiler.ir.types import BF16, F16, F32, I32, U8, Type

STEP_BYTES = 32  # of k, in every tensor-core instruction


@dataclass(frozen=True)
class TensorOp:
    """One kind of tensor-core multiplication, which mma.sync and wgmma both offer."""

    operand: Type
    ptx: str  # the operands' type, as the instructions spell it
    sums: Type = F32
    transposes: bool = False  # operands in shared memory may be contiguous along m or n
    rounds: bool = False  # it drops bits of its operands
    most_terms: int = 2**31  # that one sum holds, before it overflows or grows too inexact
    capabilities: range = FROM_SM_80

    @property
    def depth(self) -> int:
        """The elements of k that one instruction takes."""
        return STEP_BYTES // self.operand.bytes

    @property
    def ptx_sums(self) -> str:
        return "f32" if self.sums.is_float else "s32"


TENSOR_OPS = {
    "float16": TensorOp(F16, "f16", transposes=True),
    "bfloat16": TensorOp(BF16, "bf16", transposes=True),
    "float32": TensorOp(F32, "tf32", rounds=True),
    "int8": TensorOp(U8, "s8", sums=I32, most_terms=2**16),
    # Its sums keep about 14 bits. DeepSeek-V3's report promotes them every 128 terms for that.
    "float8_e4m3fn": TensorOp(U8, "e4m3", most_terms=128, capabilities=range(89, 1000)),
}
"""By the name of the operands' type."""


def op_for(operand: Type) -> TensorOp:
    """The first that takes this type. Bytes count as int8, since their type does not say."""
    return next(op for op in TENSOR_OPS.values() if op.operand == operand)


@cache
def mma(op: TensorOp) -> Intrinsic:
    """(d, a, b): d[4] += a[4] x b[2], for a 16x8 tile. a and b are u32."""
    kind, name, shape = op.ptx, f"mma_{op.ptx}", f"m16n8k{op.depth}"
    total, limit = registers(0, 4), "" if op.sums.is_float else ".satfinite"
    statement = asm(
        f"mma.sync.aligned.{shape}.row.col{limit}.{op.ptx_sums}.{kind}.{kind}.{op.ptx_sums} "
        f"{total}, {registers(4, 4)}, {registers(8, 2)}, {total};",
        elements(updated(op.sums), "d", 4),
        elements("r", "a", 4) + elements("r", "b", 2),
    )
    return Intrinsic(
        name,
        device(f"void {name}({c_type(op.sums)}* d, const u32* a, const u32* b)", statement),
        effects=(
            Effect(0, reads=True, writes=True, bytes=16),
            Effect(1, reads=True, bytes=16),
            Effect(2, reads=True, bytes=8),
        ),
        capabilities=op.capabilities,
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
