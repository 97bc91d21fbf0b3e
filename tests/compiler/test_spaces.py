from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune
from tests.compiler.test_templates import random_workload
from tests.making import SUITES, assert_close, attention, conv, gemv, matmul, problem, span
from warptune import InputError, read_workloads
from warptune.internal.host import can_run
from warptune.internal.plan import evaluate
from warptune_compiler.build import build, functions
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import binary, const
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.passes.split import plan_size
from warptune_compiler.space import ESTIMATE, Schedule, ScheduleError
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space, template_of

CRAMPED = {"kind": "cuda", "arch": "sm_90", "max_threads_per_block": 32, "max_shared_bytes": 16384}
EXTREMES = [
    matmul(1, 1, 2**24, "float16"),
    matmul(2**20, 1, 1, batch=2**10),
    matmul(span(1, 2**17), span(1, 2**17), 7, "bfloat16", layout="tt"),
    gemv(64, 1, 1, "float32"),
    gemv(64, 2**20, 8, quant=("awq", -1)),
    gemv(span(1, 64), span(1, 9999), span(1, 9999), layout="nn"),
    conv(1, 1, 1, padding=1, algorithm="winograd"),
    conv(2048, 3, 2048, "float32", kernel=11, stride=4, batch=span(1, 64)),
    conv(9, 4096, 4096, "float32", algorithm="winograd", allow_tf32=True, max_error=1e-5),
    attention(64, 1, span(1, 2**17), span(1, 2**20), 256, "bfloat16", lengths=True, causal=True),
    attention(1, 1, 1, 1, 1, "float16", batch=2**20, mask="bool"),
]


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_86", "sm_90", "sm_120", CRAMPED], ids=str)
def test_every_workload_has_a_default_that_passes_the_verifier(target):
    target = parse_target(target)
    for workload in [*EXTREMES, *(random_workload(Random(seed)) for seed in range(6))]:
        space = search_space(workload, target)
        assert all(
            space.family(each.template).features(each.knobs)[ESTIMATE] > 0
            for each in space.defaults
        )
        for _, function in functions(workload, target, space.default):
            assert lower(function, target).kernels


def test_limit_checks_agree_with_the_emitted_code():
    target, rng = parse_target("sm_90"), Random(0)
    for workload in read_workloads(SUITES / "h100.json")[:8]:
        schedule = search_space(workload, target).sample(rng)
        ((_, function),) = functions(workload, target, schedule)
        expected = template_of(workload, target, schedule.template).features(schedule.knobs)[
            "shared_bytes"
        ]
        kernels = {kernel.name: kernel for kernel in lower(function, target).kernels}
        assert kernels["matmul"].launch.shared_bytes == expected


def test_a_prime_size_has_a_full_space():
    target = parse_target("sm_80")
    prime, power = (
        search_space(matmul(n, n, n, "float16"), target).families[0].knobs for n in (251, 256)
    )
    same = {a.name for a, b in zip(prime, power, strict=True) if a == b}
    assert same >= {"tile_m", "tile_n", "tile_k", "warps_m", "warps_n", "warps_k", "stages"}


def test_strict_float32_never_runs_on_tensor_cores():
    def templates(**fields):
        return [
            family.name
            for family in search_space(
                matmul(256, 256, 256, **fields), parse_target("sm_90")
            ).families
        ]

    assert templates() == ["matmul_simt"]
    assert templates(allow_tf32=True)[0] == "matmul_wgmma"
    assert templates(allow_tf32=True, max_error=1e-5)[0] == "matmul_simt"


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (Schedule("matmul_wgmma", {}), "does not apply here; choose from matmul_mma"),
        (Schedule("matmul_mma", {"stage": 2}), "knobs.stage: matmul_mma has only"),
        (Schedule("matmul_mma", {"stages": 77}), "knobs.stages: 77 is not one of"),
        (
            Schedule("matmul_mma", {"tile_m": 256, "tile_n": 256, "warps_m": 1}),
            "does not fit in the registers",
        ),
    ],
)
def test_a_bad_schedule_says_what_is_wrong(schedule, message):
    with pytest.raises(ScheduleError, match=message):
        build(matmul(512, 512, 512, "float16"), parse_target("sm_80"), schedule)


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("sm_75", "target.arch"),
        ("tpu", "target"),
        ('{"kind": "cuda", "warps": 3}', "target.warps"),
        ("{", "target"),
    ],
)
def test_a_bad_target_names_the_field(text, field):
    with pytest.raises(InputError) as caught:
        parse_target(text)
    assert caught.value.field == field


@pytest.mark.parametrize("isa", ["avx2", "sse2"])
def test_older_instruction_sets(isa):
    if not can_run(isa):
        pytest.skip(f"needs {isa}")
    target = parse_target({"kind": "cpu", "isa": isa, "threads": 3})
    for workload in (
        matmul(9, 21, 19, "float16", activation="gelu"),
        gemv(2, 24, 40, "bfloat16", ("awq", 16)),
        conv(6, 5, 7, "float32", algorithm="winograd"),
    ):
        inputs, expected = problem(workload)
        assert_close(
            warptune.load(build(workload, target).to_bytes())(**inputs), expected, workload
        )


STEPS = st.tuples(
    st.sampled_from(["+", "*", "//", "%", "min", "max"]), st.integers(1, 70000) | st.none()
)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, max_size=4), st.integers(1, 50), st.sampled_from([1, 4, 6]))
def test_simplification_keeps_values_and_facts_true(steps, count, multiple):
    size, value = Builder("f").size("size", multiple, 50 * multiple, multiple), count * multiple
    expr, plain = size, "size"
    for op, number in steps:
        expr, plain = (
            binary(op, expr, size if number is None else const(number)),
            (op, plain, number or "size"),
        )
    result = evaluate(plain, {"size": value})
    assert evaluate(plan_size(expr), {"size": value}) == result
    assert expr.facts.low <= result <= expr.facts.high
    assert result == 0 or result % expr.facts.multiple == 0
