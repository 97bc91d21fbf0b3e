"""The float64 references, against PyTorch."""

from typing import get_args

import numpy as np
import pytest

from tests.making import conv, gemv, matmul, problem, span
from warptune.operators.fused import Activation, Residual

torch = pytest.importorskip("torch")
functional = torch.nn.functional
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "relu6": functional.relu6,
    "hardswish": functional.hardswish,
}


def doubles(inputs):
    return {name: torch.from_numpy(array).double() for name, array in inputs.items()}


@pytest.mark.parametrize(
    ("layout", "formula"),
    [("nn", "bmk,bkn"), ("nt", "bmk,bnk"), ("tn", "bkm,bkn"), ("tt", "bkm,bnk")],
)
def test_matmul(layout, formula):
    inputs, result = problem(matmul(3, 5, 7, batch=2, layout=layout, bias=True))
    t = doubles(inputs)
    expected = torch.einsum(f"{formula}->bmn", t["a"], t["b"]) + t["bias"]
    np.testing.assert_allclose(result, expected, atol=1e-12)


@pytest.mark.parametrize("residual", get_args(Residual))
@pytest.mark.parametrize("activation", get_args(Activation))
def test_the_epilogue(activation, residual):
    fields = {"activation": activation, "residual": residual, "alpha": -0.3, "bias": True}
    inputs, result = problem(matmul(9, 9, 7, layout="nn", **fields), kind="integer")
    t = doubles(inputs)
    before = t["residual"] if residual == "before_activation" else 0
    after = t["residual"] if residual == "after_activation" else 0
    expected = ACTIVATIONS[activation](-0.3 * t["a"] @ t["b"] + t["bias"] + before) + after
    np.testing.assert_allclose(result, expected, atol=1e-12)


def test_a_gate():
    fields = {"activation": "silu", "residual": "after_activation", "alpha": 2, "bias": True}
    inputs, result = problem(matmul(3, span(1, 9), 7, gated=True, **fields), n=5)
    t = doubles(inputs)
    gate, up = functional.linear(2 * t["a"], t["b"][0], t["bias"]).chunk(2, dim=-1)
    np.testing.assert_allclose(result, functional.silu(gate) * up + t["residual"], atol=1e-12)


def test_act_order():
    quant = {"format": "gptq_v2", "group_size": 16, "act_order": True}
    inputs, result = problem(matmul(3, 8, 40, quant=quant))
    t = {name: torch.from_numpy(array) for name, array in inputs.items()}
    shifts, groups = torch.arange(0, 32, 4), t["g_idx"].long()
    codes = ((t["qweight"][:, None, :] >> shifts[:, None]) & 15).reshape(40, 8)
    zeros = ((t["qzeros"][:, :, None] >> shifts) & 15).reshape(3, 8)
    weights = (codes - zeros[groups]) * t["scales"].double()[groups]
    assert groups.tolist() != sorted(groups.tolist())
    np.testing.assert_allclose(result, t["a"].double() @ weights, atol=1e-12)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(("form", "largest"), [("int8", 127), ("fp8", 448)])
def test_8_bits(form, largest, rounds):
    quant = {"format": form, "group_size": 16, "activations": form if rounds else "none"}
    inputs, result = problem(matmul(3, 5, 40, quant=quant))
    t = {name: torch.from_numpy(array.astype(np.float32)) for name, array in inputs.items()}
    expected = 0
    for a, q, scale in zip(
        t["a"].split(16, 2), t["qweight"].split(16, 1), t["scales"].T, strict=True
    ):
        unit = a.abs().amax(2, keepdim=True) / largest
        codes = (a / unit).round() if form == "int8" else (a / unit).to(torch.float8_e4m3fn)
        values = codes.double() * unit if rounds else a.double()
        expected += values @ q.double().T * scale
    np.testing.assert_allclose(result, expected, atol=1e-12)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_convolution(layout, groups):
    window = {"stride": (2, 3), "dilation": (1, 2), "groups": groups}
    fields = {"kernel": (2, 3), "padding": (4, 1, 0, 2), "residual": "after_activation"}
    inputs, result = problem(
        conv(9, 4, 8, "float32", batch=2, layout=layout, bias=True, **fields, **window)
    )
    t = doubles(inputs)
    if layout == "nhwc":
        t["x"], t["residual"] = t["x"].permute(0, 3, 1, 2), t["residual"].permute(0, 3, 1, 2)
        t["w"], result = t["w"].permute(3, 2, 0, 1), result.transpose(0, 3, 1, 2)
    padded = functional.pad(t["x"], (1, 2, 4, 0))
    expected = functional.conv2d(padded, t["w"], t["bias"], **window) + t["residual"]
    np.testing.assert_allclose(result, expected, atol=1e-12)


@pytest.mark.parametrize("kind", ["real", "integer"])
@pytest.mark.parametrize(
    "workload",
    [
        gemv(4, 64, 4096, gated=True),
        gemv(4, 64, 4096, quant=("awq", 128), gated=True),
        gemv(4, 64, 4096, alpha=4096),
        gemv(4, 64, 4096, quant=("int8", 32)),
    ],
    ids=lambda workload: workload.describe(),
)
def test_drawn_inputs_give_results_that_float16_holds(workload, kind):
    assert 0.5 < np.abs(problem(workload, kind=kind)[1]).max() < 65504 / 4
