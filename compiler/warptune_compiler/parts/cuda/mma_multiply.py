"""Multiplies tiles in shared memory with mma.sync, into the registers of one warp."""

from __future__ import annotations

from dataclasses import dataclass

from warptune_compiler.intrinsics.mma import TensorOp, load_matrices, mma
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import U32
from warptune_compiler.parts.cuda.fragments import Fragments
from warptune_compiler.parts.cuda.promotion import Promotion
from warptune_compiler.parts.cuda.ring import Step
from warptune_compiler.parts.cuda.tiles import Tile
from warptune_compiler.parts.cuda.tiling import Work
from warptune_compiler.parts.gating import UNGATED, Gating


@dataclass(frozen=True)
class WarpOperand:
    """A warp's rows of a tile, 16 at a time, as four 8-row matrices of 16 bytes of k.

    Of gated weights, the 16 are 8 of one half and the same 8 of the other.
    """

    op: TensorOp
    tile: Tile
    k_major: bool
    is_left: bool
    first: Expr  # of its rows, in each half
    rows: int  # in all halves together
    lane: Expr
    gating: Gating = UNGATED

    def load(self, b: Builder, registers: Ref, k: Index) -> None:
        """Loads one instruction's k, as four registers for each 16 rows."""
        layout, at, lane, half = self.tile.layout, self.tile.at, self.lane, self.op.depth // 2
        step = self.gating.columns(16)
        apart = (
            8 if step == 16 else self.gating.columns(layout.outer if self.k_major else layout.inner)
        )
        for i in b.unrolled("i", self.rows // 16):
            to, row = registers.shifted(4 * i), self.first + i * step
            lower, later = self._corner(lane // 8)
            if self.k_major:
                b.do(load_matrices(4)(to, at(lane % 8 + lower * apart, k + later * half, row)))
            elif self.op.transposes:
                b.do(load_matrices(4, True)(to, at(lane % 8 + later * 8, row + lower * apart, k)))
            else:  # ldmatrix cannot transpose 32-bit elements
                for j in b.unrolled("j", 4):
                    lower, later = self._corner(j)
                    source = at(lane % 4 + later * 4, row + lower * apart + lane // 4, k)
                    b.store(to.shifted(j), source.load(U32))

    def _corner(self, matrix: Expr) -> tuple[Expr, Expr]:
        """Which half of the rows, and which half of k."""
        return (matrix % 2, matrix // 2) if self.is_left else (matrix // 2, matrix % 2)


def multiply_registers(
    b: Builder, op: TensorOp, acc: Tensor, left: Ref, right: Ref, gating: Gating = UNGATED
) -> None:
    """Adds one instruction's k to `acc`, from registers as `WarpOperand.load` leaves them."""
    across, halves = acc.shape[1], gating.halves
    for i in b.unrolled("i", acc.shape[0]):
        for j in b.unrolled("j", across):
            to = acc.at(i, j % halves * gating.columns(across) + j // halves, 0)
            b.do(mma(op)(to, left.shifted(4 * i), right.shifted(2 * j)))


class MmaMultiply:
    """Loads each instruction's operands while the one before it runs.

    So the last of one step's instructions runs in the next step, and hides its wait for the tiles.
    """

    def __init__(
        self, b: Builder, work: Work, left: WarpOperand, right: WarpOperand, k: Expr, depth: int
    ) -> None:
        """The warp takes `depth` of each tile's k, from `k` on."""
        self._b, self._operands, self._k = b, (left, right), k
        self._count = depth // left.op.depth
        self._acc = b.local("sums", left.op.sums, [left.rows // 16, right.rows // 8, 4], fill=0)
        self._promotion = Promotion(b, work, self._acc, self._placed)
        self._looks_ahead = self._count > 1 and not self._promotion.span
        self._registers = [
            b.local(name, U32, [2, x.rows // 16, 4], fill=0)
            for name, x in (("a_fragments", left), ("b_fragments", right))
        ]

    def multiply(self, step: Step) -> None:
        """Takes one step, and refills the ring where the first products hide that."""
        behind = int(self._looks_ahead)
        for i in range(self._count):
            self._load(i % 2, i)
            self._multiply((i - behind) % 2)
            if i == behind:
                step.refill()
            self._promote_after(step, i)

    def fragments(self) -> Fragments:
        """The sums, after the last step."""
        if self._looks_ahead:
            self._multiply(1)
        return self._promotion.fragments()

    def _placed(self, acc: Tensor) -> Fragments:
        b, (left, right) = self._b, self._operands
        return Fragments(b, acc, left.first, right.first, 16, b.group.thread, right.gating)

    def _promote_after(self, step: Step, i: int) -> None:
        b, span, depth = self._b, self._promotion.span, self._operands[0].op.depth
        if span and ((i + 1) * depth % span == 0 or i + 1 == self._count):
            self._promotion.promote(step.k + self._k + i * depth)
            for j in b.unrolled("j", self._acc.buffer.size):
                b.store(Ref(self._acc.type, self._acc.buffer, j), 0)

    def _load(self, buffer: int, i: int) -> None:
        for operand, registers in zip(self._operands, self._registers, strict=True):
            operand.load(self._b, registers.at(buffer, 0, 0), self._k + i * operand.op.depth)

    def _multiply(self, buffer: int) -> None:
        right = self._operands[1]
        registers = [each.at(buffer, 0, 0) for each in self._registers]
        multiply_registers(self._b, right.op, self._acc, registers[0], registers[1], right.gating)
