"""Copies, hints and arithmetic, each in a small kernel against NumPy."""

import numpy as np
import pytest

from tests.compiler.kernels import SM_80, SM_90, emulate, fault_of, map_of, passed
from warptune.internal.plan import Im2col
from warptune_compiler.errors import VerifyError
from warptune_compiler.intrinsics import tma, wgmma
from warptune_compiler.intrinsics.async_copy import copy_async, copy_commit, copy_wait
from warptune_compiler.intrinsics.eviction import load_once
from warptune_compiler.intrinsics.mma import TENSOR_OPS
from warptune_compiler.intrinsics.scalar import permute_bytes, tanh
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import const, lanes_of
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F16, F32, U32
from warptune_compiler.verify.verifier import verify


def run(b, target=SM_90, /, **arrays):
    program = passed(b.finish())
    verify(program, target)
    return emulate(program, arrays, target)


def through_a_ring(b, block, thread, out, load, cluster=1):
    """out[block] becomes what `load` brings to a slot."""
    size = out.shape[1].high
    pipe = Pipeline.of_boxes(b, 2, 4 * size, 1, cluster)
    slot = b.shared("slot", F32, [size], align=128, ring=pipe.ring)
    with b.role("consumer", 0, 32):
        pipe.wait()
        for i in b.loop("i", size, thread, 32):
            b.store(out.at(block, i), slot[i])
        pipe.release()
    with b.role("producer", 32, 32), b.when(thread.eq(32)), pipe.filling():
        load(slot, pipe.full_barrier)
    pipe.drain()


def gather_patches(x, taps, stride, padding, dilation, pixels=16, shift=0):
    """A function with a block for each tap and tile of pixels, and what it should write."""
    (top, left, bottom, right), (batch, _, _, channels) = padding, x.shape
    padded = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)))
    reach = [(count - 1) * apart for count, apart in zip(taps, dilation, strict=True)]
    height, width = (len(range(0, padded.shape[1 + i] - reach[i], stride[i])) for i in range(2))
    tiles = -(-batch * height * width // pixels)
    expected = np.zeros((*taps, tiles * pixels, channels), np.float32)
    for r, c in np.ndindex(*taps):
        seen = padded[:, r * dilation[0] :: stride[0], c * dilation[1] :: stride[1]]
        expected[r, c, : batch * height * width] = seen[:, :height, :width].reshape(-1, channels)

    b, blocks = Builder("patches"), taps[0] * taps[1] * tiles
    image, out = b.tensor("x", F32, x.shape), b.tensor("out", F32, [blocks, pixels * channels])
    corners = Im2col(
        lower=(-left, -top), upper=(right - reach[1], bottom - reach[0]), steps=stride[::-1]
    )
    source = map_of(image, (channels, pixels), corners)
    with b.launch("gather", blocks, 64) as (block, thread):
        tap, pixel = block // tiles, block % tiles * pixels
        w, h = pixel % width * stride[1] - left, pixel // width % height * stride[0] - top
        place = 0, w + shift, h, pixel // (width * height)
        offsets = tap % taps[1] * dilation[1], tap // taps[1] * dilation[0]
        copy = tma.tma_load(4, 4 * pixels * channels, 128, im2col=True)

        def load(slot, full):
            b.do(copy(slot.at(0), source, full, *place, *offsets))

        through_a_ring(b, block, thread, out, load)
    return b, expected


IMAGES = np.arange(1, 2 * 5 * 7 * 4 + 1, dtype=np.float32).reshape(2, 5, 7, 4)


@pytest.mark.parametrize(
    "shape", [((3, 3), (1, 1), (1, 1, 1, 1), (1, 1)), ((2, 3), (2, 3), (0, 2, 1, 3), (1, 2))]
)
def test_im2col_gathers_a_filter_tap_across_rows_and_images(shape):
    b, expected = gather_patches(IMAGES, *shape)
    np.testing.assert_array_equal(run(b, x=IMAGES, out=np.full_like(expected, -1)), expected)


@pytest.mark.parametrize(
    ("stride", "padding", "shift", "report"),
    [
        (1, 1, -1, "starts outside its map's corners"),
        (9, 1, 0, "a step must be from 1 to 8"),
        (8, 129, 0, "a corner must be from -128 to 127"),
    ],
)
def test_what_im2col_cannot_do_is_reported(stride, padding, shift, report):
    b, out = gather_patches(IMAGES, (1, 1), (stride,) * 2, (padding,) * 4, (1, 1), shift=shift)
    assert report in fault_of(passed(b.finish()), {"x": IMAGES, "out": out})


def multicast(receivers, part_of=lambda rank, receivers: rank % receivers):
    """In a cluster of 4, each group of `receivers` blocks shares a tile, and each brings a part."""
    b, lines = Builder("multicast"), 8 // receivers
    data, out = b.tensor("data", F32, [4 // receivers * 8, 32]), b.tensor("out", F32, [4, 8 * 32])
    source = map_of(data, (32, lines))
    with b.launch("share", 4, 64, cluster=4) as (block, thread):
        rank = b.group.rank
        copy = tma.tma_load(2, lines * 128, 128, receivers, masked=True, evict="first")
        mask = const((1 << receivers) - 1) << rank // receivers * receivers

        def load(slot, full):
            to = slot.at(part_of(rank, receivers) * lines * 32)
            b.do(copy(to, source, full, 0, rank * lines, mask))

        through_a_ring(b, block, thread, out, load, cluster=4)
    return b


@pytest.mark.parametrize("receivers", [2, 4])
def test_multicast_reaches_the_blocks_of_its_mask(receivers):
    data = np.arange(4 // receivers * 256, dtype=np.float32)
    out = run(multicast(receivers), data=data, out=np.zeros((4, 256), np.float32))
    np.testing.assert_array_equal(out, data.reshape(-1, 256).repeat(receivers, 0))


def test_the_verifier_follows_the_last_rank_of_a_multicast():
    with pytest.raises(VerifyError, match="goes outside slot"):
        run(multicast(2, lambda rank, _: rank))


def streamed_words():
    b = Builder("words")
    data, out = b.tensor("data", U32, [2, 32, 4]), b.tensor("out", U32, [32, 2])
    with b.launch("mix", 1, 32) as (_, i):
        staged = b.shared("staged", U32, [32, 4])
        b.do(copy_async(16, "first")(staged.at(i, 0), data.at(1, i, 0), True))
        b.do(copy_commit())
        b.do(copy_wait(0)())
        words = lanes_of(b.let("words", load_once(16)(data.at(0, i, 0))))
        b.store(out.at(i, 0), words[0] ^ words[3])
        b.store(out.at(i, 1), permute_bytes(load_once(4)(data.at(0, i, 1)), staged[i, 2], 0x7160))
    return b


def test_hinted_loads_and_permutations():
    data = np.random.default_rng(0).integers(0, 2**32, (2, 32, 4), np.uint32)
    out = run(streamed_words(), SM_80, data=data, out=np.zeros((32, 2), np.uint32))
    octets = np.stack([data[0, :, 1], data[1, :, 2]], 1).view(np.uint8)
    np.testing.assert_array_equal(out[:, 0], data[0, :, 0] ^ data[0, :, 3])
    np.testing.assert_array_equal(out[:, 1:].copy().view(np.uint8), octets[:, [0, 6, 1, 7]])


def test_a_hinted_cp_async_is_refused_where_ptxas_can_miscompile_it():
    with pytest.raises(VerifyError, match="copy_async_16_evict_first cannot be used on sm_90"):
        run(streamed_words())


def test_tanh_is_emulated_as_coarsely_as_it_is_specified():
    b, x = Builder("tanh"), np.linspace(-9, 9, 256, dtype=np.float32)
    out = b.tensor("out", F32, [256])
    with b.launch("apply", 1, 256) as (_, i):
        b.store(out.at(i), tanh(out[i]))
    assert 2**-13 < np.abs(run(b, out=x.copy()) / np.tanh(x) - 1).max() <= 2**-11


def product_from_registers(waits):
    """64 x 8 x 16, with b k-major in a tile swizzled over 32 bytes."""
    b = Builder("from_registers")
    left, right = b.tensor("a", U32, [64, 8]), b.tensor("b", F16, [8, 16])
    out = b.tensor("out", F32, [64, 8])
    with b.launch("multiply", 1, 128) as (_, thread):
        tile = b.shared("tile", F16, [128], align=256)
        b.store(tile.at(thread ^ thread // 64 * 8), right[thread // 16, thread % 16])
        b.do(tma.proxy_fence())
        a, sums = b.local("words", U32, [4]), b.local("sums", F32, [4], fill=0.0)
        row, pair = thread // 32 * 16 + thread % 32 // 4, thread % 4
        for i in b.unrolled("i", 4):
            b.store(a.at(i), left[row + i % 2 * 8, pair + i // 2 * 4])
            b.do(wgmma.pin(U32)(a.at(i)))
            b.do(wgmma.pin(F32)(sums.at(i)))
        multiply = wgmma.wgmma_from_registers(
            TENSOR_OPS["float16"], 8, wgmma.Descriptor(True, 32, 256)
        )
        b.do(wgmma.wgmma_fence())
        b.do(multiply(sums.at(0), a.at(0), tile.at(0), 0, 0))
        b.do(wgmma.wgmma_commit())
        if not waits:
            b.store(a.at(0), 0)
        b.do(wgmma.wgmma_wait(0)())
        for i in b.unrolled("i", 4):
            b.do(wgmma.pin(F32)(sums.at(i)))
            b.store(out.at(row + i // 2 * 8, 2 * pair + i % 2), sums[i])
    return b


def test_wgmma_takes_a_from_registers_which_stay_its_own_until_the_wait():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, 16)).astype(np.float16) for rows in (64, 8))
    out = run(product_from_registers(True), a=a, b=b, out=np.zeros((64, 8), np.float32))
    np.testing.assert_array_equal(out, a @ b.T)
    with pytest.raises(VerifyError, match="words is touched before the wait"):
        run(product_from_registers(False))
