"""Runs small kernels of every CUDA template, and checks their results.

Two schedules of each run in this one process, for compute-sanitizer. With --smoke, each default
goes through a worker's checks instead, where a crash or a hang costs only that kernel.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

import warptune
import warptune_emulator
from warptune.errors import WarptuneError
from warptune_compiler.build import build
from warptune_compiler.templates.registry import search_space
from warptune_workers.devices import find_device
from warptune_workers.evaluator import Evaluator
from warptune_workers.reference.inputs import draw_inputs

SAMPLES = Path(__file__).resolve().parents[1] / "benchmarks/suites/samples.json"


def schedules(workload, target, count):
    """That many of each template, starting with its default."""
    space = search_space(workload, target)
    return [each for family in space.families for each in space.samples(count, 0, family.name)]


def smoke(device, workloads):
    """Each kernel's workload, its schedule, and what is wrong with it, if anything."""
    with closing(Evaluator(device)) as evaluator:
        for workload in workloads:
            for outcome, _ in evaluator.verify(workload, schedules(workload, device.target, 1)):
                problem = None if outcome.ok else f"{outcome.status}: {outcome.message}"
                yield workload, outcome.schedule, problem


def in_this_process(device, workloads):
    """The same, with no child process for the sanitizer to follow."""
    if device.emulated:
        warptune_emulator.install(device.target.arch)
    for workload in workloads:
        inputs = draw_inputs(workload, "real", 0)
        expected = workload.reference(inputs)
        for schedule in schedules(workload, device.target, 2):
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
        for workload, schedule, problem in run(device, workloads):
            result = f"{problem}\n  {schedule['knobs']}" if problem else "right"
            print(f"{workload.describe()}, {schedule['template']}: {result}", flush=True)
            failed += problem is not None
    except WarptuneError as error:
        sys.exit(f"error: {error}")
    sys.exit(f"error: {failed} kernels failed" if failed else 0)


if __name__ == "__main__":
    main()
