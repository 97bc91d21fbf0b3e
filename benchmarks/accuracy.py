"""What `optimize(quantize=...)` costs: MiniLM's cosine with float32, and SmolLM2's perplexity.

The layers are chosen on the start of the text, and the figures come from later parts of it.
"""

import argparse
import math
from pathlib import Path

import torch
from model_cases import MINILM, SMOLLM, Plain, language_model, load, transformers

import warptune.torch

PRECISIONS = ("int8", "int4")
SENTENCES, EXAMPLE_TOKENS, WINDOW_TOKENS = 128, 96, 256


def optimized(model, example, precision, options):
    """With our kernels whatever the times say, so that every chosen layer is quantized."""
    settings = {"options": {"warptune.prefer_ours": True}, "quantize": precision}
    fast = warptune.torch.optimize(model, example, options.time_limit, **settings)
    print(warptune.torch.explain(fast), flush=True)
    return fast


def minilm(text, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    encoder = load(transformers.AutoModel, MINILM, False, add_pooling_layer=False)
    model = Plain(encoder, "input_ids", "attention_mask").eval()
    sentences = [each + "." for each in text.split(". ") if 40 < len(each) < 400]

    def inputs(batch):
        encoded = tokenizer(batch, padding=True, return_tensors="pt")
        return encoded["input_ids"], encoded["attention_mask"]

    def embeddings(model):
        later = sentences[len(sentences) // 2 :][:SENTENCES]
        batches = [inputs(later[i : i + 4]) for i in range(0, len(later), 4)]
        return torch.cat([(model(*x)[0] * x[1][..., None]).sum(1) for x in batches])

    expected = embeddings(model)
    for precision in options.precisions:
        fast = optimized(model, inputs(sentences[:4]), precision, options)
        cosines = torch.cosine_similarity(embeddings(fast), expected)
        _require_all_compiled(fast)
        yield f"MiniLM, {precision}: mean cosine {cosines.mean():.5f}, least {cosines.min():.5f}"


def smollm2(text, options):
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, verbose=False)["input_ids"]
    model = Plain(language_model(SMOLLM, False), "input_ids").eval()
    model.model.config.use_cache = False
    step = (len(tokens) - WINDOW_TOKENS) // options.windows
    starts = range(step, step * options.windows + 1, step)
    windows = [torch.tensor([tokens[i : i + WINDOW_TOKENS]]) for i in starts]

    def perplexity(model):
        losses = [torch.nn.functional.cross_entropy(model(x)[0][0, :-1], x[0, 1:]) for x in windows]
        return math.exp(sum(losses) / len(losses))

    before = perplexity(model)
    yield f"SmolLM2, float32: perplexity {before:.3f}"
    for precision in options.precisions:
        fast = optimized(model, torch.tensor([tokens[:EXAMPLE_TOKENS]]), precision, options)
        after = perplexity(fast)
        _require_all_compiled(fast)
        yield f"SmolLM2, {precision}: perplexity {after:.3f} ({after / before - 1:+.2%})"


def _require_all_compiled(fast):
    """A call that ran in eager mode was not quantized, and would flatter the figure."""
    explained = warptune.torch.explain(fast)
    if "not prepared" in explained or "original model" in explained:
        raise SystemExit(f"error: some calls were not quantized:\n{explained}")


def main():
    cases = {"minilm": minilm, "smollm2": smollm2}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="English prose in UTF-8, of some hundred kilobytes")
    add("--only", nargs="+", choices=cases, default=list(cases))
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--windows", type=int, default=16, help=f"of {WINDOW_TOKENS} tokens, spread over the text")
    add("--time-limit", type=float, default=20, help="seconds of tuning for each model")
    options = parser.parse_args()
    text = " ".join(options.text.read_text(encoding="utf-8-sig").split())
    with torch.no_grad():
        for name in options.only:
            for line in cases[name](text, options):
                print(line, flush=True)


if __name__ == "__main__":
    main()
