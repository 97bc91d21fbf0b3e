"""The CPU's templates, through the workers' own checks. TEST_SAMPLES=20 makes it the full check."""

import subprocess
from random import Random

import pytest

from tests.making import SAMPLES, THOROUGH, conv, gemv, matmul, span
from tests.workers.harness import assert_bundle_right, assert_right, target_of
from warptune import InputError
from warptune.internal.host import can_run, host_cpu
from warptune_compiler.buckets import buckets
from warptune_compiler.build import build, functions
from warptune_compiler.codegen.c import c_source
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.cpu.catalogue import TEMPLATES
from warptune_compiler.templates.registry import search_space

SIX_CORES = parse_target({"kind": "cpu", "isa": "avx512", "threads": 6})


RESNET = {"bias": True, "activation": "relu", "residual": "before_activation"}
LLAMA = {"gated": True, "activation": "silu"}
AFTER = {"bias": True, "residual": "after_activation"}


def int4(form, group_size, act_order=False):
    return {"format": form, "group_size": group_size, "act_order": act_order}


# Each is a little over whole tiles. Between them, every template meets every field that it takes.
FUSED = [
    matmul(23, 41, 70, batch=2, alpha=0.5, **RESNET),
    matmul(19, 37, 40, "bfloat16", layout="tn", gated=True, activation="relu6", **AFTER),
    matmul(span(14, 17), span(33, 40), 35, "float16", out_dtype="float32", bias=True, **LLAMA),
    matmul(20, 70, 33, layout="nn", gated=True, activation="gelu_erf", alpha=-0.3),
    matmul(21, 40, 136, quant=int4("gptq", 32, act_order=True), **RESNET),
    matmul(13, 20, 88, "bfloat16", quant=int4("awq", 24), **LLAMA, **AFTER),
    matmul(span(9, 12), 19, 75, quant=int4("mlc", 16), layout="nn", gated=True, bias=True),
    matmul(9, 16, 12, quant=int4("awq", -1)),  # its one group ends in the middle of a word
    gemv(3, 21, 75, gated=True, activation="hardswish", out_dtype="float32", **AFTER),
    gemv(2, 70, 41, "bfloat16", constants=["b"], alpha=3, **RESNET),
    conv(9, 33, 40, "float32", padding=[0, 2, 1, 0], batch=2, **RESNET),
    conv(10, 7, 35, padding=[2, 0, 0, 1], layout="nchw", batch=span(1, 2), **RESNET),
    conv(7, 64, 38, "float32", groups=2, padding=1, stride=2, activation="silu", **AFTER),
    conv(6, 15, 57, "bfloat16", groups=3, kernel=1, layout="nchw", out_dtype="float32", **AFTER),
    conv(9, 20, 13, "float32", kernel=1, layout="nchw", batch=span(1, 2), **RESNET),
    conv(5, 35, 22, kernel=1, layout="nchw", activation="gelu", **AFTER),
    conv(8, 20, 20, "float32", groups=5, padding=[1, 2], **RESNET),
    conv(19, 21, 21, "float32", groups=21, padding=1, activation="relu6", **AFTER),
    conv(13, 7, 21, groups=7, stride=2, dilation=[1, 2], padding=[0, 3, 1, 1], batch=span(1, 2)),
    conv(9, 10, 20, "bfloat16", groups=10, kernel=[2, 9], padding=4, layout="nchw", **RESNET),
    conv(11, 18, 18, "float32", groups=18, kernel=5, stride=[2, 1], layout="nchw", batch=2),
]


def test_the_samples_reach_every_template():
    spaces = (search_space(workload, SIX_CORES) for workload in FUSED)
    reached = {family.name for space in spaces for family in space.families}
    elsewhere = (
        "bf16",
        "int8",
        "attention",
        "attention_decoding",
    )  # tested in other files
    assert reached == {kind.name for kind in TEMPLATES if not kind.name.endswith(elsewhere)}


def describe(value):
    return value.describe() if hasattr(value, "describe") else None


@pytest.mark.parametrize("workload", FUSED, ids=describe)
def test_sampled_schedules(workload):
    space, rng = search_space(workload, target_of("cpu")), Random(workload.key)
    count = SAMPLES // 2 if THOROUGH else 1
    drawn = [space.sample(rng, family.name) for family in space.families for _ in range(count)]
    assert_right(workload, "cpu", [*space.defaults, *drawn] if THOROUGH else drawn)


@pytest.mark.parametrize("workload", FUSED if THOROUGH else FUSED[::3], ids=describe)
def test_sampled_schedules_with_avx2(workload):
    if not can_run("avx2"):
        pytest.skip("needs avx2")
    target, rng = parse_target({"kind": "cpu", "isa": "avx2", "threads": 3}), Random(workload.key)
    for _ in range(SAMPLES // 2):
        schedule = search_space(workload, target).sample(rng)
        assert_bundle_right(build(workload, target, schedule), "cpu")


@pytest.mark.parametrize(
    ("workload", "tile"),
    [
        (
            conv(19, 21, 37, "float32", stride=2, padding=[0, 2, 1, 0], batch=span(1, 2), **RESNET),
            4,
        ),
        (conv(10, 7, 20, "float16", stride=2, padding=1, layout="nchw", **AFTER), 2),
    ],
    ids=describe,
)
def test_winograd_takes_stride_2(workload, tile):
    space = search_space(workload, target_of("cpu"))
    drawn = space.samples(SAMPLES, 0, "cpu_winograd")[1:] if THOROUGH else []
    assert_right(workload, "cpu", [Schedule("cpu_winograd", {"tile": tile}), *drawn])


@pytest.mark.parametrize(
    ("workload", "knobs"),
    [
        (matmul(13, 71, 40, layout="nn", **RESNET), {"pack_b": "none", "block_k": 16}),
        (matmul(13, 40, 9, gated=True, **AFTER), {"pack_b": "whole", "rows_outside": True}),
        (conv(5, 8, 80, "float32", layout="nchw", **AFTER), {"block_n": 32}),
    ],
    ids=describe,
)
def test_a_narrower_tile_takes_the_last_columns(workload, knobs):
    name = "cpu_implicit_gemm" if workload.op == "conv2d" else "cpu_matmul"
    assert_right(workload, "cpu", [Schedule(name, {"rows": 2, "vectors": 4, **knobs})])


@pytest.mark.parametrize("amd", [False, True])
def test_one_row_reads_its_weights_as_the_cpus_maker_prefers(amd):
    target = parse_target({"kind": "cpu", "isa": host_cpu().isa, "amd": amd})
    workload = gemv(1, 256, 2048, "float32", pack_once=True)
    assert search_space(workload, target).default.knobs["lookahead"] is not amd
    assert "amd" not in build(workload, target).manifest.target
    with pytest.raises(InputError, match="amd: must be true or false"):
        parse_target({"kind": "cpu", "amd": "yes"})


def test_the_last_tile_wastes_less_than_a_vector():
    workload, knobs = matmul(6, 197, 64), {"rows": 6, "vectors": 4}
    space = search_space(workload, SIX_CORES)
    features = space.family("cpu_matmul").features(
        space.complete(Schedule("cpu_matmul", knobs)).knobs
    )
    assert features["padding_waste"] == pytest.approx(1 - 197 / 208)


@pytest.mark.skipif(not can_run("sse2"), reason="needs a compiler for x86-64")
def test_the_compiler_unrolls_a_full_sized_tile(tmp_path):
    def multiplies(unroll):
        knobs = {"rows": 6, "vectors": 4, "unroll": unroll, "lookahead": False}
        bundle = build(matmul(6, 64, 64), SIX_CORES, Schedule("cpu_matmul", knobs))
        (library := tmp_path / "kernel.so").write_bytes(bundle.files["kernel.so"])
        return subprocess.check_output(["objdump", "-d", library], text=True).count("vfmadd")

    assert multiplies(4) >= 4 * multiplies(1) > 0


@pytest.mark.parametrize(
    ("workload", "packed", "size"),
    [
        (
            matmul(span(1, 512), 128, 96, constants=["b"], pack_once=True, **LLAMA),
            "packed_b",
            4 * 256 * 96,
        ),
        (gemv(span(1, 64), 128, 96, "bfloat16", pack_once=True), "packed_b", 2 * 128 * 96),
        (
            conv(6, 16, 64, "float32", batch=span(1, 8), layout="nchw", pack_once=True),
            "packed_b",
            4 * 64 * 144,
        ),
        (
            matmul(span(1, 4096), 512, 1024, quant=int4("gptq", 128, act_order=True)),
            "words",
            512 * 1024 // 2,
        ),
    ],
    ids=describe,
)
def test_buckets_share_one_packed_copy(workload, packed, size):
    keys, rng = set(), Random(0)
    for bucket in buckets(workload):
        space = search_space(bucket.workload, SIX_CORES)
        for schedule in (space.sample(rng) for _ in range(3)):
            if not workload.pack_once:
                schedule = Schedule(schedule.template, {**schedule.knobs, "threads": 6})
            program = program_of(bucket.workload, schedule)
            launches = [kernel.launch for kernel in program.kernels]
            keys.add(tuple(launch.prepares for launch in launches if launch.prepares))
            read = {each.name for one in launches if not one.prepares for each in one.arguments}
            assert workload.inputs[1].name not in read
    assert len(keys) == 1
    assert {piece.name: piece.bytes for piece in program.workspace}[packed] == size


def program_of(workload, schedule):
    complete = search_space(workload, SIX_CORES).complete(schedule)
    ((_, function),) = functions(workload, SIX_CORES, complete)
    return lower(function, SIX_CORES)


def source_of(workload, schedule):
    return c_source(program_of(workload, schedule), SIX_CORES)


@pytest.mark.parametrize(
    "workload",
    [
        gemv(2, 768, 1024, "float32"),
        gemv(2, 256, 256, quant=("gptq", 32)),
        conv(20, 16, 40, padding=1, layout="nchw"),
    ],
    ids=describe,
)
def test_one_thread_never_enters_openmp(workload):
    for family in search_space(workload, SIX_CORES).families:
        assert family.knobs[-1].values == (1, 2, 4, 6)
        assert "#pragma omp" not in source_of(workload, Schedule(family.name, {"threads": 1}))
        assert "#pragma omp" in source_of(workload, Schedule(family.name, {"threads": 4}))


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        (matmul(40, 64, 96, **LLAMA, **AFTER), matmul(40, 128, 96)),
        (gemv(1, 64, 96, quant=("gptq", 32), **LLAMA), gemv(1, 128, 96, quant=("gptq", 32))),
        (conv(8, 32, 32, layout="nchw", **RESNET), conv(8, 32, 32, layout="nchw")),
        (
            conv(8, 32, 32, groups=32, layout="nchw", **RESNET),
            conv(8, 32, 32, groups=32, layout="nchw"),
        ),
    ],
    ids=describe,
)
def test_one_launch_writes_the_result_and_fusing_adds_none(fused, plain):
    for schedule in search_space(fused, SIX_CORES).defaults:
        *before, last = program_of(fused, schedule).kernels
        for kernel in before:
            assert not {"out", "bias", "residual"} & {each.name for each in kernel.parameters}
        unfused = program_of(plain, schedule).kernels
        assert [each.name for each in unfused] == [each.name for each in (*before, last)]


def test_a_prompt_is_read_with_weights_that_stay_in_4_bits():
    workload = matmul(4096, 4096, 4096, quant=int4("awq", 128))
    program = program_of(workload, search_space(workload, SIX_CORES).default)
    assert sum(piece.bytes for piece in program.workspace) < 0.7 * 4096 * 4096


def test_the_environment_can_choose_an_older_instruction_set(monkeypatch):
    oldest = "sse2" if can_run("sse2") else "neon"
    monkeypatch.setenv("WARPTUNE_CPU_ISA", oldest)
    assert host_cpu.__wrapped__().isa == oldest
    monkeypatch.setenv("WARPTUNE_CPU_ISA", "mmx")
    with pytest.raises(InputError, match="not mmx"):
        host_cpu.__wrapped__()


def test_only_a_tiny_kernel_has_one_thread_by_default():
    def threads(workload):
        space = search_space(workload, SIX_CORES)
        return space.complete(Schedule("cpu_matmul", {"rows": 4})).knobs["threads"]

    assert threads(matmul(16, 16, 16, batch=4)) == 1
    assert threads(matmul(256, 256, 256)) == 6
