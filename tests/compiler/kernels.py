"""Small functions that each use one protocol, and the means to break and run them."""

from dataclasses import replace

import numpy as np

from tests.emulator import raw
from tests.making import gemv
from tests.workers.harness import in_emulator
from warptune_compiler.intrinsics.eviction import prefetch_line
from warptune_compiler.intrinsics.tma import tma_load
from warptune_compiler.ir import walk
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import const
from warptune_compiler.ir.memory import TensorMap
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F32
from warptune_compiler.passes.insert_barriers import insert_barriers
from warptune_compiler.passes.lower_rings import lower_rings
from warptune_compiler.passes.match_cluster_barriers import match_cluster_barriers
from warptune_compiler.passes.merge_shared import merge_shared
from warptune_compiler.passes.overlap_launches import overlap_launches
from warptune_compiler.passes.split import split
from warptune_compiler.reductions import Counters, cluster_sums
from warptune_compiler.targets import parse_target
from warptune_compiler.testing import run_program

SM_80, SM_90 = parse_target("sm_80"), parse_target("sm_90")
SIDE, TILE = 128, 64
GEMV = gemv(1, SIDE, SIDE, "float32", layout="nt")


def split_gemv(reduction, splits=4, overlaps=False, packs=False, in_role=False, cluster=1):
    """GEMV, with k split over blocks that meet through "counters" or a "cluster"."""
    b, tiles, depth = Builder("split_gemv"), SIDE // TILE, SIDE // splits
    a, weights = b.tensor("a", F32, [SIDE]), b.tensor("b", F32, [SIDE, SIDE])
    out = b.tensor("out", F32, [SIDE])
    if packs:
        given, weights = weights, b.workspace("packed", F32, [SIDE, SIDE])
        with b.launch("pack", SIDE, SIDE, prepares=True) as (row, k):
            b.store(weights.at(row, k), given[row, k])
    if reduction == "counters":
        counters, shares = Counters(b, tiles), b.workspace("shares", F32, [splits, SIDE])

    def compute(block):
        thread, tile, share = b.group.thread, block // splits, block % splits
        column, held = tile * TILE + thread, b.local("held", F32, [depth])
        b.do(prefetch_line(a.at(share * depth)))
        for k in b.unrolled("k", depth):
            b.store(held.at(k), weights[column, share * depth + k])
        total = b.local("total", F32, fill=0.0)
        for k in b.unrolled("k", depth):
            b.store(total.at(), total[()] + held[k] * a[share * depth + k])
        if reduction == "counters":
            b.store(shares.at(share, column), total[()])
            with counters.last_to_arrive(tile, splits):
                b.store(out.at(column), sum(shares[i, column] for i in range(splits)))
            return
        partial = b.shared("partial", F32, [TILE])
        b.store(partial.at(thread), total[()])
        for i, values in cluster_sums(b, TILE // 4, lambda i: partial.at(4 * i)):
            for j, value in enumerate(values):
                b.store(out.at(tile * TILE + 4 * i + j), value)

    options = {"cluster": splits if reduction == "cluster" else cluster, "overlaps": overlaps}
    with b.launch("gemv", tiles * splits, TILE + 32 * in_role, **options) as (block, _):
        if in_role:
            with b.role("idle", 0, 32):
                pass
            with b.role("workers", 32, TILE):
                compute(block)
        else:
            compute(block)
    return b.finish()


def gemv_arrays():
    """Small integers, so that the result is exact."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in (SIDE, (SIDE, SIDE)))
    return {"a": a, "b": b, "out": np.zeros(SIDE, np.float32)}, b @ a


def map_of(tensor, box, im2col=None):
    extents = tensor.shape[::-1]
    strides = np.cumprod([extent.high for extent in extents[:-1]])
    strides = tuple(const(int(stride)) for stride in strides)
    return TensorMap(tensor.type, "map", tensor.buffer, extents, strides, box, 0, im2col)


def ping_pong(tiles, steps, stages=3, blocks=2):
    """out[tile] is the sum of data[tile]'s rows. Two consumers take alternate tiles of a block."""
    b = Builder("ping_pong")
    data, out = b.tensor("data", F32, [tiles, steps, 32]), b.tensor("out", F32, [tiles, 32])
    rows = map_of(data, (32, 1, 1))
    with b.launch("sums", blocks, 96) as (block, thread):
        pipe = Pipeline.of_boxes(b, stages, 128, 1, alternates=True)
        slot = b.shared("slot", F32, [32], align=128, ring=pipe.ring)
        for consumer in range(2):
            with b.role(f"consumer_{consumer}", 32 * consumer, 32):
                for tile in b.loop("tile", tiles, block + consumer * blocks, 2 * blocks):
                    total = b.local("total", F32, fill=0.0)
                    with pipe.consuming(consumer, steps, tile < blocks, tile + blocks >= tiles):
                        for _ in b.loop("step", steps):
                            pipe.wait()
                            b.store(total.at(), total[()] + slot[b.group.thread])
                            pipe.release()
                    b.store(out.at(tile, b.group.thread), total[()])
        with b.role("producer", 64, 32), b.when(thread.eq(64)):
            for tile in b.loop("tile", tiles, block, blocks):
                for step in b.loop("step", steps):
                    with pipe.filling():
                        load = tma_load(3, 128, 128, evict="first")
                        b.do(load(slot.at(const(0)), rows, pipe.full_barrier, 0, step, tile))
        pipe.drain()
    return b.finish()


def passed(function):
    """The program as the verifier gets it."""
    program = split(function)
    kernels = (match_cluster_barriers(insert_barriers(merge_shared(k))) for k in program.kernels)
    return overlap_launches(replace(program, kernels=tuple(kernels)))


def with_body(program, change):
    """With `change` applied to the last kernel's body."""
    *others, kernel = program.kernels
    region = replace(kernel.region, body=tuple(change(kernel.region.body)))
    return replace(program, kernels=(*others, replace(kernel, region=region)))


def mutated(program, test, nth, by=lambda stmt: []):
    """With `by` in the place of the last kernel's nth statement that passes `test`."""
    found = []

    def change(stmt):
        found.extend(filter(test, [stmt]))
        return by(stmt) if test(stmt) and len(found) == place + 1 else [stmt]

    matches = list(filter(test, walk.statements(program.kernels[-1].region.body)))
    place = range(len(matches))[nth]
    return with_body(program, lambda body: walk.rewrite(body, change))


def _run(program, target, arrays):
    lowered = replace(program, kernels=tuple(map(lower_rings, program.kernels)))
    run_program(lowered, target, **arrays)
    return arrays["out"]


def emulate(program, arrays, target=SM_90):
    """The result of a program from `passed`, which need not be one that the verifier accepts."""
    return in_emulator(target.arch, _run, program, target, arrays)


def fault_of(program, arrays):
    return in_emulator("sm_90", raw.fault_of, _run, program, SM_90, arrays)
