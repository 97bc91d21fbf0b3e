"""Published models, each as a module of plain tensors that every runtime can take alike."""

import json
import sys
from functools import partial
from pathlib import Path

# This folder goes last, or its kernels.py would hide the package that transformers imports.
sys.path.sort(key=lambda folder: folder == str(Path(__file__).parent))

import torch
import transformers
from torch import nn

PROMPT_TOKENS = 128
RESNET = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"


def load(kind, name, random_weights, **options):
    """A checkpoint; or, with no network, a model of its configuration."""
    if not random_weights:
        return kind.from_pretrained(name, dtype=torch.float32, **options).eval()
    configs = json.loads(Path(__file__).with_name("model_configs.json").read_text())
    return kind.from_config(transformers.AutoConfig.for_model(**configs[name]), **options).eval()


class Plain(nn.Module):
    """Takes tensors in order, and gives the model's first result."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return (self.model(**dict(zip(self.names, tensors, strict=True)))[0],)


class Step(nn.Module):
    """A step of generating: from tokens and the cache to the next logits and the new cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def resnet(random_weights):
    model = load(transformers.AutoModelForImageClassification, RESNET, random_weights)
    return Plain(model, "pixel_values"), (torch.randn(1, 3, 224, 224),)


def encoder(name, length, random_weights):
    model = load(transformers.AutoModel, name, random_weights, add_pooling_layer=False)
    tokens = torch.randint(1000, (1, length))
    return Plain(model, "input_ids", "attention_mask"), (tokens, torch.ones_like(tokens))


def language_model(name, random_weights):
    return load(transformers.AutoModelForCausalLM, name, random_weights)


def decoder(name, random_weights, decoding):
    step = Step(language_model(name, random_weights)).eval()
    prompt = torch.randint(1000, (1, PROMPT_TOKENS))
    if not decoding:
        return step, (prompt,)
    return step, (prompt[:, :1].clone(), *(each.contiguous() for each in step(prompt)[1:]))


CASES = {
    "resnet-50": resnet,
    "minilm-128": partial(encoder, MINILM, 128),
    "minilm-37": partial(encoder, MINILM, 37),
    "distilgpt2-prompt": partial(decoder, DISTILGPT2, decoding=False),
    "distilgpt2-decoding": partial(decoder, DISTILGPT2, decoding=True),
    "smollm2-prompt": partial(decoder, SMOLLM, decoding=False),
    "smollm2-decoding": partial(decoder, SMOLLM, decoding=True),
}
GENERATING = {"distilgpt2-generate": DISTILGPT2, "smollm2-generate": SMOLLM}
