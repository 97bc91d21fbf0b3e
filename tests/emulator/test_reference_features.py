"""Other compilers' kernels with atomics, clusters, dependent launch, hints and im2col."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.emulator import raw
from tests.workers.harness import in_emulator
from warptune.internal.cuda.driver import check, cu
from warptune_emulator import ptx
from warptune_emulator.instructions import meaning

FOLDER = Path(__file__).with_name("reference_ptx")
ROWS = np.arange(4 * 64, dtype=np.float32).reshape(4, 64)

# The file, and whether the kernel waits for the launch before it.
SUMS = {
    "last_by_atomics": ("sm90_nvcc", False),
    "last_by_fences": ("sm90_nvcc", False),
    "by_cluster": ("sm90_nvcc", True),
    "last_block": ("sm90_last_block", True),
    "handed_over": ("sm90_cute", True),
}


def load(file, name, old="", new=""):
    text = (FOLDER / f"{file}.ptx").read_text()
    assert old in text
    if file == "sm90_cute":  # it leaves the cluster's size to the launch
        text = text.replace(".reqntid", ".reqnctapercluster 4, 1, 1\n.reqntid")
    entry = re.search(rf"\.entry (\w*{name}\w*)", text)[1]
    return raw.function_of(text.replace(old, new), entry)


def add_rows(name, old="", new=""):
    file, overlaps = SUMS[name]
    function, rows, out = load(file, name, old, new), raw.upload(ROWS), raw.upload(ROWS[0])
    rest = [raw.upload(ROWS), raw.upload(np.uint64([7])), 0, 0]
    if name == "handed_over":
        encoded = raw.tensor_map(rows, 4, [1, 64], 0)
        rest = [raw.upload(np.frombuffer(raw.bytes_of(encoded), np.uint8))]
    raw.launch(function, (4,), 64, 64, rows, out, *rest, overlaps=overlaps)
    return raw.download(out, np.float32)


@pytest.mark.parametrize("name", SUMS)
def test_blocks_add_up_their_rows_with_no_alarm(name):
    np.testing.assert_array_equal(in_emulator("sm_90", add_rows, name), 2 * ROWS.sum(0))


@pytest.mark.parametrize(
    ("name", "old", "new", "report"),
    [
        ("last_by_atomics", "add.acq_rel", "add.relaxed", "race between blocks"),
        ("last_by_atomics", "add.acq_rel", "add.release", "race between blocks"),
        ("last_by_atomics", "add.acq_rel", "add.acquire", "race between blocks"),
        ("last_by_atomics", "bar.sync \t0;", "", "race between blocks"),
        ("last_by_atomics", "ld.relaxed.gpu", "ld", "race between blocks"),
        ("last_by_fences", "membar.gl;", "", "race between blocks"),
        ("last_block", "gpu.acq_rel", "gpu.relaxed", "race between blocks"),
        ("last_block", "griddepcontrol.wait ;", "", "race with the previous launch"),
        ("by_cluster", "griddepcontrol.wait;", "", "race with the previous launch"),
        ("by_cluster", "barrier.cluster.wait;", "", "uninitialised|race|exited"),
        ("handed_over", "bar.arrive 1, 64;", "", "deadlock"),
        ("handed_over", "ld.shared::cluster", "ld.shared::cta", "needs .shared::cluster"),
    ],
)
def test_a_weakened_instruction_is_reported(name, old, new, report):
    assert re.search(report, in_emulator("sm_90", raw.fault_of, add_rows, name, old, new))


def apply(file, name, data, count, *scratch):
    out = raw.upload(np.zeros(count, data.dtype))
    raw.launch(load(file, name), (1,), 64, 1024, raw.upload(data), out, *scratch)
    return raw.download(out, data.dtype)


def test_eviction_hints_change_no_value():
    data = np.arange(512, dtype=np.float32)
    out = in_emulator("sm_90", apply, "sm90_hints", "streamed", data, 256, 0, 0)
    np.testing.assert_array_equal(out, data[:256] + data[256:])


def test_funnel_shifts_permutations_and_tanh_mean_what_cudas_functions_do():
    words, i = np.random.default_rng(0).integers(0, 2**32, (2, 64), np.uint32), np.arange(64)
    out = in_emulator("sm_90", apply, "sm90_nvcc", "arithmetic", words, 192).reshape(3, 64)
    pairs = np.ascontiguousarray(words.T)
    shifted = pairs.view(np.uint64)[:, 0] >> (i % 32).astype(np.uint64)
    np.testing.assert_array_equal(out[0], shifted.astype(np.uint32))
    permuted = out[1].view(np.uint8).reshape(64, 4)
    np.testing.assert_array_equal(permuted, pairs.view(np.uint8)[:, [0, 6, 1, 7]])
    np.testing.assert_allclose(out[2].view(np.float32), np.tanh(i / 8 - 4), rtol=2**-11)


def gather(lower, upper, start, tap):
    """From two 4x4 images, whose pixels are numbered from 1. Pairs are height, then width."""
    pixels = np.arange(1, 33, dtype=np.float32).repeat(32).reshape(2, 4, 4, 32)
    image, out = raw.upload(pixels), raw.upload(np.zeros((16, 32), np.float32))
    source = cu.cuTensorMapEncodeIm2col(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        4,
        image.pointer,
        [cu.cuuint64_t(each) for each in (32, 4, 4, 2)],
        [cu.cuuint64_t(each) for each in (128, 512, 2048)],
        lower[::-1],
        upper[::-1],
        cu.cuuint32_t(32),
        cu.cuuint32_t(16),
        [cu.cuuint32_t(1)] * 4,
        cu.CUtensorMapInterleave(0),
        cu.CUtensorMapSwizzle(3),
        cu.CUtensorMapL2promotion(0),
        cu.CUtensorMapFloatOOBfill(0),
    )
    maps = check(source), *[0] * 8, raw.tensor_map(out, 4, [16, 32], 3), *[0] * 4
    raw.launch(load("sm90_im2col", "patches"), (1,), 64, 4096, *maps, *start, *tap, 0, 0)
    return raw.download(out, np.float32)[:, 0].tolist()


@pytest.mark.parametrize(
    ("lower", "upper", "start", "tap", "expected"),
    [
        # The result that Triton's tutorial on im2col asserts on hardware.
        ([-1, -1], [-1, -1], (0, -1, -1), (0, 0), "0 0 0 0 0 1 2 3 0 5 6 7 0 9 10 11"),
        # A 1x3 filter's last tap, padded at the sides, from the middle of one image into the next.
        ([0, -1], [0, -1], (0, 2, 1), (0, 2), "12 0 14 15 16 0 18 19 20 0 22 23 24 0 26 27"),
    ],
)
def test_im2col_walks_the_pixels_between_its_corners(lower, upper, start, tap, expected):
    found = in_emulator("sm_90", gather, lower, upper, start, tap)
    assert found == list(map(int, expected.split()))


def test_every_memory_and_synchronising_operation_is_in_another_compilers_kernel():
    header = (Path(ptx.__file__).parent / "core" / "program.h").read_text()
    operations = re.findall(r"X\((\w+)\)", header)
    entries = (entry for path in FOLDER.glob("*.ptx") for entry in ptx.entries(path.read_text()))
    seen = {meaning(each.opcode).operation for entry in entries for each in entry.statements}
    assert set(operations[operations.index("bra") :]) - seen == {"trap"}
