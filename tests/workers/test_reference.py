"""The float64 reference, against PyTorch."""

import numpy as np
import pytest

from tests.making import conv, matmul, problem

torch = pytest.importorskip("torch")
functional = torch.nn.functional
ACTIVATIONS = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
}


def doubles(inputs):
    return {name: torch.from_numpy(array).double() for name, array in inputs.items()}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("layout", "formula"),
    [("nn", "bmk,bkn"), ("nt", "bmk,bnk"), ("tn", "bkm,bkn"), ("tt", "bkm,bnk")],
)
def test_matmul(layout, formula, activation):
    inputs, result = problem(
        matmul(3, 5, 7, batch=2, layout=layout, bias=True, activation=activation)
    )
    t = doubles(inputs)
    np.testing.assert_allclose(
        result,
        ACTIVATIONS[activation](torch.einsum(f"{formula}->bmn", t["a"], t["b"]) + t["bias"]),
        atol=1e-12,
    )


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_convolution(layout):
    window = {"stride": (2, 3), "padding": (4, 1), "dilation": (1, 2)}
    inputs, result = problem(
        conv(9, 3, 4, "float32", batch=2, kernel=(2, 3), layout=layout, bias=True, **window)
    )
    t = doubles(inputs)
    if layout == "nhwc":
        t["x"], t["w"], result = (
            t["x"].permute(0, 3, 1, 2),
            t["w"].permute(3, 2, 0, 1),
            result.transpose(0, 3, 1, 2),
        )
    np.testing.assert_allclose(
        result, functional.conv2d(t["x"], t["w"], t["bias"], **window), atol=1e-12
    )
