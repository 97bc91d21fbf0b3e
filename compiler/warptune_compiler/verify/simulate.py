"""Runs a block's shared-memory accesses and synchronisation, with the real address of each thread.

What depends on the block or on a dynamic size is unknown, so every way that it could go is
followed. A loop is repeated until its histories stop changing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Var
from warptune_compiler.ir.memory import Scope
from warptune_compiler.verify.history import History, Offsets
from warptune_compiler.verify.races import ANYONE, Record, overlap
from warptune_compiler.verify.uses import Use, uses_of
from warptune_compiler.verify.values import Value, Values

Paths = set[History]

_MOST_PATHS = 256
_MOST_ITERATIONS = 64  # of a loop whose histories have not come to repeat


@dataclass(frozen=True)
class _Who:
    """Masks of threads: those that may get here, those that must, and those of the role."""

    may: Value
    must: Value
    team: Value


def simulate(region: s.Region, offsets: Offsets, divergent: set[s.Stmt]) -> None:
    everyone = np.ones(region.threads, bool)
    simulation = _Simulation(region, offsets, divergent)
    for _ in simulation.each_rank(region):
        for path in simulation.block(region.body, {History()}, _Who(everyone, everyone, everyone)):
            path.check_exit(offsets)


def _controls(stmt: s.Stmt) -> bool:
    if isinstance(stmt, s.Do):
        how = stmt.call.intrinsic
        return bool(how.commits or how.waits or how.fences_proxy)
    return isinstance(stmt, s.Barrier | s.RingStep)


def _bits(mask: Value) -> int:
    return int.from_bytes(np.packbits(mask).tobytes(), "big")


class _Simulation:
    def __init__(self, region: s.Region, offsets: Offsets, divergent: set[s.Stmt]) -> None:
        self._divergent = divergent
        self._offsets, self._threads, self._values = offsets, np.arange(region.threads), Values()
        self._values.bind(region.thread, self._threads)
        found = {stmt: list(uses_of(stmt)) for stmt in walk.statements(region.body)}
        uses = list(itertools.chain(*found.values()))
        watched = {
            use.ref.buffer
            for use in uses
            if use.how and use.how.issues and use.ref.buffer.scope is Scope.LOCAL
        }
        watched |= set(offsets)
        self._uses = {
            stmt: [u for u in each if u.ref.buffer in watched] for stmt, each in found.items()
        }
        self._addressing = self._feeding_addresses(lambda use: use.ref.buffer.scope is Scope.SHARED)
        self._exchanges = any(use.remote for use in uses)
        self._matters = cache(
            lambda stmt: any(self._is_event(each) for each in walk.statements((stmt,)))
        )
        self._orders = cache(lambda stmt: any(map(_controls, walk.statements((stmt,)))))

    def each_rank(self, region: s.Region) -> Iterator[None]:
        """Binds the first rank and then the last, if that says which part a block multicasts."""
        placing = self._feeding_addresses(lambda use: bool(use.how and use.how.blocks > 1))
        if region.block not in placing:
            yield
            return
        for rank in (0, region.cluster - 1):
            self._values.bind_remainder(region.block, region.cluster, rank)
            yield

    def block(self, block: s.Block, paths: Paths, who: _Who) -> Paths:
        for stmt in block:
            if isinstance(stmt, s.Let):
                self._values.define(stmt.var, stmt.value)
            if self._matters(stmt):
                paths = self._statement(stmt, paths, who)
            if len(paths) > _MOST_PATHS:
                raise VerifyError("its synchronisation can go too many ways to check")
        return paths

    def _is_event(self, stmt: s.Stmt) -> bool:
        return bool(self._uses[stmt]) or _controls(stmt) or isinstance(stmt, s.View)

    def _feeding_addresses(self, wanted: Callable[[Use], bool]) -> set[Var]:
        feeding: set[Var] = set()
        for stmt, uses in reversed(self._uses.items()):
            roots = [use.ref.index for use in uses if wanted(use)]
            if isinstance(stmt, s.Let | s.For) and stmt.var in feeding:
                roots += walk.operands(stmt)
            feeding |= {expr for expr in walk.subexpressions(*roots) if isinstance(expr, Var)}
        return feeding

    def _statement(self, stmt: s.Stmt, paths: Paths, who: _Who) -> Paths:
        offsets = self._offsets
        for use in self._uses[stmt]:
            if record := self._record(use, who):
                paths = {path.accessed(record, use.how, _bits(who.may), offsets) for path in paths}
            if self._exchanges and use.ref.buffer in offsets and (use.remote or use.writes):
                paths = {path.exchanged(use.ref.buffer, use.writes, offsets) for path in paths}
        match stmt:
            case s.View():
                return {path.declared(stmt.buffer) for path in paths}
            case s.Barrier():
                return {path.synchronised(stmt.cluster, offsets) for path in paths}
            case s.RingStep():
                return {path.stepped(stmt, int(who.may.sum())) for path in paths}
            case s.Do() if _controls(stmt):
                sure, everyone = _bits(who.must), bool((who.must == who.team).all())
                return {
                    path.controlled(stmt.call.intrinsic, sure, everyone, offsets) for path in paths
                }
            case s.If():
                return self._branches(stmt, paths, who)
            case s.For():
                return self._loop(stmt, paths, who)
            case s.Roles():
                return {self._roles(stmt, path) for path in paths}
        return paths

    def _record(self, use: Use, who: _Who) -> Record | None:
        buffer = use.ref.buffer
        if buffer.scope is Scope.LOCAL:
            return Record.whole(buffer, True)
        index = self._values.of(use.ref.index)
        if index is None:
            return Record.whole(buffer, use.writes)
        starts = np.broadcast_to(
            np.asarray(index, np.int64) * use.ref.type.bytes, self._threads.shape
        )
        inside = (starts >= 0) & (starts + (use.size or 1) <= buffer.size.high * buffer.type.bytes)
        if (who.must & ~inside).any() and not use.guarded:
            thread = (who.must & ~inside).argmax()
            raise VerifyError(
                f"thread {thread} goes outside {buffer.name}, to byte {starts[thread]}"
            )
        active = who.may & inside
        if buffer.align % use.align or (starts[active] % use.align).any():
            raise VerifyError(f"an access to {buffer.name} is not aligned to {use.align} bytes")
        if use.size is None:
            return Record.whole(buffer, use.writes)
        threads = np.where(
            use.how is not None and use.how.async_proxy, ANYONE, self._threads[active]
        )
        record = Record(
            buffer,
            use.writes,
            use.size,
            starts[active].tobytes(),
            threads.astype(np.int64).tobytes(),
        )
        return record if active.any() else None

    def _branches(self, stmt: s.If, paths: Paths, who: _Who) -> Paths:
        may, must = self._values.truth(stmt.condition)

        def side(block: s.Block, start: Paths, here: Value, sure: Value) -> Paths:
            narrowed = replace(who, may=who.may & here, must=who.must & sure)
            return self.block(block, start, narrowed) if narrowed.may.any() else start

        forks = self._orders(stmt) or stmt.otherwise
        if forks and np.all(may & ~must) and stmt not in self._divergent:
            return self.block(stmt.then, paths, who) | self.block(stmt.otherwise, paths, who)
        return side(stmt.otherwise, side(stmt.then, paths, may, must), ~must, ~may)

    def _loop(self, loop: s.For, paths: Paths, who: _Who) -> Paths:
        start, stop, step = map(self._values.of, (loop.start, loop.stop, loop.step))
        known = all(bound is not None for bound in (start, stop, step))
        if loop.var in self._addressing and start is not None and step is not None:
            return self._counted(loop, paths, who, start, stop, step)
        self._values.bind(loop.var, None)
        if known and np.ndim(start + stop + step) == 0:
            return self._repeated(loop, paths, who, len(range(start, stop, step)))
        if not self._orders(loop):
            return self._repeated(loop, paths, replace(who, must=who.must & False), 2)
        runs = loop.start.facts and loop.stop.facts and loop.start.high < loop.stop.facts.low
        seen = fresh = self.block(loop.body, paths, who) if runs else paths
        for _ in range(_MOST_ITERATIONS):
            if not (fresh := self.block(loop.body, fresh, who) - seen):
                return seen
            seen = seen | fresh
        raise VerifyError(f"loop {loop.var.name} never settles into a steady state")

    def _repeated(self, loop: s.For, paths: Paths, who: _Who, iterations: int) -> Paths:
        for _ in range(iterations):
            before, paths = paths, self.block(loop.body, paths, who)
            if paths == before:
                break
        return paths

    def _counted(
        self, loop: s.For, paths: Paths, who: _Who, at: Value, stop: Value, step: Value
    ) -> Paths:
        """With the counter's real values, as far as its range allows."""
        least = loop.stop.facts.low if loop.stop.facts else 0
        high, low = (loop.stop.high, least) if stop is None else (stop, stop)
        forks, ended = stop is None and self._orders(loop), Paths()
        while (who.may & (at < high)).any():
            if forks and np.all(at >= low):
                ended |= paths
            self._values.bind(loop.var, at)
            sure = who.must if forks else who.must & (at < low)
            paths = self.block(loop.body, paths, replace(who, may=who.may & (at < high), must=sure))
            at = at + step
        return paths | ended

    def _roles(self, stmt: s.Roles, before: History) -> History:
        """Roles may share a buffer only through a ring, or if none of them writes it."""
        uses = {
            role: [
                u
                for each in walk.statements(role.body)
                for u in self._uses[each]
                if u.ref.buffer in self._offsets
            ]
            for role in stmt.roles
        }
        for one, other in itertools.combinations(stmt.roles, 2):
            for a, b in itertools.product(
                *({(u.ref.buffer, u.writes) for u in uses[r]} for r in (one, other))
            ):
                ringed = a[0] is b[0] and a[0].ring is not None and a[0].ring.barriers is not None
                if (a[1] or b[1]) and overlap(a[0], b[0], self._offsets) and not ringed:
                    raise VerifyError(
                        f"roles {one.name} and {other.name} race on {a[0].name} and {b[0].name}"
                    )
        ends: list[History] = []
        for role in stmt.roles:
            team = (self._threads >= role.first_thread) & (
                self._threads < role.first_thread + role.threads
            )
            ends += self.block(role.body, {before}, _Who(team, team, team))
        every = list(itertools.chain(*uses.values()))
        written = {use.ref.buffer for use in every if use.writes}
        touched = {Record.whole(use.ref.buffer, use.ref.buffer in written) for use in every}
        return _joined(before, ends, touched, self._offsets)


def _joined(
    before: History, ends: list[History], touched: set[Record], offsets: Offsets
) -> History:
    """After the roles. Their own barriers have told each other nothing."""
    for end in ends:
        end.check(offsets)
    signalled = {each.ring for end in ends for each in end.rings if each.signalled}

    def union(part: Callable[[History], frozenset[Value]]) -> frozenset[Value]:
        return frozenset().union(*map(part, ends))

    return History(
        recent=frozenset(touched),
        flights=union(lambda end: end.flights),
        rings=frozenset(replace(each, signalled=each.ring in signalled) for each in before.rings),
        live=union(lambda end: end.live),
        lost=union(lambda end: end.lost),
        undrained=union(lambda end: end.undrained),
        unfenced=union(lambda end: end.unfenced),
        unpublished=union(lambda end: end.unpublished),
        visited=union(lambda end: end.visited),
    )
