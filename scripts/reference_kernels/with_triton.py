"""Has Triton compile the reference kernels: matmuls, and copies and sums that use one feature."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import (
    CachePolicy,
    FractionalEvictionPolicy,
    async_copy,
)
from triton.experimental.gluon.language.nvidia.hopper import cluster, mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SIDE, STAGES = gl.constexpr(64), gl.constexpr(2)
KEPT = gl.constexpr(CachePolicy(l2=FractionalEvictionPolicy("evict_last", 1.0)))
STREAMED = gl.constexpr(
    CachePolicy(l1="no_allocate", l2=FractionalEvictionPolicy("evict_first", 1.0))
)
TYPES = {"int8": "i8", "int32": "i32", "float8_e4m3fn": "fp8e4nv", "float32": "fp32"}
SIZES = dict.fromkeys("mnk", "i32")


@gluon.jit
def corner(c):
    return gl.program_id(2), gl.program_id(0) * c.block_shape[1], gl.program_id(1) * SIDE


@gluon.jit
def zeros(c):
    split: gl.constexpr = (
        [[1, 0], [2, 0]] if gl.num_ctas() == 4 else [[1, 0]] if gl.num_ctas() == 2 else []
    )
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16], split)
    return gl.zeros([c.block_shape[1], SIDE], gl.float32, layout)


@gluon.jit
def multiply(a_tile, b_tile, sums):
    left, right = a_tile.reshape([a_tile.shape[1], SIDE]), b_tile.reshape([SIDE, SIDE])
    return hopper.warpgroup_mma(left, right, sums)


@gluon.jit
def write(c, sums):
    item, row, column = corner(c)
    tile = gl.allocate_shared_memory(c.dtype, c.block_shape, c.layout)
    tile.reshape([tile.shape[1], SIDE]).store(sums.to(c.dtype))
    hopper.fence_async_shared()
    tma.async_store(c, [item, row, column], tile)
    tma.store_wait(0)


@gluon.jit
def produce(a, b, c, a_tiles, b_tiles, full, empty, steps):
    item, row, column = corner(c)
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(empty.index(slot), step // STAGES & 1 ^ 1)
        mbarrier.expect(full.index(slot), a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [item, row, step * SIDE], full.index(slot), a_tiles.index(slot))
        tma.async_load(b, [item, step * SIDE, column], full.index(slot), b_tiles.index(slot))


@gluon.jit
def consume(a, b, c, a_tiles, b_tiles, full, empty, steps):
    sums = zeros(c)
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(full.index(slot), step // STAGES & 1)
        sums = multiply(a_tiles.index(slot), b_tiles.index(slot), sums)
        mbarrier.arrive(empty.index(slot))
    write(c, sums)


@gluon.jit
def roles(a, b, c, m, n, k):
    """A producer warp and a consumer warpgroup, with registers moved from one to the other."""
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES, 1, SIDE, SIDE], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, 1, SIDE, SIDE], b.layout)
    full, empty = mbarrier.allocate_mbarrier(STAGES), mbarrier.allocate_mbarrier(STAGES)
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 1)
    shared = (a, b, c, a_tiles, b_tiles, full, empty, gl.cdiv(k, SIDE))
    gl.warp_specialize([(consume, shared), (produce, shared)], [2], [40])


@gluon.jit
def multicast(a, b, c, m, n, k):
    """The blocks of a cluster have the same b, and one copy reaches them all."""
    item, row, column = corner(c)
    a_tile = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    b_tile = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    full, sums = mbarrier.allocate_mbarrier(), zeros(c)
    done = mbarrier.allocate_mbarrier(two_ctas=True)  # in the first block; both arrive there
    mbarrier.init(full, 1)
    mbarrier.init(done, 1)
    for step in range(gl.cdiv(k, SIDE)):
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [item, row, step * SIDE], full, a_tile)
        tma.async_load(b, [item, step * SIDE, column], full, b_tile, multicast=True)
        mbarrier.wait(full, step & 1)
        sums = multiply(a_tile, b_tile, sums)
        if gl.num_ctas() == 2:
            mbarrier.arrive(done)
            mbarrier.wait(done, step & 1)
        else:
            cluster.barrier()
    write(c, sums)


@triton.jit
def shuffles(a, b, c, m, n, k):
    """No tensor cores: sums of packed halves, which the lanes of a warp then add up."""
    rows, columns = 4 * tl.program_id(0) + tl.arange(0, 4), 4 * tl.program_id(1) + tl.arange(0, 4)
    sums = tl.zeros([4, 4, 64], tl.float16)
    for start in range(0, k, 64):
        ks = start + tl.arange(0, 64)[None, None, :]
        left = tl.load(a + rows[:, None, None] * k + ks, ks < k, 0)
        sums += left * tl.load(b + columns[None, :, None] * k + ks, ks < k, 0)
    tl.store(c + rows[:, None] * n + columns[None, :], tl.sum(sums.to(tl.float32), 2))


@triton.jit
def eight_bits(a, b, c, m, n, k):
    """a times b's transpose, with sums of the result's type."""
    rows, columns = (
        64 * tl.program_id(0) + tl.arange(0, 64),
        64 * tl.program_id(1) + tl.arange(0, 64),
    )
    sums = tl.zeros([64, 64], c.dtype.element_ty)
    for start in range(0, k, 64):
        ks = start + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * k + ks, (rows[:, None] < m) & (ks < k), 0.0)
        right = tl.load(b + columns[:, None] * k + ks, (columns[:, None] < n) & (ks < k), 0.0)
        sums = tl.dot(left, right.T, sums, out_dtype=c.dtype.element_ty)
    tl.store(c + rows[:, None] * n + columns, sums, (rows[:, None] < m) & (columns < n))


@gluon.jit
def patches(image, out, n, h, w, r, s):
    """16 pixels from (n, h, w) on, as the filter's tap (r, s) sees them."""
    tile = gl.allocate_shared_memory(image.dtype, image.block_shape, image.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.expect(full, image.block_type.nbytes)
    offsets = [r.to(gl.int16), s.to(gl.int16)]
    tma.async_load_im2col(image, [n, h, w, 0], offsets, full, tile, cache_policy=KEPT)
    mbarrier.wait(full, 0)
    tma.async_store(out, [0, 0], tile)
    tma.store_wait(0)


@gluon.jit
def streamed(rows, out):
    """The sum of two rows of 256, one loaded and one copied, both with eviction hints."""
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [2], [0])
    at = gl.arange(0, 256, layout)
    staged = gl.allocate_shared_memory(gl.float32, [256], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    async_copy.async_load(staged, rows + 256 + at, eviction_policy="evict_first")
    async_copy.commit_group()
    first = gl.load(rows + at, cache_policy=STREAMED)
    async_copy.wait_group(0)
    gl.store(out + at, first + staged.load(layout))


@triton.jit
def last_block(rows, out, shares, count):
    """Twice the sum of rows of 64, one for each block. The count starts as 7."""
    at, blocks = tl.arange(0, 64), tl.num_programs(0)
    gdc_wait()
    gdc_launch_dependents()
    tl.store(shares + 64 * tl.program_id(0) + at, 2 * tl.load(rows + 64 * tl.program_id(0) + at))
    tl.debug_barrier()
    if tl.atomic_add(count, 1, sem="acq_rel") == 7 + blocks - 1:
        total = tl.zeros([64], tl.float32)
        for row in range(blocks):
            total += tl.load(shares + 64 * row + at)
        tl.store(out + at, total)


def described(rows, split):
    layout = gl.NVMMASharedLayout(128, 16, rank=3, cga_layout=split)
    return f"tensordesc<fp16[1, {rows}, 64],{layout!r}>"


def with_tensor_maps(kernel, blocks):
    by_rows = [[0, 1 << bit, 0] for bit in range(blocks.bit_length() - 1)]
    whole = [[0, 0, 0]] * len(by_rows)
    tall = described(64 * blocks, by_rows)
    source = GluonASTSource(kernel, {"a": tall, "b": described(64, whole), "c": tall} | SIZES)
    options = {"num_warps": 4, "num_ctas": blocks, "maxnreg": 128}
    result = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    maps = [
        {"box": each["block_size"], "swizzle": each["swizzle"]}
        for each in result.metadata.tensordesc_meta
    ]
    return result, {
        "tile": [64 * blocks, 64, 64],
        "cluster": blocks,
        "batch": 3,
        "tensor_maps": maps,
    }


def with_pointers(kernel):
    source = ASTSource(kernel, dict.fromkeys("abc", "*fp16") | SIZES)
    result = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 1})
    return result, {"tile": [4, 4, 64], "b_transposed": True}


def in_eight_bits(capability, operands, sums):
    pointers = {"a": f"*{TYPES[operands]}", "b": f"*{TYPES[operands]}", "c": f"*{TYPES[sums]}"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(6)}
    source = ASTSource(eight_bits, pointers | SIZES, attrs=aligned)
    result = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 4})
    types = {"input_dtype": operands, "output_dtype": sums}
    return result, {"tile": [64, 64, 64], "b_transposed": True, **types}


def launch_entry(about):
    return {
        "entry": about.name,
        "threads": 32 * about.num_warps,
        "shared_bytes": about.shared,
        "input_dtype": "float16",
        "output_dtype": "float16",
        "a_transposed": False,
        "b_transposed": False,
        "factor": 1,
    }


def matmuls():
    """Each one's PTX, and its entry in launch.json."""
    compiled = {
        "sm80_shuffles": with_pointers(shuffles),
        "sm80_int8": in_eight_bits(80, "int8", "int32"),
        "sm89_fp8": in_eight_bits(89, "float8_e4m3fn", "float32"),
        "sm90_int8": in_eight_bits(90, "int8", "int32"),
        "sm90_fp8": in_eight_bits(90, "float8_e4m3fn", "float32"),
        "sm90_roles": with_tensor_maps(roles, 1),
        "sm90_multicast": with_tensor_maps(multicast, 2),
        "sm90_multicast_4": with_tensor_maps(multicast, 4),
    }
    return {
        name: (result.asm["ptx"], launch_entry(result.metadata) | particulars)
        for name, (result, particulars) in compiled.items()
    }


def others():
    """The PTX of the kernels that are no matmuls."""
    layout = gl.NVMMASharedLayout(128, 32, rank=2)
    maps = {
        "image": f"tensordesc_im2col<fp32[16, 32],input_rank=4,{layout!r}>",
        "out": f"tensordesc<fp32[16, 32],{layout!r}>",
    }
    pointers = dict.fromkeys(("rows", "out"), "*fp32")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(2)}
    sources = {
        "sm90_im2col": GluonASTSource(patches, maps | dict.fromkeys("nhwrs", "i32")),
        "sm90_hints": GluonASTSource(streamed, pointers, attrs=aligned),
        "sm90_last_block": ASTSource(last_block, pointers | {"shares": "*fp32", "count": "*i64"}),
    }
    return {
        name: triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 2}).asm["ptx"]
        for name, source in sources.items()
    }
