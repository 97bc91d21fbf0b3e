"""Attention on other CPUs than this one, as exported C, and as a loaded kernel."""

import shutil

import numpy as np
import pytest

import warptune
from tests.compiler.test_attention import CACHE, describe
from tests.compiler.test_cpu_toolchains import ARM_CC, assert_export_right
from tests.making import assert_close, attention, bundle_of, problem, span
from tests.needs import require
from tests.workers.harness import assert_bundle_right
from warptune.internal.host import can_run
from warptune_compiler.build import build
from warptune_compiler.parts.cpu import vectors
from warptune_compiler.targets import parse_target

PROMPT = attention(4, 2, 37, 75, 40, "bfloat16", batch=2, mask="bool", window=50, **CACHE)
DECODING = attention(6, 2, 1, 150, 44, "float16", batch=2, mask="bool", layout="blhd", **CACHE)
BOTH = pytest.mark.parametrize("workload", [PROMPT, DECODING], ids=describe)
ON_X86 = pytest.mark.skipif(not can_run("sse2"), reason="needs an x86 CPU")


def built(workload, isa, threads=2):
    return build(workload, parse_target({"kind": "cpu", "isa": isa, "threads": threads}))


def test_clang(monkeypatch):
    monkeypatch.setenv("CC", require(shutil.which("clang"), "clang"))
    for workload in (PROMPT, PROMPT.with_sizes({"q_length": 2})):
        assert_bundle_right(build(workload, parse_target("cpu")), "cpu")


@BOTH
@ON_X86
def test_sse2(workload):
    assert_bundle_right(built(workload, "sse2"), "cpu")


@BOTH
@ON_X86
def test_avx512(workload, monkeypatch):
    """On a CPU without it, the same sixteen lanes run as portable C."""
    bundle = built(workload, "avx512")
    if not can_run("avx512"):
        monkeypatch.setitem(vectors._LANES_AND_REGISTERS, "sse2", (16, 32))
        monkeypatch.setattr(vectors.Vectors, "held", lambda _, b, name, value: b.let(name, value))
        bundle = built(workload, "sse2", threads=5)
    assert b"f32x16" in bundle.files["kernel.c"]
    assert_bundle_right(bundle, "cpu")


@BOTH
def test_arm(tmp_path, workload, monkeypatch):
    monkeypatch.setenv("CC", require(shutil.which(ARM_CC), ARM_CC))
    runner = [require(shutil.which("qemu-aarch64"), "qemu-user"), "-L", "/usr/aarch64-linux-gnu"]
    assert_export_right(tmp_path, built(workload, "neon"), [ARM_CC], runner)


RANGED = attention(2, 1, span(1, 16), span(1, 300), 32, batch=2, mask="bool", **CACHE)


def test_the_export_of_a_range(tmp_path):
    assert_export_right(tmp_path, bundle_of(RANGED), ["cc"])


def test_a_length_outside_the_cache_is_cut_to_it():
    kernel = warptune.load(bundle_of(RANGED).to_bytes())
    inputs, expected = problem(RANGED, q_length=3, kv_length=70)
    result = kernel(**inputs | {"lengths": np.array([2**31 - 1, -5], np.int32)})
    assert_close(result[0], expected[0], RANGED)
    assert not result[1].any()


@pytest.mark.parametrize("queries", [1, 16])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_nan_that_is_seen_comes_through(name, queries):
    kernel = warptune.load(bundle_of(RANGED).to_bytes())
    inputs, _ = problem(RANGED, q_length=queries, kv_length=70)
    inputs["mask"][:] = True
    inputs[name][0, 0, 0, 0] = np.nan
    result = kernel(**inputs)
    assert np.isnan(result[0, 0, 0, 0]) and not np.isnan(result[1]).any()


def test_memory_grows_with_the_length_and_not_its_square():
    kernel = warptune.load(bundle_of(attention(2, 2, 2**16, 2**16, 64, causal=True)).to_bytes())
    assert kernel.workspace_bytes() < 4 * 2**16 * 64


@pytest.mark.parametrize("queries", [1, 40])
def test_a_cache_of_more_than_2_to_the_32_elements(queries, tmp_path):
    """It is a sparse file, and only the pages under `lengths` are touched."""
    batch, capacity, used = 80, 2**20, 50
    fields = {"batch": span(1, batch), "tuned_at": {"batch": 1, "kv_length": 64}, **CACHE}
    wide = attention(2, 1, queries, span(1, capacity), 64, "float16", **fields)
    inputs, expected = problem(wide, batch=batch, kv_length=used)
    for name in "kv":
        cache = np.memmap(tmp_path / name, np.float16, "w+", shape=(batch, 1, capacity, 64))
        cache[:, :, :used], inputs[name] = inputs[name], cache
    assert_close(warptune.load(bundle_of(wide).to_bytes())(**inputs), expected, wide)
