"""CPU time from a schedule to a verified cubin, over random schedules of a suite's workloads."""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path
from random import Random

from warptune import read_workloads
from warptune.errors import CompileError
from warptune_compiler.build import build
from warptune_compiler.errors import VerifyError
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space
from warptune_service.cli.output import print_table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suite", nargs="?", type=Path, default=Path(__file__).with_name("suites") / "h100.json"
    )
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--samples", type=int, default=5, help="for each workload")
    options = parser.parse_args()
    target, rng, seconds = parse_target(options.target), Random(0), defaultdict(list)
    for workload in read_workloads(options.suite):
        for _ in range(options.samples):
            schedule, start = search_space(workload, target).sample(rng), time.process_time()
            try:
                build(workload, target, schedule).to_bytes()
            except (CompileError, VerifyError) as error:
                print(f"{workload.describe()}: {schedule.key}: {error}")
            seconds[schedule.template].append(time.process_time() - start)
    seconds["all"] = [each for times in seconds.values() for each in times]
    rows = [
        [name, len(times), f"{statistics.median(times):.2f}", f"{max(times):.2f}"]
        for name, times in seconds.items()
    ]
    print_table(["template", "candidates", "median CPU-seconds", "most"], rows)


if __name__ == "__main__":
    main()
