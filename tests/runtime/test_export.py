import ctypes
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.emulator import raw
from tests.making import assert_close, bundle_of, conv, gemv, matmul, problem, span
from tests.needs import require
from tests.workers.harness import in_emulator
from warptune.internal.export import export_c

MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "rows.h"
#include "layer.h"

int main(void) {
  static float a[5 * 40], b[24 * 40], out[5 * 24];
  size_t size = warptune_rows_workspace_bytes(5);
  void* workspace = malloc(size);
  if (fread(a, sizeof a, 1, stdin) + fread(b, sizeof b, 1, stdin) != 2) return 1;
  if (warptune_rows(a, b, out, 17, workspace, size, 0) != WARPTUNE_BAD_SIZE) return 2;
  if (warptune_rows(a, NULL, out, 5, workspace, size, 0) != WARPTUNE_BAD_POINTER) return 3;
  if (warptune_rows(a, b, out, 5, workspace, size - 1, 0) != WARPTUNE_SMALL_WORKSPACE) return 4;
  if (warptune_rows(a, b, out, 5, workspace, size, 0)) return 5;
  b[0] = 1e9f;  /* ready constants are not read again */
  if (warptune_rows(a, b, out, 5, workspace, size, 1)) return 6;
  return !fwrite(out, sizeof out, 1, stdout) || !warptune_layer_workspace_bytes();
}
"""


def write(folder, bundle, name):
    for file, text in export_c(bundle, name).items():
        (folder / file).write_text(text)
    return folder / f"{name}.c"


@pytest.mark.parametrize(
    "flags", [["-O2", "-fopenmp", "-Wall", "-Werror", "-Wno-unused-variable"], []]
)
def test_cpu_exports_link_together_and_run(tmp_path, flags):
    workload = gemv(span(1, 16), 24, 40, "float32", layout="nt")
    sources = [
        write(
            tmp_path, bundle_of(workload, "cpu", "cpu_matmul", pack_b="whole", pack_a=True), "rows"
        )
    ]
    sources.append(
        write(tmp_path, bundle_of(conv(6, 8, 8, batch=1, algorithm="winograd")), "layer")
    )
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run(
        ["cc", *flags, *sources, tmp_path / "main.c", "-o", tmp_path / "main"], check=True
    )
    inputs, expected = problem(workload, m=5)
    done = subprocess.run(
        [tmp_path / "main"],
        input=inputs["a"].tobytes() + inputs["b"].tobytes(),
        capture_output=True,
        check=True,
    )
    assert_close(np.frombuffer(done.stdout, np.float32), expected, workload)


def call_export(path, workload, sizes, on_device, first_group=None):
    """The entry point's result code, what it computed, and what it should have."""
    library, (inputs, expected) = ctypes.CDLL(path), problem(workload, **sizes)
    if first_group is not None:
        inputs["g_idx"][inputs["g_idx"].argmin()] = first_group
    library.warptune_k_workspace_bytes.restype = ctypes.c_size_t
    size = library.warptune_k_workspace_bytes(*sizes.values())
    tensors = [
        *inputs.values(),
        np.zeros(expected.shape, workload.output.dtype),
        np.zeros(size + 1, np.uint8),
    ]
    if on_device:
        raw.use_device()
        tensors = [raw.upload(each) for each in tensors]
    *pointers, workspace = (
        ctypes.c_void_p(each.pointer if on_device else each.ctypes.data) for each in tensors
    )
    code = library.warptune_k(*pointers, *sizes.values(), workspace, ctypes.c_size_t(size), 0, None)
    return (
        code,
        raw.download(tensors[-2], workload.output.dtype) if on_device else tensors[-2],
        expected,
    )


def test_a_cpu_export_dispatches_among_buckets(tmp_path):
    workload = gemv(span(1, 16), 24, 64, "float16", ("gptq", 32))
    subprocess.run(
        [
            "cc",
            "-shared",
            "-fPIC",
            "-fopenmp",
            write(tmp_path, bundle_of(workload), "k"),
            "-o",
            tmp_path / "k.so",
        ],
        check=True,
    )
    for m in (1, 3, 16):
        code, result, expected = call_export(str(tmp_path / "k.so"), workload, {"m": m}, False)
        assert code == 0
        assert_close(result, expected, workload)


def path_of_the_driver():
    """The emulator's libcuda.so.1, since a machine with no GPU has no other to link with."""
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return next(p for p in paths if "/emulator/" in p and hasattr(ctypes.CDLL(p), "cuInit"))


def link_for_the_emulator(folder, bundle):
    nvcc = require(shutil.which("nvcc", path=f"{os.environ['PATH']}:/usr/local/cuda/bin"), "nvcc")
    driver, library = in_emulator("sm_90", path_of_the_driver), str(folder / "k.so")
    flags = [
        "-shared",
        "-cudart=none",
        "-Xcompiler=-fPIC,-Wall",
        f"-Xlinker=--no-undefined,{driver}",
    ]
    subprocess.run([nvcc, write(folder, bundle, "k"), *flags, "-o", library], check=True)
    return library


def test_a_cuda_export_links_with_nvcc_and_runs_on_the_emulator(tmp_path):
    workload = matmul(128, 128, span(130, 256), "float16", bias=True)
    knobs = {
        "tile_m": 128,
        "tile_n": 128,
        "consumers": 2,
        "stages": 3,
        "split_k": 2,
        "overlap": True,
        "producer": "warp",
    }
    library = link_for_the_emulator(tmp_path, bundle_of(workload, "sm_90", "matmul_wgmma", **knobs))
    for k in (136, 137):
        code, result, expected = in_emulator(
            "sm_90", call_export, library, workload, {"k": k}, True
        )
        assert code == 0
        assert_close(result, expected, workload)
    assert in_emulator("sm_80", call_export, library, workload, {"k": 136}, True)[0] == -4


REORDERED = {"format": "gptq", "group_size": 32, "act_order": True}
FUSED = {"bias": True, "residual": "after_activation", "activation": "silu", "alpha": 0.5}


@pytest.mark.parametrize(
    ("workload", "sizes"),
    [
        (
            matmul(80, 64, 128, "float16", quant=REORDERED, gated=True, out_dtype="fp32", **FUSED),
            {},
        ),
        (gemv(2, span(17, 32), 64, gated=True, **FUSED), {"n": 19}),
        (conv(9, 16, 16, groups=16, padding=[0, 0, 1, 1], **FUSED), {}),
        (conv(9, 64, 64, padding=1, algorithm="implicit_gemm", **FUSED), {}),
    ],
    ids=["int4", "gated", "depthwise", "im2col"],
)
def test_fused_layers_run_from_a_cuda_export(tmp_path, workload, sizes):
    library = link_for_the_emulator(tmp_path, bundle_of(workload, "sm_90"))
    code, result, expected = in_emulator("sm_90", call_export, library, workload, sizes, True)
    assert code == 0
    assert_close(result, expected, workload)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_an_export_checks_g_idx(tmp_path, target):
    workload = matmul(2, 16, 80, "float16", quant=REORDERED)  # its last group is short
    bundle = bundle_of(workload, target)
    if target == "cpu":
        library, call = str(tmp_path / "k.so"), call_export
        subprocess.run(
            ["cc", "-shared", "-fPIC", write(tmp_path, bundle, "k"), "-o", library], check=True
        )
    else:
        library, call = (
            link_for_the_emulator(tmp_path, bundle),
            partial(in_emulator, target, call_export),
        )
    codes = [call(library, workload, {}, target != "cpu", group)[0] for group in (0, 1, 2, 3, -1)]
    assert codes == [0, -5, -5, -5, -5]
