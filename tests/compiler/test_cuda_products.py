"""CUDA products and convolutions: every field and knob, through the workers' own checks."""

from dataclasses import replace
from random import Random

import pytest

import warptune
from tests.compiler.random_layers import random_convolution, random_product
from tests.making import SAMPLES, THOROUGH, assert_close, conv, matmul, problem, span
from tests.workers.harness import GPU, assert_bundle_right, assert_right, in_emulator, target_of
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

HOPPER = ["emulator:sm_90", GPU]
GATE = {"gated": True, "bias": True, "activation": "silu", "residual": "after_activation"}
RESIDUAL = {"alpha": 0.25, "bias": True, "residual": "before_activation", "activation": "relu6"}
EXACT_GATE = {"gated": True, "bias": True, "activation": "relu"}
TMA = {"tile_m": 64, "tile_n": 32, "tile_k": 32, "stages": 3, "producer": "warp"}
PING_PONG = {**TMA, "producer": "warpgroup", "persistent": True, "ping_pong": True}
MMA = {"tile_m": 32, "tile_n": 32, "tile_k": 32, "warps_n": 2, "stages": 3}
SIMT = {"tile_m": 32, "tile_n": 32, "threads_m": 8, "threads_n": 4, "stages": 2}

HOPPER_CASES = {
    "ping-pong with a residual": (
        matmul(200, 72, 72, "float16", **RESIDUAL),
        ("matmul_wgmma", {**PING_PONG, "tma_store": True, "overlap": True}),
    ),
    "ping-pong, and the last block adds up": (
        matmul(136, 40, 264, "bfloat16", layout="tn", **GATE),
        ("matmul_wgmma", {**PING_PONG, "split_k": 3, "reduction": "last_block"}),
    ),
    "a 2x2 cluster and a gate": (
        matmul(136, 72, 136, "float16", layout="nn", **EXACT_GATE),
        ("matmul_wgmma", {**TMA, "tile_n": 64, "cluster": 2, "cluster_n": 2, "tma_store": True}),
    ),
    "a cluster of 4, with a hint and tanh": (
        matmul(264, 40, 72, "float16", activation="gelu"),
        ("matmul_wgmma", {**TMA, "cluster": 4, "evict_first": "a", "tanh_approx": True}),
    ),
    "192x48x128 tiles, into float32": (
        matmul(200, 56, 136, "float16", layout="tn", out_dtype="float32", **RESIDUAL),
        (
            "matmul_wgmma",
            {**TMA, "tile_m": 192, "tile_n": 48, "tile_k": 128, "consumers": 3}
            | {"producer": "warpgroup", "tma_store": True},
        ),
    ),
    "odd sizes, repacked": (
        matmul(67, 37, 45, "float16", layout="nn", batch=2, **GATE),
        ("matmul_wgmma", {**TMA, "repack": True, "staged": True, "overlap": True}),
    ),
    "im2col by groups, added up in a cluster": (
        conv(7, 96, 48, groups=2, padding=[0, 1, 2, 1], stride=[1, 2], batch=2, **RESIDUAL),
        ("implicit_gemm_wgmma", {**TMA, "split_k": 5, "reduction": "cluster", "overlap": True}),
    ),
    "im2col multicast into persistent tiles": (
        conv(10, 32, 144, groups=2, padding=2, dilation=2, **RESIDUAL),
        ("implicit_gemm_wgmma", {**TMA, "cluster_n": 2, "persistent": True, "tma_store": True}),
    ),
    "nchw, transposed both ways": (
        conv(8, 24, 40, layout="nchw", padding=1, batch=3, **RESIDUAL),
        ("implicit_gemm_wgmma", {**TMA, "repack": True, "staged": True, "overlap": True}),
    ),
    "warps, and then a cluster, add up a gate": (
        matmul(40, 24, 200, "float16", **EXACT_GATE),
        ("matmul_mma", {**MMA, "warps_k": 2, "split_k": 2, "reduction": "cluster"}),
    ),
}
AMPERE_CASES = {
    "a staged gate": (
        matmul(40, 40, 72, "bfloat16", layout="nn", **GATE),
        ("matmul_mma", {**MMA, "staged": True, "evict_first": "b"}),
    ),
    "a TF32 gate over two launches": (
        matmul(36, 20, 132, layout="tn", allow_tf32=True, **EXACT_GATE),
        ("matmul_mma", {**MMA, "split_k": 2}),
    ),
    "a float32 gate, added up by the last block": (
        matmul(35, 21, 150, layout="nn", **GATE),
        ("matmul_simt", {**SIMT, "split_k": 2, "reduction": "last_block"}),
    ),
    "pointwise nchw groups": (
        conv(4, 48, 48, kernel=1, groups=2, layout="nchw", batch=3, **RESIDUAL),
        ("implicit_gemm_mma", {**MMA, "staged": True}),
    ),
    "depthwise on demand": (
        conv(6, 5, 10, groups=5, padding=1, algorithm="implicit_gemm", activation="hardswish"),
        ("implicit_gemm_mma", {"tile_m": 32, "repack": True}),
    ),
    "Winograd with four-sided padding": (
        conv(7, 16, 24, padding=[0, 1, 2, 0], out_dtype="float32", **RESIDUAL),
        ("winograd_mma", {"tile_m": 16, "transform_threads": 64}),
    ),
}


def assert_right_on_two_multiprocessors(workload, target, schedule):
    """So that persistent blocks take several tiles."""
    small = replace(target_of(target), multiprocessors=2)
    assert_bundle_right(build(workload, small, schedule), target)


def with_first_values(workload, target, template, knobs):
    """A knob that is not named gets its plainest value, whatever the default has."""
    family = search_space(workload, target_of(target)).family(template)
    return Schedule(template, {knob.name: knob.values[0] for knob in family.knobs} | knobs)


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize("name", HOPPER_CASES)
def test_on_hopper(name, target):
    if not target_of(target).is_hopper:
        pytest.skip("needs compute capability 9.0")
    workload, chosen = HOPPER_CASES[name]
    schedule = with_first_values(workload, target, *chosen)
    assert_right_on_two_multiprocessors(workload, target, schedule)


@pytest.mark.parametrize("name", AMPERE_CASES)
def test_on_ampere(name):
    workload, chosen = AMPERE_CASES[name]
    assert_right(
        workload, "emulator:sm_80", [with_first_values(workload, "emulator:sm_80", *chosen)]
    )


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize("repack", [False, True])
def test_a_gate_whose_columns_are_a_range(repack, target):
    """The unaligned sizes either fall back from TMA, or are padded for it."""
    if not target_of(target).is_hopper:
        pytest.skip("needs compute capability 9.0")
    workload = matmul(72, span(33, 48), 40, "float16", layout="nn", **GATE)
    knobs = {**PING_PONG, "tma_store": True, "repack": repack}
    schedule = with_first_values(workload, target, "matmul_wgmma", knobs)
    assert_right_on_two_multiprocessors(workload, target, schedule)


def bound_result(workload, schedule, sizes):
    inputs, expected = problem(workload, **sizes)
    constants = {name: inputs.pop(name) for name in workload.constants}
    bundle = build(workload, parse_target("sm_90"), schedule)
    kernel = warptune.load(bundle.to_bytes()).bind(**constants)
    prepared = [bool(each.prepares) for each in bundle.manifest.plans[-1].launches]
    return kernel(**inputs), expected, prepared


def test_constant_weights_are_repacked_by_bind():
    workload = matmul(
        span(33, 40), span(17, 24), 45, "float16", constants=["b"], layout="nn", **GATE
    )
    schedule = Schedule("matmul_mma", {"repack": True})
    result, expected, prepared = in_emulator(
        "sm_90", bound_result, workload, schedule, {"m": 35, "n": 19}
    )
    assert_close(result, expected, workload)
    assert prepared == [True, False, False]


def sampled(rng, template, target):
    """A layer that the template takes, and a schedule. Half of them leave k whole."""
    draw = random_product if template.startswith("matmul") else random_convolution
    while True:
        workload = draw(rng)
        space = search_space(workload, target)
        if any(family.name == template for family in space.families):
            break
    drawn = space.samples(30, rng.randrange(1000), template)[::-1]
    splits = rng.random() < 0.5
    return workload, next((x for x in drawn if (x.knobs["split_k"] > 1) == splits), drawn[0])


@pytest.mark.parametrize("target", ["emulator:sm_80", *HOPPER] if THOROUGH else HOPPER)
@pytest.mark.parametrize("seed", range(SAMPLES if THOROUGH else 1))
@pytest.mark.parametrize("loop", ["simt", "mma", "wgmma"])
@pytest.mark.parametrize("algorithm", ["matmul", "implicit_gemm", "winograd"])
def test_sampled_layers_and_schedules(algorithm, loop, seed, target):
    if loop == "wgmma" and not target_of(target).is_hopper:
        pytest.skip("needs compute capability 9.0")
    rng, template = Random(f"{algorithm} {loop} {seed} {target}"), f"{algorithm}_{loop}"
    workload, schedule = sampled(rng, template, target_of(target))
    assert_right_on_two_multiprocessors(workload, target, schedule)
