"""Attention's templates, through the workers' own checks."""

import pytest

from tests.making import SAMPLES, attention, span
from tests.workers.harness import CUDA_TARGETS, GPU, assert_right, target_of
from warptune_compiler.build import functions
from warptune_compiler.errors import VerifyError
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.ring import Pipeline
from warptune_compiler.ir.types import F32, I32
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space, template_of

CACHE = {"lengths": True, "causal": True}
WORKLOADS = [
    attention(2, 2, 70, 70, 64, "float16"),
    attention(4, 2, 45, 150, 32, "bfloat16", causal=True, window=40, layout="blhd"),
    attention(6, 2, 1, 200, 80, "float16", batch=4, **CACHE),
    attention(3, 1, 5, 131, 128, "bfloat16", batch=3, layout="blhd", kv_layout="bhld", **CACHE),
    attention(2, 1, 33, None, 40, "float16", batch=2, layout="packed", mask="bool", mask_axes="bk"),
    attention(2, 2, 20, 66, 256, "bfloat16", batch=2, lengths=True, mask="additive"),
    attention(2, 1, 40, 21, 33, "float16", causal=True, mask="additive", mask_axes="hqk", scale=-1),
    attention(4, 2, 9, 50, 48, batch=2, mask="bool", window=30, **CACHE),
    attention(2, 2, 30, 37, 35, mask="additive", mask_axes="qk", layout="blhd"),
]


def describe(workload):
    return workload.describe()


@pytest.mark.parametrize("target", ["cpu", "emulator:sm_80", GPU])
@pytest.mark.parametrize("workload", WORKLOADS, ids=describe)
def test_the_default_and_sampled_schedules(workload, target):
    space = search_space(workload, target_of(target))
    drawn = [space.samples(SAMPLES + 1, len(target), family.name) for family in space.families]
    assert_right(workload, target, [schedule for each in drawn for schedule in each])


def test_keys_split_among_threads_are_joined():
    workload = attention(8, 2, 3, 300, 40, batch=4, window=100, **CACHE)
    names = "cpu_attention", "cpu_attention_decoding"
    assert_right(workload, "cpu", [Schedule(name, {"split_keys": 2}) for name in names])


@pytest.mark.parametrize("target", CUDA_TARGETS[1:])
def test_keys_split_among_warps_and_blocks_are_joined(target):
    split = {"warp_keys": 16, "warps_keys": 2, "split_keys": 3}
    schedules = [
        Schedule("attention_mma", {**split, "reduction": x}) for x in ("launch", "last_block")
    ]
    assert_right(attention(8, 2, 2, 300, 64, "float16", batch=3, **CACHE), target, schedules)


@pytest.mark.parametrize("target", ["cpu", "emulator:sm_80", GPU])
def test_ranges(target):
    sizes = {"batch": span(1, 2), "mask": "bool", **CACHE}
    assert_right(attention(2, 1, span(1, 8), span(1, 70), 32, "float16", **sizes), target)


@pytest.mark.parametrize("target", ["cpu", "emulator:sm_80", GPU])
@pytest.mark.parametrize("queries", [1, span(1, 2**20)], ids=["decoding", "prompts"])
def test_wide_ranges_are_tuned_at_their_usual_sizes(queries, target):
    usual = {"batch": 1, "q_length": 20, "kv_length": 70}
    fields = {"batch": span(1, 2**12), "tuned_at": usual, "mask": "bool", **CACHE}
    assert_right(attention(4, 2, queries, span(1, 2**20), 32, "float16", **fields), target)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])
def test_the_limit_check_agrees_with_the_emitted_code(target):
    workload, target = (
        attention(32, 8, 2048, 2048, 128, "bfloat16", causal=True),
        parse_target(target),
    )
    template = template_of(workload, target, "attention_mma")
    for schedule in search_space(workload, target).samples(3, 0, template.name):
        ((_, function),) = functions(workload, target, schedule)
        launch = lower(function, target).kernels[0].launch
        assert launch.shared_bytes == template.features(schedule.knobs)["shared_bytes"]


def ring_of_stated_length(overwrites):
    b = Builder("stated")
    lengths, out = b.tensor("lengths", I32, [1]), b.tensor("out", F32, [32])
    with b.launch("walk", 1, 32) as (_, thread):
        pipe = Pipeline.of_copies(b, 1)
        tile = b.shared("tile", F32, [32], ring=pipe.ring)
        for _ in b.loop("step", b.let("steps", lengths[0])):
            with pipe.filling():
                b.store(tile.at(thread), 1.0)
            pipe.wait()
            b.store(out.at(thread), tile[31 - thread])
            pipe.release()
        pipe.drain()
        if overwrites:
            b.store(lengths.at(0), 0)
    return b.finish()


def test_only_an_input_may_bound_a_loop_with_barriers():
    assert lower(ring_of_stated_length(False), parse_target("sm_80")).kernels
    with pytest.raises(VerifyError, match="bounds differ between threads"):
        lower(ring_of_stated_length(True), parse_target("sm_80"))
