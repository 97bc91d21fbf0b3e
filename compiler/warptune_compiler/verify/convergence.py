"""Every barrier is reached by all of the threads that it counts."""

from __future__ import annotations

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Expr, Var
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Load, Ref, Scope
from warptune_compiler.ir.text import expr_text
from warptune_compiler.ir.types import BOOL
from warptune_compiler.verify.uses import uses_of


def check_convergence(region: s.Region) -> set[s.Stmt]:
    """Returns the statements that threads may go through in different ways."""
    walker = _Walker(region)
    walker.block(region.body, None, None)
    return walker.divergent


class _Walker:
    def __init__(self, region: s.Region) -> None:
        self._region = region
        self.divergent: set[s.Stmt] = set()
        self._own: set[Var] = {region.thread}  # values that each thread has its own of
        uses = (use for stmt in walk.statements(region.body) for use in uses_of(stmt))
        self._written = {use.ref.buffer for use in uses if use.writes}
        self._named: dict[int, s.Role] = {}

    def block(self, block: s.Block, role: s.Role | None, split_by: s.Stmt | None) -> None:
        for stmt in block:
            differs = any(map(self._differs, walk.operands(stmt)))
            if differs:
                self.divergent.add(stmt)
            if differs and isinstance(stmt, s.Let | s.For):
                self._own.add(stmt.var)
            barrier = _barrier_in(stmt)
            if barrier and not barrier.cluster:
                self._check_count(barrier, role)
            if split_by is not None and (barrier or _needs_everyone(stmt)):
                raise VerifyError(f"{_name(barrier or stmt)} sits under {_describe(split_by)}")
            if isinstance(stmt, s.Roles):
                self._roles(stmt)
                continue
            for inner in walk.blocks(stmt):
                self.block(inner, role, split_by or (stmt if differs else None))

    def _differs(self, expr: Expr) -> bool:
        if isinstance(expr, Var):
            return expr in self._own
        if isinstance(expr, Call):
            return expr.intrinsic.votes_at is None
        if isinstance(expr, Load):  # only an input holds the same for all threads, at all times
            buffer = expr.ref.buffer
            if buffer.scope is not Scope.GLOBAL or buffer in self._written:
                return True
        return any(map(self._differs, expr.children))

    def _roles(self, stmt: s.Roles) -> None:
        end = 0
        for role in sorted(stmt.roles, key=lambda role: role.first_thread):
            if role.first_thread < end or role.first_thread % 32 or role.threads % 32:
                raise VerifyError(f"role {role.name} must have whole warps of its own")
            end = role.first_thread + role.threads
            if end > self._region.threads:
                raise VerifyError(f"role {role.name} has threads that the block lacks")
            self.block(role.body, role, None)
        self._check_cluster_barriers(stmt)

    def _check_cluster_barriers(self, stmt: s.Roles) -> None:
        """Every thread of the block arrives at each, with no ring left waiting for it."""
        counts = set()
        for role in stmt.roles:
            places = [i for i, each in enumerate(role.body) if _joins_cluster(each)]
            if len(places) < sum(map(_joins_cluster, walk.statements(role.body))):
                raise VerifyError(f"role {role.name} has a cluster barrier in a loop or a branch")
            after = walk.statements(role.body[places[0] :] if places else ())
            if any(isinstance(each, s.RingStep) for each in after):
                raise VerifyError(f"role {role.name} uses a ring after a cluster barrier")
            counts.add(len(places))
        if sum(role.threads for role in stmt.roles) < self._region.threads:
            counts.add(0)
        if len(counts) > 1:
            raise VerifyError("some of its threads miss a cluster barrier that a role waits at")

    def _check_count(self, barrier: s.Barrier, role: s.Role | None) -> None:
        present = role.threads if role else self._region.threads
        counted = barrier.threads or self._region.threads
        if counted != present:
            raise VerifyError(f"a barrier counts {counted} threads, but {present} reach it")
        if counted % 32 and barrier.threads:
            raise VerifyError(f"a named barrier counts whole warps, not {counted} threads")
        if role and self._named.setdefault(barrier.name, role) is not role:
            raise VerifyError(f"two roles share the barrier {barrier.name}")


def _joins_cluster(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.Barrier) and stmt.cluster


def _barrier_in(stmt: s.Stmt) -> s.Barrier | None:
    """The statement itself, or the barrier at which its value is voted on."""
    if isinstance(stmt, s.Let) and stmt.var.type == BOOL:
        for how in walk.intrinsics((stmt,)):
            if how.votes_at is not None:
                if not isinstance(stmt.value, Call):
                    raise VerifyError(f"{how.name} is under a guard that differs between threads")
                return s.Barrier(how.votes_at, how.threads)
    return stmt if isinstance(stmt, s.Barrier) else None


def _needs_everyone(stmt: s.Stmt) -> bool:
    if isinstance(stmt, s.RingStep):
        return stmt.ring.barriers is None or stmt.step not in (s.Step.ACQUIRE, s.Step.COMMIT)
    return isinstance(stmt, s.Roles)


def _name(stmt: s.Stmt) -> str:
    if isinstance(stmt, s.RingStep):
        return f"{stmt.ring.name}.{stmt.step.value}"
    return "a barrier" if isinstance(stmt, s.Barrier) else "a division into roles"


def _describe(guard: s.Stmt) -> str:
    refs = (expr for expr in walk.expressions((guard,)) if isinstance(expr, Ref))
    buffers = dict.fromkeys(ref.buffer.name for ref in refs if ref.buffer.scope is Scope.SHARED)
    near = f", beside {', '.join(buffers)}" if buffers else ""
    if isinstance(guard, s.For):
        return f"loop {guard.var.name}, whose bounds differ between threads{near}"
    return (
        f"the condition {expr_text(walk.operands(guard)[0])}, which differs between threads{near}"
    )
