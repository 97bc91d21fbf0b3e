"""How a product is split: into blocks that threads share out, and a block into tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace

from warptune_compiler.ir.expr import Expr, constant
from warptune_compiler.ir.types import Type
from warptune_compiler.parts.cpu.microkernel import Microkernel
from warptune_compiler.parts.product import least

_NEGLIGIBLE_SHARE = 0.015  # of m or n, that is cheaper to compute twice than to compile for
_MANY_TILES = 16  # the same for a range of m


class PackB:
    """The values of the knob `pack_b`, as schedules store them."""

    NONE, BY_BLOCK = "none", "block"
    WIDENED, COMPACT = "whole", "compact"  # all at once: as float32, or as they are stored


@dataclass(frozen=True)
class Blocking:
    tile: Microkernel
    m: int
    n: int
    k: int
    pack_a: bool
    pack_b: str
    rows_outside: bool
    balanced: bool
    lookahead: bool

    @property
    def packs_all_of_b(self) -> bool:
        """In a launch of its own, which `bind` can make."""
        return self.pack_b in (PackB.WIDENED, PackB.COMPACT)

    def panel_type(self, stored: Type) -> Type:
        """The type in which the micro-kernel reads weights that are `stored` in this one."""
        return stored if self.pack_b in (PackB.NONE, PackB.COMPACT) else self.tile.instruction.b

    def streams_b(self, m: Expr) -> bool:
        """Whether to look ahead by reading in streams: one tile has no other's work to hide in."""
        return self.lookahead and self.packs_all_of_b and m.high <= self.tile.rows

    def last_rows(self, m: Expr) -> int:
        """The rows of a shorter tile, which is used when no more than that are left; or 0."""
        rows, fixed = self.tile.rows, constant(m)
        if fixed is None:
            return rows // 2 if least(m) < _MANY_TILES * rows else 0
        return fixed % rows if -fixed % rows > fixed * _NEGLIGIBLE_SHARE else 0

    def last_tile(self, n: Expr) -> Microkernel | None:
        """A narrower tile for the last columns, where they leave whole vectors of a tile idle."""
        tile, fixed = self.tile, constant(n)
        if fixed is None or fixed < tile.columns:
            return None
        idle = -fixed % tile.columns // tile.simd.lanes
        if idle * tile.simd.lanes <= fixed * _NEGLIGIBLE_SHARE:
            return None
        return replace(tile, vectors=tile.vectors - tile.gating.sums(idle))

    def fits_columns(self, n: Expr, kernel: Microkernel) -> bool:
        """Whether no tile of this kernel's width reaches past n."""
        if self.last_tile(n) is None:
            return n.is_multiple_of(kernel.columns)
        return kernel.vectors == self.tile.vectors or n.is_multiple_of(kernel.simd.lanes)

    def fits_rows(self, m: Expr) -> bool:
        """Whether the tiles end exactly where m does."""
        return m.is_multiple_of(self.tile.rows) or bool(constant(m) and self.last_rows(m))


@dataclass(frozen=True)
class Block:
    """Where a block is, as it works through one stretch of k."""

    thread: Expr
    batch: Expr
    m: Expr
    n: Expr
    k: Expr
    rows: Expr
    columns: Expr
    depth: Expr


@dataclass(frozen=True)
class Tile:
    """A tile at `i` and `j` in its block, which is computed at `row` and `column` of the product.

    The two differ where an operand is read in place: its last tile is moved back to end at the
    edge. The overlap is computed twice, to the same bits, and no loop needs a mask.
    """

    kernel: Microkernel
    block: Block
    i: Expr
    j: Expr
    row: Expr
    column: Expr
    has_all_rows: bool  # else some may be past the edge
    has_all_columns: bool
