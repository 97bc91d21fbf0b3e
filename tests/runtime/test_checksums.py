"""Checksums of device memory, on the emulator and on a real GPU alike."""

import numpy as np
import pytest

from tests.emulator import raw
from tests.workers.harness import GPU, in_emulator, on_gpu
from warptune.internal.cuda import checksums as module
from warptune.internal.cuda.checksums import checksums
from warptune.internal.cuda.driver import check, cu

PART = module._PART_BYTES


def expected_checksum(data):
    words = np.frombuffer(data.tobytes() + bytes(-len(data) % 8), np.uint64)
    x = words + (np.arange(len(words), dtype=np.uint64) * 8 + 1) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return int((x ^ x >> 31).sum())


def checksums_of(*arrays):
    copies = list(map(raw.upload, arrays))
    return checksums(0, [range(x.pointer, x.pointer + x.layout.bytes) for x in copies], 0)


def every_byte_counts_at_any_size_and_address():
    data = np.random.default_rng(0).integers(0, 256, 2 * PART + 21, np.uint8)
    copy = raw.upload(data)
    sizes = 0, 1, 7, 8, 9, 2053, PART, PART + 1, 2 * PART + 13
    parts = [slice(start, start + size) for start in (0, 2, 8) for size in sizes]
    regions = [range(copy.pointer, copy.pointer + len(data))[each] for each in parts]
    with pytest.MonkeyPatch.context() as patch:
        found = checksums(0, regions, 0)
        patch.setattr(module, "_MOST_REGIONS", 5)
        assert checksums(0, regions, 0) == found
    assert found == [expected_checksum(data[each]) for each in parts]


def changes_that_keep_a_plain_sum_are_noticed():
    weights = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    changed = -weights, weights[::-1], weights[:, ::-1], np.roll(weights, 2), weights.T
    assert len(set(checksums_of(weights, *map(np.ascontiguousarray, changed)))) == 6


def it_follows_the_streams_earlier_work():
    raw.use_device()
    stream, data = int(check(cu.cuStreamCreate(1))), np.arange(4096).astype(np.uint8)
    source, weights = raw.upload(data), raw.upload(np.zeros_like(data))
    regions = [range(weights.pointer, weights.pointer + len(data))]
    assert checksums(0, regions, stream) == [expected_checksum(np.zeros_like(data))]
    check(cu.cuMemcpyDtoDAsync(weights.pointer, source.pointer, len(data), stream))
    assert checksums(0, regions, stream) == [expected_checksum(data)]


@pytest.mark.parametrize("driver", ["sm_80", "sm_90", GPU])
@pytest.mark.parametrize(
    "case",
    [
        every_byte_counts_at_any_size_and_address,
        changes_that_keep_a_plain_sum_are_noticed,
        it_follows_the_streams_earlier_work,
    ],
)
def test_checksums(driver, case):
    on_gpu(case) if driver == "cuda" else in_emulator(driver, case)
