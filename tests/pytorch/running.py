"""Runs models on our kernels without tuning, and tells whose kernels ran."""

import logging
import re
import sys
from contextlib import contextmanager, suppress
from functools import cache

import pytest
import torch
from torch import nn

import warptune
import warptune.torch
from tests.making import bundle_of
from warptune.fusion.graph import Unsupported
from warptune.torch import _backend, _choosing
from warptune.torch._attention import AttentionLayer
from warptune.workloads import Range

OURS = {"warptune.prefer_ours": True}
NO_FALLING_BACK = pytest.mark.filterwarnings("error::UserWarning:warptune")
_PYTORCHS = re.compile(r"aten::(addmm|mm|convolution)")

logging.getLogger("warptune").setLevel(logging.DEBUG)  # a test that fails shows the traceback
logging.getLogger("torch.__trace").disabled = True  # and not thousands of empty lines


class Model(nn.Module):
    """Its `forward` is `formula(self, ...)`, and `parts` are its attributes."""

    def __init__(self, formula, **parts):
        super().__init__()
        self.formula = formula
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.formula(self, *inputs)


class Block(nn.Module):
    """Three layers: a convolution with all that folds into it, joined products, and a gated one."""

    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.norm.running_var.uniform_(0.5, 2)
        self.q, self.k, self.gate, self.up = (nn.Linear(width, width) for _ in range(4))

    def forward(self, image):
        rows = (self.norm(self.conv(image)) + image).relu().flatten(2).mT.flatten(0, 1)
        rows = self.q(rows) - self.k(rows)
        return nn.functional.silu(self.gate(rows)) * self.up(rows)


def tiny_llama(blocks=3):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=blocks, tie_word_embeddings=True, pad_token_id=0, **sizes, **heads
    )
    return transformers.LlamaForCausalLM(config).eval()


def assert_generates_alike(fast, model, prompt, **keywords):
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, **keywords}
    ours, theirs = (
        each.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
        for each in (fast, model)
    )
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-5)


@cache
def _default_kernel(workload, target):
    return warptune.load(bundle_of(workload, target).to_bytes())


@contextmanager
def default_kernels(target="cpu", *, inductor=True, attention=False):
    """Every layer finds its default schedule as a record, and gradients are off.

    A size that varies gets the range 1..16. Without `inductor`, rewritten graphs run as they are.
    Attention finds a record only with `attention`, since its kernels take seconds to build.
    """

    def fetch(chooser, layers):
        for layer in layers:
            if isinstance(layer, AttentionLayer):
                if attention:
                    key = layer.input.device.type, layer.workload
                    chooser._kernels[key] = _default_kernel(layer.workload, target)
                continue
            with suppress(Unsupported):
                if chooser.kernel_for(layer) is None:
                    sizes = [layer.size] * 2
                    if not isinstance(layer.size, int):
                        sizes = Range(min=1, max=2), Range(min=1, max=16)
                    asked, made = (_choosing.workload_of(layer, each, True) for each in sizes)
                    chooser._kernels[layer.input.device.type, asked] = _default_kernel(made, target)

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(_choosing.Chooser, "fetch", fetch)
        patch.setattr("warptune.torch._timing._PATIENCE_S", 0)
        if not inductor:
            patch.setattr(
                _backend, "compile_with_inductor", lambda module, *_, **__: module.forward
            )
        yield


@contextmanager
def no_raw_writes():
    warptune.torch.assume_no_raw_writes()
    try:
        yield
    finally:
        warptune.torch.assume_no_raw_writes(False)


def optimized(model, example, **keywords):
    """With our kernels, whatever the times say."""
    options = OURS | keywords.pop("options", {})
    return warptune.torch.optimize(model.eval(), example, 0, options=options, **keywords)


def events(fast, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(*inputs)
    return [each.name for each in profile.events()]


def runs_ours(fast, *inputs):
    """Whether it gets by without any of PyTorch's products and convolutions."""
    return not any(map(_PYTORCHS.fullmatch, events(fast, *inputs)))


def assert_agrees(fast, model, *inputs, tolerance=1e-4):
    torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=tolerance, atol=tolerance / 10)


def assert_ours_agrees(fast, model, *inputs, tolerance=1e-4):
    assert_agrees(fast, model, *inputs, tolerance=tolerance)
    assert runs_ours(fast, *inputs)


@contextmanager
def python_calls():
    """The names of the Python functions that are called within it."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)
