"""The `vdpbf16ps` templates: by its plain-C meaning anywhere, and by itself where it exists."""

import shutil
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

import warptune
from tests.compiler.test_cpu import AFTER, LLAMA, RESNET, describe, int4
from tests.compiler.test_cpu_toolchains import assert_export_right
from tests.making import SAMPLES, conv, gemv, matmul, span
from tests.needs import require
from tests.workers.harness import assert_bundle_right
from warptune.errors import BundleError
from warptune.internal.bundle import Bundle
from warptune.internal.dtypes import numpy_dtype
from warptune.internal.export import export_c
from warptune_compiler.buckets import buckets
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

HOST = parse_target("cpu")
WITH_BF16 = parse_target({"kind": "cpu", "isa": "avx512", "bf16": True})
WORKLOADS = [
    matmul(span(13, 16), 41, 70, "bfloat16", batch=2, **RESNET),
    matmul(19, 37, 150, "bfloat16", layout="nn", **LLAMA, **AFTER),
    gemv(1, 40, 86, "bfloat16", gated=True),
    conv(7, 12, 38, "bfloat16", groups=2, padding=[1, 0, 2, 1], stride=2, **RESNET),
    conv(6, 10, 20, "bfloat16", layout="nchw"),
    matmul(14, 35, span(65, 67), "bfloat16", layout="nn"),
    matmul(13, 21, 37, "bfloat16", layout="tt", gated=True),
    conv(12, 3, 20, "bfloat16", kernel=5, padding=2, stride=2),
    matmul(span(9, 12), 40, 37, "bfloat16", constants=["b"], pack_once=True),
    matmul(span(69, 70), 40, 136, "bfloat16", quant=int4("gptq", 32, act_order=True), **RESNET),
    gemv(9, 19, 75, "bfloat16", quant=("mlc", 16), **LLAMA, **AFTER),
]


def plain_bundle(workload, schedule, monkeypatch):
    """With the instruction's meaning in its place, so that this machine can run it."""
    monkeypatch.setenv("CC", "cc -DWARPTUNE_PLAIN_BF16")
    bundle = build(workload, replace(HOST, bf16=True), schedule)
    m, target = bundle.manifest, replace(HOST, bf16=False).to_json()
    # The checker asks this machine's templates whether the result must be exact.
    exact = "cpu_implicit_gemm" if workload.op == "conv2d" else "cpu_matmul"
    named = [{"template": exact, "knobs": {}}]
    return Bundle.create(workload, m.traits, target, named, m.plans, m.provenance, bundle.files)


def samples(workload):
    space = search_space(workload, replace(HOST, bf16=True))
    assert not space.default.template.endswith("bf16")
    (name,) = (family.name for family in space.families if family.name.endswith("bf16"))
    return space.samples(SAMPLES // 2 + 1, 0, name)[1:]


@pytest.mark.parametrize("workload", WORKLOADS, ids=describe)
def test_sampled_schedules_in_plain_c(workload, monkeypatch):
    for schedule in samples(workload):
        assert_bundle_right(plain_bundle(workload, schedule, monkeypatch), "cpu")


@pytest.mark.skipif(not HOST.bf16, reason="needs a CPU with avx512_bf16")
@pytest.mark.parametrize("workload", WORKLOADS, ids=describe)
def test_sampled_schedules_with_the_instruction(workload):
    for schedule in samples(workload):
        assert_bundle_right(build(workload, HOST, schedule), "cpu")


@pytest.mark.parametrize(
    "workload",
    [
        matmul(span(9, 12), 40, 37, "bfloat16", constants=["b"], pack_once=True, gated=True),
        conv(6, 34, 20, "bfloat16", padding=1, pack_once=True),
    ],
    ids=describe,
)
def test_under_pack_once_both_main_loops_read_the_same_weights(workload, monkeypatch):
    space = search_space(workload, replace(HOST, bf16=True))
    widening, dotting = (plain_bundle(workload, each, monkeypatch) for each in space.defaults)
    assert prepared(widening) == prepared(dotting) != []
    assert_bundle_right(widening, "cpu")
    for schedule in space.samples(SAMPLES // 2, 0, space.default.template)[1:]:
        assert_bundle_right(plain_bundle(workload, schedule, monkeypatch), "cpu")


def prepared(bundle):
    return [each.prepares for each in bundle.manifest.plans[0].launches if each.prepares]


@pytest.mark.parametrize("pack_a", [False, True])
def test_an_odd_k_takes_nothing_from_the_next_row(pack_a, monkeypatch):
    schedule = Schedule("cpu_matmul_bf16", {"pack_a": pack_a})
    bundle = plain_bundle(matmul(2, 2, 3, "bfloat16"), schedule, monkeypatch)
    x = np.array([[1, 2, 3], [np.inf, 0, 0]], np.float32).astype(numpy_dtype("bfloat16"))
    assert warptune.load(bundle.to_bytes())(a=x, b=x)[0, 0] == 14


@pytest.mark.skipif(not HOST.bf16, reason="needs a CPU with avx512_bf16")
def test_plain_c_gives_the_instructions_bits(monkeypatch):
    workload, schedule = matmul(64, 64, 6, "bfloat16"), Schedule("cpu_matmul_bf16", {})
    rng = np.random.default_rng(0)
    # So small that many inputs, products and sums are subnormal.
    a, b = (
        rng.standard_normal((64, 6)) * 2.0 ** rng.integers(*powers, (64, 6))
        for powers in ((-130, -120), (-3, 9))
    )
    inputs = {"a": a.astype(numpy_dtype("bfloat16")), "b": b.astype(numpy_dtype("bfloat16"))}
    bundles = build(workload, HOST, schedule), plain_bundle(workload, schedule, monkeypatch)
    real, plain = (warptune.load(each.to_bytes())(**inputs) for each in bundles)
    assert real.any() and np.array_equal(real, plain)


def test_subnormals_are_flushed(monkeypatch):
    bundle = plain_bundle(gemv(1, 2, 2, "bfloat16"), Schedule("cpu_matmul_bf16", {}), monkeypatch)
    a, b = (
        np.array(x, np.float32).astype(numpy_dtype("bfloat16"))
        for x in ([[2.0**-130, 3]], [[2.0**100, 0], [0, 5]])
    )
    assert warptune.load(bundle.to_bytes())(a=a, b=b).tolist() == [[0, 15]]


@pytest.mark.skipif(not HOST.bf16, reason="needs a CPU with avx512_bf16")
@pytest.mark.parametrize(("compiler", "flags"), [("cc", []), ("clang", ["-march=x86-64-v4"])])
def test_the_export_mixes_both_main_loops(tmp_path, compiler, flags):
    workload = gemv(span(1, 4), 40, 37, "bfloat16")
    names = cycle(["cpu_matmul_bf16", "cpu_gemv"])
    bundle = build(workload, HOST, [Schedule(next(names), {}) for _ in buckets(workload)])
    found = require(shutil.which(compiler), compiler)
    assert_export_right(tmp_path, bundle, [found, *flags])


@pytest.mark.skipif(HOST.isa == "neon", reason="needs a compiler for x86-64")
def test_only_a_bundle_that_uses_the_instruction_needs_it():
    workload = gemv(span(1, 2), 16, 16, "bfloat16")
    assert "bf16" not in build(workload, WITH_BF16).manifest.target
    mixed = [Schedule("cpu_gemv", {}), Schedule("cpu_matmul_bf16", {})]
    bundle = build(workload, WITH_BF16, mixed)
    assert bundle.manifest.target["bf16"] is True
    assert '__builtin_cpu_supports("avx512bf16")' in export_c(bundle, "k")["k.c"]
    if HOST.isa == "avx512" and not HOST.bf16:
        with pytest.raises(BundleError, match="needs avx512_bf16"):
            warptune.load(bundle.to_bytes())
