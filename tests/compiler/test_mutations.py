"""Breaks what the passes made. The verifier alone must refuse it, and so must the emulator."""

from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.kernels import SM_90, passed
from tests.making import conv, matmul, problem
from tests.workers.harness import in_emulator
from warptune import DeviceError
from warptune.errors import CompileError
from warptune_compiler.build import functions
from warptune_compiler.errors import VerifyError
from warptune_compiler.intrinsics.async_copy import copy_async, copy_commit, copy_wait
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.memory import arena
from warptune_compiler.ir.types import F32
from warptune_compiler.passes.lower_rings import lower_rings
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import search_space
from warptune_compiler.testing import run_program
from warptune_compiler.verify.verifier import verify

WINOGRAD = (
    conv(8, 64, 16, padding=1),
    "winograd_mma",
    {
        "tile_k": 16,
        "stages": 3,
        "staged": True,
        "stage_output": True,
        "warps_m": 1,
        "warps_n": 1,
        "tile_n": 16,
    },
)
MMA = (
    matmul(32, 32, 160, "float16"),
    "matmul_mma",
    {
        "tile_m": 32,
        "tile_n": 32,
        "tile_k": 32,
        "warps_m": 2,
        "warps_n": 2,
        "stages": 3,
        "staged": True,
        "split_k": 1,
    },
)
HOPPER = {
    "tile_m": 128,
    "tile_n": 256,
    "tile_k": 32,
    "consumers": 2,
    "stages": 3,
    "tma_store": True,
    "split_k": 1,
    "persistent": False,
}
TMA = (
    matmul(256, 256, 160, "float16"),
    "matmul_wgmma",
    {**HOPPER, "producer": "warpgroup", "cluster": 2},
)
OVERLAPPED = TMA[0], TMA[1], {**TMA[2], "cluster": 1, "overlap": True}
COPIES = matmul(128, 256, 160, "float16"), "matmul_wgmma", {**HOPPER, "producer": "none"}


def program_of(case):
    workload, template, knobs = case
    ((_, function),) = functions(
        workload,
        SM_90,
        search_space(workload, SM_90).complete(Schedule(template, {"overlap": False, **knobs})),
    )
    return passed(function)


def with_kernel(program, name, change):
    return replace(
        program,
        kernels=tuple(change(each) if each.name == name else each for each in program.kernels),
    )


def rewritten(kernel, change):
    return replace(
        kernel, region=replace(kernel.region, body=walk.rewrite(kernel.region.body, change))
    )


def requesting(kernel, size):
    return replace(kernel, launch=kernel.launch.model_copy(update={"shared_bytes": size}))


def replacing(test, nth, by=lambda stmt, kernel: [], name="matmul"):
    """The mutation that puts `by` in the place of the nth statement that passes `test`."""

    def change(kernel):
        target = [stmt for stmt in walk.statements(kernel.region.body) if test(stmt)][nth]
        return rewritten(kernel, lambda stmt: by(stmt, kernel) if stmt is target else [stmt])

    return lambda program: with_kernel(program, name, change)


def kind(cls):
    return lambda stmt: isinstance(stmt, cls)


def calls(name):
    return lambda stmt: isinstance(stmt, s.Do) and stmt.call.intrinsic.name == name


def steps(step):
    return lambda stmt: isinstance(stmt, s.RingStep) and stmt.step is step


def merged_across_kernels(program):
    """The first kernel is given one allocation for all, and the later ones are left with none."""
    whole = arena(max(each.launch.shared_bytes for each in program.kernels), 16)

    def change(kernel):
        own = kernel.name == "transform_input"

        def shared(stmt):
            if isinstance(stmt, s.DynamicShared):
                return [s.DynamicShared(whole)] if own else []
            return [replace(stmt, arena=whole) if isinstance(stmt, s.View) else stmt]

        return requesting(rewritten(kernel, shared), whole.bytes if own else 0)

    return replace(program, kernels=tuple(map(change, program.kernels)))


def moved(nth, offset):
    return replacing(kind(s.View), nth, lambda view, _: [replace(view, offset=offset(view.offset))])


MUTATIONS = {
    "merge across kernels": (
        WINOGRAD,
        merged_across_kernels,
        "matmul: a_tile lies in an allocation that it does not own",
    ),
    "overlapping offset": (
        MMA,
        moved(1, lambda _: 0),
        "matmul: b_tile and a_tile are live together",
    ),
    "misaligned offset": (MMA, moved(2, lambda at: at + 8), "matmul: staging.* not aligned"),
    "offset past the end": (MMA, moved(2, lambda _: 12000), "matmul: staging lies at"),
    "small launch": (
        MMA,
        lambda p: with_kernel(p, "matmul", lambda k: requesting(k, 1024)),
        "a_tile.*requests 1024",
    ),
    "no barrier in a transform": (
        WINOGRAD,
        replacing(kind(s.Barrier), 0, name="transform_output"),
        "transform_output: byte .* of staging",
    ),
    **{
        f"no barrier {n}": (MMA, replacing(kind(s.Barrier), n), "matmul: .*(_tile|staging|ring)")
        for n in range(3)
    },
    "guarded barrier": (
        MMA,
        replacing(kind(s.Barrier), 1, lambda x, k: [s.If(k.region.thread < 64, (x,))]),
        "matmul: a barrier sits under the condition thread < 64",
    ),
    "no ring wait": (
        MMA,
        replacing(steps(s.Step.WAIT), 0),
        "matmul: ring has no wait before a read of a_tile",
    ),
    "weak ring wait": (
        MMA,
        replacing(steps(s.Step.WAIT), 0, lambda x, _: [replace(x, pending=2)]),
        "matmul: ring waits, but",
    ),
    "no drain": (
        MMA,
        replacing(steps(s.Step.DRAIN), 0),
        "matmul: staging and ._tile are live together",
    ),
    "no wgmma wait": (
        TMA,
        replacing(calls("wgmma_wait_1"), 0),
        "matmul: ._tile is given up before the wait",
    ),
    "no last wgmma wait": (
        TMA,
        replacing(calls("wgmma_wait_0"), 0),
        "matmul: ._tile is given up before the wait",
    ),
    "no release": (
        TMA,
        replacing(steps(s.Step.RELEASE), 0),
        "matmul: ring waits while holding every slot",
    ),
    "no store wait": (TMA, replacing(calls("store_wait"), 0), "matmul: .*staging"),
    "no store fence": (
        TMA,
        replacing(calls("proxy_fence"), 0),
        "matmul: staging is read asynchronously with no proxy fence",
    ),
    "no copy fence": (
        COPIES,
        replacing(calls("proxy_fence"), 1),
        "matmul: a_tile is read asynchronously with no proxy fence",
    ),
    "no barrier after set-up": (
        TMA,
        replacing(kind(s.Barrier), 0),
        "matmul: ring is used before a barrier",
    ),
    "no wait for the previous launch in the producer": (
        OVERLAPPED,
        lambda p: replacing(calls("grid_wait"), 1)(replacing(calls("launch_dependents"), 1)(p)),
        "matmul: a is read before the wait for the previous launch",
    ),
    "no barrier before exit": (
        TMA,
        replacing(kind(s.Barrier), -1),
        "matmul: it ends while other blocks may signal ring",
    ),
}


def run_unverified(program, arrays):
    run_program(replace(program, kernels=tuple(map(lower_rings, program.kernels))), SM_90, **arrays)
    return arrays["out"]


def emulate(program, workload):
    inputs, expected = problem(workload)
    out = in_emulator(
        "sm_90", run_unverified, program, {**inputs, "out": np.zeros(expected.shape, np.float16)}
    )
    return np.linalg.norm(out - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("case", [WINOGRAD, MMA, TMA, COPIES], ids=lambda case: case[1])
def test_the_intact_programs_raise_no_alarm(case):
    verify(program_of(case), SM_90)
    assert emulate(program_of(case), case[0]) < 2e-3


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_verifier_alone_rejects(name):
    case, mutate, message = MUTATIONS[name]
    with pytest.raises(VerifyError, match=message):
        verify(mutate(program_of(case)), SM_90)


@pytest.mark.parametrize("name", MUTATIONS)
def test_with_the_verifier_bypassed_it_is_caught_too(name):
    case, mutate, _ = MUTATIONS[name]
    program = mutate(program_of(case))
    if name == "merge across kernels":  # give the dangling name something to stand for
        for kernel in ("matmul", "transform_output"):
            program = replacing(
                kind(s.View), 0, lambda view, _: [s.DynamicShared(view.arena), view], kernel
            )(program)
    # ptxas notices some missing wgmma waits by itself, and then there is nothing to run.
    caught = (DeviceError, CompileError) if "wgmma" in name else DeviceError
    with pytest.raises(caught, match=r"thread \d+ of block \d+ at line|C75"):
        emulate(program, case[0])


def test_a_producer_that_stops_short_is_rejected():
    def shorten(stmt):
        fills = isinstance(stmt, s.For) and any(map(steps(s.Step.COMMIT), stmt.body))
        return [replace(stmt, stop=stmt.stop - 1) if fills else stmt]

    with pytest.raises(VerifyError, match="filled 4 times, waited for 5"):
        verify(
            with_kernel(program_of(TMA), "matmul", lambda kernel: rewritten(kernel, shorten)), SM_90
        )


def test_a_launch_that_requests_what_it_does_not_use_or_the_target_lacks():
    with pytest.raises(
        VerifyError, match="transform_weights: it uses no shared memory, but requests 64"
    ):
        verify(
            with_kernel(program_of(WINOGRAD), "transform_weights", lambda k: requesting(k, 64)),
            SM_90,
        )
    with pytest.raises(VerifyError, match=r"matmul: .*a_tile.* and the target has 16384"):
        verify(program_of(TMA), replace(SM_90, max_shared_bytes=16384))


@pytest.mark.parametrize("waits", [True, False])
def test_a_lone_asynchronous_copy_needs_its_wait(waits):
    b = Builder("lone")
    data = b.tensor("data", F32, [32])
    with b.launch("reverse", 1, 32) as (_, i):
        staged = b.shared("staged", F32, [32])
        b.do(copy_async(4)(staged.at(i), data.at(i), True))
        b.do(copy_commit())
        b.do(copy_wait(0 if waits else 1)())
        b.store(data.at(i), staged[31 - i])
    program = passed(b.finish())
    if waits:
        verify(program, SM_90)
        assert any(map(kind(s.Barrier), program.kernels[0].region.body))
    else:
        with pytest.raises(
            VerifyError, match=r"reverse: byte .* of staged is written by an asynchronous"
        ):
            verify(program, SM_90)


def test_a_barrier_in_a_loop_whose_bound_differs_between_threads():
    b = Builder("ragged")
    with b.launch("rotate", 1, 32) as (_, i):
        staged = b.shared("staged", F32, [32])
        b.store(staged.at(i), 0.0)
        for _ in b.loop("repeat", i + 2):
            b.store(staged.at(i), staged[31 - i])
    with pytest.raises(
        VerifyError, match=r"rotate: a barrier sits under loop repeat, whose bounds differ.*staged"
    ):
        verify(passed(b.finish()), SM_90)
