"""`scaled_dot_product_attention` on our kernels."""

import re
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warptune.torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as sdpa  # noqa: E402

from tests.pytorch import running  # noqa: E402
from tests.pytorch.running import Model, assert_agrees, events, optimized  # noqa: E402
from tests.workers.harness import target_of  # noqa: E402
from warptune.torch import _backend, _tracing  # noqa: E402
from warptune.torch._attention import find_attention  # noqa: E402

pytestmark = running.NO_FALLING_BACK


@pytest.fixture(autouse=True)
def defaults():
    torch.manual_seed(0)
    with running.default_kernels(inductor=False, attention=True):
        yield


def with_inductor():
    return mock.patch.object(_backend, "compile_with_inductor", _tracing.compile_with_inductor)


def ours(fast):
    """The attention workloads that `explain` says we run."""
    return re.findall(r"  warptune  .*: (attention [^;]*);", wt.explain(fast))


def uses_pytorchs(fast, *inputs):
    return any("scaled_dot_product" in name for name in events(fast, *inputs))


def heads(count, length):
    return torch.randn(2, count, length, 16)


def attending(function, *inputs):
    model = Model(lambda _, *tensors: function(*tensors))
    fast = optimized(model, inputs)
    assert_agrees(fast, model, *inputs)
    assert uses_pytorchs(fast, *inputs) == (not ours(fast))
    return fast


def repeated(x):
    return x.repeat_interleave(2, dim=1)


PADDING = torch.tensor([[True] * 9, [False] * 4 + [True] * 5])[:, None, None]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda q, k, v: sdpa(q, repeated(k), repeated(v), scale=0.5), "+scale=0.5"),
        (lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True), "+lengths +causal"),
        (lambda q, k, v: sdpa(q, k[:, :, :7], v[:, :, :7], enable_gqa=True), "+lengths"),
        (
            lambda q, k, v: sdpa(q, k, v, PADDING.expand(2, 1, 5, 9), enable_gqa=True),
            "+bool mask bk",
        ),
        (lambda q, k, v: sdpa(q, k, v, q[0, 0, :, :9], enable_gqa=True), "+additive mask qk"),
    ],
    ids=["repeated keys", "causal at the top left", "a slice of a cache", "padding", "a bias"],
)
def test_it_takes_the_tensors_as_they_lie(function, expected):
    fast = attending(function, heads(4, 5), heads(2, 9), heads(2, 9))
    assert ours(fast) == [f"attention 2x4/2x5x9x16 bhld float32 {expected}"]


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: sdpa(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)),
        lambda q, k, v: sdpa(q, repeated(k), v.repeat(1, 2, 1, 1)),
    ],
    ids=["both", "the values alone"],
)
def test_heads_that_are_repeated_in_another_order_are_not_shared(function):
    fast = attending(function, heads(4, 5), heads(2, 9), heads(2, 9))
    assert ours(fast) == ["attention 2x4x5x9x16 bhld float32"]


def test_more_causal_queries_than_keys_stay_pytorchs():
    fast = attending(lambda *x: sdpa(*x, is_causal=True), heads(2, 9), heads(2, 5), heads(2, 5))
    assert "keys and queries of different lengths" in wt.explain(fast)


@pytest.mark.parametrize(("order", "layout"), [((0, 1, 2), "packed"), ((1, 0, 2), "blhd")])
def test_one_projection_is_read_in_place_if_it_is_in_order(order, layout):
    def attend(qkv):
        parts = qkv.tanh().view(2, 7, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind()
        return sdpa(*(parts[i] for i in order)).transpose(1, 2).flatten(2)

    assert ours(attending(attend, torch.randn(2, 7, 96))) == [
        f"attention 2x2x7x7x16 {layout} float32"
    ]


def test_an_encoder_reads_its_joined_projections_in_place():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()
    tokens, mask = torch.randint(32, (3, 40)), torch.ones(3, 40, dtype=int)
    fast = optimized(model, (tokens[:2, :9], mask[:2, :9]))
    mask[1, 30:] = 0
    torch.testing.assert_close(fast(tokens, mask)[0], model(tokens, mask)[0], rtol=1e-4, atol=1e-5)
    assert ours(fast) and all(" packed " in each for each in ours(fast))
    assert not uses_pytorchs(fast, tokens, mask) and "aten::cat" not in events(fast, tokens, mask)


def test_generating_needs_no_copies_of_shared_keys():
    model = running.tiny_llama(1)
    fast = optimized(model, {"input_ids": torch.randint(3, 64, (1, 5)), "logits_to_keep": 1})
    for batch, length, padding in ((1, 120, 0), (3, 9, 4)):
        prompt, mask = torch.randint(3, 64, (batch, length)), torch.ones(batch, length, dtype=int)
        mask[0, :padding] = 0
        running.assert_generates_alike(fast, model, prompt, attention_mask=mask)
    assert not uses_pytorchs(lambda: fast.generate(prompt, attention_mask=mask, max_new_tokens=2))
    assert all("x4/2x" in each for each in ours(fast)) and "not prepared" not in wt.explain(fast)


def test_inductor_calls_it_from_its_own_code():
    def attend(model, x, k, mask):
        q = model.q(x).unflatten(2, (4, 16)).transpose(1, 2)
        return sdpa(q, repeated(k), repeated(k * 2), mask).transpose(1, 2).flatten(2)

    def inputs(batch, queries, keys):
        mask = torch.rand(batch, 1, queries, keys) < 0.7
        return torch.randn(batch, queries, 8), torch.randn(batch, 2, keys, 16), mask

    model = Model(attend, q=torch.nn.Linear(8, 64))
    with with_inductor():
        fast = optimized(model, inputs(2, 5, 9), more_examples=[inputs(3, 4, 6)])
    assert_agrees(fast, model, *inputs(5, 3, 700))
    assert not uses_pytorchs(fast, *inputs(5, 3, 700))


def test_the_operators_that_pytorch_uses_on_a_gpu_are_read_too():
    def attend(q, k, seen):
        aten, hidden = torch.ops.aten, torch.scalar_tensor(-torch.inf)
        bias = torch.where(seen, torch.scalar_tensor(0.0), hidden).expand(2, 4, 8, 8)
        return (
            aten._scaled_dot_product_flash_attention(q, k, k, 0.0, True, scale=0.5)[0],
            aten._scaled_dot_product_efficient_attention(q, q, q, bias, False)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, k, None, False, 0.0, True)[0],
        )

    seen = torch.ones(2, 1, 8, 8, dtype=torch.bool)
    graph = make_fx(attend, tracing_mode="fake")(heads(4, 8), heads(2, 8), seen).graph
    found, _ = find_attention([], dict.fromkeys(graph.nodes, ""))
    assert [each.workload.describe().removeprefix("attention ") for each in found] == [
        "2x4/2x8x8x16 bhld float32 +scale=0.5 +causal",
        "2x4x8x8x16 bhld float32 +bool mask bqk",
        "2x4/2x8x8x16 bhld float32 +causal",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
def test_on_a_gpu(is_masked):
    def attend(_, q, k, v, mask):
        options = {"attn_mask": mask} if is_masked else {"is_causal": True}
        return sdpa(q, repeated(k), repeated(v), **options).transpose(1, 2).flatten(2)

    def inputs(length):
        tensors = (heads(count, length).cuda().half() for count in (4, 2, 2))
        return (*tensors, torch.ones(2, 1, length, length, dtype=torch.bool, device="cuda").tril())

    model = Model(attend)
    with running.default_kernels(target_of("cuda").arch, attention=True), with_inductor():
        fast = optimized(model, inputs(40), more_examples=[inputs(24)])
    assert_agrees(fast, model, *inputs(296), tolerance=5e-2)
    assert ours(fast), wt.explain(fast)
