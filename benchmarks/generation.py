"""Times `generate` under warptune.torch.optimize as a user meets it, from the start of a process.

Each of two processes loads the model and optimizes it. The second finds warm caches.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from model_cases import language_model

import warptune.torch

SHORT_PROMPT, LONG_PROMPT = 16, 1500
FIRST_TOKENS, STEADY_TOKENS, STEADY_ROUNDS = 8, 48, 5


def prompt(model, length, batch=1):
    """Each further sequence has two more tokens of padding."""
    tokens = torch.randint(3, 1000, (batch, length), device=model.device)
    mask = torch.arange(length) >= 2 * torch.arange(batch)[:, None]
    return {"input_ids": tokens, "attention_mask": mask.to(tokens)}


def reply(model, inputs, tokens=FIRST_TOKENS):
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(**inputs, **lengths, do_sample=False).tolist()


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def tokens_per_s(model, inputs):
    """Of decoding alone."""
    whole, first = (seconds(reply, model, inputs, count) for count in (STEADY_TOKENS + 1, 1))
    return STEADY_TOKENS / (whole - first)


def optimized(name, arguments):
    torch.manual_seed(0)
    model = language_model(name, arguments.random_weights).to(arguments.device)
    inputs, start = prompt(model, SHORT_PROMPT), time.perf_counter()
    settings = {"mode": arguments.mode, "one_graph": arguments.one_graph}
    warptune.torch.assume_no_raw_writes(arguments.assume_no_raw_writes)
    fast = warptune.torch.optimize(
        model, lambda m: reply(m, inputs), arguments.time_limit, **settings
    )
    return model, fast, inputs, time.perf_counter() - start


def first_process(name, arguments):
    model, fast, inputs, optimize_s = optimized(name, arguments)
    long = min(LONG_PROMPT, model.config.max_position_embeddings - FIRST_TOKENS)
    firsts = {
        "the example's prompt": inputs,
        f"a prompt of {long} tokens": prompt(model, long),
        "a padded batch of 4": prompt(model, 2 * SHORT_PROMPT, batch=4),
    }
    rows = {"optimize, s": [None, optimize_s]}
    for case, each in firsts.items():
        ours = seconds(reply, fast, each)
        rows[f"first reply to {case}, s"] = [seconds(reply, model, each), ours]
    rounds = [[tokens_per_s(each, inputs) for each in (model, fast)] for _ in range(STEADY_ROUNDS)]
    rows["decoding, tokens/s"] = list(map(statistics.median, zip(*rounds, strict=True)))
    if arguments.explain:
        print(warptune.torch.explain(fast), file=sys.stderr)
    return rows


def second_process(name, arguments, started_at):
    _, fast, inputs, _ = optimized(name, arguments)
    reply(fast, inputs)
    return summary(started_at)


def eager_process(name, arguments, started_at):
    model = language_model(name, arguments.random_weights).to(arguments.device)
    reply(model, prompt(model, SHORT_PROMPT))
    return summary(started_at)


def summary(started_at):
    """Seconds since the process was started, and its peak memory in MiB."""
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.monotonic() - started_at, peak_kib / 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_generation(name, arguments):
    """For each figure, eager's and ours."""
    rows = in_new_process(first_process, name, arguments)
    eager, ours = (
        in_new_process(each, name, arguments, time.monotonic())
        for each in (eager_process, second_process)
    )
    figures = "a second process to its first reply, s", "its peak memory, MiB"
    return rows | dict(zip(figures, zip(eager, ours, strict=True), strict=True))
