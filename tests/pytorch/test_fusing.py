"""What the graph pass finds and fuses. The rewritten graph runs as it is, without Inductor."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.importers.reading import read
from tests.making import span

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


from tests.pytorch.running import (  # noqa: E402
    NO_FALLING_BACK,
    OURS,
    Model,
    assert_agrees,
    assert_ours_agrees,
    default_kernels,
    events,
    optimized,
    runs_ours,
    tiny_llama,
)
from warptune.torch import _backend  # noqa: E402
from warptune.torch._backend import layers_of  # noqa: E402
from warptune.torch._choosing import workload_of  # noqa: E402

pytestmark = NO_FALLING_BACK


@contextmanager
def noting_layers(note):
    """What `note` makes of each layer that is compiled within it, and why others are no layers."""
    found = []

    def noting(module):
        layers, others = layers_of(module)
        found.extend([*map(note, layers), *others.values()])
        return layers, others

    with default_kernels(inductor=False), mock.patch.object(_backend, "layers_of", noting):
        yield found


def fused(model, x):
    """The workloads' descriptions and the reasons for the rest. It checks the result too."""
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), backend="warptune", options=OURS)
    with noting_layers(lambda layer: layer.workload(layer.size).describe()) as found:
        assert_agrees(compiled, model, x)
    return [each.replace(" float32", "") for each in found]


def norm(kind, channels):
    layer = kind(channels)
    for each in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        each.data.uniform_(0.5, 2)
    return layer


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


UNBIASED = "gemv 1x6x8x8 nt"
PLAIN = f"{UNBIASED} +bias"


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
        (lambda m, x: (y := m.a(x)) * functional.hardsigmoid(y), [f"{PLAIN} +hardswish"]),
        (lambda m, x: (y := m.a(x)) / ((-y).exp() + 1), [f"{PLAIN} +silu"]),
        (lambda m, x: m.a(x).relu().clamp(max=6.001), [f"{PLAIN} +relu"]),
        (lambda m, x: m.a(x) / 64 - m.b(x), ["gemv 1x6x8x8 nt +alpha=0.015625 +bias", UNBIASED]),
        (lambda m, x: x @ (m.w @ m.w), [UNBIASED, "it multiplies parameters alone"]),
        (lambda m, x: torch.cat([(y := m.a(x)).relu(), y]), [PLAIN]),
        (lambda m, x: m.a(x) + x[:, :1], [PLAIN]),
        (lambda m, x: m.a(x).view(2, 24).relu(), [PLAIN]),
        (lambda m, x: m.b(x) * functional.silu(m.a(x)) + x, [f"{PLAIN} +silu gate +residual"]),
        (lambda m, x: m.b(x.sin()) * m.a(x).relu(), [UNBIASED, f"{PLAIN} +relu"]),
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


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.clamp(min=1e-6).log(),
        lambda y: 1 / (y.relu() + 1e-6),
        lambda y: functional.threshold(y, 0.2, 0),
        lambda y: y + 12582912 - 12582912,  # which rounds to whole numbers
        lambda y: (functional.dropout(y, 0.5, False).relu_(), y),
        lambda y: (torch.dropout(y, 0.5, train=False).relu_(), y),
        lambda y: (functional.dropout1d(y, 0.0).relu_(), y),
    ],
)
def test_what_only_resembles_an_epilogue_gives_eagers_result(after):
    """Every sum is exact, so the results agree also where they are steep."""
    layer, x = nn.Linear(1024, 1024, bias=False), torch.randint(-2, 3, (8, 1024)) / 4
    layer.weight.data = torch.randint(-2, 3, (1024, 1024)) / 64
    model = Model(lambda m, x: after(m.layer(x)), layer=layer)
    with default_kernels(inductor=False):
        assert_ours_agrees(optimized(model, x), model, x)


@pytest.mark.parametrize(
    "taps", [lambda: torch.ones(4, 4, 3, 3) / 9, lambda: torch.tensor([[[[1.0, -1.0]]] * 4] * 4)]
)
def test_taps_that_forward_computes_from_no_parameter_stay_pytorchs(taps):
    model = Model(lambda m, x: m.conv(functional.conv2d(x, taps())), conv=nn.Conv2d(4, 4, 1))
    x = torch.randn(1, 4, 6, 6)
    ours, reason = fused(model, x)
    assert (ours[:6], reason) == ("conv2d", "its weights are not the model's parameters")
    with default_kernels(inductor=False):
        fast = optimized(model, x)
        assert_agrees(fast, model, x)
        assert events(fast, x).count("aten::convolution") == 1


def test_taps_that_forward_computes_from_a_parameter_are_ours():
    def blur(m, x):
        return functional.conv2d(x, (torch.arange(3.0) * m.width).exp().expand(4, 4, 3, 3))

    model, x = Model(blur, width=nn.Parameter(torch.tensor(-0.5))), torch.randn(1, 4, 6, 6)
    with default_kernels(inductor=False):
        assert_ours_agrees(optimized(model, x), model, x)


def test_a_small_scale_stays_out_of_float16_weights():
    scale = nn.Parameter(torch.full((64,), 2e-6))
    model = Model(lambda m, x: m.a(x) * m.scale, a=nn.Linear(64, 64), scale=scale).half()
    x = torch.randn(4, 64).half() * 1000
    with default_kernels(inductor=False):
        fast = torch.compile(model, backend="warptune", options=OURS)
        torch.testing.assert_close(fast(x), model(x), rtol=4e-3, atol=2e-7)
        assert runs_ours(fast, x)


def test_a_division_by_zero_is_not_folded_into_the_weights():
    model = Model(lambda m, x: m.a(x) / m.v, a=nn.Linear(8, 8), v=nn.Parameter(torch.arange(8.0)))
    with default_kernels(inductor=False), pytest.warns(UserWarning, match="infinite or NaN"):
        fast = torch.compile(model, backend="warptune", options=OURS)
        assert_agrees(fast, model, torch.randn(4, 8))


def test_a_checkpoint_lists_the_workloads_that_optimize_asks_for(tmp_path):
    model, ids = tiny_llama(blocks=2), torch.ones(1, 5, dtype=torch.int64)
    model.config.save_pretrained(tmp_path)
    with noting_layers(lambda layer: workload_of(layer, span(1, 512), pack_once=True)) as found:
        torch.compile(model, backend="warptune", options=OURS)(ids, use_cache=False)
    asked = {each for each in found if not isinstance(each, str)}
    assert set(read(tmp_path, batch="1..512", dtype="float32", epilogues=True).counts) == asked
    assert any(each.gated for each in asked)
