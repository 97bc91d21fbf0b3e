"""The two sides of an mbarrier ring take equally many steps, or one would wait for ever."""

from __future__ import annotations

import itertools
from collections import Counter

import numpy as np

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Expr, Var
from warptune_compiler.ir.memory import Ring
from warptune_compiler.verify.values import Values

Counts = Counter[tuple[s.Role | None, s.RingStep, int]]
"""How often a role takes a step, by the value of the step's operand."""


def check_iterations(region: s.Region) -> None:
    """Counts them in the first and the last block, at the least and the greatest sizes."""
    stmts = list(walk.statements(region.body))
    rings = {each.ring for each in stmts if isinstance(each, s.RingStep) and each.ring.barriers}
    if not rings:
        return
    bound = {
        region.block,
        region.thread,
        *(each.var for each in stmts if isinstance(each, s.Let | s.For)),
    }
    exprs = (*walk.expressions(region.body), *walk.subexpressions(region.blocks))
    sizes = {
        expr: expr.facts
        for expr in exprs
        if isinstance(expr, Var) and expr not in bound and expr.facts
    }
    for ring, greatest, last in itertools.product(rings, (False, True), (False, True)):
        values = Values()
        for size, facts in sizes.items():
            values.bind(size, facts.high if greatest else facts.low)
        values.bind(region.block, (values.of(region.blocks) - 1) * last)
        counts = _StepCounter(ring, values).block(region.body, None)
        _check_totals(ring, counts)
        if ring.alternates:
            _check_alternation(ring, counts)


def _check_totals(ring: Ring, counts: Counts) -> None:
    filled, awaited, released = (
        sum(count for (_, stmt, _), count in counts.items() if stmt.step is step)
        for step in (s.Step.COMMIT, s.Step.WAIT, s.Step.RELEASE)
    )
    if not filled == awaited == released:
        found = f"filled {filled} times, waited for {awaited} and released {released}"
        raise VerifyError(f"the slots of {ring.name} are {found}")


def _check_alternation(ring: Ring, counts: Counts) -> None:
    """Each consumer takes over as often as the other hands over, and skips just what that used."""
    consumers = {role: stmt.consumer for role, stmt, _ in counts if stmt.step is s.Step.TAKE_OVER}
    if len(set(consumers.values())) < len(consumers):
        raise VerifyError(f"two roles are the same consumer of {ring.name}")
    taken: Counter[tuple[int | None, s.Step, bool]] = Counter()
    for (role, stmt, value), count in counts.items():
        taken[consumers.get(role), stmt.step, bool(value)] += count
    skips = {value for _, stmt, value in counts if stmt.step is s.Step.TAKE_OVER and value}
    for own, other in ((0, 1), (1, 0)):
        first, later = (taken[own, s.Step.TAKE_OVER, waits] for waits in (False, True))
        handed = taken[other, s.Step.HAND_OVER, True]
        if later != handed or first != (own == 0):
            raise VerifyError(
                f"consumer {own} of {ring.name} takes over {later} times and starts {first} times, "
                f"and the other hands over {handed} times"
            )
        used = taken[own, s.Step.WAIT, False]
        for skip in skips:
            if skip * (first + later) != used:
                raise VerifyError(
                    f"a consumer of {ring.name} skips {skip} slots a tile, "
                    f"but consumer {own} uses {used} in {first + later} tiles"
                )


class _StepCounter:
    def __init__(self, ring: Ring, values: Values) -> None:
        self._ring, self._values = ring, values

    def block(self, block: s.Block, role: s.Role | None) -> Counts:
        counts = Counts()
        for stmt in block:
            if isinstance(stmt, s.Let):
                self._values.define(stmt.var, stmt.value)
            elif any(map(self._is_step, walk.statements((stmt,)))):
                counts += self._statement(stmt, role)
        return counts

    def _is_step(self, stmt: s.Stmt) -> bool:
        return isinstance(stmt, s.RingStep) and stmt.ring is self._ring

    def _statement(self, stmt: s.Stmt, role: s.Role | None) -> Counts:
        match stmt:
            case s.For():
                return self._loop(stmt, role)
            case s.If():
                holds = np.any(self._values.truth(stmt.condition)[0])
                return self.block(stmt.then if holds else stmt.otherwise, role)
            case s.Roles():
                return sum((self.block(each.body, each) for each in stmt.roles), Counts())
        assert isinstance(stmt, s.RingStep)
        value = 0 if stmt.value is None else self._number(stmt.value, f"at {stmt.step.value}")
        return Counts([(role, stmt, value)])

    def _loop(self, loop: s.For, role: s.Role | None) -> Counts:
        where = f"in loop {loop.var.name}"
        iterations = range(*(self._number(bound, where) for bound in walk.operands(loop)))
        counts = Counts()
        # Only the first and the last iteration are taken to differ from the others.
        for alike in filter(None, (iterations[:1], iterations[1:-1], iterations[1:][-1:])):
            self._values.bind(loop.var, alike[0])
            for key, count in self.block(loop.body, role).items():
                counts[key] += count * len(alike)
        return counts

    def _number(self, expr: Expr, where: str) -> int:
        value = self._values.of(expr)
        if value is None or np.ndim(value):
            raise VerifyError(f"the steps of {self._ring.name} {where} cannot be counted")
        return int(value)
