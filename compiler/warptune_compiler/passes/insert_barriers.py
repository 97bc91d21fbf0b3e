"""Inserts the barriers that a kernel's shared-memory accesses need, each as late as it can be."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import cache

from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Var, constant
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.intrinsic import Queue
from warptune_compiler.passes.accesses import shared_accesses
from warptune_compiler.passes.guards import Guards, count_barriers
from warptune_compiler.passes.hazards import Hazards, Slots, Touch, clash

Planned = tuple[s.Block, Hazards]


def insert_barriers(kernel: Kernel) -> Kernel:
    if not kernel.launch.shared_bytes:
        return kernel
    body, _ = _Planner(kernel).block(kernel.region.body, Hazards(), s.Barrier())
    return replace(kernel, region=replace(kernel.region, body=body))


def _is_preamble(stmt: s.Stmt) -> bool:
    """Such as wgmma's fence, which ptxas wants right before the instructions that it guards."""
    if not isinstance(stmt, s.Do):
        return False
    how = stmt.call.intrinsic
    return not (how.effects or how.commits or how.waits or how.fences_proxy)


class _Planner:
    """`barrier` is the kind that joins the threads which run the code at hand."""

    def __init__(self, kernel: Kernel) -> None:
        views = (stmt for stmt in walk.statements(kernel.region.body) if isinstance(stmt, s.View))
        self._offsets = {view.buffer: view.offset for view in views}
        self._guards = Guards(kernel)
        self._names = (f"loaded_{i}" for i in itertools.count())
        self._touches = cache(lambda stmt: tuple(map(Touch.of, shared_accesses(stmt))))
        self._matters = cache(self._involves_shared_memory)
        self._statement = cache(self._plan)  # loops are planned several times over

    def block(self, block: s.Block, hazards: Hazards, barrier: s.Barrier) -> Planned:
        result: list[s.Stmt] = []
        for stmt in block:
            planned, hazards = (
                self._statement(stmt, hazards, barrier)
                if self._matters(stmt)
                else ((stmt,), hazards)
            )
            if planned[0] is barrier and result and _is_preamble(result[-1]):
                planned = (barrier, result.pop(), *planned[1:])
            result += planned
        return tuple(result), hazards

    def _involves_shared_memory(self, stmt: s.Stmt) -> bool:
        waits = isinstance(stmt, s.Do) and stmt.call.intrinsic.waits is not None
        if waits or isinstance(stmt, s.RingStep | s.Barrier) or self._touches(stmt):
            return True
        return any(self._matters(inner) for block in walk.blocks(stmt) for inner in block)

    def _plan(self, stmt: s.Stmt, hazards: Hazards, barrier: s.Barrier) -> Planned:
        if isinstance(stmt, s.Barrier):
            return (stmt,), hazards.after_barrier()
        if isinstance(stmt, s.RingStep):
            return self._ring_step(stmt, hazards, barrier)
        touches, before = self._touches(stmt), s.Block()
        if isinstance(stmt, s.Store) and any(
            clash(a, b, self._offsets) for a, b in itertools.combinations(touches, 2)
        ):
            loaded = Var(stmt.value.type, next(self._names))
            if shared_accesses(first := s.Let(loaded, stmt.value)):
                return self.block((first, s.Store(stmt.ref, loaded)), hazards, barrier)
        if self._must_wait(touches, hazards):
            before, hazards = (barrier,), hazards.after_barrier()
        hazards = hazards.touched(touches)
        if isinstance(stmt, s.Do) and (queue := stmt.call.intrinsic.waits):
            hazards = hazards.completed(queue)
        planned, hazards = (
            self._hoisted(stmt, hazards, barrier) if walk.blocks(stmt) else ((stmt,), hazards)
        )
        return (*before, *planned), hazards

    def _must_wait(self, touches: tuple[Touch, ...], hazards: Hazards) -> bool:
        rings = (hazards.slots(touch.buffer.ring) for touch in touches if not touch.writes)
        if any(slots and slots.landing for slots in rings):
            return True
        return any(clash(new, old, self._offsets) for new in touches for old in hazards.pending)

    def _ring_step(self, stmt: s.RingStep, hazards: Hazards, barrier: s.Barrier) -> Planned:
        ring, step = stmt.ring, stmt.step
        if ring.barriers is not None:
            # No block may use an mbarrier before it is set up, or leave while others signal it.
            joins = step is s.Step.OPEN or (step is s.Step.DRAIN and ring.cluster > 1)
            if joins:
                return (stmt, s.Barrier(cluster=ring.cluster > 1)), hazards.after_barrier()
            return (stmt,), hazards
        slots = hazards.slots(ring) or Slots(ring, ring.stages)
        if step is s.Step.ACQUIRE and not slots.free and slots.released:
            planned, hazards = self._ring_step(stmt, hazards.after_barrier(), barrier)
            return (barrier, *planned), hazards
        if step is s.Step.OPEN:
            slots = Slots(ring, ring.stages)
        elif step is s.Step.ACQUIRE:
            slots = replace(slots, free=max(slots.free - 1, 0))
        elif step is s.Step.WAIT:
            slots = replace(slots, landing=True)
        elif step is s.Step.RELEASE:
            slots = replace(slots, released=min(slots.released + 1, ring.stages - slots.free))
        elif step is s.Step.DRAIN:
            hazards = hazards.completed(Queue.COPY)
        return (stmt,), hazards.with_slots(slots)

    def _hoisted(self, stmt: s.Stmt, hazards: Hazards, barrier: s.Barrier) -> Planned:
        """One barrier in front is better than one inside that only the first visit needs."""
        if isinstance(stmt, s.Roles):
            return self._roles(stmt, hazards, barrier)
        plain = self._compound(stmt, hazards, barrier)
        if needed := count_barriers(plain[0]):
            planned, after = self._compound(stmt, hazards.after_barrier(), barrier)
            if count_barriers(planned) < needed:
                return (barrier, *planned), after
        return plain

    def _compound(self, stmt: s.Stmt, hazards: Hazards, barrier: s.Barrier) -> Planned:
        if isinstance(stmt, s.For):
            return self._loop(stmt, hazards, barrier)
        assert isinstance(stmt, s.If)
        then, after = self.block(stmt.then, hazards, barrier)
        if not self._guards.varies(stmt.condition):
            otherwise, other = self.block(stmt.otherwise, hazards, barrier)
            return (s.If(stmt.condition, then, otherwise),), after.merged(other)
        # Both sides run, in different threads.
        otherwise, after = self.block(stmt.otherwise, after, barrier)
        guarded = s.If(stmt.condition, then, otherwise)
        if count_barriers((guarded,)):
            return tuple(self._guards.pushed_inside(guarded)), after
        return (guarded,), after

    def _loop(self, loop: s.For, hazards: Hazards, barrier: s.Barrier) -> Planned:
        trips = [constant(bound) for bound in (loop.start, loop.stop, loop.step)]
        if self._only_fills(loop) and None not in trips:
            return self._prologue(loop, hazards, barrier)
        entry = hazards
        while True:
            body, after = self.block(loop.body, entry, barrier)
            if (widened := entry.merged(after)) == entry:
                break
            entry = widened
        runs = constant(loop.start < loop.stop) == 1
        return (replace(loop, body=body),), after if runs else entry

    def _only_fills(self, loop: s.For) -> bool:
        steps = {each.step for each in walk.statements(loop.body) if isinstance(each, s.RingStep)}
        return steps == {s.Step.ACQUIRE, s.Step.COMMIT} and all(
            each.ring.barriers is None
            for each in walk.statements(loop.body)
            if isinstance(each, s.RingStep)
        )

    def _prologue(self, loop: s.For, hazards: Hazards, barrier: s.Barrier) -> Planned:
        """Such a loop uses up free slots, so its iterations must be counted."""
        body, after = self.block(loop.body, hazards, barrier)
        for _ in range(loop.start.high, loop.stop.high, loop.step.high)[1:]:
            after = self.block(loop.body, after, barrier)[1]
        return (replace(loop, body=body),), after

    def _roles(self, stmt: s.Roles, hazards: Hazards, barrier: s.Barrier) -> Planned:
        inside = tuple(t for each in walk.statements((stmt,)) for t in self._touches(each))
        before = (barrier,) if self._must_wait(inside, hazards) else ()
        hazards = hazards.after_barrier() if before else hazards
        roles = []
        for name, role in enumerate(stmt.roles, start=1):
            body, _ = self.block(role.body, hazards, s.Barrier(name, role.threads))
            roles.append(replace(role, body=body))
        # A role's own barriers tell the other roles nothing.
        return (*before, s.Roles(tuple(roles))), hazards.touched(inside)
