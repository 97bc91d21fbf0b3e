"""Host time of a bound call, on kernels so small that little else is left.

Without a GPU, the CUDA rows run on a driver whose launches do nothing. They then show our share and
cuda-python's, and not the real driver's.
"""

import itertools
import timeit

import numpy as np

import warptune
import warptune_emulator
from warptune.internal.tensors import Layout
from warptune_compiler.build import build
from warptune_compiler.targets import parse_target
from warptune_service.cli.output import print_table
from warptune_workers.devices import find_device
from warptune_workers.reference.inputs import draw_inputs

CALLS = 200  # few enough that a real launch queue never fills
DEPTHS = (8, 72)
COMMON = {"bias": True, "dtype": "float16"}
CPU = {"op": "gemv", "n": 4, "k": 16, **COMMON}
CUDA = {
    "gemv, one launch": {"op": "gemv", "n": 64, "k": 128, **COMMON},
    "matmul, three tensor maps on sm_90": {
        "op": "batch_matmul",
        "m": 64,
        "n": 64,
        "k": 64,
        "constants": ["b", "bias"],
        **COMMON,
    },
    "Winograd, three launches and a workspace": {
        "op": "conv2d",
        "height": 8,
        "width": 8,
        "in_channels": 8,
        "out_channels": 8,
        "algorithm": "winograd",
        **COMMON,
    },
}


def bound(fields, target):
    workload = warptune.parse_workload(fields)
    inputs = draw_inputs(workload, "real", 0)
    kernel = warptune.load(build(workload, target).to_bytes()).bind(
        **{name: inputs.pop(name) for name in workload.constants}
    )
    return kernel, {**inputs, "out": np.empty(workload.output.shape, workload.dtype)}


def seconds(kernel, tensors, settle=lambda: None):
    times = timeit.repeat(lambda: kernel(**tensors), settle, number=CALLS, repeat=100)
    return np.median(times) / CALLS


def microseconds(*call):
    return f"{seconds(*call) * 1e6:.1f}"


def cpu_rows(torch):
    kernel, arrays = bound(CPU, parse_target("cpu"))
    yield "CPU gemv", "NumPy", microseconds(kernel, arrays)
    if torch:
        yield (
            "CPU gemv",
            "PyTorch",
            microseconds(kernel, {name: torch.from_numpy(x) for name, x in arrays.items()}),
        )
        yield layer_row(torch)


def layer_row(torch):
    """What one more layer adds to a call of an optimized model, its kernel included."""
    from warptune.torch import optimize

    x, models = torch.ones(1, 16), {}
    for depth in DEPTHS:
        pairs = ((torch.nn.Linear(16, 16), torch.nn.ReLU()) for _ in range(depth))
        model = torch.nn.Sequential(*itertools.chain(*pairs)).eval()
        models[depth] = optimize(model, x, time_limit_s=5)
    with torch.no_grad():
        few, many = (seconds(models[depth], {"input": x}) for depth in DEPTHS)
    return (
        "a layer under optimize",
        "PyTorch",
        f"{(many - few) / (DEPTHS[1] - DEPTHS[0]) * 1e6:.1f}",
    )


def gpu_rows(torch, target):
    for name, fields in CUDA.items():
        kernel, arrays = bound(fields, target)
        tensors = {name: torch.from_numpy(x).cuda() for name, x in arrays.items()}
        yield name, "PyTorch", microseconds(kernel, tensors, torch.cuda.synchronize)


def idle_driver_rows():
    from warptune.internal.cuda import driver, memory
    from warptune_emulator.library import make_idle

    driver.check(driver.cu.cuCtxSetCurrent(driver.primary_context(0)))
    calls = {}
    for name, fields in CUDA.items():
        kernel, arrays = bound(fields, parse_target("sm_90"))
        calls[name] = (
            kernel,
            {name: memory.allocate(Layout(x.shape, "float16", 0)) for name, x in arrays.items()},
        )
    make_idle(int(driver.primary_context(0)))
    for name, call in calls.items():
        yield name, "device pointers, idle driver", microseconds(*call)


def main():
    device = find_device()
    if device.kind == "cpu":
        warptune_emulator.install("sm_90")
    rows = [] if device.kind == "cuda" else list(idle_driver_rows())
    try:
        import torch
    except ImportError:
        torch = None
    rows += [
        *cpu_rows(torch),
        *(gpu_rows(torch, device.target) if torch and device.kind == "cuda" else ()),
    ]
    print_table(["kernel", "tensors", "us a call"], rows)


if __name__ == "__main__":
    main()
