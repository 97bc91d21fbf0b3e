import itertools

import numpy as np
import pytest

import warptune
from tests.making import THOROUGH, assert_close, bundle_of, gemv, matmul, problem, span
from tests.workers.harness import (
    CUDA_TARGETS,
    GPU,
    assert_bundle_right,
    assert_right,
    choices_to_check,
    in_emulator,
    target_of,
)
from warptune import InputError
from warptune.internal.plan import evaluate
from warptune_compiler.buckets import MAX_BUCKETS, buckets
from warptune_compiler.build import build, functions
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.space import Schedule
from warptune_compiler.targets import TargetWarning, parse_target
from warptune_compiler.templates.registry import search_space

ROWS = span(1, 16)
ALL_DYNAMIC = matmul(span(1, 70), span(1, 70), span(1, 20), batch=span(1, 2))
GUARDED = {
    "tile_m": 64,
    "tile_n": 64,
    "tile_k": 8,
    "threads_m": 8,
    "threads_n": 8,
    "stages": 1,
    "split_k": 1,
}


def decoding_cases(n):
    """With `n`, the long side is cut down, for an emulator or a quick run."""
    return [
        gemv(ROWS, n or 4096, 4096),
        gemv(ROWS, 8, 4096),
        gemv(ROWS, n or 4096, 28672, quant=("mlc", 32)),
        gemv(ROWS, n or 6144, 4096, quant=("mlc", 32), layout="nn"),
        gemv(1, 128, span(1, 70 if n else 1024), "float32", batch=32, layout="nn"),
    ]


@pytest.mark.parametrize("target", ["cpu", CUDA_TARGETS[0], GPU])
@pytest.mark.parametrize("case", range(0, 5, 1 if THOROUGH else 2))
def test_decoding(case, target):
    emulated = target.startswith("emulator")
    n = None if THOROUGH or target == "cuda" else 256
    workload = decoding_cases(16 if emulated else n)[case]
    if not THOROUGH and "m" in workload.dynamic and case != 1:
        workload = workload.with_sizes({"m": warptune.workloads.Range(min=3, max=4)})
    assert_right(workload, target, choices_to_check(workload, target_of(target), seed=1))


@pytest.mark.parametrize("target", ["cpu", CUDA_TARGETS[0], GPU])
def test_all_four_sizes_dynamic(target):
    assert_right(ALL_DYNAMIC, target, choices_to_check(ALL_DYNAMIC, target_of(target), seed=1))


@pytest.mark.parametrize("workload", [ALL_DYNAMIC, gemv(ROWS, 8, 8), gemv(1, 8, span(3, 100_000))])
def test_buckets_are_few_and_cover_each_size_once(workload):
    parts = buckets(workload)
    assert 1 < len(parts) <= MAX_BUCKETS
    ends = {
        name: {end + step for p in parts for end in p.ranges[name] for step in (-1, 0, 1)}
        for name in workload.dynamic
    }
    for point in itertools.product(*ends.values()):
        sizes = dict(zip(ends, point, strict=True))
        inside = all(each.min <= sizes[name] <= each.max for name, each in workload.dynamic.items())
        assert (
            sum(all(low <= sizes[n] <= high for n, (low, high) in p.ranges.items()) for p in parts)
            == inside
        )
    for part in parts:
        for name, each in part.workload.dynamic.items():
            checked = {sizes[name] for sizes in part.checked}
            assert {each.min, each.max} <= checked
            assert any(size % 2 for size in checked)


def test_one_bundle_dispatches_on_all_four_sizes():
    kernel = warptune.load(bundle_of(ALL_DYNAMIC).to_bytes())
    for batch, m, n, k in [(1, 1, 1, 1), (2, 70, 70, 20), (1, 33, 16, 7), (2, 17, 64, 16)]:
        inputs, expected = problem(ALL_DYNAMIC, batch=batch, m=m, n=n, k=k)
        assert_close(kernel(**inputs), expected, ALL_DYNAMIC)
    with pytest.raises(InputError, match=r"m: is 71, outside this kernel's range of 1\.\.70"):
        kernel(a=np.zeros((1, 71, 4), np.float32), b=np.zeros((1, 4, 4), np.float32))


@pytest.mark.parametrize("target", [CUDA_TARGETS[0], GPU])
def test_guarded_loads_keep_their_barriers_outside_the_guards(target):
    described = target_of(target)
    schedule = search_space(ALL_DYNAMIC, described).complete(Schedule("matmul_simt", GUARDED))
    for _, function in functions(ALL_DYNAMIC, described, schedule):
        (kernel,) = lower(function, described).kernels
        stmts = list(walk.statements(kernel.region.body))
        guards = [stmt for stmt in stmts if isinstance(stmt, s.If)]
        assert sum(isinstance(stmt, s.Barrier) for stmt in stmts) == 2
        assert not any(isinstance(stmt, s.Barrier) for stmt in walk.statements(tuple(guards)))
    assert_right(ALL_DYNAMIC, target, [schedule])


def test_aligned_sizes_keep_tma_and_the_rest_fall_back():
    workload = matmul(span(65, 128), 64, span(65, 128), "float16")
    bundle = bundle_of(workload, "sm_90")

    def uses_tma(**sizes):
        plan = next(plan for plan in bundle.manifest.plans if evaluate(plan.when, sizes))
        return any(
            each.kind == "tensor_map" and each.name == "a"
            for launch in plan.launches
            for each in launch.arguments
        )

    assert uses_tma(m=77, k=72)
    assert not uses_tma(m=77, k=73)
    assert_bundle_right(bundle, "emulator:sm_90")


@pytest.mark.parametrize("workload", [gemv(1, 64, 128), gemv(ROWS, 128, 128)])
def test_a_target_that_states_only_its_thread_limit(workload):
    with pytest.warns(TargetWarning, match="48 KiB") as warned:
        target = parse_target('{"kind": "cuda", "max_threads_per_block": 1024}')
        bundle = build(workload, target)
    assert len(warned) == 1
    assert (target.arch, target.max_shared_bytes) == ("sm_80", 48 * 1024)
    assert_bundle_right(bundle, "emulator:sm_80")
    for choice in choices_to_check(workload, target, seed=1)[1:]:
        assert_bundle_right(build(workload, target, choice), "emulator:sm_80")


def loads_of_weights(workload, m):
    import warptune_emulator

    inputs, _ = problem(workload, m=m)
    constants = {name: inputs.pop(name) for name in workload.constants}
    kernel, counts = (
        warptune.load(bundle_of(workload, "sm_80").to_bytes()).bind(**constants),
        warptune_emulator.installed().counts,
    )
    counts.clear()
    kernel(**inputs)
    held = {memory.layout.bytes for plan in kernel._plans for memory in plan.ready.values()}
    assert inputs["a"].nbytes not in held
    return {key: size for key, size in counts.loaded.items() if key[0] in held}, sum(
        each.nbytes for each in constants.values()
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", [0, 2, 3])
@pytest.mark.parametrize("m", [1, 15])
def test_default_gemvs_read_each_weight_once_in_16_byte_loads(case, m):
    workload = decoding_cases(None if THOROUGH else 208)[case]
    loaded, size = in_emulator("sm_80", loads_of_weights, workload, m)
    assert size <= sum(loaded.values()) <= 1.1 * size
    weights = max(allocation for allocation, _ in loaded)
    assert {width for allocation, width in loaded if allocation == weights} == {16}
