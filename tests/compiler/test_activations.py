"""Activations over the whole range of float32, which random inputs never reach."""

import numpy as np
import pytest

import warptune
from tests.making import bundle_of, matmul
from tests.workers.harness import GPU, in_emulator, on_gpu, target_of
from warptune.operators.fused import ACTIVATIONS
from warptune_compiler.build import build
from warptune_compiler.space import Schedule

_MAGNITUDES = np.concatenate([np.geomspace(1e-3, 3e38, 448), np.linspace(2, 128, 64)])
SUMS = np.concatenate([-_MAGNITUDES, _MAGNITUDES]).astype(np.float32)


def activated(data):
    """The sums are zero, so the bias is what the activation gets."""
    a, b = np.zeros((1, 8), np.float32), np.zeros((SUMS.size, 8), np.float32)
    return warptune.load(data)(a=a, b=b, bias=SUMS)[0]


def assert_activated(found, activation, error):
    expected = ACTIVATIONS[activation](SUMS.astype(np.float64))
    np.testing.assert_allclose(found, expected, rtol=error, atol=error)


@pytest.mark.parametrize("template", ["cpu_matmul", "cpu_gemv"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_erf", "hardswish"])
def test_on_the_cpu(activation, template):
    workload = matmul(1, SUMS.size, 8, bias=True, activation=activation)
    found = activated(bundle_of(workload, "cpu", template).to_bytes())
    assert_activated(found, activation, 2e-6)


@pytest.mark.parametrize("target", ["emulator:sm_80", GPU])
@pytest.mark.parametrize(("tanh_approx", "error"), [(False, 2e-6), (True, 4e-3)])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_erf"])
def test_on_a_gpu(activation, tanh_approx, error, target):
    workload = matmul(1, SUMS.size, 8, bias=True, activation=activation, allow_tf32=True)
    schedule = Schedule("matmul_mma", {"tanh_approx": tanh_approx})
    data = build(workload, target_of(target), schedule).to_bytes()
    found = on_gpu(activated, data) if target == "cuda" else in_emulator("sm_80", activated, data)
    assert_activated(found, activation, error)
