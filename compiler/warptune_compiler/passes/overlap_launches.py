"""Places the waits and triggers of programmatic dependent launch.

An overlapping kernel waits for the earlier launches right before it first touches device memory,
apart from prefetches. It triggers the next launch only after that wait, so that when a launch
starts, all but the one before it have ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from warptune_compiler.intrinsics.grid import grid_wait, launch_dependents
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.function import Kernel, Program
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Buffer, Ref, Scope, TensorMap
from warptune_compiler.ir.stmt import Block, Do, If, Region, Roles, Stmt


def overlap_launches(program: Program) -> Program:
    # The first launch of the next call follows the last of this one.
    successors = program.kernels[1:] + program.kernels[:1]
    return replace(program, kernels=tuple(map(_ordered, program.kernels, successors)))


def _ordered(kernel: Kernel, successor: Kernel) -> Kernel:
    region = kernel.region
    if region.overlaps:
        return _with_body(kernel, _Placement(region).block(region.body))
    if successor.region.overlaps:
        return _with_body(kernel, (Do(launch_dependents()), *region.body))
    return kernel


def _with_body(kernel: Kernel, body: Block) -> Kernel:
    return replace(kernel, region=replace(kernel.region, body=body))


def _wait() -> Block:
    return Do(grid_wait()), Do(launch_dependents())


class _Placement:
    def __init__(self, region: Region) -> None:
        self._region = region

    def block(self, block: Block) -> Block:
        """The block with a wait in it, whichever way a thread goes."""
        for i, stmt in enumerate(block):
            if any(_touched((stmt,))):
                return (*block[:i], *self._around(stmt), *block[i + 1 :])
        return (*block, *_wait())

    def _around(self, stmt: Stmt) -> Block:
        """For the first statement that needs the wait. A branch may prefetch first."""
        divides = isinstance(stmt, If | Roles) and not any(_buffers(*walk.operands(stmt)))
        if not divides or not _prefetches((stmt,)):
            return (*_wait(), stmt)
        if isinstance(stmt, If) and not stmt.otherwise:
            # In an else, a leader's idle lanes could hold its warp up.
            return (replace(stmt, then=self._branch(stmt.then)), *_wait())
        inside = walk.map_blocks(stmt, self._branch)
        if isinstance(stmt, Roles) and self._region.threads > sum(r.threads for r in stmt.roles):
            return (inside, *_wait())
        return (inside,)

    def _branch(self, block: Block) -> Block:
        return self.block(block) if _prefetches(block) else (*_wait(), *block)


def _prefetches(block: Block) -> bool:
    return any(intrinsic.prefetches for intrinsic in walk.intrinsics(block))


def _touched(block: Block) -> Iterator[Buffer]:
    for stmt in walk.statements(block):
        yield from _buffers(*walk.operands(stmt))


def _buffers(*exprs: Expr) -> Iterator[Buffer]:
    """The device memory that they read or write."""
    for expr in exprs:
        if isinstance(expr, Call) and expr.intrinsic.prefetches:
            yield from _buffers(*(part for each in expr.arguments for part in _address_parts(each)))
            continue
        if isinstance(expr, Ref | TensorMap) and expr.buffer.scope is Scope.GLOBAL:
            yield expr.buffer
        yield from _buffers(*expr.children)


def _address_parts(argument: Expr) -> tuple[Expr, ...]:
    """What is evaluated for an argument whose memory is only prefetched."""
    return argument.children if isinstance(argument, Ref | TensorMap) else (argument,)
