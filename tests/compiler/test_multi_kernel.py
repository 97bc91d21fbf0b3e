import runpy
from random import Random

import numpy as np
import pytest

from tests.making import ROOT, SAMPLES
from tests.workers.harness import in_emulator
from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.types import F32
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.passes.split import split
from warptune_compiler.targets import parse_target
from warptune_compiler.testing import run_program

SM_80 = parse_target("sm_80")
two_kernels = runpy.run_path(str(ROOT / "examples" / "two_kernels.py"))["two_kernels"]


def found(kernel, kind):
    return [stmt for stmt in walk.statements(kernel.region.body) if isinstance(stmt, kind)]


def run_here(program, arrays):
    run_program(program, SM_80, **arrays)
    return arrays


def emulate(program, **arrays):
    return in_emulator("sm_80", run_here, program, arrays)


def counting():
    return np.arange(8, dtype=np.float32)


def test_each_kernel_gets_only_its_own_shared_memory():
    program = lower(two_kernels(), SM_80)
    first, second = program.kernels
    assert (first.launch.threads, first.launch.shared_bytes, found(first, s.DynamicShared)) == (
        8,
        0,
        [],
    )
    assert (
        second.launch.threads,
        len(found(second, s.DynamicShared)),
        len(found(second, s.View)),
    ) == (4, 1, 3)
    assert second.launch.shared_bytes == 64
    assert [each.name for each in first.parameters] == ["A", "B"]
    assert list(emulate(program, A=counting(), C=counting())["A"]) == [1, 2, 3, 4, 0, 1, 2, 3]


def one_after_the_other():
    b = Builder("reuse")
    a, c = b.tensor("A", F32, [8]), b.tensor("C", F32, [8])
    with b.launch("join", 1, 4) as (_, i):
        joined = b.shared("joined", F32, [8])
        for half, source in enumerate((a, c)):
            staged = b.shared("staged", F32, [4])
            b.store(staged.at(3 - i), source[3 - i])
            b.store(joined.at(i + 4 * half), staged[i])
        for j in b.loop("j", 2):
            b.store(c.at(2 * i + j), joined[2 * i + j])
    return b.finish()


def test_buffers_with_disjoint_lifetimes_share_bytes():
    program = lower(one_after_the_other(), SM_80)
    offsets = {view.buffer.name: view.offset for view in found(program.kernels[0], s.View)}
    assert offsets["staged"] == offsets["staged_2"]
    assert program.kernels[0].launch.shared_bytes == 48
    assert list(emulate(program, A=counting() + 1, C=counting())["C"]) == [1, 2, 3, 4, 0, 1, 2, 3]


def test_a_guard_that_differs_between_threads_moves_inside_the_barrier():
    b = Builder("guarded")
    a = b.tensor("A", F32, [8])
    with b.launch("reverse", 1, 8) as (_, i), b.when(i < 6):
        staged, value = b.shared("staged", F32, [6]), b.let("value", a[i])
        b.store(staged.at(i), value)
        b.store(a.at(i), staged[5 - i] + value * 10.0)
    program = lower(b.finish(), SM_80)
    assert any(isinstance(stmt, s.Barrier) for stmt in program.kernels[0].region.body)
    assert list(emulate(program, A=counting())["A"]) == [5, 14, 23, 32, 41, 50, 6, 7]


def test_device_memory_outside_a_launch_names_the_buffer_and_the_loop():
    b = Builder("unbound")
    a = b.tensor("A", F32, [8])
    for i in b.loop("row", 8):
        b.store(a.at(i), 0.0)
    with pytest.raises(VerifyError, match="A is accessed outside a launch region, in loop row"):
        lower(b.finish(), SM_80)


def random_function(rng, merged):
    """Shared buffers passed along through permutations, and what NumPy makes of the same steps.

    Unless `merged`, it has its own barrier after every store, so that it runs without the passes.
    """
    b, size = Builder("random"), 64
    data, expected = b.tensor("data", F32, [2, size]), np.arange(2.0 * size).reshape(2, size)

    def store(ref, value):
        value = b.let("value", value)
        for stmt in (s.Barrier(), s.Store(ref, value), s.Barrier()):
            if not merged or isinstance(stmt, s.Store):
                b.add(stmt)

    for _ in range(rng.randint(2, 3)):
        threads = rng.choice([8, 32, 64])
        with b.launch("step", 2, threads) as (block, i):
            lanes, buffers = (
                np.arange(threads),
                [(b.shared("first", F32, [threads]), expected[:, :threads].copy())],
            )
            store(buffers[0][0].at(i), data[block, i])
            for _ in range(rng.randint(1, 5)):
                (source, values), shift, repeats = (
                    rng.choice(buffers[-2:]),
                    rng.randrange(threads),
                    rng.randint(1, 3),
                )
                fresh, values = (
                    b.shared("next", F32, [threads + 4 * rng.randrange(3)]),
                    values[:, (3 * lanes + shift) % threads],
                )
                store(fresh.at(i), source[(3 * i + shift) % threads])
                for _ in b.loop("repeat", repeats):
                    store(fresh.at(i), fresh[(i + 1) % threads] + 1.0)
                buffers.append((fresh, np.roll(values, -repeats, 1) + repeats))
            (last, ours), (other, theirs) = buffers[-1], rng.choice(buffers)
            b.store(data.at(block, i), last[threads - 1 - i] + other[i])
            expected[:, :threads] = ours[:, ::-1] + theirs
    return b.finish(), expected


@pytest.mark.parametrize("seed", range(5 * SAMPLES))
def test_random_functions_agree_before_and_after_merging(seed):
    (plain, expected), (function, _) = (
        random_function(Random(seed), merged) for merged in (False, True)
    )
    for program in (split(plain), lower(function, SM_80)):
        result = emulate(program, data=np.arange(128, dtype=np.float32))["data"]
        np.testing.assert_array_equal(result, expected.ravel())
