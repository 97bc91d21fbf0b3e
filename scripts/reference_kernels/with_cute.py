"""Has CUTLASS's CuTe DSL compile a reference kernel with prefetches, hints and a cluster."""

import cutlass
from cutlass import cute
from cutlass.cute.runtime import make_ptr
from cutlass.experimental import primitives

EVICT_FIRST = 0x12F0000000000000  # CUTLASS's constant policy


@cute.kernel
def handed_over(rows: cute.Pointer, out: cute.Pointer, tensor_map: cute.Pointer):
    """out is twice the sum of four rows of 64. One warp fetches a row, and one doubles it."""
    thread, rank = cute.arch.thread_idx()[0], cute.arch.block_idx_in_cluster()
    fetched, doubled = (cute.arch.alloc_smem(cutlass.Float32, 64, 16) for _ in range(2))
    full = cute.arch.alloc_smem(cutlass.Int64, 1, 8)
    if thread == 0:
        cute.arch.mbarrier_init(full, 1)
        cute.arch.prefetch(rows + 64 * rank, cache_level="L2")
        primitives.cp_async_bulk_tensor_prefetch(tensor_map, [0, rank], [])
    cute.arch.barrier()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if thread < 32:
        if thread == 0:
            cute.arch.mbarrier_arrive_and_expect_tx(full, 256)
            primitives.cp_async_bulk_shared_cluster_global(
                fetched, rows + 64 * rank, full, 256, l2_cache_hint=EVICT_FIRST
            )
        cute.arch.mbarrier_wait(full, 0)
        cute.arch.barrier_arrive(barrier_id=1, number_of_threads=64)
    else:
        cute.arch.barrier(barrier_id=1, number_of_threads=64)
        for half in cutlass.range_constexpr(2):
            at = thread - 32 * half
            cute.arch.store(doubled + at, 2 * cute.arch.load(fetched + at, cutlass.Float32))
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()
    total = cutlass.Float32(0)
    for other in cutlass.range_constexpr(4):
        total += primitives.mapa(doubled + thread, other).load()
    if rank == 0:
        cute.arch.store(out + thread, total)
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


@cute.jit
def launch(rows: cute.Pointer, out: cute.Pointer, tensor_map: cute.Pointer):
    handed_over(rows, out, tensor_map).launch(grid=[4, 1, 1], block=[64, 1, 1], cluster=[4, 1, 1])


def compile_ptx():
    floats = make_ptr(cutlass.Float32, 0, cutlass.AddressSpace.gmem, assumed_align=16)
    tensor_map = make_ptr(cutlass.Int8, 0, cutlass.AddressSpace.generic, assumed_align=64)
    options = "--gpu-arch sm_90a --keep-ptx"
    return cute.compile(launch, floats, floats, tensor_map, options=options).__ptx__
