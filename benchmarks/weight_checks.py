"""Times an optimized model under each way of noticing that its weights have changed, in one run."""

import argparse
import copy
from functools import partial

import torch
from model_cases import CASES
from models import check, milliseconds

import warptune.torch
from warptune.internal.host import host_cpu

WAYS = ("no raw writes assumed", "page tracking", "checksums")


def optimized(way, model, inputs, time_limit_s):
    """A call of a copy of the model. In shared memory, pages cannot be tracked."""
    assume = partial(warptune.torch.assume_no_raw_writes, way == "no raw writes assumed")
    model = copy.deepcopy(model).share_memory() if way == "checksums" else copy.deepcopy(model)
    assume()
    options = {"warptune.prefer_ours": True}  # so that all ways run the same kernels
    fast = warptune.torch.optimize(model, inputs, time_limit_s, options=options)
    if ("Each call reads" in warptune.torch.explain(fast)) != (way == "checksums"):
        raise SystemExit(f"{way}: this system cannot do that")

    def call():
        assume()
        return fast(*inputs)

    return call


def run_case(name, time_limit_s):
    torch.compiler.reset()
    model, inputs = CASES[name](random_weights=False)
    calls = {"eager": partial(model.eval(), *inputs)}
    for way in WAYS:
        calls[way] = optimized(way, model, inputs, time_limit_s)
        check(calls[way], calls["eager"]())
    return milliseconds(calls, "cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["resnet-50", "minilm-37", "smollm2-decoding"]
    parser.add_argument("--only", nargs="+", choices=CASES, default=default)
    parser.add_argument("--time-limit", type=float, default=90, help="seconds of tuning a model")
    arguments = parser.parse_args()
    print(f"{host_cpu().model}, PyTorch {torch.__version__}, float32\n")
    print(f"| case, in ms | eager | {' | '.join(WAYS)} |\n|---|--:|--:|--:|--:|")
    for name in arguments.only:
        with torch.no_grad():
            times = run_case(name, arguments.time_limit)
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times.values())} |", flush=True)


if __name__ == "__main__":
    main()
