"""A kernel has at most one dynamic allocation, which its launch requests and its target allows."""

from __future__ import annotations

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.function import Kernel
from warptune_compiler.ir.memory import Buffer, Scope
from warptune_compiler.targets import CudaTarget, Target

_GIVEN_ALIGN = 16
_LARGEST_CLUSTER = 8


def check_allocation(kernel: Kernel, target: Target) -> dict[Buffer, int]:
    """Returns each shared buffer's offset."""
    _check_shape(kernel, target)
    stmts, asked = list(walk.statements(kernel.region.body)), kernel.launch.shared_bytes
    for stmt in stmts:
        if isinstance(stmt, s.Allocate) and stmt.buffer.scope is not Scope.LOCAL:
            raise VerifyError(f"{stmt.buffer.name} was not merged into the dynamic allocation")
    arenas = [stmt.arena for stmt in stmts if isinstance(stmt, s.DynamicShared)]
    views = [stmt for stmt in stmts if isinstance(stmt, s.View)]
    names = ", ".join(view.buffer.name for view in views)
    if len(arenas) > 1:
        raise VerifyError(f"it has {len(arenas)} dynamic allocations, for {names}")
    if not views:
        if asked or arenas:
            raise VerifyError(f"it uses no shared memory, but requests {asked} bytes")
        return {}
    if arenas[0].bytes != asked:
        raise VerifyError(
            f"{names} need {arenas[0].bytes} shared bytes, but its launch requests {asked}"
        )
    limit = target.max_shared_bytes if isinstance(target, CudaTarget) else 0
    if asked > limit:
        raise VerifyError(f"{names} need {asked} shared bytes, and the target has {limit}")
    for view in views:
        _check_view(view)
    return {view.buffer: view.offset for view in views}


def _check_shape(kernel: Kernel, target: Target) -> None:
    launch, region = kernel.launch, kernel.region
    if (launch.threads, launch.cluster) != (region.threads, region.cluster):
        raise VerifyError(
            f"it is written for {region.threads} threads, but launched with {launch.threads}"
        )
    if not region.blocks.is_multiple_of(region.cluster):
        raise VerifyError(f"its blocks do not make whole clusters of {region.cluster}")
    if isinstance(target, CudaTarget) and region.threads > target.max_threads_per_block:
        raise VerifyError(
            f"it has {region.threads} threads, and the target allows {target.max_threads_per_block}"
        )
    if isinstance(target, CudaTarget):
        _check_features(region, target)


def _check_features(region: s.Region, target: CudaTarget) -> None:
    largest = _LARGEST_CLUSTER if target.capability >= 90 else 1
    if region.cluster > largest:
        raise VerifyError(
            f"its clusters have {region.cluster} blocks, and {target.arch} allows {largest}"
        )
    for intrinsic in walk.intrinsics(region.body):
        if target.capability not in intrinsic.capabilities:
            raise VerifyError(f"{intrinsic.name} cannot be used on {target.arch}")


def _check_view(view: s.View) -> None:
    buffer, arena = view.buffer, view.arena
    usable = arena.bytes - (arena.align - _GIVEN_ALIGN)
    if view.offset < 0 or view.offset + buffer.bytes > usable:
        end = view.offset + buffer.bytes
        raise VerifyError(
            f"{buffer.name} lies at {view.offset}..{end}, outside the {usable} usable bytes"
        )
    if view.offset % buffer.align or arena.align % buffer.align:
        raise VerifyError(
            f"{buffer.name}, at offset {view.offset}, is not aligned to {buffer.align}"
        )
