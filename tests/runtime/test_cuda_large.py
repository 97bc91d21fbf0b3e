"""What only large layers reach: a persistent block's later tiles, and the widest tile.

The target is said to have two multiprocessors, so that a small layer reaches them too.
"""

from dataclasses import replace

import numpy as np
import pytest

from tests.emulator import raw
from tests.making import assert_close, conv, matmul, problem
from tests.runtime.exporting import Export, call, exported
from tests.workers.harness import GPU, assert_bundle_right, assert_right, target_of
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import search_space

LARGE = matmul(4096, 4096, 4096, "float16", bias=True)
RAGGED = matmul(648, 264, 136, "float16", bias=True)  # 12 tiles of 128x256
HOPPERS = ["emulator:sm_90", GPU]


def with_two_multiprocessors(name):
    target = target_of(name)
    if not target.is_hopper:
        pytest.skip("needs Hopper")
    return replace(target, multiprocessors=2)


def persistent_bundle(name, workload, template, **knobs):
    knobs = {"persistent": True, "split_k": 1, "producer": "warpgroup", **knobs}
    bundle = build(workload, with_two_multiprocessors(name), Schedule(template, knobs))
    assert bundle.manifest.plans[0].launches[-1].blocks <= 4
    return bundle


@pytest.mark.parametrize("name", HOPPERS)
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_persistent_block_goes_through_several_wide_tiles(name, cluster):
    knobs = {"tile_m": 128, "tile_n": 256, "consumers": 2, "cluster": cluster, "tma_store": True}
    assert_bundle_right(persistent_bundle(name, RAGGED, "matmul_wgmma", **knobs), name)


@pytest.mark.parametrize("name", HOPPERS)
def test_the_default_of_a_large_matmul_at_a_small_size(name):
    target = with_two_multiprocessors(name)
    default = search_space(LARGE, target_of(name)).default
    assert (
        default.knobs["persistent"] and default.knobs["tile_m"] * default.knobs["tile_n"] >= 2**15
    )
    workload = matmul(1032, 264, 264, "float16", bias=True)
    assert_bundle_right(build(workload, target, default), name)


@pytest.mark.gpu
def test_the_default_of_a_large_matmul():
    assert_right(matmul(4096, 4096, 512, "float16", bias=True), "cuda")


def through_c(path, workload):
    kernel, (inputs, expected) = Export(path), problem(workload)
    raw.use_device()
    out = raw.upload(np.full(expected.shape, np.nan, np.float16))
    workspace = raw.upload(np.full(kernel.workspace_bytes + 1, 0xFF, np.uint8))
    kernel(*[raw.upload(each) for each in inputs.values()], out, workspace)
    assert_close(raw.download(out, np.float16), expected, workload)


@pytest.mark.parametrize("name", HOPPERS)
@pytest.mark.parametrize(
    ("workload", "template"),
    [
        (RAGGED, "matmul_wgmma"),
        (conv(19, 64, 64, padding=1, stride=2, batch=4), "implicit_gemm_wgmma"),
    ],
    ids=["tiled", "im2col"],
)
def test_the_export_of_a_persistent_kernel(name, workload, template, tmp_path):
    bundle = persistent_bundle(name, workload, template, tile_m=64, tile_n=64, consumers=1)
    call(name, through_c, exported(name, bundle.to_bytes(), tmp_path), workload)
