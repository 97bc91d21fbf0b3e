"""The formats, against words worked out from their definitions and not from our reference."""

import numpy as np
import pytest

import warptune
from tests.making import bundle_of, gemv
from tests.workers.harness import in_emulator
from warptune_compiler.build import build
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

COUNTING, AWQ_COUNTING = 0x76543210, 0x75316420


def decoded(workload, target, template, tensors):
    """Multiplying the identity gives the weights back, as [k, n]."""
    kernel = warptune.load(bundle_of(workload, target, template).to_bytes())
    return kernel(a=np.eye(8, dtype=np.float16), **tensors)


def words(shape, value):
    return np.full(shape, value, np.uint32)


def cases():
    down, across, ones = (
        np.arange(8.0)[:, None] * np.ones(8),
        np.arange(8.0) * np.ones((8, 1)),
        np.ones((1, 8), np.float16),
    )
    yield (
        "mlc",
        "nt",
        {"qweight": words((8, 1), COUNTING), "scales": 2 * ones.T.copy()},
        2 * (down - 7),
    )
    yield "mlc", "nn", {"qweight": words((1, 8), COUNTING), "scales": ones}, down - 7
    extremes, zeros = words((1, 1), 0xF0F0F0F0), np.array([0, 15] * 4)
    gptq = {"qweight": words((1, 8), COUNTING), "scales": ones, "qzeros": extremes}
    yield "gptq", "nt", gptq, down - (zeros + 1) % 16
    yield "gptq_v2", "nt", gptq, down - zeros
    awq = {
        "qweight": words((8, 1), AWQ_COUNTING),
        "scales": ones,
        "qzeros": words((1, 1), 0xFFFF0000),
    }
    yield "awq", "nt", awq, across - zeros


@pytest.mark.parametrize(
    ("target", "template"),
    [("cpu", "cpu_int4"), ("sm_80", "gemv_mma"), ("sm_80", "gemv_simt"), ("sm_90", "int4_mma")],
)
@pytest.mark.parametrize(("form", "layout", "tensors", "expected"), list(cases()))
def test_known_words_and_extreme_zero_points(form, layout, tensors, expected, target, template):
    arguments = gemv(8, 8, 8, quant=(form, 8), layout=layout), target, template, tensors
    result = decoded(*arguments) if target == "cpu" else in_emulator(target, decoded, *arguments)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("k", [10944, 7392])
def test_weights_are_never_written_out_in_full(k):
    workload = gemv(1, 512, k, quant=("gptq", 128))
    for target in ("cpu", "sm_80"):
        (plan,) = build(workload, parse_target(target)).manifest.plans
        assert sum(piece.bytes for piece in plan.workspace) < 0.7 * 512 * k


@pytest.mark.parametrize("n", [1, 8, 16])
def test_a_narrow_gate_is_spread_over_many_warps(n):
    workload, target = gemv(1, n, 16384), parse_target("sm_90")
    launch = build(workload, target).manifest.plans[0].launches[0]
    assert launch.blocks * launch.threads >= 128 * min(n, 8)
    splits = {knob.name: knob.values for knob in search_space(workload, target).families[0].knobs}[
        "split_k"
    ]
    assert max(splits) == 64
