"""The two sides of an mbarrier ring take equally many turns, or one would wait for ever."""

from __future__ import annotations

import itertools

import numpy as np

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Var
from warptune_compiler.ir.memory import Ring
from warptune_compiler.verify.values import Values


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
        filled, awaited, released = (
            _count(region.body, values, ring, step)
            for step in (s.Step.COMMIT, s.Step.WAIT, s.Step.RELEASE)
        )
        if not filled == awaited == released:
            counts = f"filled {filled} times, waited for {awaited} and released {released}"
            raise VerifyError(f"the slots of {ring.name} are {counts}")


def _count(block: s.Block, values: Values, ring: Ring, step: s.Step) -> int:
    def is_step(stmt: s.Stmt) -> bool:
        return isinstance(stmt, s.RingStep) and stmt.ring is ring and stmt.step is step

    total = 0
    for stmt in block:
        if isinstance(stmt, s.Let):
            values.define(stmt.var, stmt.value)
        elif not any(map(is_step, walk.statements((stmt,)))):
            continue
        elif isinstance(stmt, s.For):
            bounds = [values.of(bound) for bound in walk.operands(stmt)]
            if any(bound is None or np.ndim(bound) for bound in bounds):
                raise VerifyError(
                    f"the turns of {ring.name} in loop {stmt.var.name} cannot be counted"
                )
            iterations = range(*bounds)
            # Only the first and the last turn are taken to differ from the others.
            for alike in filter(None, (iterations[:1], iterations[1:-1], iterations[1:][-1:])):
                values.bind(stmt.var, alike[0])
                total += _count(stmt.body, values, ring, step) * len(alike)
        elif isinstance(stmt, s.If):
            taken = stmt.then if np.any(values.truth(stmt.condition)[0]) else stmt.otherwise
            total += _count(taken, values, ring, step)
        else:
            total += is_step(stmt) + sum(
                _count(inner, values, ring, step) for inner in walk.blocks(stmt)
            )
    return total
