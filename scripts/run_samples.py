"""Runs small kernels of every CUDA template, and checks their results.

They are each template's default, and variations of it that reach the other instructions. They run
in this one process, for compute-sanitizer. With --smoke they go through a worker's checks instead,
where a crash or a hang costs only that kernel.
"""

import argparse
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

import warptune
import warptune_emulator
from warptune.errors import WarptuneError
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import search_space
from warptune_workers.devices import find_device
from warptune_workers.evaluator import Evaluator
from warptune_workers.reference.inputs import draw_inputs

SAMPLES = Path(__file__).resolve().parents[1] / "benchmarks/suites/samples.json"

_FED = {
    "producer": "warpgroup",
    "tile_m": 64,
    "tile_n": 32,
    "consumers": 1,
    "split_k": 1,
    "reduction": "launch",
}
_SPLIT = {"split_k": 2, "persistent": False, "tma_store": False, "staged": False}
# Knobs that bring in instructions which a small workload's default would not use.
VARIATIONS = {
    "matmul_wgmma": [
        {**_FED, "persistent": True, "ping_pong": True},
        {**_FED, "persistent": True, "cluster": 2, "cluster_n": 2, "evict_first": "b"},
        {**_FED, "tile_m": 128, "consumers": 2, "cluster": 2},
        {**_SPLIT, "reduction": "cluster"},
    ],
    "implicit_gemm_wgmma": [
        {**_FED, "persistent": True, "ping_pong": True},
        {**_FED, "cluster_n": 2},
    ],
    "matmul_mma": [{**_SPLIT, "reduction": "last_block"}, {**_SPLIT, "reduction": "launch"}],
    "attention_mma": [
        {"warp_rows": 16, "queries": "shared", "split_keys": 2, "reduction": "last_block"},
        {"warp_keys": 16, "warps_keys": 2, "reduction": "launch"},
    ],
    "gemv_simt": [{"evict_first": True}],
    "int4_mma": [{"feed": "tma", "evict_first": True}],
}


def small(target):
    """With so few multiprocessors, a persistent block of a small workload takes several tiles."""
    return replace(target, multiprocessors=2)


def schedules(workload, target):
    """Each template's default, and those of its variations that suit the workload."""
    found = []
    for family in search_space(workload, target).families:
        for changes in [{}, *VARIATIONS.get(family.name, [])]:
            wanted = {**family.default(), **changes}
            knobs = {knob.name: knob.nearest(wanted[knob.name]) for knob in family.knobs}
            if family.why_invalid(knobs) is None:
                found.append(Schedule(family.name, knobs))
    return list(dict.fromkeys(found))


def smoke(device, workloads):
    """Each kernel's workload, its schedule, and what is wrong with it, if anything."""
    with closing(Evaluator(device)) as evaluator:
        for workload in workloads:
            for outcome, _ in evaluator.verify(workload, schedules(workload, device.target)):
                problem = None if outcome.ok else f"{outcome.status}: {outcome.message}"
                yield workload, outcome.schedule, problem


def in_this_process(device, workloads):
    """The same, with no child process for the sanitizer to follow."""
    if device.emulated:
        warptune_emulator.install(device.target.arch)
    for workload in workloads:
        inputs = draw_inputs(workload, "real", 0)
        expected = workload.reference(inputs)
        for schedule in schedules(workload, device.target):
            result = warptune.load(build(workload, device.target, schedule).to_bytes())(**inputs)
            error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
            problem = None if error <= workload.error_bound else f"wrong: the error is {error:.1e}"
            yield workload, schedule.to_json(), problem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--samples", type=Path, default=SAMPLES, help="a file of small workloads")
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    run, failed = smoke if options.smoke else in_this_process, 0
    try:
        device, workloads = find_device(options.target), warptune.read_workloads(options.samples)
        device = replace(device, target=small(device.target))
        for workload, schedule, problem in run(device, workloads):
            result = f"{problem}\n  {schedule['knobs']}" if problem else "right"
            print(f"{workload.describe()}, {schedule['template']}: {result}", flush=True)
            failed += problem is not None
    except WarptuneError as error:
        sys.exit(f"error: {error}")
    sys.exit(f"error: {failed} kernels failed" if failed else 0)


if __name__ == "__main__":
    main()
