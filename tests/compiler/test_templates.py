"""Every template, through the workers' own checks. TEST_SAMPLES=20 makes it the full check."""

from random import Random

import pytest

from tests.making import SAMPLES, SUITES, THOROUGH, conv, gemv, matmul, span
from tests.workers.harness import CUDA_TARGETS, TARGETS, assert_right, choices_to_check, target_of
from warptune import read_workloads
from warptune.workloads import Attention
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule
from warptune_compiler.templates.cuda import catalogue as cuda
from warptune_compiler.templates.registry import search_space
from warptune_workers.sampling import sample_choices

EDGE_CASES = read_workloads(SUITES / "edge_cases.json")
EPILOGUE = {"bias": True, "activation": "relu"}
# Aligned, and a little over whole tiles, so that every fast path meets an edge.
SAMPLED = [
    matmul(136, 72, 136, "float16", batch=2, **EPILOGUE),
    matmul(72, 200, 72, "bfloat16", layout="tn", bias=True, activation="gelu"),
    matmul(72, 68, 40, allow_tf32=True),
    matmul(36, 44, 36, layout="tn", allow_tf32=True),
    gemv(3, 72, 520, **EPILOGUE),
    gemv(2, 72, 300, "float32", layout="nn", batch=2),
    gemv(9, 40, 328, quant=("awq", 24), bias=True, activation="silu"),
    conv(9, 24, 40, padding=1, batch=2, **EPILOGUE),
    conv(9, 8, 16, groups=8, padding=1),
    conv(6, 9, 20, kernel=1, layout="nchw"),
    conv(7, 5, 19, "float32", padding=1, layout="nchw"),
]
ALL_OPTIONS = {"stages": 3, "tile_m": 128, "tile_n": 64, "consumers": 2, "tma_store": True}


def describe(value):
    return value.describe() if hasattr(value, "describe") else None


def is_slow_to_emulate(workload):
    return workload.flops > 3e7 or workload.output.shape[0] == 65537


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("workload", EDGE_CASES, ids=describe)
def test_edge_cases(workload, target):
    if target.startswith("emulator") and not THOROUGH:
        if EDGE_CASES.index(workload) % 2 == (target == "emulator:sm_80"):  # each takes half
            pytest.skip("only in the full check, with TEST_SAMPLES=20")
        if workload.dynamic:  # the first buckets; test_dynamic_shapes has whole ranges
            workload = buckets(workload)[1].workload.with_sizes(
                {"batch": 2} if workload.op == "batch_matmul" else {}
            )
        if is_slow_to_emulate(workload):
            pytest.skip("only in the full check, with TEST_SAMPLES=20")
        if target == "emulator:sm_90" and (workload.op == "gemv" or workload.dtype == "float32"):
            pytest.skip("the same kernels as on sm_80")
    slow = target.startswith("emulator") and is_slow_to_emulate(workload)
    if slow and THOROUGH:
        choices = sample_choices(workload, target_of(target), 2, seed=0)
    else:
        choices = choices_to_check(workload, target_of(target), seed=0)
    assert_right(workload, target, choices)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("workload", SAMPLED, ids=describe)
def test_sampled_schedules(workload, target):
    space = search_space(workload, target_of(target))
    drawn = [space.samples(SAMPLES + 1, len(target), family.name)[1:] for family in space.families]
    if target == "emulator:sm_90" and not THOROUGH:
        drawn = [each if "wgmma" in each[0].template else each[:1] for each in drawn]
    assert_right(workload, target, [schedule for each in drawn for schedule in each])


def test_the_samples_reach_every_template():
    target = target_of("emulator:sm_90")
    reached = {f.name for w in SAMPLED for f in search_space(w, target).families}
    products = {kind.name for kind in cuda.TEMPLATES if Attention not in kind.operators}
    in_8_bits = {name for name in products if name.startswith(("scaled_", "widened_"))}
    assert reached == products - in_8_bits  # those have a test file of their own


def random_workload(rng):
    def size(most):
        return rng.choice([rng.randint(1, most), 8 * rng.randint(1, most // 8)])

    common = {
        "dtype": rng.choice(["float32", "float16", "bfloat16"]),
        "bias": rng.random() < 0.5,
        "activation": rng.choice(["none", "none", "relu", "silu", "gelu"]),
    }
    kind = rng.choice(["matmul", "matmul", "gemv", "int4", "conv"])
    if kind == "matmul":
        return matmul(
            size(80),
            size(80),
            size(80),
            batch=rng.randint(1, 3),
            layout=rng.choice(["nn", "nt", "tn", "tt"]),
            **common,
        )
    if kind == "gemv":
        return gemv(
            rng.randint(1, 20), size(48), size(200), layout=rng.choice(["nn", "nt"]), **common
        )
    if kind == "int4":
        quant = rng.choice(["mlc", "gptq", "gptq_v2", "awq"]), rng.choice([8, 32, 40, 128, -1])
        return gemv(
            rng.randint(1, 10), 8 * rng.randint(1, 5), 8 * rng.randint(1, 30), quant=quant, **common
        )
    window = {
        name: [rng.randint(low, high), rng.randint(low, high)]
        for name, low, high in (("kernel", 1, 3), ("stride", 1, 2), ("dilation", 1, 2))
    }
    window = rng.choice([window, {}])
    return conv(
        rng.randint(5, 11),
        size(24),
        size(24),
        padding=[rng.randint(0, 2), 1],
        layout=rng.choice(["nhwc", "nchw"]),
        **window,
        **common,
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(4 * SAMPLES))
def test_random_shapes_and_schedules(seed, target):
    rng = Random(f"{seed} {target}")
    workload = random_workload(rng)
    assert_right(workload, target, [search_space(workload, target_of(target)).sample(rng)])


@pytest.mark.parametrize(
    "workload",
    [
        conv(19, 3, 20, "float32", kernel=7, stride=2, padding=3, **EPILOGUE),
        conv(9, 21, 8, kernel=[2, 3], dilation=2, padding=[0, 2], batch=span(1, 3)),
        conv(11, 40, 33, "float32", kernel=1, stride=[2, 3]),
        conv(8, 16, 16, "bfloat16", dilation=[2, 1], layout="nchw", batch=2),
    ],
    ids=describe,
)
def test_the_cpu_reads_patches_in_place(workload):
    drawn = search_space(workload, target_of("cpu")).samples(SAMPLES + 1, 0, "cpu_implicit_gemm")
    schedules = [Schedule(each.template, {**each.knobs, "pack_a": False}) for each in drawn]
    cut_in_mid_run = Schedule("cpu_implicit_gemm", {"pack_a": False, "block_k": 16})
    assert_right(workload, "cpu", [*schedules, cut_in_mid_run])


@pytest.mark.parametrize("target", CUDA_TARGETS[1:])
@pytest.mark.parametrize(
    ("layout", "knobs"),
    [
        ("nt", {"producer": "warpgroup", "persistent": True, "cluster": 2}),
        ("nn", {"producer": "warp", "cluster": 2, "split_k": 2, "overlap": True}),
        ("tt", {"producer": "warpgroup", "consumers": 1, "tma_store": False, "stages": 2}),
        ("tn", {"producer": "none", "stages": 2}),
    ],
)
def test_each_hopper_feature(layout, knobs, target):
    if not target_of(target).is_hopper:
        pytest.skip("needs compute capability 9.0")
    schedule = Schedule("matmul_wgmma", {**ALL_OPTIONS, "persistent": False, **knobs})
    assert_right(matmul(264, 72, 200, "float16", layout=layout, **EPILOGUE), target, [schedule])


@pytest.mark.parametrize("target", CUDA_TARGETS[:1] + CUDA_TARGETS[2:])
def test_more_than_48_kib_of_shared_memory(target):
    schedule = Schedule(
        "matmul_mma",
        {"tile_m": 128, "tile_n": 128, "tile_k": 64, "warps_m": 2, "warps_n": 2, "stages": 3},
    )
    assert_right(matmul(130, 130, 136, "float16"), target, [schedule])


@pytest.mark.parametrize("target", ["cpu", CUDA_TARGETS[0], CUDA_TARGETS[2]])
def test_winograd_keeps_float16_within_its_bound(target):
    template = "cpu_winograd" if target == "cpu" else "winograd_mma"
    workload = conv(12, 64, 16, padding=1, batch=span(1, 2))
    small, large = assert_right(
        workload, target, [Schedule(template, {"tile": size}) for size in (2, 4)]
    )
    assert small.error < 8e-4
    assert large.error < 1.7e-3
