"""A kernel's accesses to device memory come after those of other launches and other blocks."""

from __future__ import annotations

from warptune_compiler.errors import VerifyError
from warptune_compiler.intrinsics.grid import grid_wait, launch_dependents
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Var
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.intrinsic import Call, Intrinsic
from warptune_compiler.ir.memory import Buffer, Scope
from warptune_compiler.verify.uses import Use, uses_of


def _uses(stmt: s.Stmt) -> list[Use]:
    return [use for use in uses_of(stmt) if use.ref.buffer.scope is Scope.GLOBAL]


def _calls(stmt: s.Stmt, intrinsic: Intrinsic) -> bool:
    return isinstance(stmt, s.Do) and stmt.call.intrinsic == intrinsic


def check_overlap(kernel: Kernel) -> None:
    """Before its wait, an overlapping kernel touches no device memory."""
    region = kernel.region
    if kernel.launch.overlaps != region.overlaps:
        raise VerifyError("it and its launch disagree on whether it overlaps the one before")
    if not region.overlaps:
        return
    if not _Waits(region.threads).block(region.body):
        raise VerifyError("some threads end with no wait for the previous launch")


class _Waits:
    def __init__(self, threads: int) -> None:
        self._threads = threads

    def block(self, block: s.Block) -> bool:
        """Checks up to the wait. Returns whether every thread that runs the block has waited."""
        for stmt in block:
            if _calls(stmt, launch_dependents):
                raise VerifyError("it triggers the next launch before it waits for the previous")
            for use in _uses(stmt):
                raise VerifyError(
                    f"{use.ref.buffer.name} is {'written' if use.writes else 'read'} "
                    "before the wait for the previous launch"
                )
            if _calls(stmt, grid_wait) or self._waits_inside(stmt):
                return True
        return False

    def _waits_inside(self, stmt: s.Stmt) -> bool:
        waited = [self.block(inner) for inner in walk.blocks(stmt)]
        if isinstance(stmt, s.Roles):
            return all(waited) and sum(role.threads for role in stmt.roles) == self._threads
        return isinstance(stmt, s.If) and all(waited)


def check_arrivals(region: s.Region) -> None:
    """Partial sums are stored before a block arrives, and only the last to arrive reads them."""
    lets = (stmt for stmt in walk.statements(region.body) if isinstance(stmt, s.Let))
    votes = {
        let.var for let in lets if isinstance(let.value, Call) and _is_vote(let.value.intrinsic)
    }
    if not votes:
        return
    stmts = walk.statements(region.body)
    uses = [use for stmt in stmts for use in _uses(stmt) if not _is_vote(use.how)]
    written = {use.ref.buffer for use in uses if use.writes}
    exchanged = written & {use.ref.buffer for use in uses if not use.writes}
    for use in uses:
        if use.ref.buffer in exchanged and use.how and use.how.async_proxy:
            raise VerifyError(f"{use.ref.buffer.name} goes through TMA, which no arrival orders")
    _Arrivals(votes, exchanged).block(region.body, arrived=False, last=False)


def _is_vote(how: Intrinsic | None) -> bool:
    return how is not None and how.votes_at is not None


class _Arrivals:
    def __init__(self, votes: set[Var], exchanged: set[Buffer]) -> None:
        self._votes, self._exchanged = votes, exchanged

    def block(self, block: s.Block, arrived: bool, last: bool) -> None:
        for stmt in block:
            for use in _uses(stmt):
                buffer, writes = use.ref.buffer, use.writes
                if buffer in self._exchanged and writes and arrived:
                    raise VerifyError(f"{buffer.name} is written after the block has arrived")
                if buffer in self._exchanged and not writes and not last:
                    raise VerifyError(f"{buffer.name} is read by blocks that did not arrive last")
            arrived |= isinstance(stmt, s.Let) and stmt.var in self._votes
            condition = stmt.condition if isinstance(stmt, s.If) else None
            voted = isinstance(condition, Var) and condition in self._votes
            for side, inner in enumerate(walk.blocks(stmt)):
                self.block(inner, arrived, last or (voted and side == 0))
