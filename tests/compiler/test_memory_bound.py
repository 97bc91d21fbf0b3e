"""The CUDA templates for GEMV, 4-bit weights and depthwise convolution, on the workers' checks.

TEST_SAMPLES=20 draws at least 20 schedules of each.
"""

from functools import partial
from random import Random

import numpy as np
import pytest

import warptune
from benchmarks.disassembly import figures
from tests.making import SAMPLES, assert_close, conv, gemv, matmul, problem, span
from tests.workers.harness import CUDA_TARGETS, GPU, assert_right, in_emulator, target_of
from warptune_compiler.buckets import buckets
from warptune_compiler.build import build, functions
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space
from warptune_compiler.testing import run_function

SM_90 = parse_target("sm_90")


def size(rng, most, multiple=1):
    """Often a multiple of 8, which the fast paths need."""
    unit = rng.choice([multiple, 8])
    return unit * rng.randint(1, most // unit)


def epilogue(rng, can_gate=True):
    gated = can_gate and rng.random() < 0.4
    residuals = ["none", "after_activation", "none" if gated else "before_activation"]
    fields = {
        "dtype": rng.choice(["float32", "float16", "float16", "bfloat16"]),
        "allow_tf32": rng.random() < 0.5,
        "alpha": rng.choice([1, 1, 0.25, -0.3]),
        "bias": rng.random() < 0.5,
        "activation": rng.choice(
            ["none", "none", "relu", "relu6", "hardswish", "silu", "gelu_erf"]
        ),
        "residual": rng.choice(residuals),
        "out_dtype": rng.choice([None, None, "float32"]),
    }
    return {**fields, "gated": True} if gated else fields


def random_gemv(rng):
    shape = rng.choice([1, rng.randint(1, 18)]), size(rng, 48), size(rng, 640)
    return gemv(*shape, batch=rng.randint(1, 2), layout=rng.choice(["nt", "nn"]), **epilogue(rng))


def random_int4(rng, most_rows):
    form, group_size = (
        rng.choice(["mlc", "gptq", "gptq_v2", "awq"]),
        rng.choice([8, 24, 32, 128, -1]),
    )
    act_order = form.startswith("gptq") and rng.random() < 0.4
    n = size(rng, 144, 1 if form == "mlc" else 8)
    k = size(rng, 600, 1 if form in ("mlc", "awq") and group_size != -1 else 8)
    quant = {"format": form, "group_size": group_size, "act_order": act_order}
    layout = rng.choice(["nt", "nn"])
    return matmul(rng.randint(1, most_rows), n, k, quant=quant, layout=layout, **epilogue(rng))


def random_depthwise(rng):
    window = {
        name: [rng.randint(1, most), rng.randint(1, most)]
        for name, most in (("kernel", 4), ("stride", 3), ("dilation", 2))
    }
    channels = size(rng, 24, 2) + rng.choice([0, 0, 1])
    return conv(
        rng.choice([7, 10, 16]),
        channels,
        channels * rng.choice([1, 1, 2, 3, 4, 6]),
        groups=channels,
        batch=rng.randint(1, 2),
        layout=rng.choice(["nhwc", "nchw"]),
        padding=rng.choice([1, [rng.randint(0, 3) for _ in range(4)]]),
        **rng.choice([window, {}]),
        **epilogue(rng, can_gate=False),
    )


LAYERS = {
    "gemv_simt": (random_gemv, partial(random_int4, most_rows=4), random_gemv),
    "gemv_mma": (random_gemv, partial(random_int4, most_rows=18), random_gemv),
    "gemv_ring": (random_gemv, partial(random_int4, most_rows=24), random_gemv),
    "int4_mma": (partial(random_int4, most_rows=16), partial(random_int4, most_rows=150)),
    "int4_wgmma": (partial(random_int4, most_rows=150),),
    "depthwise": (random_depthwise,),
}


@pytest.mark.parametrize("device", ["emulator", GPU])
@pytest.mark.parametrize("template", LAYERS)
@pytest.mark.parametrize("seed", range(SAMPLES + 1))
def test_random_layers_and_schedules(seed, template, device):
    rng, target = Random(f"{seed} {template}"), device
    if device == "emulator":
        target = rng.choice(CUDA_TARGETS[1:2] if template == "int4_wgmma" else CUDA_TARGETS[:2])
    if template == "int4_wgmma" and not target_of(target).is_hopper:
        pytest.skip("needs compute capability 9.0")
    draw = LAYERS[template][seed % len(LAYERS[template])]
    while True:
        workload = draw(rng)
        space = search_space(workload, target_of(target))
        if template in [family.name for family in space.families]:
            break
    assert_right(workload, target, [space.sample(rng, template)])


RING = {"feed": "tma", "evict_first": True, "overlap": True, "split_k": 2, "reduction": "cluster"}
ACT_ORDER = {"format": "gptq", "group_size": 32, "act_order": True}


@pytest.mark.parametrize("target", CUDA_TARGETS[1:])
@pytest.mark.parametrize(
    ("workload", "template", "knobs"),
    [
        pytest.param(
            gemv(1, 16, span(250, 264), "float32", layout="nn", gated=True),
            "gemv_ring",
            {**RING, "threads_k": 8, "threads_n": 4, "loads": 4},
            id="a k that TMA cannot describe falls back to copies",
        ),
        pytest.param(
            matmul(span(3, 9), 32, 264, "float16", quant=ACT_ORDER),
            "int4_mma",
            {**RING, "repack": True, "tile_k": 64, "warps_k": 1},
            id="repacked activations",
        ),
        pytest.param(
            matmul(200, 72, 136, "bfloat16", quant={"format": "awq", "group_size": 64}),
            "int4_wgmma",
            {"tile_m": 256, "tile_n": 128, "consumers": 2, "tile_k": 64, "split_k": 1},
            id="consumers take the producer's registers",
        ),
        pytest.param(
            matmul(20, 24, 136, quant=ACT_ORDER, allow_tf32=True), "int4_wgmma", {}, id="tf32"
        ),
        pytest.param(
            conv(6, 8, 8, groups=8, padding=1, batch=span(1, 3)), "depthwise", {}, id="batch range"
        ),
    ],
)
def test_rare_paths(workload, template, knobs, target):
    if not target_of(target).is_hopper:
        pytest.skip("needs compute capability 9.0")
    assert_right(workload, target, [Schedule(template, knobs)])


def run_bound(bundle, rows):
    """Checks each number of rows, and gives the bytes that `bind` keeps."""
    kernel = warptune.load(bundle)
    workload = kernel.workload
    for m in rows:
        inputs, expected = problem(workload, m=m)
        bound = kernel.bind(**{name: inputs.pop(name) for name in workload.constants})
        assert_close(bound(**inputs), expected, workload)
    held = {memory.pointer: memory for plan in bound._plans for memory in plan.ready.values()}
    return sum(memory.layout.bytes for memory in held.values())


def test_one_record_serves_prompt_and_decoding_from_one_packed_copy():
    n, k = 64, 256
    workload = matmul(span(1, 4096), n, k, "float16", quant={"format": "gptq", "group_size": 128})
    spaces = [search_space(bucket.workload, SM_90) for bucket in buckets(workload)]
    schedules = [Schedule("gemv_simt", {}), *(space.default for space in spaces[1:])]
    assert {each.template for each in schedules} == {"gemv_simt", "int4_mma", "int4_wgmma"}
    bundle = build(workload, SM_90, schedules).to_bytes()
    assert n * k / 2 < in_emulator("sm_90", run_bound, bundle, (1, 3, 33, 130)) < 0.6 * n * k


def run_unchecked(workload, g_idx):
    """As exported C does: without the loader's check of `g_idx`."""
    inputs, _ = problem(workload)
    out = np.full(workload.output.shape, np.nan, np.float16)
    ((_, function),) = functions(workload, SM_90, search_space(workload, SM_90).default)
    run_function(function, SM_90, **{**inputs, "g_idx": g_idx}, out=out)
    return out


def test_a_g_idx_of_garbage_reads_nothing_out_of_bounds():
    workload = matmul(2, 16, 64, "float16", quant=ACT_ORDER)
    g_idx = np.array([0] * 40 + [-1, 2, 2**31 - 1, -(2**31)] * 6, np.int32)
    assert np.isfinite(in_emulator("sm_90", run_unchecked, workload, g_idx)).all()


@pytest.mark.parametrize(
    "workload",
    [
        gemv(1, 128, 2048, "float32", batch=32, layout="nn"),
        gemv(1, 4096, 28672, quant=("mlc", 32)),
        gemv(16, 8192, 8192, quant=("gptq", 128)),
    ],
    ids=lambda workload: workload.describe(),
)
def test_decoding_streams_its_weights_in_one_launch(workload):
    found = figures(workload, SM_90)
    assert (found["launches"], found["spill_bytes"]) == (1, 0)
    assert found["bytes_in_flight"] >= 32 << 10
    assert found["knobs"]["stages"] >= 4
    assert found["knobs"]["evict_first"]
    assert found["knobs"]["overlap"]


def test_a_narrow_gemv_splits_k_over_blocks_in_one_launch():
    found = figures(gemv(4, 8, 4096), SM_90)
    assert found["launches"] == 1 < found["blocks"]


@pytest.mark.parametrize(
    ("workload", "arch"),
    [
        (gemv(1, 4096, 4096), "sm_90"),
        (matmul(4096, 4096, 4096, "float16", quant={"format": "awq", "group_size": 128}), "sm_80"),
        (matmul(4096, 4096, 4096, "float16", quant={"format": "awq", "group_size": 128}), "sm_90"),
        (conv(112, 32, 32, groups=32, padding=1, batch=32), "sm_90"),
    ],
)
def test_defaults_do_not_spill_and_their_registers_are_foreseen(workload, arch):
    family = search_space(workload, parse_target(arch)).families[0]
    found = figures(workload, parse_target(arch))
    assert found["spill_bytes"] == 0
    assert 0.7 < family.features(found["knobs"])["registers"] / found["registers"] < 1.4


def test_a_schedule_from_before_the_newer_knobs_stays_valid_at_the_limit_of_shared_memory():
    sizes = {"batch_rows": 12, "rows_per_thread": 2, "threads_k": 16, "threads_n": 32}
    others = {"load_bytes": 4, "in_flight": 2, "stage_vector": True, "split_k": 1, "overlap": False}
    space = search_space(gemv(16, 4096, 520, layout="nn"), parse_target("sm_86"))
    completed = space.complete(Schedule("gemv_simt", sizes | others))
    assert completed.knobs.items() > (sizes | others).items()


def test_a_thread_stages_several_runs_of_4_bit_activations_for_each_row():
    knobs = {"batch_rows": 2, "threads_k": 128, "threads_n": 1, "in_flight": 4, "split_k": 1}
    schedule = Schedule("gemv_simt", {**knobs, "stage_vector": True, "reduction": "launch"})
    assert_right(gemv(5, 40, 136, "float16", quant=("gptq", 56)), "emulator:sm_90", [schedule])
