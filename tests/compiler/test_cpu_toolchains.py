"""CPU kernels as exported C: built by the usual compiler, by clang, and for ARM under QEMU."""

import shutil
import subprocess
from random import Random

import numpy as np
import pytest

from tests.compiler.test_cpu import FUSED, describe
from tests.making import THOROUGH, assert_close, problem
from tests.needs import require
from tests.workers.harness import assert_bundle_right
from warptune.internal.dtypes import numpy_dtype
from warptune.internal.export import export_c
from warptune_compiler.build import build
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

ARM_CC = "aarch64-linux-gnu-gcc"

# Reads the inputs from stdin, one after another, and writes the result.
MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "k.h"

static void* next(size_t bytes) {
  void* tensor = malloc(bytes);
  if (fread(tensor, 1, bytes, stdin) != bytes) exit(1);
  return tensor;
}

int main(void) {
  void* out = malloc(OUT_BYTES);
  size_t size = warptune_k_workspace_bytes(SIZES);
  READ_INPUTS
  if (warptune_k(ARGUMENTS, malloc(size + 1), size, 0)) return 2;
  return fwrite(out, 1, OUT_BYTES, stdout) != OUT_BYTES;
}
"""


def workloads(first):
    """A different few for each toolchain, or all of them in the full check."""
    return FUSED if THOROUGH else FUSED[first::6]


def sampled_bundle(workload, target):
    return build(workload, target, search_space(workload, target).sample(Random(workload.key)))


def assert_export_right(folder, bundle, compiler, runner=()):
    workload = bundle.manifest.workload
    sizes = {name: span.max for name, span in workload.dynamic.items()}
    inputs, expected = problem(workload, **sizes)
    out_type = numpy_dtype(workload.output.dtype)
    macros = {
        "OUT_BYTES": expected.size * out_type.itemsize,
        "SIZES": ", ".join(map(str, sizes.values())),
        "READ_INPUTS": "".join(f"void* {name} = next({x.nbytes});" for name, x in inputs.items()),
        "ARGUMENTS": ", ".join([*inputs, "out", *map(str, sizes.values())]),
    }
    for name, text in {**export_c(bundle, "k"), "main.c": MAIN}.items():
        (folder / name).write_text(text)
    defined = [f"-D{name}={value}" for name, value in macros.items()]
    command = [*compiler, "-O2", "-fopenmp", *defined, "k.c", "main.c", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    given = b"".join(tensor.tobytes() for tensor in inputs.values())
    done = subprocess.run([*runner, folder / "main"], input=given, capture_output=True, check=True)
    assert_close(np.frombuffer(done.stdout, out_type), expected, workload)


@pytest.mark.parametrize("workload", workloads(4), ids=describe)
def test_the_export_computes_each_field(tmp_path, workload):
    assert_export_right(tmp_path, sampled_bundle(workload, parse_target("cpu")), ["cc"])


@pytest.mark.parametrize("workload", workloads(2), ids=describe)
def test_clang(workload, monkeypatch):
    monkeypatch.setenv("CC", require(shutil.which("clang"), "clang"))
    target = parse_target({"kind": "cpu", "threads": 2})
    assert_bundle_right(sampled_bundle(workload, target), "cpu")


@pytest.mark.parametrize("workload", workloads(0), ids=describe)
def test_arm(tmp_path, workload, monkeypatch):
    monkeypatch.setenv("CC", require(shutil.which(ARM_CC), ARM_CC))
    qemu = require(shutil.which("qemu-aarch64"), "qemu-user")
    bundle = sampled_bundle(workload, parse_target({"kind": "cpu", "isa": "neon", "threads": 2}))
    assert_export_right(tmp_path, bundle, [ARM_CC], [qemu, "-L", "/usr/aarch64-linux-gnu"])
