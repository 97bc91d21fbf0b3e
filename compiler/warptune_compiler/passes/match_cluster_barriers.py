"""Gives every role as many cluster barriers as the role that has most.

A cluster barrier counts all of the threads of all of the blocks, so the roles that have no part in
a reduction must arrive too. They do so once their own work is done.
"""

from __future__ import annotations

from dataclasses import replace

from warptune_compiler.ir import walk
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.stmt import Barrier, Block, Roles, Stmt


def match_cluster_barriers(kernel: Kernel) -> Kernel:
    if kernel.region.cluster == 1:
        return kernel
    body = tuple(map(_matched, kernel.region.body))
    return replace(kernel, region=replace(kernel.region, body=body))


def _matched(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, Roles):
        return stmt
    most = max(_count(role.body) for role in stmt.roles)

    def padded(body: Block) -> Block:
        return (*body, *(Barrier(cluster=True) for _ in range(most - _count(body))))

    return walk.map_blocks(stmt, padded)


def _count(body: Block) -> int:
    return sum(isinstance(stmt, Barrier) and stmt.cluster for stmt in body)
