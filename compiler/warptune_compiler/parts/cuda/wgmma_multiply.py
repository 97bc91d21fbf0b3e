"""Multiplies tiles in shared memory with wgmma, into the registers of one or more warpgroups."""

from __future__ import annotations

from warptune_compiler.intrinsics import wgmma
from warptune_compiler.intrinsics.mma import STEP_BYTES
from warptune_compiler.intrinsics.scalar import first_lane
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.parts.cuda.fragments import Fragments
from warptune_compiler.parts.cuda.promotion import Promotion
from warptune_compiler.parts.cuda.ring import Step
from warptune_compiler.parts.cuda.tiles import Layout, Tile
from warptune_compiler.parts.cuda.tiling import Tiling, Work

WARPGROUP = 128  # threads


class WgmmaMultiply:
    """Make it before any role starts. `warpgroups` share the tile's rows, 64 at a time."""

    def __init__(self, b: Builder, tiling: Tiling, left: Tile, right: Tile, warpgroups: int):
        self._b, self._tiling, self._left, self._right = b, tiling, left, right
        self._threads, self._down = WARPGROUP * warpgroups, tiling.m // warpgroups // 64
        # From lane 0, so that descriptors are worked out in uniform registers.
        group = first_lane(b.group.thread // WARPGROUP) if warpgroups > 1 else 0
        self._group = b.let("group", group)

    def start(self, work: Work) -> None:
        """The sums need no zeros, since the first wgmma does not add."""
        shape = [self._down, self._tiling.b_rows // 8, 4]
        self._acc = self._b.local("sums", self._tiling.product.op.sums, shape)
        self._promotion = Promotion(self._b, work, self._acc, self._placed)

    def multiply(self, step: Step) -> None:
        """Starts one step. The sums and the tiles are in use until a `wgmma_wait` covers it."""
        b, span, depth = self._b, self._promotion.span, self._tiling.k
        if span is None:
            self._issue(const(0), depth, adds=step.number > 0)
            return
        for k in b.loop("span", depth, step=span, unroll=depth // span):
            self._issue(k, span, adds=const(False))
            b.do(wgmma.wgmma_wait(0)())
            pin(b, self._acc)
            self._promotion.promote(step.k + k)

    def fragments(self) -> Fragments:
        """The sums, once the last step has been waited for."""
        pin(self._b, self._acc)
        return self._promotion.fragments()

    def _issue(self, first_k: Expr, depth: int, adds: Expr) -> None:
        b, p, left, right = self._b, self._tiling.product, self._left, self._right
        of_a, of_b = descriptor(left.layout, p.a.k_major), descriptor(right.layout, p.b.k_major)
        apart = 64 * left.layout.span if p.a.k_major else of_a.panel_bytes  # 64 rows, in bytes
        own = left.storage.at(self._group * (self._down * apart // p.a.type.bytes))
        instruction = wgmma.wgmma(p.op, self._tiling.b_rows, of_a, of_b)
        b.do(wgmma.wgmma_fence())
        for j in b.unrolled("k", depth // p.op.depth):
            k = first_k // p.op.depth + j
            for i in b.unrolled("i", self._down):
                operands = own, i * apart + _offset(of_a, k), right.panel(0), _offset(of_b, k)
                b.do(instruction(self._acc.at(i, 0, 0), *operands, adds | (j > 0)))
        b.do(wgmma.wgmma_commit())

    def _placed(self, acc: Tensor) -> Fragments:
        b, thread = self._b, self._b.group.thread % self._threads
        row = b.let("warp_m", thread // WARPGROUP * (64 * self._down) + thread // 32 % 4 * 16)
        return Fragments(b, acc, row, const(0), 64, thread, self._tiling.product.gating)


def pin(b: Builder, acc: Tensor) -> None:
    """Keeps the compiler from moving accesses to these registers across a fence or a wait."""
    for i in b.unrolled("i", acc.buffer.size):
        b.do(wgmma.pin(acc.type)(Ref(acc.type, acc.buffer, i)))


def descriptor(layout: Layout, k_major: bool) -> wgmma.Descriptor:
    return wgmma.Descriptor(k_major, layout.span, layout.outer * layout.span)


def _offset(operand: wgmma.Descriptor, step: Expr) -> Expr:
    """The bytes from a tile's start to the k of this instruction."""
    if not operand.k_major:
        return step * (16 * operand.swizzle_bytes)
    steps = operand.swizzle_bytes // STEP_BYTES  # in a panel
    return step // steps * operand.panel_bytes + step % steps * STEP_BYTES
