"""cp.async: copies from global to shared memory that pass the registers by."""

from __future__ import annotations

from functools import cache

from warptune_compiler.intrinsics.eviction import Eviction, hinted
from warptune_compiler.intrinsics.spelling import asm, device, shared
from warptune_compiler.ir.intrinsic import FROM_SM_80, Effect, Intrinsic, Queue

SIZES = (4, 8, 16)
# From sm_90 up, ptxas before 13.4 can drop a copy's policy, and the copy then traps.
HINT_CAPABILITIES = range(80, 90)


@cache
def copy_async(size: int, evict: Eviction = "normal") -> Intrinsic:
    """(to, from, valid). An invalid copy reads nothing and writes zeros."""
    level = "cg" if size == 16 else "ca"
    name, definition = hinted(
        f"copy_async_{size}",
        "void* to, const void* from, bool valid",
        f"cp.async.{level}.shared.global{{hint}} [%0], [%1], {size}, %2",
        [shared("to"), '"l"(from)', f'"r"(valid ? {size} : 0)'],
        evict,
    )
    return Intrinsic(
        name,
        definition,
        effects=(
            Effect(0, writes=True, bytes=size, align=size),
            Effect(1, reads=True, bytes=size, align=size),
        ),
        issues=Queue.COPY,
        capabilities=FROM_SM_80 if evict == "normal" else HINT_CAPABILITIES,
    )


copy_commit = Intrinsic(
    "copy_commit",
    device("void copy_commit()", asm("cp.async.commit_group;", memory=True)),
    commits=Queue.COPY,
)


@cache
def copy_wait(pending: int) -> Intrinsic:
    name = f"copy_wait_{pending}"
    definition = device(f"void {name}()", asm(f"cp.async.wait_group {pending};", memory=True))
    return Intrinsic(name, definition, waits=Queue.COPY, pending=pending)
