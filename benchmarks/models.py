"""Times whole models under warptune.torch.optimize, eager, Inductor and ONNX Runtime, in one run.

Every runtime's outputs are checked against eager's. Records go to the usual database, so a second
run tunes nothing. The cases named `generate` are those of generation.py.
With --shipped it times `warptune optimize` instead, on the cases of shipped.py.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import shipped
import shipped_generation
import torch
from generation import run_generation
from model_cases import CASES, GENERATING

import warptune.torch
from warptune.internal.host import host_cpu
from warptune_workers.timing import wait_for_spinning_threads

PEERS = ("eager", "inductor", "onnxruntime")
_ROUNDS, _ROUND_S = 12, 0.25
_TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2}  # of the relative error; a GPU convolves in TF32


def inductor(model, inputs, mode):
    with torch._inductor.config.patch(freezing=True):
        compiled = torch.compile(model, dynamic=False, mode=mode)
        compiled(*inputs)
    return partial(compiled, *inputs)


def onnx_runtime(model, inputs, path):
    import onnxruntime

    if inputs[0].is_cuda:
        raise NotImplementedError("it is timed on the CPU only")
    if not path.exists():
        with redirect_stdout(sys.stderr):
            torch.onnx.export(model, inputs, path, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=False)}
    return partial(session.run, None, feeds)


def check(call, expected):
    for result, wanted in zip(call(), expected, strict=True):
        error = (torch.as_tensor(result) - wanted).norm() / wanted.norm()
        if not error <= _TOLERANCES[wanted.device.type]:
            raise ArithmeticError(f"its output is off by {error:.1e}")


def milliseconds(calls, device):
    """The lower quartile of interleaved rounds' medians."""
    rounds = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            wait_for_spinning_threads()  # those of the runtime before
            rounds[name].append(_median_s(call, device))
    return {name: 1000 * float(np.quantile(times, 0.25)) for name, times in rounds.items()}


def _median_s(call, device):
    times, end = [], time.perf_counter() + _ROUND_S
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def run_case(name, arguments, folder):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = CASES[name](arguments.random_weights)
    model, inputs = model.eval().to(arguments.device), tuple(x.to(arguments.device) for x in inputs)
    expected = model(*inputs)
    settings = {"mode": arguments.mode, "one_graph": arguments.one_graph}
    warptune.torch.assume_no_raw_writes(arguments.assume_no_raw_writes)
    fast = warptune.torch.optimize(model, inputs, arguments.time_limit, **settings)
    if arguments.explain:
        print(warptune.torch.explain(fast), file=sys.stderr)
    calls, failures = {"warptune": partial(fast, *inputs), "eager": partial(model, *inputs)}, {}
    check(calls["warptune"], expected)
    makers = {
        "inductor": partial(inductor, mode=arguments.mode),
        "onnxruntime": partial(onnx_runtime, path=folder / f"{name}.onnx"),
    }
    for peer, make in makers.items():
        try:
            check(call := make(model, inputs), expected)
            calls[peer] = call
        except Exception as error:  # a model that a peer cannot take costs that cell
            failures[peer] = " ".join(str(error).split())[:200]
    times = milliseconds(calls, arguments.device)
    ratio = min(times[peer] for peer in PEERS if peer in times) / times["warptune"]
    return {"case": name, "ms": times, "ratio": ratio, "failures": failures}


def print_row(row):
    cells = (
        f"{row['ms'][name]:.1f}" if name in row["ms"] else "-" for name in (*PEERS, "warptune")
    )
    print(f"| {row['case']} | {' | '.join(cells)} | {row['ratio']:.2f} |", flush=True)
    for peer, cause in row["failures"].items():
        print(f"{peer} failed on {row['case']}: {cause}", file=sys.stderr)


def parse_arguments():
    names = [*CASES, *GENERATING]
    if "--shipped" in sys.argv:
        names = [*shipped.MODELS, *shipped.QUANTIZED, shipped_generation.CASE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--time-limit", type=float, default=180, help="seconds of tuning a model")
    parser.add_argument("--random-weights", action="store_true", help="download no checkpoint")
    parser.add_argument("--mode", help="of torch.compile, for both compilers: reduce-overhead")
    parser.add_argument("--one-graph", action="store_true", help="compile no block by itself")
    parser.add_argument("--assume-no-raw-writes", action="store_true", help="read no weight twice")
    parser.add_argument("--exports", type=Path, help="a folder that keeps the ONNX files")
    parser.add_argument("--shipped", action="store_true", help="time `warptune optimize`")
    parser.add_argument("--keep-optimized", action="store_true", help="reuse those in --exports")
    parser.add_argument("--explain", action="store_true", help="print each model's operations")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    return parser.parse_args()


def compare_forward(cases, arguments, device_name):
    ratios = []
    if not arguments.json:
        print(
            "\n| case, in ms | eager | Inductor | ONNX Runtime | warptune | over the fastest peer |"
        )
        print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for case in cases:
            row = run_case(case, arguments, arguments.exports or Path(folder))
            ratios.append(row["ratio"])
            if arguments.json:
                print(json.dumps({"device": device_name, **row}), flush=True)
            else:
                print_row(row)
    if not arguments.json:
        print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def compare_generate(case, arguments, device_name):
    rows = run_generation(GENERATING[case], arguments)
    if arguments.json:
        print(json.dumps({"device": device_name, "case": case, "eager_and_ours": rows}), flush=True)
        return
    print(f"\n| {case} | eager | warptune |\n|---|--:|--:|")
    for figure, values in rows.items():
        cells = ("-" if each is None else f"{each:.4g}" for each in values)
        print(f"| {figure} | {' | '.join(cells)} |", flush=True)


def compare_shipped(arguments):
    if not arguments.json:
        print(f"{host_cpu().model}, {host_cpu().threads} threads")
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.exports or Path(temporary)
        if cases := [each for each in arguments.only if each != shipped_generation.CASE]:
            shipped.compare_shipped(cases, arguments, folder, milliseconds)
        if shipped_generation.CASE in arguments.only:
            shipped_generation.compare_generation(arguments, folder)


def main():
    arguments = parse_arguments()
    if arguments.shipped:
        compare_shipped(arguments)
        return
    name = torch.cuda.get_device_name() if arguments.device == "cuda" else host_cpu().model
    if not arguments.json:
        print(f"{name}, PyTorch {torch.__version__}, float32")
    if cases := [each for each in arguments.only if each in CASES]:
        compare_forward(cases, arguments, name)
    for case in (each for each in arguments.only if each in GENERATING):
        compare_generate(case, arguments, name)


if __name__ == "__main__":
    main()
