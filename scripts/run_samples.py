"""Runs two small schedules of every CUDA template in this one process, for compute-sanitizer."""

import sys

import numpy as np

import warptune
import warptune_emulator
from warptune_compiler.build import build
from warptune_compiler.templates.registry import search_space
from warptune_workers.devices import find_device
from warptune_workers.reference.inputs import draw_inputs

IMAGE = {
    "op": "conv2d",
    "height": 9,
    "width": 9,
    "in_channels": 24,
    "out_channels": 40,
    "padding": 1,
}
WORKLOADS = [
    {"op": "batch_matmul", "m": 136, "n": 72, "k": 136, "dtype": "float32", "allow_tf32": True},
    {
        "op": "gemv",
        "m": 3,
        "n": 72,
        "k": 512,
        "dtype": "float16",
        "quant": {"format": "gptq", "group_size": 64},
    },
    {**IMAGE, "dtype": "float16", "bias": True, "activation": "relu"},
    {**IMAGE, "dtype": "float32"},
]


def main():
    device = find_device(sys.argv[1])
    if device.emulated:
        warptune_emulator.install(device.target.arch)
    for workload in map(warptune.parse_workload, WORKLOADS):
        inputs, space = draw_inputs(workload, "real", 0), search_space(workload, device.target)
        expected = workload.reference(inputs)
        for schedule in (
            each for family in space.families for each in space.samples(2, 0, family.name)
        ):
            result = warptune.load(build(workload, device.target, schedule).to_bytes())(**inputs)
            error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
            print(f"{workload.describe()}, {schedule.template}: error {error:.1e}", flush=True)
            if not error <= workload.error_bound:
                sys.exit(f"wrong result: {schedule.key}")


if __name__ == "__main__":
    main()
