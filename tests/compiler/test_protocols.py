"""Dependent launch, reductions between blocks and alternating consumers, whole and broken."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.kernels import (
    SM_80,
    SM_90,
    emulate,
    fault_of,
    gemv_arrays,
    mutated,
    passed,
    ping_pong,
    split_gemv,
    with_body,
)
from warptune_compiler.errors import VerifyError
from warptune_compiler.intrinsics.grid import grid_wait, launch_dependents
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import const
from warptune_compiler.ir.text import text
from warptune_compiler.verify.verifier import verify


def calls(intrinsic):
    return lambda stmt: isinstance(stmt, s.Do) and stmt.call.intrinsic == intrinsic


def steps(step):
    return lambda stmt: isinstance(stmt, s.RingStep) and stmt.step is step


def joins_cluster(stmt):
    return isinstance(stmt, s.Barrier) and stmt.cluster


def rows(tiles=7, count=4):
    data = np.arange(tiles * count * 32, dtype=np.float32).reshape(tiles, count, 32)
    return {"data": data, "out": np.zeros((tiles, 32), np.float32)}, data.sum(1)


@pytest.mark.parametrize(
    ("target", "reduction", "options"),
    [
        (SM_80, "counters", {}),
        (SM_90, "counters", {"overlaps": True, "packs": True, "in_role": True}),
        (SM_90, "counters", {"cluster": 4}),  # the emulator interleaves a cluster's blocks
        (SM_90, "cluster", {"splits": 2, "overlaps": True, "in_role": True}),
        (SM_90, "cluster", {"splits": 4}),
        (SM_90, "cluster", {"splits": 8}),
    ],
)
def test_a_split_product_is_exact(target, reduction, options):
    program, (arrays, expected) = passed(split_gemv(reduction, **options)), gemv_arrays()
    verify(program, target)
    np.testing.assert_array_equal(emulate(program, arrays, target), expected)


@pytest.mark.parametrize(("tiles", "count"), [(7, 4), (3, 1), (8, 7)])
def test_two_consumers_take_alternate_tiles(tiles, count):
    program, (arrays, expected) = passed(ping_pong(tiles, count)), rows(tiles, count)
    verify(program, SM_90)
    np.testing.assert_array_equal(emulate(program, arrays), expected)


def test_the_wait_comes_after_the_prefetches_and_before_the_trigger():
    found = re.findall(
        r"prefetch_line|\bb\[|grid_wait|launch_dependents|[^&]\ba\[",
        text(passed(split_gemv("counters", overlaps=True))).partition("\n")[2],
    )
    assert found == ["prefetch_line", "grid_wait", "launch_dependents", "b[", " a["]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (split_gemv("counters", overlaps=True), "grid_wait cannot be used on sm_80"),
        (split_gemv("cluster"), "clusters have 4 blocks, and sm_80 allows 1"),
    ],
)
def test_what_the_target_lacks_is_refused(function, message):
    with pytest.raises(VerifyError, match=message):
        verify(passed(function), SM_80)


def delayed(body, test, places):
    """With the last statement that passes `test` moved down."""
    at = max(i for i, stmt in enumerate(body) if test(stmt))
    rest = [*body[:at], *body[at + 1 :]]
    return (*rest[: at + places], body[at], *rest[at + places :])


def stores_to(name):
    return lambda stmt: isinstance(stmt, s.Store) and stmt.ref.buffer.name == name


def is_last(stmt):
    return isinstance(stmt, s.If) and any(map(stores_to("out"), stmt.then))


def late_wait(program):
    program = with_body(program, lambda body: delayed(body, calls(launch_dependents), 1))
    return with_body(program, lambda body: delayed(body, calls(grid_wait), 1))


def without_cluster_barrier(nth):
    return lambda program: mutated(program, joins_cluster, nth)


def with_value(step, nth, change):
    return lambda program: mutated(
        program, steps(step), nth, lambda stmt: [replace(stmt, value=change(stmt.value))]
    )


OVERLAPPED = split_gemv("counters", overlaps=True), gemv_arrays()[0]
CLUSTERED = split_gemv("cluster"), gemv_arrays()[0]
IN_ROLE = split_gemv("cluster", 2, overlaps=True, in_role=True), gemv_arrays()[0]
ALTERNATING = ping_pong(7, 4), rows()[0]

# The function and its arguments, the mutation, and what the verifier and the emulator say.
FAULTS = {
    "weights read before the wait": (
        *OVERLAPPED,
        late_wait,
        "b is read before the wait for the previous launch",
        "race with the previous launch.*ld.global",
    ),
    "no wait in one role": (
        *IN_ROLE,
        lambda p: mutated(mutated(p, calls(grid_wait), -1), calls(launch_dependents), -1),
        "b is read before the wait",
        "race with the previous launch",
    ),
    "a share stored after arriving": (
        *OVERLAPPED,
        lambda p: with_body(p, lambda body: delayed(body, stores_to("shares"), 1)),
        "shares is written after the block has arrived",
        "race between blocks on global memory",
    ),
    "shares read by every block": (
        *OVERLAPPED,
        lambda p: mutated(p, is_last, 0, lambda stmt: stmt.then),
        "shares is read by blocks that did not arrive last",
        "race between blocks on global memory",
    ),
    "no cluster barrier before reading": (
        *CLUSTERED,
        without_cluster_barrier(0),
        "no cluster barrier separates a write of partial from another block's read",
        "uninitialised shared memory|race on shared memory",
    ),
    "a block barrier in its place": (
        *CLUSTERED,
        lambda p: mutated(p, joins_cluster, 0, lambda _: [s.Barrier()]),
        "no cluster barrier separates",
        "uninitialised shared memory|race on shared memory",
    ),
    "no cluster barrier before exit": (
        *CLUSTERED,
        without_cluster_barrier(1),
        "it ends while other blocks may read partial",
        "exit",
    ),
    "a role that misses a cluster barrier": (
        *IN_ROLE,
        without_cluster_barrier(0),
        "miss a cluster barrier",
        "deadlock",
    ),
    "no hand-over": (
        *ALTERNATING,
        with_value(s.Step.HAND_OVER, 0, lambda _: const(False)),
        "consumer 1 of ring takes over 2 times.*hands over 0",
        "deadlock",
    ),
    "a hand-over after the last tile": (
        *ALTERNATING,
        with_value(s.Step.HAND_OVER, 1, lambda _: const(True)),
        "consumer 0 of ring takes over 1 times.*hands over 2",
        "arrivals at a barrier left over",
    ),
    "too few slots skipped": (
        *ALTERNATING,
        with_value(s.Step.TAKE_OVER, 1, lambda slots: slots - 1),
        "skips 3 slots a tile",
        "race|deadlock|more arrivals",
    ),
    "no take-over": (
        *ALTERNATING,
        lambda p: mutated(p, steps(s.Step.TAKE_OVER), 1),
        "waited for by a consumer that has not taken over",
        "race|deadlock|more arrivals",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_verifier_and_the_emulator_each_catch(name):
    function, arrays, mutate, refusal, report = FAULTS[name]
    program = mutate(passed(function))
    with pytest.raises(VerifyError, match=refusal):
        verify(program, SM_90)
    assert re.search(report, fault_of(program, arrays))


def with_protocol(old, new):
    """The program whose counters' code has this change, with its blocks interleaved."""

    def change(stmt):
        how = stmt.value.intrinsic
        definition, count = re.subn(old, new, how.definition)
        assert count == 1
        return [s.Let(stmt.var, replace(stmt.value, intrinsic=replace(how, definition=definition)))]

    def votes(stmt):
        return isinstance(stmt, s.Let) and stmt.var.name == "last"

    return mutated(passed(split_gemv("counters", cluster=4)), votes, 0, change)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"seen - key >= blocks", "false"),  # trusts the leftover
        (r"atom.relaxed.gpu.global.cas.b64 %0, \[%1\], %2,", "st.relaxed.gpu.global.u64 [%1],"),
    ],
)
def test_a_counter_that_is_not_swapped_in_loses_arrivals(old, new):
    assert not emulate(with_protocol(old, new), gemv_arrays()[0]).any()


@pytest.mark.parametrize(("old", "new"), [("acq_rel", "relaxed"), (r"bar.sync 0, 64;", "")])
def test_an_arrival_that_does_not_publish_the_shares_is_a_race(old, new):
    assert "race between blocks" in fault_of(with_protocol(old, new), gemv_arrays()[0])


def without_wait(body):
    waits, triggers = calls(grid_wait), calls(launch_dependents)
    return [stmt for stmt in body if not waits(stmt) and not triggers(stmt)]


def trigger_first(body):
    return s.Do(launch_dependents()), *body


def some_threads_arrive(body):
    (thread,) = {e for e in walk.expressions(body) if getattr(e, "name", "") == "thread"}
    return *body[:-2], s.If(thread < 32, body[-2:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without_wait, "b is read before the wait"),
        (trigger_first, "triggers the next launch before it waits"),
        (some_threads_arrive, "a barrier sits under the condition thread < 32"),
    ],
)
def test_the_verifier_rejects(change, message):
    with pytest.raises(VerifyError, match=message):
        verify(with_body(passed(OVERLAPPED[0]), change), SM_90)
