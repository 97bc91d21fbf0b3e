"""What the default schedules compile to."""

import re
from dataclasses import replace

import pytest

import warptune
from benchmarks.disassembly import disassemble, figures, kernels_in, main_loop
from tests.emulator.test_reference_ptx import FOLDER
from tests.making import bundle_of, conv, gemv, matmul, problem, span
from tests.workers.harness import assert_bundle_right, in_emulator
from warptune.errors import CompileError
from warptune.internal.bundle import Bundle
from warptune.internal.cuda import nvrtc
from warptune.internal.plan import evaluate
from warptune_compiler.build import build, functions
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.module import compile_module
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

LARGE = matmul(4096, 4096, 4096, "bfloat16")
LARGE_CONV = conv(28, 128, 128, batch=32, padding=1, bias=True, activation="relu")
SM_90 = parse_target("sm_90")


@pytest.mark.parametrize(
    ("workload", "arch", "instructions"),
    [
        (LARGE, "sm_90", ["HGMMA", "UTMALDG", "UTMASTG", "STSM", "USETMAXREG"]),
        (LARGE_CONV, "sm_90", ["HGMMA", "UTMALDG.4D.IM2COL"]),
        (LARGE, "sm_80", ["HMMA", "LDSM", "LDGSTS", "STG.E.128"]),
        (matmul(2048, 2048, 2048), "sm_80", ["FFMA", "LDS.128"]),
        (
            gemv(4, 8192, 8192, quant=("gptq", 128)),
            "sm_90",
            ["HMMA", "UTMALDG", "LDS.128", "HMUL2"],
        ),
    ],
)
def test_large_defaults_use_the_fast_instructions_and_do_not_spill(workload, arch, instructions):
    bundle = bundle_of(workload, arch)
    sass = disassemble(bundle.files["kernel.cubin"])
    assert [each for each in instructions if each not in sass] == []
    assert not re.search(r"\b(LDL|STL)\b", sass)
    log = nvrtc.compile_cuda(bundle.files["kernel.cu"].decode(), bundle.manifest.target["arch"]).log
    assert "registers" in log
    assert not re.search("C7508|C7518|C7520", log)


def test_the_hopper_main_loop_has_no_barrier_and_little_else():
    loop = main_loop(disassemble(bundle_of(LARGE, "sm_90").files["kernel.cubin"]), "HGMMA")
    assert "BAR" not in loop
    assert loop.total() < 60


def test_a_convolution_loops_as_tightly_as_a_matmul():
    product = figures(LARGE, SM_90)["loop_instructions"]
    for workload in (LARGE_CONV, conv(28, 128, 128, batch=32, padding=1, layout="nchw")):
        assert figures(workload, SM_90)["loop_instructions"] <= 1.25 * product


@pytest.mark.parametrize(("side", "channels"), [(28, 128), (14, 256), (7, 512)])
def test_one_image_fills_the_device_in_one_launch(side, channels):
    found = figures(conv(side, channels, channels, padding=1, bias=True, activation="relu"), SM_90)
    assert (found["launches"], found["spill_bytes"]) == (1, 0)
    assert found["blocks"] >= 96


@pytest.mark.parametrize(
    "knobs",
    [
        {"producer": "warpgroup", "consumers": 2},  # room for two blocks, and registers for one
        {"producer": "warp", "consumers": 2},
        {"producer": "warp", "consumers": 1, "tile_n": 128},
    ],
    ids=str,
)
def test_a_persistent_grid_is_what_is_resident(knobs):
    workload = matmul(512, 128, 512, "float16", batch=96, layout="nn")
    knobs = {"tile_m": 128, "tile_n": 64, "stages": 3, "persistent": True, **knobs}
    bundle = build(workload, SM_90, Schedule("matmul_wgmma", {**knobs, "ping_pong": False}))
    (launch,), (usage,) = bundle.manifest.plans[0].launches, bundle.manifest.provenance["kernels"]
    by_registers = 65536 // (launch.threads * usage["registers"])
    by_shared = (228 << 10) // (launch.shared_bytes + 1024)
    assert launch.blocks == 132 * min(by_registers, by_shared)


def test_defaults_keep_registers_spare_for_edges_and_patches():
    fields = {"gated": True, "activation": "gelu_erf", "bias": True, "residual": "after_activation"}
    for workload in (
        matmul(span(1025, 2048), 4096, 4096, "float16", **fields),
        conv(28, 128, 128, batch=32, padding=1, layout="nchw"),
    ):
        kernels = bundle_of(workload, "sm_80").manifest.provenance["kernels"]
        assert {kernel["spill_bytes"] for kernel in kernels} == {0}


def test_a_default_does_not_pad_an_operand_that_it_reads_only_once():
    default = search_space(matmul(2**20, 1, 1, "float16", batch=2**10), SM_90).default
    assert not default.knobs["repack"]


@pytest.mark.parametrize("arch", ["sm_89", "sm_100", "sm_120"])
def test_defaults_have_the_stages_that_shared_memory_holds(arch):
    assert search_space(LARGE, parse_target(arch)).default.knobs["stages"] >= 3


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_fused_layer_is_one_launch_that_loads_its_residual_16_bytes_at_a_time(arch):
    fields = {"gated": True, "activation": "silu", "residual": "after_activation"}
    bundle = bundle_of(matmul(1024, 5632, 2048, "bfloat16", **fields), arch)
    (plan,), sass = bundle.manifest.plans, disassemble(bundle.files["kernel.cubin"])
    assert (len(plan.launches), plan.workspace) == (1, ())
    assert {load.rpartition(".")[2] for load in re.findall(r"\bLDG\w*\.[\w.]*", sass)} == {"128"}
    assert not re.search(r"\b(LDL|STL)\b", sass)


@pytest.mark.parametrize(
    ("fields", "approximates"),
    [({}, True), ({"max_error": 5e-4}, False), ({"dtype": "float32"}, False)],
    ids=str,
)
def test_gelu_takes_one_tanh_where_the_error_bound_allows(fields, approximates):
    workload = matmul(64, 64, 64, **{"dtype": "float16", "activation": "gelu", **fields})
    ptx = bundle_of(workload, "sm_90").files["kernel.ptx"]
    assert (b"tanh.approx" in ptx, b"ex2.approx" in ptx) == (approximates, not approximates)


def test_unaligned_sizes_are_padded_for_the_fast_loads():
    bundle = bundle_of(matmul(229, 229, 229, "float16", batch=8, layout="nn"), "sm_90")
    product = kernels_in(disassemble(bundle.files["kernel.cubin"]))["matmul"]
    assert "UTMALDG" in product
    assert "LDG.E.U16" not in product


def test_constant_weights_are_prefetched_before_the_wait_for_the_last_call():
    before, wait, _ = bundle_of(LARGE_CONV, "sm_90").files["kernel.ptx"].partition(b"control.wait")
    assert wait
    assert b"mbarrier.init" in before
    assert b"prefetch.global.L2" in before
    assert b"prefetch.global.L2" not in bundle_of(LARGE, "sm_90").files["kernel.ptx"]


def cooperative_instructions(text):
    """Those that move data or order threads, less the modifiers that only give types and sizes."""
    kinds = (
        r"\b(?:bar|barrier|cp|elect|fence|griddepcontrol|ldmatrix|mapa|mbarrier|mma"
        r"|prefetch(?=\.global)|setmaxnreg|shfl|stmatrix|wgmma)\.[\w.:]+"
    )
    return {re.sub(r"\.(m\d+n\w+|x\d|b?f16|c[ag]|L2::\w+)", "", x) for x in re.findall(kinds, text)}


def test_every_cooperative_instruction_of_the_defaults_is_in_another_compilers_kernels():
    confirmed = cooperative_instructions("".join(x.read_text() for x in FOLDER.glob("*.ptx")))
    workloads = [
        LARGE,
        LARGE_CONV,
        conv(14, 256, 256, padding=1),
        matmul(4096, 3072, 768, "float16", activation="gelu_erf"),
        gemv(1, 8192, 8192, "float16"),
        gemv(4, 8192, 8192, "float16", quant=("gptq", 128)),
    ]
    ours = {
        each
        for workload in workloads
        for default in search_space(workload, SM_90).defaults[:2]
        for each in cooperative_instructions(
            build(workload, SM_90, default).files["kernel.ptx"].decode()
        )
    }
    assert len(ours) > 20
    assert ours - confirmed == set()


def conflicts(workload, arch, schedule):
    import warptune_emulator

    counts = warptune_emulator.installed().counts
    kernel = warptune.load(build(workload, parse_target(arch), schedule).to_bytes())
    counts.clear()
    kernel(**problem(workload)[0])
    return counts.totals["bank_conflicts"], counts.totals["shared_wavefronts"]


@pytest.mark.parametrize(
    ("large", "small", "arch"),
    [
        *(
            (
                matmul(4096, 4096, 4096, "float16", layout=x),
                matmul(256, 256, 256, "float16", layout=x),
                "sm_80",
            )
            for x in ("nt", "tn")
        ),
        (LARGE, matmul(256, 256, 256, "bfloat16"), "sm_90"),
        (matmul(2048, 2048, 2048, layout="nn"), matmul(128, 128, 32, layout="nn"), "sm_80"),
        (LARGE_CONV, conv(12, 128, 128, padding=1), "sm_90"),
    ],
)
def test_default_main_loops_have_no_bank_conflicts(large, small, arch):
    default = search_space(large, parse_target(arch)).default
    schedule = Schedule(default.template, {**default.knobs, "group_m": 1})
    found, wavefronts = in_emulator(arch, conflicts, small, arch, schedule)
    assert found == 0 < wavefronts


def test_roles_that_ask_for_more_registers_than_the_launch_has():
    ((_, function),) = functions(LARGE, SM_90, search_space(LARGE, SM_90).default)
    program = lower(function, SM_90)

    def greedy(stmt):
        return [
            s.Roles(tuple(replace(r, registers=r.registers + 16) for r in stmt.roles))
            if isinstance(stmt, s.Roles)
            else stmt
        ]

    (kernel,) = program.kernels
    kernel = replace(
        kernel, region=replace(kernel.region, body=walk.rewrite(kernel.region.body, greedy))
    )
    with pytest.raises(CompileError, match="roles of matmul ask for"):
        compile_module(replace(program, kernels=(kernel,)), SM_90)


def test_persistent_blocks_go_from_tile_to_tile():
    knobs = {
        "tile_m": 64,
        "tile_n": 32,
        "consumers": 1,
        "producer": "warp",
        "persistent": True,
        "stages": 3,
        "group_m": 2,
    }
    bundle = build(
        matmul(328, 104, 136, "float16"),
        replace(SM_90, multiprocessors=2),
        Schedule("matmul_wgmma", knobs),
    )
    assert bundle.manifest.plans[0].launches[0].blocks <= 4
    assert_bundle_right(bundle, "emulator:sm_90")


def test_the_source_is_deterministic_and_includes_no_header():
    first, second = (build(LARGE_CONV, SM_90) for _ in range(2))
    assert first.to_bytes() == second.to_bytes()
    assert b"#include" not in Bundle.read(first.to_bytes()).files["kernel.cu"]


def last_rows(target):
    """Runs a result of over 2^32 elements; on the emulator, only the last block of it."""
    import numpy as np

    from tests.emulator import raw
    from warptune.internal.cuda import memory
    from warptune.internal.tensors import Layout, Memory

    workload = matmul(2**16 + 128, 2**16, 16, "float16")
    bundle = bundle_of(workload, target)
    (launch,) = bundle.manifest.plans[0].launches
    blocks = evaluate(launch.blocks, {})
    ptx = bundle.files["kernel.ptx"].decode().replace("%ctaid.x", str(blocks - 1))
    a, b = (raw.upload(np.ones(spec.shape, np.float16)) for spec in workload.inputs)
    out = memory.allocate(Layout(workload.output.shape, "float16", 0))
    function = raw.function_of(ptx, launch.kernel)
    raw.allow_shared(function, launch.shared_bytes)
    raw.launch(function, (1,), launch.threads, launch.shared_bytes, a, b, out)
    return blocks, raw.download(
        Memory(out.pointer + out.layout.bytes - 16, Layout((8,), "float16", 0)), np.float16
    )


def test_neither_the_grid_nor_32_bit_offsets_set_a_limit():
    blocks, tail = in_emulator("sm_80", last_rows, "sm_80")
    assert blocks > 65535
    assert list(tail) == [16] * 8
