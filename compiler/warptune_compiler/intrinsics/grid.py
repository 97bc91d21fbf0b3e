"""Instructions that order launches, and that pass data between blocks."""

from __future__ import annotations

from functools import cache

from warptune_compiler.intrinsics.spelling import asm, device, registers, shared, vector_operands
from warptune_compiler.ir.intrinsic import FROM_SM_90, Effect, Intrinsic
from warptune_compiler.ir.types import BOOL, F32

# Returns once the earlier launches of the stream have ended, and their writes can be seen.
grid_wait = Intrinsic(
    "grid_wait",
    device("void grid_wait()", asm("griddepcontrol.wait;", memory=True)),
    capabilities=FROM_SM_90,
)
# Lets the next launch start, once every block of this one has said so.
launch_dependents = Intrinsic(
    "launch_dependents",
    device("void launch_dependents()", asm("griddepcontrol.launch_dependents;")),
    capabilities=FROM_SM_90,
)


@cache
def load_from_block(count: int) -> Intrinsic:
    """(from, rank): 1, 2 or 4 floats, from the same place in a block of the cluster."""
    name, result = f"load_from_block_{count}", F32.x(count)
    vector, outputs = vector_operands("=f", "y", count)
    statement = asm(
        f"{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %{count}, %{count + 1}; "
        f"ld.shared::cluster{vector}.f32 {registers(0, count)}, [remote]; }}",
        outputs,
        [shared("from"), '"r"(rank)'],
        memory=True,
    )
    body = f"{result} y;", statement, "return y;"
    return Intrinsic(
        name,
        device(f"{result} {name}(const void* from, u32 rank)", *body),
        result,
        effects=(Effect(0, reads=True, bytes=result.bytes, align=result.bytes, remote=True),),
        capabilities=FROM_SM_90,
    )


@cache
def arrives_last(barrier: int, threads: int) -> Intrinsic:
    """(counter, key, blocks, leads): whether this is the last of `blocks` blocks to arrive.

    The last one sees what the others wrote before they arrived. `leads` holds in one thread.

    A counter runs from `key`, which is new for each launch. Any other value is left over, and the
    first block to find it there replaces it. One swap is enough: if it fails, another block's has
    succeeded. The last block clears the counter, because a graph replays the same key.
    """
    name = f"arrives_last_{barrier}_of_{threads}"
    result, address = ['"=l"(seen)'], '"l"(counter)'
    load = asm("ld.relaxed.gpu.global.u64 %0, [%1];", result, [address], memory=True)
    swap = asm(
        "atom.relaxed.gpu.global.cas.b64 %0, [%1], %2, %3;",
        result,
        [address, '"l"(seen)', '"l"(key)'],
        memory=True,
    )
    add = asm("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;", result, [address], memory=True)
    clear = asm("st.relaxed.gpu.global.u64 [%0], 0;", inputs=[address], memory=True)
    vote = asm(
        "{ .reg .pred own, any; setp.ne.u32 own, %0, 0; "
        f"bar.red.or.pred any, {barrier}, {threads}, own; selp.u32 %0, 1, 0, any; }}",
        ['"+r"(last)'],
        memory=True,
    )
    definition = device(
        f"bool {name}(u64* counter, u64 key, u32 blocks, bool leads)",
        "u64 seen;",
        "u32 last = 0;",
        "if (leads) {",
        f"  {load}",
        f"  if (seen - key >= blocks) {swap}",
        "}",
        asm(f"bar.sync {barrier}, {threads};", memory=True),
        "if (leads) {",
        f"  {add}",
        "  last = seen - key == blocks - 1;",
        f"  if (last) {clear}",
        "}",
        vote,
        "return last;",
    )
    return Intrinsic(
        name,
        definition,
        BOOL,
        effects=(Effect(0, reads=True, writes=True, bytes=8, align=8),),
        threads=threads,
        votes_at=barrier,
    )


@cache
def arrive_at_barrier(barrier: int, threads: int) -> Intrinsic:
    """Counts towards a named barrier of `threads` threads, without waiting there."""
    name = f"arrive_at_barrier_{barrier}"
    statement = asm(f"bar.arrive {barrier}, {threads};", memory=True)
    return Intrinsic(name, device(f"void {name}()", statement), threads=32)
