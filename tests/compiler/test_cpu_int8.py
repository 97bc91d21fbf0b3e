"""Products with an operand in 8 bits, on the CPU."""

import shutil
from dataclasses import replace
from random import Random
from subprocess import CalledProcessError

import numpy as np
import pytest

import warptune
from tests.compiler.test_cpu import AFTER, LLAMA, RESNET, describe
from tests.compiler.test_cpu_toolchains import ARM_CC, assert_export_right
from tests.making import SAMPLES, bundle_of, matmul, span
from tests.needs import require
from tests.workers.harness import assert_bundle_right, assert_right, target_of
from warptune.errors import BundleError
from warptune.internal import dlpack
from warptune.internal.dtypes import numpy_dtype
from warptune.internal.host import can_run, lacking
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space
from warptune_compiler.toolchain import cc

ISAS = [isa for isa in ("avx512", "avx2", "sse2", "neon") if can_run(isa)]


def quant(form, group_size, activations="none", **more):
    return {"format": form, "group_size": group_size, "activations": activations, **more}


WORKLOADS = [
    matmul(13, 21, 8301, quant=quant("int8", -1, "int8"), **RESNET),  # of two segments
    matmul(span(1, 2), 21, 100, "bfloat16", quant=quant("int8", 24, "int8"), **LLAMA, **AFTER),
    matmul(span(17, 20), 40, 136, quant=quant("gptq", 56, "int8", act_order=True), **RESNET),
    matmul(3, 24, 96, "float16", quant=quant("awq", 32, "int8"), gated=True, alpha=0.3),
    matmul(9, 19, 75, "float16", quant=quant("mlc", 16, "int8"), layout="nn", out_dtype="fp32"),
    matmul(1, 37, 70, "float16", quant=quant("int8", 32), **RESNET),
    matmul(14, 19, 45, quant=quant("int8", -1), **LLAMA),
    matmul(7, 21, 70, "bfloat16", quant=quant("fp8", 24), **AFTER),
    matmul(span(9, 12), 21, 150, quant=quant("fp8", 128, "fp8"), **RESNET),
]


def sampled(workload, target):
    return build(workload, target, search_space(workload, target).sample(Random(workload.key)))


@pytest.mark.parametrize("workload", WORKLOADS, ids=describe)
def test_sampled_schedules(workload):
    space = search_space(workload, target_of("cpu"))
    (family,) = space.families
    assert_right(workload, "cpu", space.samples(SAMPLES, 0, family.name))


@pytest.mark.parametrize("workload", WORKLOADS[1::2], ids=describe)
def test_the_oldest_instruction_set(workload):
    assert_bundle_right(sampled(workload, parse_target({"kind": "cpu", "isa": ISAS[-1]})), "cpu")


@pytest.mark.parametrize(("index", "int8_dot"), [(0, False), (0, True), (2, True), (8, False)])
def test_exports_on_arm(tmp_path, index, int8_dot, monkeypatch):
    monkeypatch.setenv("CC", require(shutil.which(ARM_CC), ARM_CC))
    qemu = require(shutil.which("qemu-aarch64"), "qemu-user")
    target = parse_target({"kind": "cpu", "isa": "neon", "threads": 2, "int8_dot": int8_dot})
    bundle, runner = sampled(WORKLOADS[index], target), [qemu, "-L", "/usr/aarch64-linux-gnu"]
    assert_export_right(tmp_path, bundle, [ARM_CC], runner)
    if int8_dot:
        with pytest.raises(CalledProcessError, match="exit status 2"):  # refused, and not a crash
            assert_export_right(tmp_path, bundle, [ARM_CC], [*runner, "-cpu", "cortex-a53"])


@pytest.mark.skipif(ISAS[0] == "sse2", reason="has no dot product")
@pytest.mark.parametrize("workload", WORKLOADS[:5], ids=describe)
def test_the_dot_product_in_plain_c(workload, monkeypatch):
    monkeypatch.setenv("CC", "cc -DWARPTUNE_PLAIN_DOT")
    bundle = sampled(workload, replace(target_of("cpu"), int8_dot=True))
    assert bundle.manifest.target.pop("int8_dot")
    assert_bundle_right(bundle, "cpu")


@pytest.mark.skipif(ISAS[0] == "neon", reason="needs a compiler for x86")
@pytest.mark.parametrize("compiler", ["cc", "clang"])
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_vnni_runs_where_the_cpu_has_it_and_is_refused_elsewhere(
    isa, compiler, tmp_path, monkeypatch
):
    monkeypatch.setenv("CC", require(shutil.which(compiler), compiler))
    target = parse_target({"kind": "cpu", "isa": isa, "int8_dot": True})
    bundle, command = build(WORKLOADS[0], target), [compiler, *cc.flags(isa)[-1:]]
    assert "int8_dot" not in build(WORKLOADS[5], target).manifest.target
    if lacking(target.to_json()) is None:
        assert_bundle_right(bundle, "cpu")
        assert_export_right(tmp_path, bundle, command)
        return
    with pytest.raises(BundleError, match=r"needs avx.*_vnni"):
        warptune.load(bundle.to_bytes())
    if can_run(isa):
        with pytest.raises(CalledProcessError, match="exit status 2"):
            assert_export_right(tmp_path, bundle, command)


def kernel_of(workload, isa=None):
    """With an `isa`, it has no extensions."""
    return warptune.load(build(workload, parse_target({"kind": "cpu", "isa": isa})).to_bytes())


@pytest.mark.parametrize("isa", [None, *ISAS])
def test_the_largest_values_do_not_saturate(isa):
    kernel, k = kernel_of(matmul(2, 2, 4096, quant=quant("int8", -1, "int8")), isa), 4096
    a = np.repeat(np.float32([[127], [-127]]), k, axis=1)
    qweight = np.repeat(np.int8([[-128], [127]]), k, axis=1)
    found = kernel(a=a, qweight=qweight, scales=np.ones((2, 1), np.float32))
    assert found.tolist() == (np.outer([127, -127], [-128, 127]) * k).tolist()


@pytest.mark.parametrize("isa", [each for each in ISAS if each.startswith("avx")])
@pytest.mark.parametrize(("rows", "group_size"), [(1, -1), (3, 40), (4, 512)])
def test_every_pair_of_activations_is_exact_in_bytes(isa, rows, group_size):
    """Each row holds one value beside every other, against the weights that saturate soonest."""
    k, values = 520, np.arange(-127, 128)
    workload = matmul(255, 4, k, quant=quant("int8", group_size, "int8"))
    a = np.zeros((255, k), np.float32)
    a[:, 0:510:2], a[:, 1:510:2] = values[:, None], values
    a = np.roll(a, 2, axis=1)
    a[:, :: workload.group_size] = 127  # so that every scale is 1
    qweight = np.tile(np.int8([[127, 127], [-128, -128], [127, -128], [-128, 127]]), k // 2)
    schedule = Schedule("cpu_int8", {"instruction": "bytes", "rows": rows, "vectors": 1})
    bundle = build(workload, parse_target({"kind": "cpu", "isa": isa}), schedule)
    scales = np.ones((4, workload.groups), np.float32)
    found = warptune.load(bundle.to_bytes())(a=a, qweight=qweight, scales=scales)
    np.testing.assert_array_equal(found, a.astype(np.int64) @ qweight.T.astype(np.int64))


@pytest.mark.parametrize("isa", [None, *ISAS])
def test_the_largest_4_bit_codes_do_not_overflow(isa):
    kernel = kernel_of(matmul(2, 8, 256, quant=quant("gptq_v2", -1, "int8")), isa)
    a = np.repeat(np.float32([[127], [-127]]), 256, axis=1)
    weights = {"qweight": np.full((32, 8), -1, np.int32), "qzeros": np.zeros((1, 1), np.int32)}
    found = kernel(a=a, scales=np.ones((1, 8), np.float32), **weights)
    assert found.tolist() == [[127 * 15 * 256] * 8, [-127 * 15 * 256] * 8]


ROUNDINGS = [
    ("int8", [127, 0.5, 1.5, 2.5, -0.5, -1.5, 126.49, 0], [127, 0, 2, 2, 0, -2, 126, 0]),
    (
        "fp8",
        [448, 17, 19, -25, 432, 2**-10, 3 * 2**-10, 0.3],
        [448, 16, 20, -24, 448, 0, 2**-8, 0.3125],
    ),
]


def rounding_case(form, given, rounded):
    """Against the identity, beside rows of zeros, of tiny values, and with a NaN or an infinity."""
    workload = matmul(5, 8, 8, quant=quant(form, -1, form))
    rows = [given, [0] * 8, [1e-45] * 8, [np.nan, *given[1:]], [*given[1:], np.inf]]
    identity = np.eye(8).astype(numpy_dtype(workload.types.b))
    tensors = {"a": np.float32([rows]), "qweight": identity, "scales": np.ones((8, 1), np.float32)}
    expected = [[rounded, [0] * 8, [0] * 8, [np.nan] * 8, [np.nan] * 8]]
    return workload, tensors, expected


@pytest.mark.parametrize(("form", "given", "rounded"), ROUNDINGS)
def test_activations_round_to_nearest_even(form, given, rounded):
    workload, tensors, expected = rounding_case(form, given, rounded)
    np.testing.assert_array_equal(kernel_of(workload)(**tensors), expected)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(workload.reference(tensors), expected)


def test_fp8_is_read_through_dlpack():
    torch = pytest.importorskip("torch")
    exported = dlpack.export(torch.zeros(2, dtype=torch.float8_e4m3fn), 0)
    assert exported.dtype == "float8_e4m3fn"


def test_every_fp8_weight_is_decoded():
    qweight = np.arange(256, dtype=np.uint8).view(numpy_dtype("float8_e4m3fn")).reshape(256, 1)
    kernel, one = kernel_of(matmul(1, 256, 1, quant=quant("fp8", -1))), np.ones((1, 1), np.float32)
    found = kernel(a=one, qweight=qweight, scales=one.repeat(256, axis=0))
    np.testing.assert_array_equal(found, qweight.astype(np.float32).T)


def test_4_bit_weights_stay_in_4_bits_and_buckets_share_them():
    workload = matmul(span(1, 8), 256, 256, quant=quant("mlc", 32, "int8"), pack_once=True)
    plans = bundle_of(workload).manifest.plans
    assert len({launch.prepares for plan in plans for launch in plan.launches} - {None}) == 1
    assert {each.bytes for plan in plans for each in plan.workspace if each.name == "words"} == {
        256 * 128
    }
