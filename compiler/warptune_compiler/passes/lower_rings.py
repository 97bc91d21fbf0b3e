"""Turns ring steps into instructions, and gives each access to a ring its slot."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from warptune_compiler.intrinsics import mbarrier
from warptune_compiler.intrinsics.async_copy import copy_commit, copy_wait
from warptune_compiler.intrinsics.grid import arrive_at_barrier
from warptune_compiler.intrinsics.scalar import sync_warp
from warptune_compiler.intrinsics.tma import proxy_fence
from warptune_compiler.ir import walk
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, select
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Ref, Ring, Scope, Tensor
from warptune_compiler.ir.stmt import Barrier, Region, RingStep, Step, Stmt, Store
from warptune_compiler.ir.types import I32, U64
from warptune_compiler.passes.accesses import shared_accesses

_CONSUMER_BARRIERS = (14, 15)  # the last of the named barriers; roles have theirs from 1 up


def lower_rings(kernel: Kernel) -> Kernel:
    if not any(isinstance(stmt, RingStep) for stmt in walk.statements(kernel.region.body)):
        return kernel
    body = walk.rewrite(kernel.region.body, _Lowering(kernel.region).statement)
    return replace(kernel, region=replace(kernel.region, body=body))


@dataclass(frozen=True)
class _Cursor:
    """A slot's number and, on an mbarrier ring, the parity that a wait there needs."""

    stages: int
    slot: Tensor
    parity: Tensor | None

    def advance(self, b: Builder) -> None:
        wraps = self.slot[()].eq(self.stages - 1)
        if self.parity is not None:
            b.store(self.parity.at(), self.parity[()] ^ select(wraps, 1, 0))
        b.store(self.slot.at(), select(wraps, 0, self.slot[()] + 1))

    def skip(self, b: Builder, slots: Expr) -> None:
        position = self.slot[()] + slots
        if self.parity is not None:
            b.store(self.parity.at(), self.parity[()] ^ position // self.stages % 2)
        b.store(self.slot.at(), position % self.stages)


class _Lowering:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._b = Builder(region.name)
        self._cursors: dict[tuple[Ring, Step], _Cursor] = {}
        accesses = (each for stmt in walk.statements(region.body) for each in shared_accesses(stmt))
        self._read_by_lanes = {each.ref.buffer.ring for each in accesses if each.queue is None}

    def statement(self, stmt: Stmt) -> Iterable[Stmt]:
        if not isinstance(stmt, RingStep) and not _touches_shared(stmt):
            return [stmt]
        if isinstance(stmt, Store):
            return [Store(self._slotted(stmt.ref, True), self._expr(stmt.value))]
        if not isinstance(stmt, RingStep):
            return [walk.map_operands(stmt, self._expr)]
        with self._b.block() as lowered:
            if stmt.ring.barriers is None:
                self._copy_step(stmt)
            else:
                self._mbarrier_step(stmt)
        return lowered

    def _expr(self, expr: Expr, writes: bool = False) -> Expr:
        if isinstance(expr, Ref):
            return self._slotted(expr, writes)
        if not isinstance(expr, Call):
            return walk.map_children(expr, self._expr)
        written = {effect.argument for effect in expr.intrinsic.effects if effect.writes}
        arguments = (self._expr(value, i in written) for i, value in enumerate(expr.arguments))
        return replace(expr, arguments=tuple(arguments))

    def _slotted(self, ref: Ref, writes: bool) -> Ref:
        ref = replace(ref, index=self._expr(ref.index))
        if (ring := ref.buffer.ring) is not None:
            slot = self._cursors[ring, Step.ACQUIRE if writes else Step.WAIT].slot[()]
            return ref.shifted(slot * (ref.buffer.slot_bytes // ref.type.bytes))
        for (ring, step), cursor in self._cursors.items():
            if ring.barriers is ref.buffer and step is Step.ACQUIRE:
                return ref.shifted(cursor.slot[()])
        return ref

    def _open(self, ring: Ring, step: Step, slot: int, parity: int | None = None) -> None:
        name = f"{ring.name}_{step.value}"
        self._cursors[ring, step] = _Cursor(
            ring.stages,
            self._b.local(f"{name}_slot", I32, fill=slot),
            None if parity is None else self._b.local(f"{name}_parity", I32, fill=parity),
        )

    def _copy_step(self, stmt: RingStep) -> None:
        b, ring = self._b, stmt.ring
        match stmt.step:
            case Step.OPEN:
                self._open(ring, Step.ACQUIRE, 0)
                # A wait advances first, since reads come from the slot last waited for.
                self._open(ring, Step.WAIT, ring.stages - 1)
            case Step.COMMIT:
                b.do(copy_commit())
                self._cursors[ring, Step.ACQUIRE].advance(b)
            case Step.WAIT:
                b.do(copy_wait(stmt.pending)())
                self._cursors[ring, Step.WAIT].advance(b)
            case Step.DRAIN:
                b.do(copy_wait(0)())

    def _mbarrier_step(self, stmt: RingStep) -> None:
        b, ring = self._b, stmt.ring
        if stmt.step is Step.OPEN:
            self._open_mbarriers(ring)
            return
        if stmt.step is Step.DRAIN:
            return  # the consumers have waited for every slot that was filled
        if stmt.value is not None:
            self._alternate(stmt, stmt.value)
            return
        cursor = self._cursors[ring, Step.ACQUIRE if stmt.step is Step.COMMIT else stmt.step]
        full = _barrier(ring, cursor.slot[()])
        empty = full.shifted(ring.stages)
        if stmt.step is Step.RELEASE:
            self._arrive(ring, empty)
        if stmt.step is not Step.ACQUIRE:
            cursor.advance(b)
        if cursor.parity is not None and stmt.step is not Step.COMMIT:
            b.do(mbarrier.wait(full if stmt.step is Step.WAIT else empty, cursor.parity[()]))
        if stmt.step is Step.ACQUIRE:
            b.do(mbarrier.expect(full, ring.stage_bytes))

    def _alternate(self, stmt: RingStep, value: Expr) -> None:
        """A wait tells only two phases apart, so no consumer may wait before the other is done."""
        b, ring = self._b, stmt.ring
        threads = 2 * 32 * ring.consumer_warps
        if stmt.step is Step.HAND_OVER:
            with b.when(value):
                b.do(arrive_at_barrier(_CONSUMER_BARRIERS[1 - stmt.consumer], threads)())
            return
        with b.when(value > 0):
            b.add(Barrier(_CONSUMER_BARRIERS[stmt.consumer], threads))
        for step in (Step.WAIT, Step.RELEASE):
            self._cursors[ring, step].skip(b, value)

    def _open_mbarriers(self, ring: Ring) -> None:
        b = self._b
        # On a fresh barrier a wait for parity 1 passes, so the first round finds all slots empty.
        self._open(ring, Step.ACQUIRE, 0, parity=1)
        self._open(ring, Step.WAIT, ring.stages - 1, parity=1)
        self._open(ring, Step.RELEASE, 0)
        with b.when(self._region.thread.eq(0)):
            for slot in b.unrolled("slot", ring.stages):
                b.do(mbarrier.init(_barrier(ring, slot), 1))
                arrivals = ring.consumer_warps * ring.cluster
                b.do(mbarrier.init(_barrier(ring, slot + ring.stages), arrivals))
            b.do(mbarrier.publish())

    def _arrive(self, ring: Ring, empty: Ref) -> None:
        """Each consumer warp tells every block that writes to this slot."""
        if ring in self._read_by_lanes:
            # One lane speaks for all, whose ordinary loads must come before TMA's next write.
            self._b.do(proxy_fence())
            self._b.do(sync_warp())
        lane = self._region.thread % 32
        with self._b.when(lane < ring.cluster):
            alone = ring.cluster == 1
            self._b.do(mbarrier.arrive(empty) if alone else mbarrier.arrive_at_block(empty, lane))


def _touches_shared(stmt: Stmt) -> bool:
    exprs = walk.own_expressions(stmt)
    return any(isinstance(expr, Ref) and expr.buffer.scope is Scope.SHARED for expr in exprs)


def _barrier(ring: Ring, index: Expr) -> Ref:
    assert ring.barriers is not None
    return Ref(U64, ring.barriers, index)
