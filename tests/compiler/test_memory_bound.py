"""The CUDA templates for GEMV, 4-bit weights and depthwise convolution, on the workers' checks."""

from random import Random

import pytest

from tests.making import SAMPLES, conv, gemv, matmul
from tests.workers.harness import CUDA_TARGETS, assert_right, target_of
from warptune_compiler.templates.registry import search_space

OURS = ("gemv_simt", "gemv_mma", "gemv_ring", "int4_mma", "int4_wgmma", "depthwise")


def size(rng, most, multiple=1):
    """Often a multiple of 8, which the fast paths need."""
    unit = rng.choice([multiple, 8])
    return unit * rng.randint(1, most // unit)


def epilogue(rng, can_gate=True):
    gated = can_gate and rng.random() < 0.4
    residuals = ["none", "after_activation", "none" if gated else "before_activation"]
    fields = {
        "dtype": rng.choice(["float32", "float16", "float16", "bfloat16"]),
        "allow_tf32": rng.random() < 0.5,
        "alpha": rng.choice([1, 1, 0.25, -0.3]),
        "bias": rng.random() < 0.5,
        "activation": rng.choice(
            ["none", "none", "relu", "relu6", "hardswish", "silu", "gelu_erf"]
        ),
        "residual": rng.choice(residuals),
        "out_dtype": rng.choice([None, None, "float32"]),
    }
    return {**fields, "gated": True} if gated else fields


def random_gemv(rng):
    shape = rng.choice([1, rng.randint(1, 18)]), size(rng, 48), size(rng, 640)
    return gemv(*shape, batch=rng.randint(1, 2), layout=rng.choice(["nt", "nn"]), **epilogue(rng))


def random_int4(rng, most_rows):
    form, group_size = (
        rng.choice(["mlc", "gptq", "gptq_v2", "awq"]),
        rng.choice([8, 24, 32, 128, -1]),
    )
    act_order = form.startswith("gptq") and rng.random() < 0.4
    n = size(rng, 144, 1 if form == "mlc" else 8)
    k = size(rng, 600, 1 if form in ("mlc", "awq") and group_size != -1 else 8)
    quant = {"format": form, "group_size": group_size, "act_order": act_order}
    layout = rng.choice(["nt", "nn"])
    return matmul(rng.randint(1, most_rows), n, k, quant=quant, layout=layout, **epilogue(rng))


def random_depthwise(rng):
    window = {
        name: [rng.randint(1, most), rng.randint(1, most)]
        for name, most in (("kernel", 4), ("stride", 3), ("dilation", 2))
    }
    channels = size(rng, 24, 2) + rng.choice([0, 0, 1])
    return conv(
        rng.choice([7, 10, 16]),
        channels,
        channels * rng.choice([1, 1, 2, 3, 4, 6]),
        groups=channels,
        batch=rng.randint(1, 2),
        layout=rng.choice(["nhwc", "nchw"]),
        padding=rng.choice([1, [rng.randint(0, 3) for _ in range(4)]]),
        **rng.choice([window, {}]),
        **epilogue(rng, can_gate=False),
    )


KINDS = {
    "gemv": random_gemv,
    "int4_decoding": lambda rng: random_int4(rng, 12),
    "int4_prompt": lambda rng: random_int4(rng, 150),
    "depthwise": random_depthwise,
}


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(SAMPLES // 2))
def test_random_layers_and_schedules(seed, kind, target):
    rng = Random(f"{seed} {kind} {target}")
    workload = KINDS[kind](rng)
    space = search_space(workload, target_of(target))
    names = [family.name for family in space.families if family.name in OURS]
    assert_right(workload, target, [space.sample(rng, name) for name in names])
