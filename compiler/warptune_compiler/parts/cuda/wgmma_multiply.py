"""Multiplies tiles in shared memory with wgmma, into the registers of one or more warpgroups."""

from __future__ import annotations

from warptune_compiler.intrinsics import wgmma
from warptune_compiler.intrinsics.mma import STEP_BYTES, TENSOR_OPS
from warptune_compiler.intrinsics.scalar import first_lane
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.parts.cuda.fragments import Fragments
from warptune_compiler.parts.cuda.tiles import Layout, Tile
from warptune_compiler.parts.cuda.tiling import Tiling

WARPGROUP = 128  # threads


class WgmmaMultiply:
    """Make it before any role starts. `warpgroups` share the tile's rows, 64 at a time."""

    def __init__(self, b: Builder, tiling: Tiling, left: Tile, right: Tile, warpgroups: int):
        self._b, self._tiling, self._left, self._right = b, tiling, left, right
        self._threads, self._down = WARPGROUP * warpgroups, tiling.m // warpgroups // 64
        self._op = TENSOR_OPS[left.layout.type]
        # From lane 0, so that descriptors are worked out in uniform registers.
        group = first_lane(b.group.thread // WARPGROUP) if warpgroups > 1 else 0
        self._group = b.let("group", group)

    def sums(self) -> Tensor:
        """They need no zeros, since the first wgmma does not add."""
        return self._b.local("sums", self._op.sums, [self._down, self._tiling.b_rows // 8, 4])

    def multiply(self, acc: Tensor, adds: Expr) -> None:
        """Starts one step. The sums and the tiles are in use until a `wgmma_wait` covers it."""
        b, p, op, left, right = self._b, self._tiling.product, self._op, self._left, self._right
        of_a, of_b = descriptor(left.layout, p.a.k_major), descriptor(right.layout, p.b.k_major)
        apart = 64 * left.layout.span if p.a.k_major else of_a.panel_bytes  # 64 rows, in bytes
        own = left.storage.at(self._group * (self._down * apart // op.operand.bytes))
        instruction = wgmma.wgmma(op, self._tiling.b_rows, of_a, of_b)
        b.do(wgmma.wgmma_fence())
        for k in b.unrolled("k", self._tiling.k // op.depth):
            for i in b.unrolled("i", self._down):
                operands = own, i * apart + _offset(of_a, k), right.panel(0), _offset(of_b, k)
                b.do(instruction(acc.at(i, 0, 0), *operands, adds | (k > 0)))
        b.do(wgmma.wgmma_commit())

    def fragments(self, acc: Tensor) -> Fragments:
        """The sums, once the last step has been waited for."""
        b, thread = self._b, self._b.group.thread % self._threads
        pin(b, acc)
        row = b.let("warp_m", thread // WARPGROUP * (64 * self._down) + thread // 32 % 4 * 16)
        return Fragments(b, acc, row, const(0), 64, thread, self._tiling.product.gating)


def pin(b: Builder, acc: Tensor) -> None:
    """Keeps the compiler from moving accesses to these sums across a fence or a wait."""
    for i in b.unrolled("i", acc.buffer.size):
        b.do(wgmma.pin_register(Ref(acc.type, acc.buffer, i)))


def descriptor(layout: Layout, k_major: bool) -> wgmma.Descriptor:
    return wgmma.Descriptor(k_major, layout.span, layout.outer * layout.span)


def _offset(operand: wgmma.Descriptor, step: Expr) -> Expr:
    """The bytes from a tile's start to the k of this instruction."""
    if not operand.k_major:
        return step * (16 * operand.swizzle_bytes)
    steps = operand.swizzle_bytes // STEP_BYTES  # in a panel
    return step // steps * operand.panel_bytes + step % steps * STEP_BYTES
