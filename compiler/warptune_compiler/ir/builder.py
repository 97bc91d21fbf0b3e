"""Builds a function statement by statement."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from warptune.internal.plan import KeyArgument
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir.expr import Const, Expr, ExprLike, Var, constant, wrap
from warptune_compiler.ir.facts import Facts
from warptune_compiler.ir.function import Function
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Buffer, Index, Ref, Ring, Scope, Tensor, product
from warptune_compiler.ir.types import I32, I64, U64, Type


@dataclass(frozen=True)
class Group:
    """The threads that run the code being built: a block's, or those of one of its roles."""

    thread: Expr  # counted from the group's first
    threads: int
    barrier: int  # the named barrier that joins them
    rank: Expr  # of the block in its cluster
    cluster: int


class Builder:
    """`for i in b.loop(...)` runs its Python body once, to record the loop's body."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._sizes: list[Var] = []
        self._tensors: list[Buffer] = []
        self._workspace: list[Buffer] = []
        self._open: list[list[s.Stmt]] = [[]]
        self._groups: list[Group] = []
        self.launch_key = Var(U64, KeyArgument().name)
        self._taken = {self.launch_key.name}

    @property
    def group(self) -> Group:
        return self._groups[-1]

    def finish(self) -> Function:
        (body,) = self._open
        buffers = tuple(self._tensors), tuple(self._workspace)
        return Function(self._name, tuple(self._sizes), *buffers, tuple(body), self.launch_key)

    def size(self, name: str, low: int, high: int, multiple: int = 1) -> Var:
        """A dimension known only at run time."""
        self._sizes.append(Var(I32, self.fresh(name), facts=Facts(low, high, multiple)))
        return self._sizes[-1]

    def tensor(self, name: str, type: Type, shape: Sequence[Index]) -> Tensor:
        """One of the caller's tensors."""
        tensor = self._buffer(name, type, shape, Scope.GLOBAL, 16)
        self._tensors.append(tensor.buffer)
        return tensor

    def workspace(self, name: str, type: Type, shape: Sequence[Index]) -> Tensor:
        """Device memory that lasts for one call. Declare it before the launches that use it."""
        tensor = self._buffer(name, type, shape, Scope.GLOBAL, 256)
        self._workspace.append(tensor.buffer)
        return tensor

    def shared(
        self, name: str, type: Type, shape: Sequence[int], align: int = 16, ring: Ring | None = None
    ) -> Tensor:
        tensor = self._buffer(name, type, shape, Scope.SHARED, align, ring)
        self.add(s.Allocate(tensor.buffer))
        return tensor

    def local(self, name: str, type: Type, shape: Sequence[int] = (), fill: Any = None) -> Tensor:
        """A thread's own array; with no shape, a variable that can change: read it by `x[()]`."""
        tensor = self._buffer(name, type, shape, Scope.LOCAL, max(type.bytes, 16))
        self.add(s.Allocate(tensor.buffer))
        if fill is not None:
            for i in self.unrolled("i", tensor.buffer.size):
                self.store(Ref(type, tensor.buffer, i), fill)
        return tensor

    def let(self, name: str, value: ExprLike) -> Expr:
        """Compute a value here, once, and name it."""
        value = wrap(value)
        if isinstance(value, Const | Var):
            return value
        var = Var(value.type, self.fresh(name), facts=value.facts)
        self.add(s.Let(var, value))
        return var

    def store(self, ref: Ref, value: ExprLike) -> None:
        self.add(s.Store(ref, wrap(value, ref.type)))

    def do(self, call: Call) -> None:
        self.add(s.Do(call))

    def add(self, stmt: s.Stmt) -> None:
        self._open[-1].append(stmt)

    def loop(
        self, name: str, stop: Index, start: Index = 0, step: Index = 1, unroll: int | None = None
    ) -> Iterator[Expr]:
        start, stop, step = wrap(start), wrap(stop), wrap(step)
        if constant(start < stop) == 0:
            return
        if constant(stop <= start + step):
            with self.when(start < stop):
                yield start
            return
        facts = _counter_facts(start, stop, step)
        wide = (start + step).type == I64 or (stop + step).type == I64
        var = Var(I64 if wide else I32, self.fresh(name), facts=facts)
        with self.block() as body:
            yield var
        self._taken.discard(var.name)
        if body:
            self.add(s.For(var, start, stop, step, tuple(body), unroll))

    def unrolled(self, name: str, count: Index) -> Iterator[Expr]:
        """A loop that is unrolled in full, so that its counter may index registers."""
        return self.loop(name, count, unroll=wrap(count).high)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        if not isinstance(condition, Const):
            self.add(s.If(condition, tuple(body)))
        elif condition.value:
            self._open[-1].extend(body)

    def either(self, condition: Expr) -> Iterator[bool]:
        """If and else: `for holds in b.either(c)` visits each side that can be taken."""
        if isinstance(condition, Const):
            yield bool(condition.value)
            return
        with self.block() as then:
            yield True
        with self.block() as otherwise:
            yield False
        self.add(s.If(condition, tuple(then), tuple(otherwise)))

    @contextmanager
    def launch(
        self, name: str, blocks: Index, threads: int, **options: Any
    ) -> Iterator[tuple[Expr, Expr]]:
        """A launch region; gives the block's and the thread's number. Options are `Region`'s."""
        name, blocks = self.fresh(name), wrap(blocks)
        outside = set(self._taken)
        with self.block() as body:
            count = Facts(0, blocks.high - 1)
            if not count.fits_32_bits:
                # A grid holds no more, and a launcher refuses a larger one.
                count = Facts(0, 2**31 - 1)
            block = Var(I32, self.fresh("block"), facts=count)
            thread = Var(I32, self.fresh("thread"), facts=Facts(0, threads - 1))
            cluster = options.get("cluster", 1)
            self._groups.append(Group(thread, threads, 0, block % cluster, cluster))
            yield block, thread
            self._groups.pop()
        self._taken = outside | {buffer.name for buffer in self._workspace}
        region = s.Region(name, blocks, threads, block, thread, tuple(body))
        self.add(replace(region, **options))

    @contextmanager
    def role(
        self, name: str, first_thread: int, threads: int, registers: int | None = None
    ) -> Iterator[None]:
        """Code for some of the block's warps. Roles declared in a row run side by side."""
        current, earlier = self._open[-1], tuple[s.Role, ...]()
        if current and isinstance(previous := current[-1], s.Roles):
            current.pop()
            earlier = previous.roles
        thread, barrier = self.group.thread - first_thread, len(earlier) + 1
        if first_thread:
            thread = replace(thread, facts=Facts(0, threads - 1))
        self._groups.append(replace(self.group, thread=thread, threads=threads, barrier=barrier))
        with self.block() as body:
            yield
        self._groups.pop()
        self.add(s.Roles((*earlier, s.Role(name, first_thread, threads, tuple(body), registers))))

    @contextmanager
    def block(self) -> Iterator[list[s.Stmt]]:
        """Collect statements without adding them."""
        self._open.append([])
        yield self._open[-1]
        self._open.pop()

    def fresh(self, name: str) -> str:
        """A name not yet used in this kernel, so that passes may move statements freely."""
        unique, count = name, 1
        while unique in self._taken:
            count += 1
            unique = f"{name}_{count}"
        self._taken.add(unique)
        return unique

    def _buffer(
        self,
        name: str,
        type: Type,
        shape: Sequence[Index],
        scope: Scope,
        align: int,
        ring: Ring | None = None,
    ) -> Tensor:
        buffer = Buffer(self.fresh(name), type, product(shape), scope, align, ring)
        return Tensor(buffer, tuple(map(wrap, shape)))


def _counter_facts(start: Expr, stop: Expr, step: Expr) -> Facts | None:
    if start.facts is None or stop.facts is None or step.facts is None:
        return None
    multiple = gcd(start.facts.multiple, step.facts.multiple)
    return Facts(start.facts.low, (stop.facts.high - 1) // multiple * multiple, multiple)
