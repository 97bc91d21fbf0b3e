"""Everything that needs a GPU, in one command: the tests, compute-sanitizer, and the benchmark.

It runs from a checkout, with no network and nothing installed: what the host lacks is unpacked
from the folder that offline_wheels.sh filled. Other options go to benchmarks/kernels.py.
"""

import argparse
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [
    ROOT,
    *(
        ROOT / name
        for name in ("compiler", "tuner", "workers", "service", "migrations", "emulator")
    ),
]
TESTS = [
    "compiler/test_templates.py",
    "compiler/test_dynamic_shapes.py",
    "runtime/test_cuda.py",
    "workers/test_broken_kernels.py",
    "service/test_cli.py",
]
STEPS = ("tests", "sanitizer", "benchmark")


def unpack(wheels):
    folder = wheels / "unpacked"
    for wheel in () if folder.exists() else sorted(wheels.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return folder


def commands(step, options, rest):
    python, real = sys.executable, not options.target.startswith("emulator")
    if step == "tests":
        chosen = ["-m", "gpu"] if real else ["-k", "test_calls"]
        return [
            [
                python,
                "-m",
                "pytest",
                "-q",
                "-n",
                "auto",
                *chosen,
                *(ROOT / "tests" / each for each in TESTS),
            ]
        ]
    if step == "benchmark":
        return [
            [
                python,
                ROOT / "benchmarks/kernels.py",
                options.suite,
                "--target",
                options.target,
                "-o",
                options.out / "results.json",
                *rest,
            ]
        ]
    samples = [python, ROOT / "scripts/run_samples.py", options.target]
    if not real:  # the emulator makes the same checks itself
        return [samples]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    return [
        [sanitizer, "--tool", tool, "--error-exitcode", "1", *samples]
        for tool in ("memcheck", "racecheck", "synccheck")
    ]


def run(command, log, environment):
    try:
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=environment,
            cwd=ROOT,
        ) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                print(line, end="", flush=True, file=log)
    except FileNotFoundError:
        print(f"{command[0]} is not installed")
        return False
    return process.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--target", default="cuda", help="emulator:sm_90 rehearses")
    parser.add_argument("--suite", type=Path, default=ROOT / "benchmarks/suites/h100.json")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/latest")
    options, rest = parser.parse_known_args()
    options.out, options.suite = options.out.resolve(), options.suite.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    paths = [
        *SOURCES,
        unpack(options.wheels.resolve()),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    environment, failed = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}, []
    for step in options.steps:
        with (options.out / f"{step}.log").open("w") as log:
            passed = [run(command, log, environment) for command in commands(step, options, rest)]
        failed += [step] * (not all(passed))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
