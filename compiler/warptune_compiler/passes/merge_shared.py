"""Merges a kernel's shared buffers into one dynamic allocation, reusing bytes by liveness."""

from __future__ import annotations

from dataclasses import dataclass, replace

from warptune_compiler.allocator import place
from warptune_compiler.ir import walk
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.intrinsic import Queue
from warptune_compiler.ir.memory import Buffer, Scope, arena
from warptune_compiler.ir.stmt import (
    Allocate,
    Block,
    Do,
    DynamicShared,
    For,
    If,
    RingStep,
    Roles,
    Step,
    Stmt,
    View,
)
from warptune_compiler.passes.accesses import shared_accesses


def merge_shared(kernel: Kernel) -> Kernel:
    """Each declaration becomes a view in its place. A buffer that nothing uses gets no bytes."""
    body = kernel.region.body
    if not any(map(_declares_shared, walk.statements(body))):
        return kernel
    lives = _Liveness(body).lives
    spans = list(lives.values())
    placement = place(
        [(buffer.bytes, buffer.align) for buffer in lives], lambda i, j: spans[i].meets(spans[j])
    )
    offsets = dict(zip(lives, placement.offsets, strict=True))
    memory = arena(placement.bytes, placement.align)

    def placed(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Allocate) or not _declares_shared(stmt):
            return [stmt]
        return [View(stmt.buffer, memory, offsets[stmt.buffer])] if stmt.buffer in lives else []

    body = walk.rewrite(body, placed)
    if lives:
        body = (DynamicShared(memory), *body)
    launch = kernel.launch.model_copy(update={"shared_bytes": placement.bytes})
    return replace(kernel, region=replace(kernel.region, body=body), launch=launch)


def _declares_shared(stmt: Stmt) -> bool:
    return isinstance(stmt, Allocate) and stmt.buffer.scope is Scope.SHARED


@dataclass
class _Span:
    """Positions in source order, both included."""

    first: int
    last: int

    def meets(self, other: _Span) -> bool:
        return self.first <= other.last and other.first <= self.last

    def cover(self, other: _Span) -> None:
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)


@dataclass
class _InFlight:
    buffer: Buffer
    queue: Queue
    guards: frozenset[object]
    committed: bool = False


class _Liveness:
    """Where each shared buffer's bytes are needed."""

    def __init__(self, body: Block) -> None:
        self.lives: dict[Buffer, _Span] = {}
        self._position = 0
        self._declared: dict[Buffer, int] = {}
        self._in_flight: list[_InFlight] = []
        self._undrained: set[Buffer] = set()
        self._compounds: list[tuple[For | Roles, _Span]] = []
        self._block(body, frozenset())
        for buffer in (*self._undrained, *(access.buffer for access in self._in_flight)):
            self._use(buffer)
        for stmt, span in self._compounds:
            self._widen(stmt, span)
        for stmt_ in walk.statements(body):
            if isinstance(stmt_, RingStep) and stmt_.ring.barriers is not None:
                self.lives[stmt_.ring.barriers] = _Span(0, self._position)

    def _block(self, block: Block, guards: frozenset[object]) -> None:
        for stmt in block:
            self._position += 1
            start = self._position
            self._statement(stmt, guards)
            for i, inner in enumerate(walk.blocks(stmt)):
                self._block(inner, guards | {(stmt.condition if isinstance(stmt, If) else stmt, i)})
            if isinstance(stmt, For | Roles):
                self._position += 1
                self._compounds.append((stmt, _Span(start, self._position - 1)))

    def _statement(self, stmt: Stmt, guards: frozenset[object]) -> None:
        if isinstance(stmt, Allocate):
            self._declared[stmt.buffer] = self._position
        for access in shared_accesses(stmt):
            buffer, queue = access.ref.buffer, access.queue
            self._use(buffer)
            if buffer.ring is not None:
                self._undrained.add(buffer)
            if queue is not None and not (buffer.ring and access.writes):
                self._in_flight.append(_InFlight(buffer, queue, guards))
        if isinstance(stmt, RingStep) and stmt.step is Step.DRAIN:
            for buffer in [buffer for buffer in self._undrained if buffer.ring is stmt.ring]:
                self._use(buffer)
                self._undrained.remove(buffer)
        elif isinstance(stmt, Do):
            self._retire(stmt, guards)

    def _retire(self, stmt: Do, guards: frozenset[object]) -> None:
        """Only a commit or wait that runs whenever the access did counts."""
        intrinsic = stmt.call.intrinsic
        if intrinsic.commits is None and (intrinsic.waits is None or intrinsic.pending):
            return
        for access in [access for access in self._in_flight if guards <= access.guards]:
            access.committed |= intrinsic.commits is access.queue
            if access.committed and intrinsic.waits is access.queue:
                self._use(access.buffer)
                self._in_flight.remove(access)

    def _use(self, buffer: Buffer) -> None:
        here = _Span(self._position, self._position)
        self.lives.setdefault(buffer, here).cover(here)

    def _widen(self, stmt: For | Roles, span: _Span) -> None:
        """Roles run at once. A loop carries every buffer but those local to one iteration."""
        for buffer, life in self.lives.items():
            inside = span.first < self._declared.get(buffer, 0) and life.last <= span.last
            if life.meets(span) and (isinstance(stmt, Roles) or not inside):
                life.cover(span)
