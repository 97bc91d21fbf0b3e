"""What the graph pass finds and fuses. The rewritten graph runs as it is, without Inductor."""

import math
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

from tests.pytorch.running import (  # noqa: E402
    NO_FALLING_BACK,
    OURS,
    Model,
    assert_agrees,
    default_kernels,
)
from warptune.torch import _backend  # noqa: E402
from warptune.torch._backend import layers_of  # noqa: E402

pytestmark = NO_FALLING_BACK


def fused(model, x):
    """The workloads' descriptions and the reasons for the rest. It checks the result too."""
    found = []

    def noting(module):
        layers, others = layers_of(module)
        workloads = [layer.workload(layer.size) for layer in layers]
        found.extend(
            [*(each.describe().replace(" float32", "") for each in workloads), *others.values()]
        )
        return layers, others

    torch.compiler.reset()
    compiled = torch.compile(model.eval(), backend="warptune", options=OURS)
    with default_kernels(inductor=False), mock.patch.object(_backend, "layers_of", noting):
        assert_agrees(compiled, model, x)
    return found


def norm(kind, channels):
    layer = kind(channels)
    for each in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        each.data.uniform_(0.5, 2)
    return layer


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


PLAIN = "gemv 1x6x8x8 nt +bias"


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda m, x: tanh_gelu(m.a(x)), [f"{PLAIN} +gelu"]),
        (lambda m, x: functional.gelu(m.a(x)) + x, [f"{PLAIN} +gelu_erf +residual"]),
        (
            lambda m, x: (x + functional.dropout(m.a(x), 0.5, False)).relu_(),
            [f"{PLAIN} +residual +relu"],
        ),
        (
            lambda m, x: functional.relu6((x @ m.w) * 3 / m.v + m.v),
            ["gemv 1x6x8x8 nt +alpha=3 +bias +relu6"],
        ),
        (lambda m, x: functional.leaky_relu(m.a(x)), [PLAIN]),
        (lambda m, x: torch.cat([(y := m.a(x)).relu(), y]), [PLAIN]),
        (lambda m, x: m.a(x) + x[:, :1], [PLAIN]),
        (lambda m, x: m.a(x).view(2, 24).relu(), [PLAIN]),
        (lambda m, x: m.b(x) * functional.silu(m.a(x)) + x, [f"{PLAIN} +silu gate +residual"]),
        (lambda m, x: m.b(x.sin()) * m.a(x).relu(), ["gemv 1x6x8x8 nt", f"{PLAIN} +relu"]),
        (lambda m, x: m.a(x) + m.a(x.sin()), [PLAIN, f"{PLAIN} +residual"]),
        (
            lambda m, x: (m.a(x) / 2) @ m.b(x).mT,
            ["gemv 1x6x16x8 nt +bias", "it is not a product of an input and one matrix of weights"],
        ),
        (lambda m, x: m.a(x)[0] @ x[0].T, [PLAIN, "its weights are not the model's parameters"]),
    ],
)
def test_products(formula, expected):
    linears = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8, bias=False)}
    loose = {"w": nn.Parameter(torch.randn(8, 8)), "v": nn.Parameter(torch.rand(8) + 1)}
    assert fused(Model(formula, **linears, **loose), torch.randn(2, 3, 8)) == expected


def test_a_residual_block_with_its_batch_norms():
    def block(m, x):
        y = m.norm(m.depthwise(m.first(x)))
        y += m.shortcut(x)
        return functional.hardswish(y).view(2, -1)

    parts = {
        "first": nn.Sequential(
            nn.Conv2d(4, 8, 3, 2, 1, bias=False), norm(nn.BatchNorm2d, 8), nn.ReLU()
        ),
        "depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8),
        "norm": norm(nn.BatchNorm2d, 8),
        "shortcut": nn.Conv2d(4, 8, 1, 2),
    }
    assert fused(Model(block, **parts), torch.randn(2, 4, 6, 6)) == [
        "conv2d 2x6x6 4->8 3x3 s2 p1 nhwc +bias +relu",
        "conv2d 2x3x3 8->8 3x3 p1 g8 nhwc +bias",
        "conv2d 2x6x6 4->8 1x1 s2 nhwc +bias +residual +hardswish",
    ]


def test_a_one_dimensional_convolution():
    model = nn.Sequential(nn.Conv1d(4, 6, 3, 2, 1), norm(nn.BatchNorm1d, 6), nn.GELU("tanh"))
    found = fused(model, torch.randn(2, 4, 9))
    assert found == ["conv2d 2x1x9 4->6 1x3 s1,2 p0,1 nhwc +bias +gelu"]
