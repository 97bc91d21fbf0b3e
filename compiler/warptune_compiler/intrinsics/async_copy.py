"""cp.async: copies from global to shared memory that pass the registers by."""

from __future__ import annotations

from functools import cache

from warptune_compiler.intrinsics.spelling import asm, device, shared
from warptune_compiler.ir.intrinsic import Effect, Intrinsic, Queue

SIZES = (4, 8, 16)


@cache
def copy_async(size: int) -> Intrinsic:
    """(to, from, valid). An invalid copy reads nothing and writes zeros."""
    name = f"copy_async_{size}"
    level = "cg" if size == 16 else "ca"
    statement = asm(
        f"cp.async.{level}.shared.global [%0], [%1], {size}, %2;",
        inputs=[shared("to"), '"l"(from)', f'"r"(valid ? {size} : 0)'],
        memory=True,
    )
    return Intrinsic(
        name,
        device(f"void {name}(void* to, const void* from, bool valid)", statement),
        effects=(
            Effect(0, writes=True, bytes=size, align=size),
            Effect(1, reads=True, bytes=size, align=size),
        ),
        issues=Queue.COPY,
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
