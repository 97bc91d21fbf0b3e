"""Hopper's tensor copy engine."""

from __future__ import annotations

from functools import cache

from warptune_compiler.intrinsics.eviction import Eviction, hinted
from warptune_compiler.intrinsics.spelling import asm, device, registers, shared
from warptune_compiler.ir.intrinsic import Effect, Intrinsic, Queue
from warptune_compiler.ir.types import BOOL


def _coordinates(rank: int) -> tuple[str, list[str]]:
    return ", ".join(f"int c{i}" for i in range(rank)), [f'"r"(c{i})' for i in range(rank)]


@cache
def tma_load(
    rank: int,
    size: int,
    align: int,
    cluster: int = 1,
    *,
    masked: bool = False,
    im2col: bool = False,
    evict: Eviction = "normal",
) -> Intrinsic:
    """(to, map, ring's barriers, *coordinates): a box of `size` bytes, zero outside the tensor.

    With `im2col`, an offset for each spatial axis follows, width first. The box lands at the same
    place in the first `cluster` blocks; if `masked`, in those whose bits a last argument sets.
    """
    name, mode, tail = f"tma_load_{rank}d", "", ""
    parameters, coordinates = _coordinates(rank)
    inputs = [shared("to"), '"l"(map)', shared("full"), *coordinates]
    if im2col:
        name, mode, tail = f"{name}_im2col", ".im2col", f", {registers(len(inputs), rank - 2)}"
        parameters += "".join(f", int offset{i}" for i in range(rank - 2))
        inputs += [f'"h"((u16)offset{i})' for i in range(rank - 2)]
    space, multicast, mask = "cta", "", str((1 << cluster) - 1)
    if masked:
        name, parameters, mask = f"{name}_masked", f"{parameters}, int mask", "mask"
    if cluster > 1:
        name += f"_to_{cluster}_blocks"
        space, multicast, tail = "cluster", ".multicast::cluster", f"{tail}, %{len(inputs)}"
        inputs.append(f'"h"((u16){mask})')
    text = (
        f"cp.async.bulk.tensor.{rank}d.shared::{space}.global{mode}.mbarrier::complete_tx::bytes"
        f"{multicast}{{hint}} [%0], [%1, {registers(3, rank)}], [%2]{tail}"
    )
    parameters = f"void* to, const TensorMap* map, u64* full, {parameters}"
    name, definition = hinted(name, parameters, text, inputs, evict)
    return Intrinsic(
        name,
        definition,
        effects=(Effect(0, writes=True, bytes=size, align=align), Effect(1, reads=True)),
        issues=Queue.MBARRIER,
        blocks=cluster,
        async_proxy=True,
        hopper_only=True,
    )


@cache
def tma_store(rank: int, size: int, align: int) -> Intrinsic:
    """(map, from, *coordinates): a box of `size` bytes, less what lies outside the tensor."""
    name = f"tma_store_{rank}d"
    parameters, coordinates = _coordinates(rank)
    statement = asm(
        f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group "
        f"[%0, {registers(2, rank)}], [%1];",
        inputs=['"l"(map)', shared("from"), *coordinates],
        memory=True,
    )
    return Intrinsic(
        name,
        device(f"void {name}(const TensorMap* map, const void* from, {parameters})", statement),
        effects=(Effect(0, writes=True), Effect(1, reads=True, bytes=size, align=align)),
        issues=Queue.STORE,
        async_proxy=True,
        hopper_only=True,
    )


def _plain(name: str, instruction: str) -> str:
    return device(f"void {name}()", asm(f"{instruction};", memory=True))


store_commit = Intrinsic(
    "store_commit",
    _plain("store_commit", "cp.async.bulk.commit_group"),
    commits=Queue.STORE,
    hopper_only=True,
)
# Waits until the sources have been read. The writes themselves land by the end of the launch.
store_wait = Intrinsic(
    "store_wait",
    _plain("store_wait", "cp.async.bulk.wait_group.read 0"),
    waits=Queue.STORE,
    hopper_only=True,
)
proxy_fence = Intrinsic(
    "proxy_fence",
    _plain("proxy_fence", "fence.proxy.async.shared::cta"),
    fences_proxy=True,
    hopper_only=True,
)
elect = Intrinsic(
    "elect",
    device(
        "bool elect()",
        "u32 chosen;",
        asm(
            "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }", ['"=r"(chosen)']
        ),
        "return chosen;",
    ),
    BOOL,
    threads=32,
    hopper_only=True,
)
prefetch_map = Intrinsic(
    "prefetch_map",
    device(
        "void prefetch_map(const TensorMap* map)",
        asm("prefetch.tensormap [%0];", inputs=['"l"(map)']),
    ),
    hopper_only=True,
    prefetches=True,
)
