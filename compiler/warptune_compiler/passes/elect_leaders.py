"""Lets the hardware choose the one thread that drives TMA.

Under `thread == 0` ptxas cannot tell that only one lane is active, and wraps each TMA instruction
in a loop over the lanes. `elect.sync` tells it, and picks the same lane every time.
"""

from __future__ import annotations

from dataclasses import replace

from warptune_compiler.intrinsics.scalar import first_lane
from warptune_compiler.intrinsics.tma import elect
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Binary, Expr, Var, constant
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.intrinsic import Queue
from warptune_compiler.ir.stmt import If, Stmt

_TMA_QUEUES = {Queue.MBARRIER, Queue.STORE}


def elect_leaders(kernel: Kernel) -> Kernel:
    thread = kernel.region.thread

    def change(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, If) and (warp := _led_warp(stmt.condition, thread)) is not None:
            queues = {
                q
                for each in walk.intrinsics(stmt.then)
                for q in (each.issues, each.commits, each.waits)
            }
            prefetches = any(
                each.prefetches and each.hopper_only for each in walk.intrinsics(stmt.then)
            )
            if prefetches or queues & _TMA_QUEUES:
                return [replace(stmt, condition=first_lane(thread // 32).eq(warp) & elect())]
        return [stmt]

    return replace(
        kernel, region=replace(kernel.region, body=walk.rewrite(kernel.region.body, change))
    )


def _led_warp(condition: Expr, thread: Var) -> int | None:
    if isinstance(condition, Binary) and condition.op == "==" and condition.left is thread:
        leader = constant(condition.right)
        return leader // 32 if leader is not None and leader % 32 == 0 else None
    return None
