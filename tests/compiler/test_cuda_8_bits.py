"""Products with an operand in 8 bits, on CUDA."""

import numpy as np
import pytest

import warptune
from tests.compiler.test_cpu import AFTER, LLAMA, RESNET, describe
from tests.compiler.test_cpu_int8 import ROUNDINGS, quant, rounding_case
from tests.making import SAMPLES, bundle_of, matmul, span
from tests.runtime.exporting import call
from tests.workers.harness import CUDA_TARGETS, assert_right, target_of
from warptune.internal.dtypes import numpy_dtype
from warptune_compiler.build import build
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

WORKLOADS = [
    matmul(70, 41, 301, quant=quant("int8", -1, "int8"), **RESNET),
    matmul(span(65, 68), 24, 160, "bfloat16", quant=quant("int8", 64, "int8"), **LLAMA, **AFTER),
    matmul(67, 35, 400, "float16", quant=quant("fp8", 128, "fp8"), **RESNET),
    matmul(66, 24, 288, "bfloat16", quant=quant("fp8", -1, "fp8"), alpha=0.5),
    matmul(65, 19, 45, quant=quant("fp8", 24, "fp8"), **LLAMA),
    matmul(65, 37, 70, "float16", quant=quant("int8", 32), **RESNET),
    matmul(span(3, 4), 21, 144, "float16", quant=quant("int8", 24, "int8"), **LLAMA),
    matmul(1, 37, 70, "bfloat16", quant=quant("fp8", -1), **RESNET),
    matmul(5, 40, 136, "float16", quant=quant("gptq", 56, "int8", act_order=True), **AFTER),
]


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("workload", WORKLOADS, ids=describe)
def test_sampled_schedules(workload, target):
    space = search_space(workload, target_of(target))
    samples = (space.samples(SAMPLES, 0, family.name) for family in space.families)
    assert_right(workload, target, [each for some in samples for each in some])


def run(bundle, tensors):
    return warptune.load(bundle)(**tensors)


def results(workload, target, tensors):
    """What each template's default gives."""
    device = target_of(target)
    for schedule in search_space(workload, device).defaults:
        yield call(target, run, build(workload, device, schedule).to_bytes(), tensors)


@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_the_largest_values_do_not_saturate(target):
    k = 1024
    a = np.repeat(np.float32([[127], [-127]]), k, axis=1)
    qweight = np.repeat(np.int8([[-128], [127]]), k, axis=1)
    tensors = {"a": a, "qweight": qweight, "scales": np.ones((2, 1), np.float32)}
    for found in results(matmul(2, 2, k, quant=quant("int8", -1, "int8")), target, tensors):
        assert found.tolist() == (np.outer([127, -127], [-128, 127]) * k).tolist()


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(("form", "given", "rounded"), ROUNDINGS)
def test_activations_round_to_nearest_even(form, given, rounded, target):
    _, tensors, expected = rounding_case(form, given, rounded)
    workload = matmul(5, 8, 8, quant=quant(form, -1, form), max_error=2e-3)
    for found in results(workload, target, tensors):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_every_fp8_weight_is_decoded(target):
    qweight = np.arange(256, dtype=np.uint8).view(numpy_dtype("float8_e4m3fn")).reshape(256, 1)
    one = np.ones((1, 1), np.float32)
    tensors = {"a": one, "qweight": qweight, "scales": one.repeat(256, axis=0)}
    for found in results(matmul(1, 256, 1, quant=quant("fp8", -1)), target, tensors):
        np.testing.assert_array_equal(found, qweight.astype(np.float32).T)


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("scale", [2.0**-34, 2.0**20])
def test_scales_may_lie_outside_float16s_range(scale, target):
    workload = matmul(4, 8, 64, "float16", quant=quant("int8", 32), out_dtype="float32")
    scales = np.float32([[scale, 3 * scale]] * 8)
    tensors = {"a": np.ones((4, 64), np.float16), "qweight": np.full((8, 64), 5, np.int8)}
    for found in results(workload, target, tensors | {"scales": scales}):
        np.testing.assert_array_equal(found, np.full((4, 8), 5 * 32 * 4 * scale))


@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_long_fp8_sums_are_promoted(target):
    """Without that, the tensor cores' short sums would lose the small terms after the first."""
    k, fp8 = 4096, numpy_dtype("float8_e4m3fn")
    workload = matmul(1, 1, k, "bfloat16", quant=quant("fp8", -1, "fp8"), out_dtype="float32")
    a, qweight = np.full((1, k), 1, numpy_dtype("bfloat16")), np.full((1, k), 0.25, fp8)
    a[0, 0] = qweight[0, 0] = 448
    tensors = {"a": a, "qweight": qweight, "scales": np.ones((1, 1), np.float32)}
    for found in results(workload, target, tensors):
        assert abs(found.item() - 448**2 - 0.25 * (k - 1)) <= 0.25 * 128


@pytest.mark.parametrize(
    ("form", "arch", "instruction"),
    [
        ("int8", "sm_90", "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8"),
        ("fp8", "sm_90", "k32.f32.e4m3.e4m3"),
        ("int8", "sm_80", "m16n8k32.row.col.satfinite.s32.s8.s8.s32"),
        ("fp8", "sm_89", "m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        ("fp8", "sm_80", "m16n8k16.row.col.f32.bf16.bf16.f32"),
    ],
)
def test_large_defaults_use_the_8_bit_instructions_where_there_are_any(form, arch, instruction):
    bundle = bundle_of(matmul(4096, 4096, 4096, "bfloat16", quant=quant(form, -1, form)), arch)
    assert instruction.encode() in bundle.files["kernel.ptx"]
    assert {each["spill_bytes"] for each in bundle.manifest.provenance["kernels"]} == {0}


def test_integers_are_not_called_tf32():
    workload = matmul(128, 128, 128, quant=quant("int8", -1, "int8"))
    assert not build(workload, parse_target("sm_80")).manifest.traits.tf32
