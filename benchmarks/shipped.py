"""Times what `warptune optimize` writes beside ONNX Runtime and OpenVINO, on one exported file.

The cases named `int8` are quantized, and ONNX Runtime's dynamic int8 is their peer. The case
`smollm2-int4` is that of shipped_generation.py. models.py runs all of them, with --shipped.
"""

import json
import os
import statistics
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial

import numpy as np
import torch
from model_cases import MINILM, RESNET, Plain, load, transformers

from warptune.internal.host import host_cpu

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

BERT, VIT = "google-bert/bert-base-uncased", "google/vit-base-patch16-224"
LIBRARY = "libwarptune_ops.so"
_FLOAT32_TOLERANCE = 1e-3

_OPEN_AND_RUN = """
import sys, time, numpy, onnxruntime
inputs, start = dict(numpy.load(sys.argv[1])), time.perf_counter()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
for library in sys.argv[4:]:
    options.register_custom_ops_library(library)
session = onnxruntime.InferenceSession(sys.argv[3], options, ["CPUExecutionProvider"])
print(time.perf_counter() - start)
session.run(None, inputs)
"""
_PRINT_PEAK = """
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)
"""


def text_model(name, batch, length, random_weights):
    model = load(transformers.AutoModel, name, random_weights, add_pooling_layer=False)
    tokens = torch.randint(1000, 10000, (batch, length))
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def image_model(name, random_weights):
    model = load(transformers.AutoModelForImageClassification, name, random_weights)
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


MODELS = {
    "minilm-1x32": partial(text_model, MINILM, 1, 32),
    "minilm-16x128": partial(text_model, MINILM, 16, 128),
    "bert-1x128": partial(text_model, BERT, 1, 128),
    "resnet-50": partial(image_model, RESNET),
    "vit": partial(image_model, VIT),
}
QUANTIZED = [f"{name}-int8" for name in MODELS if name != "resnet-50"]


def exported(name, folder, random_weights):
    """The model's ONNX file. Its inputs are beside it, in inputs.npz."""
    path = folder / name / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        model, inputs = MODELS[name](random_weights)
        np.savez(path.with_name("inputs.npz"), **inputs)
        with redirect_stdout(sys.stderr):
            plain, tensors = Plain(model, *inputs).eval(), tuple(inputs.values())
            torch.onnx.export(plain, tensors, path, input_names=list(inputs), verbose=False)
    return path


def optimized(source, folder, arguments, *options):
    """Runs the command. Layers that the time limit leaves untuned get a fallback."""
    if not (arguments.keep_optimized and (folder / LIBRARY).exists()):
        options += ("--time-limit", str(arguments.time_limit), "--fallback")
        command = [sys.executable, "-m", "warptune_service", "optimize", source, "-o", folder]
        subprocess.run([*command, *options], stdout=sys.stderr, check=True)
    return folder


def dynamic_int8(path):
    """Only its products are quantized, as in ours."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    result = path.with_name("dynamic_int8.onnx")
    if not result.exists():
        model = onnx.load(path)
        del model.graph.value_info[:]  # it transposes a Gemm's weights, and not their stated shape
        products = ["MatMul", "Gemm"]
        quantize_dynamic(model, result, products, use_external_data_format=True)
    return result


def onnx_runtime(inputs, path, *libraries):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host_cpu().threads
    for each in libraries:
        options.register_custom_ops_library(str(each))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, inputs)


def open_vino(inputs, path):
    """It is held to float32, which it would leave by itself on a CPU with bfloat16."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then takes its stub, which sends nothing
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": host_cpu().threads}
    settings["PERFORMANCE_HINT"] = "LATENCY"
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return partial(request.infer, inputs, share_inputs=True, share_outputs=True)


def opening(script, *arguments):
    """The seconds that the script prints and its peak MiB: the least of two new processes."""
    command = [sys.executable, "-c", script + _PRINT_PEAK, *map(str, arguments)]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(2)]
    return np.array(runs, float).min(axis=0).tolist()


def relative_error(got, expected):
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def run_case(case, arguments, folder, milliseconds):
    is_int8 = case in QUANTIZED
    path = exported(case.removesuffix("-int8"), folder, arguments.random_weights)
    example = path.with_name("inputs.npz")
    inputs, options = dict(np.load(example)), ["--quantize", "int8"] if is_int8 else []
    fast = optimized(path, folder / f"{case}-optimized", arguments, "--example", example, *options)
    files = {
        "onnxruntime": [dynamic_int8(path) if is_int8 else path],
        "warptune": [fast / "model.onnx", fast / LIBRARY],
    }
    expected = onnx_runtime(inputs, path)()[0]
    calls = {name: onnx_runtime(inputs, *each) for name, each in files.items()}
    if not is_int8:
        calls["openvino"] = open_vino(inputs, path)
    errors = {name: relative_error(call()[0], expected) for name, call in calls.items()}
    if not is_int8 and not max(errors.values()) <= _FLOAT32_TOLERANCE:
        raise ArithmeticError(f"{case}: the outputs are off by {errors}")
    times = milliseconds(calls, "cpu")
    ratio = min(ms for name, ms in times.items() if name != "warptune") / times["warptune"]
    opened = {
        name: opening(_OPEN_AND_RUN, example, host_cpu().threads, *each)
        for name, each in files.items()
    }
    return {"case": case, "ms": times, "ratio": ratio, "errors": errors, "s_and_mib": opened}


def print_row(row):
    names = "onnxruntime", "openvino", "warptune"
    cells = [f"{row['ms'][name]:.3g}" if name in row["ms"] else "-" for name in names]
    stock, ours = ((row["errors"][name], *row["s_and_mib"][name]) for name in names[::2])
    pairs = zip(stock, ours, (".1e", ".2f", ".0f"), strict=True)
    cells += [f"{row['ratio']:.2f}", *(f"{x:{form}} / {y:{form}}" for x, y, form in pairs)]
    print(f"| {row['case']} | {' | '.join(cells)} |", flush=True)


def compare_shipped(cases, arguments, folder, milliseconds):
    if not arguments.json:
        print("\nThe last three columns are ONNX Runtime's / ours.\n")
        runtimes = "ONNX Runtime | OpenVINO | warptune | over the faster peer"
        print(f"| case, in ms | {runtimes} | error | s to open | peak MiB |\n{'|---' * 8}|")
    rows = []
    for case in cases:
        rows.append(run_case(case, arguments, folder, milliseconds))
        print(json.dumps(rows[-1]), flush=True) if arguments.json else print_row(rows[-1])
    for name, group in ("float32", MODELS), ("int8", QUANTIZED):
        if (ratios := [x["ratio"] for x in rows if x["case"] in group]) and not arguments.json:
            mean = statistics.geometric_mean(ratios)
            print(f"\n{name}: geometric mean {mean:.2f}, least {min(ratios):.2f}")
