"""Real checkpoints, each as a module of plain tensors that every runtime can take alike."""

import sys
from functools import partial

# This folder goes last, or its kernels.py would hide the package that transformers imports.
sys.path.append(sys.path.pop(0))

import torch
import transformers
from torch import nn

PROMPT_TOKENS = 128
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"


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


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Plain(model, "pixel_values"), (torch.randn(1, 3, 224, 224),)


def encoder(name, length):
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    tokens = torch.randint(1000, (1, length))
    return Plain(model, "input_ids", "attention_mask"), (tokens, torch.ones_like(tokens))


def decoder(name, decoding):
    step = Step(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).eval()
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
