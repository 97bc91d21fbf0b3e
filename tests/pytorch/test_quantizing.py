"""`optimize(quantize=...)`, and weights that torchao has quantized."""

import re

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import warptune.torch
from tests.pytorch.running import (
    NO_FALLING_BACK,
    Model,
    assert_ours_agrees,
    default_kernels,
    optimized,
    runs_ours,
    tiny_llama,
)
from warptune.errors import InputError
from warptune.torch import _binding

pytestmark = NO_FALLING_BACK


@pytest.fixture(autouse=True)
def kernels():
    torch.manual_seed(0)
    with default_kernels(inductor=False):
        yield


def gated_model(dtype=torch.float32):
    def formula(m, x):
        return m.down(nn.functional.silu(m.gate(x)) * m.up(x)) * m.gain

    layers = {"gate": nn.Linear(64, 96), "up": nn.Linear(64, 96), "down": nn.Linear(96, 40)}
    return Model(formula, **layers, gain=nn.Parameter(torch.randn(40))).to(dtype).eval()


def error_of(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def stated_error(fast):
    return float(re.search(r"outputs changed by ([\d.]+)%", warptune.torch.explain(fast))[1]) / 100


def packed_share(fast):
    return float(re.search(r"\(([\d.]+)x their parameters", warptune.torch.explain(fast))[1])


@pytest.mark.parametrize(
    ("precision", "dtype", "errors", "most_bytes"),
    [("int8", torch.float32, (0.001, 0.02), 0.32), ("int4", torch.bfloat16, (0.03, 0.15), 0.4)],
)
def test_explain_gives_the_real_change(precision, dtype, errors, most_bytes):
    model, x = gated_model(dtype), torch.randn(9, 64, dtype=dtype)
    before, fast = model(x), optimized(model, x, quantize=precision)
    assert runs_ours(fast, x)
    assert errors[0] < error_of(fast(x), before) < errors[1]
    assert stated_error(fast) == pytest.approx(error_of(fast(x), before), abs=1e-4)
    assert packed_share(fast) < most_bytes
    assert torch.equal(model(x), before)
    model.down.weight.neg_()
    assert error_of(fast(x), model(x)) < errors[1]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return x + self.second(self.first(x).relu())


def test_a_harmful_layer_is_left_alone_in_the_one_block_that_has_it():
    blocks = nn.ModuleList(Residual() for _ in range(4))
    model = Model(lambda m, x: [x := each(x) for each in m.blocks][-1], blocks=blocks)
    x = torch.randn(9, 64)
    # A huge activation that the next layer ignores leaves no steps for the others of its group.
    blocks[2].first.bias[0], blocks[2].second.weight[:, 0] = 1e4, 0
    fast = optimized(model, x, quantize="int8")
    explained = warptune.torch.explain(fast)
    assert re.findall(r"Left unquantized: (\S+),", explained) == ["blocks.2.second"]
    assert "7 of 8 dense matrices" in explained
    assert runs_ours(fast, x)
    assert 0.0005 < error_of(fast(x), model(x)) < 0.01
    assert float(re.search(r"would change by ([\d.]+)%", explained)[1]) > 5


def test_a_language_model_generates_quantized():
    model, prompt = tiny_llama(2), torch.randint(1, 64, (1, 5))
    with torch.inference_mode():
        fast = optimized(model, lambda m: m.generate(prompt, max_new_tokens=3), quantize="int8")
    assert "a=int8" in warptune.torch.explain(fast)
    assert 0 < stated_error(fast) < 0.03
    assert fast.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 8)


def test_a_change_that_quantizing_does_not_explain_turns_it_off(monkeypatch):
    packed = _binding.quantized_inputs
    monkeypatch.setattr(_binding, "quantized_inputs", lambda w, *rest: packed(w * 1.2, *rest))
    with pytest.warns(UserWarning, match="more than quantizing explains"):
        optimized(gated_model(), torch.randn(9, 64), quantize="int8")


def test_no_change_is_claimed_for_outputs_that_are_integers():
    model = Model(lambda m, x: m.layer(x).argmax(1), layer=nn.Linear(64, 64))
    fast = optimized(model, torch.randn(9, 64), quantize="int8")
    assert "The change is not known" in warptune.torch.explain(fast)


def test_another_precision_is_refused():
    with pytest.raises(InputError, match=r"quantize.*int8 or int4"):
        optimized(gated_model(), torch.randn(9, 64), quantize="fp8")


TORCHAO = {
    "int8": lambda q: q.Int8WeightOnlyConfig(),
    "int8 groups": lambda q: q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
    "int4": lambda q: q.IntxWeightOnlyConfig(
        torch.int4, q.PerGroup(32), mapping_type=q.MappingType.ASYMMETRIC
    ),
    "fp8": lambda q: q.Float8WeightOnlyConfig(),
}


def quantized_by_torchao(config):
    torchao, model = pytest.importorskip("torchao.quantization"), gated_model()
    torchao.quantize_(model, config(torchao))
    return model


@pytest.mark.parametrize("name", TORCHAO)
def test_torchaos_weights_run_as_they_are_stored(name):
    model, x = quantized_by_torchao(TORCHAO[name]), torch.randn(2, 4, 64)
    fast = optimized(model, x)
    assert_ours_agrees(fast, model, x)
    assert packed_share(fast) < 1.2


def test_torchaos_rounding_of_activations_is_replaced_only_on_request():
    model = quantized_by_torchao(lambda q: q.Int8DynamicActivationInt8WeightConfig())
    x = torch.randn(9, 64)
    fast = optimized(model, x)
    torch.testing.assert_close(fast(x), model(x))
    assert "quantize= allows ours" in warptune.torch.explain(fast)
    fast = optimized(model, x, quantize="int8")
    assert "warptune runs 2 of 2" in warptune.torch.explain(fast)
    assert 0 < stated_error(fast) == pytest.approx(error_of(fast(x), model(x)), abs=1e-4)
    assert stated_error(fast) < 0.03
