"""Everything that needs a GPU, in one command and under one deadline, the most valuable first.

It runs from a checkout, with no network and nothing installed: what the host lacks is unpacked
from the folder that offline_wheels.sh filled. A second call goes on from what the first left in
--out. Other options go to benchmarks/kernels.py.

It ends with status 0 if every step passed, 1 if one failed, 2 if it could not start, and 3 if
nothing failed but work is left for another call.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = (".", "compiler", "tuner", "workers", "service", "migrations", "emulator", "scripts")

# In order, each with the share of the deadline that it may always take, if that much is left.
STEPS = {"smoke": 0.15, "defaults": 0.6, "tuning": 0.4, "tests": 0.25, "sanitizer": 0.25}
STEPS["models"] = 0.0  # it has only what the others leave, so it runs in a later call
PASSED, UNFINISHED, FAILED = "passed", "unfinished", "failed"

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
SANITIZER_FLAGS = (
    "--error-exitcode=1",
    "--report-api-errors=no",  # cuda-bindings probes for symbols that a driver may lack
    "--launch-timeout=0",  # compiling comes before the first CUDA call
    "--padding=32",  # so that a stray access cannot land in the next allocation
)
_NAMES_GPU_TESTS = re.compile(r"mark\.gpu\b|import[^\"]*?\b(GPU|CUDA_TARGETS|TARGETS)\b")
_MODELS = ("resnet-50", "minilm-128", "smollm2-decoding")
_NO_TESTS = 5  # pytest's exit status
_LEAST_STEP_S = 5
_CLOSING_S = 3  # kept back for the table
_ROW_LIMIT_S, _PEER_LIMIT_S, _MODEL_LIMIT_S = 30, 60, 30


class Run:
    """The steps. Each is a method that takes the time when it must end, and gives an outcome."""

    def __init__(self, options, benchmark_options, environment):
        self.options, self.benchmark_options = options, benchmark_options
        self.environment, self.emulated = environment, options.target.startswith("emulator")
        self.results, self.log = options.out / "results.json", options.out / "run.log"
        self.passed_checks = options.out / "passed_checks.txt"
        self.passed_tests = options.out / "passed_tests.txt"

    def smoke(self, end):
        return self._check("smoke", [*self._samples(), "--smoke"], end)

    def defaults(self, end):
        return self._benchmark(end, "--trials", 0)

    def tuning(self, end):
        return self._benchmark(end)

    def tests(self, end):
        chosen = ["-m", "gpu", "-n", "auto", "--dist", "worksteal"]
        if self.emulated:
            chosen = ["-k", "test_calls"]
        resumed = ["-p", "resume_pytest", f"--passed={self.passed_tests}"]
        files = self.options.tests or gpu_test_files()
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *chosen, *resumed, *files]
        status = self._execute(command, end)
        if status in (0, _NO_TESTS):
            if self.passed_tests.read_text():
                return PASSED
            self.say("error: every test was skipped")
        return UNFINISHED if status is None else FAILED

    def sanitizer(self, end):
        if self.emulated:  # the emulator makes the same checks itself
            return self._check("sanitizer", self._samples(), end)
        program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        outcomes = [
            self._check(tool, [program, "--tool", tool, *SANITIZER_FLAGS, *self._samples()], end)
            for tool in SANITIZER_TOOLS
        ]
        return worst(outcomes)

    def models(self, end):
        command = [sys.executable, ROOT / "benchmarks/models.py", "--device", "cuda"]
        # There is no network to fetch checkpoints from, and no time for the `generate` cases.
        command += ["--random-weights", "--only", *_MODELS]
        return self._check("models", [*command, "--time-limit", _MODEL_LIMIT_S], end)

    def print_table(self, end):
        if self.results.exists():
            self._execute([sys.executable, ROOT / "benchmarks/report.py", self.results], end)

    def say(self, line):
        print(line, flush=True)
        with self.log.open("a") as log:
            print(line, file=log)

    def _samples(self):
        script, options = ROOT / "scripts/run_samples.py", self.options
        return [sys.executable, script, options.target, "--samples", options.samples]

    def _check(self, name, command, end):
        """Run a command, unless an earlier call saw it pass."""
        line = f"{name} on {self.options.target}\n"
        self.passed_checks.touch()
        if line in self.passed_checks.read_text():
            return PASSED
        status = self._execute(command, end)
        if status != 0:
            return UNFINISHED if status is None else FAILED
        with self.passed_checks.open("a") as file:
            file.write(line)
        return PASSED

    def _benchmark(self, end, *last):
        seconds = end - time.monotonic()
        command = [
            *(sys.executable, ROOT / "benchmarks/kernels.py", self.options.suite),
            *("--target", self.options.target, "--subset", "all", "--output", self.results),
            *("--time-limit", max(1, seconds - _LEAST_STEP_S)),
            *("--row-limit", _ROW_LIMIT_S, "--peer-limit", _PEER_LIMIT_S, "--no-table"),
            *self.benchmark_options,
            *last,
        ]
        status = self._execute(command, end)
        if status != 0:
            return UNFINISHED if status is None else FAILED
        return UNFINISHED if json.loads(self.results.read_text())["workloads_left"] else PASSED

    def _execute(self, command, end):
        """The exit status, or None if it was stopped at `end`. Its output is shown as it comes."""
        if time.monotonic() >= end:
            return None
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env=self.environment,
                cwd=ROOT,
                start_new_session=True,
            )
        except FileNotFoundError:
            self.say(f"error: {command[0]} is not installed")
            return 127
        copier = threading.Thread(target=self._copy, args=(process.stdout,), daemon=True)
        copier.start()
        try:
            return process.wait(end - time.monotonic())
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers' children end with it
            copier.join(1)  # not for ever: a process stuck in the driver outlasts a kill

    def _copy(self, output):
        for line in output:
            self.say(line.rstrip("\n"))


def worst(outcomes):
    return max(outcomes, key=(PASSED, UNFINISHED, FAILED).index)


def gpu_test_files():
    """Only those that may hold a `gpu` test, since others import what the host lacks."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [each for each in files if _NAMES_GPU_TESTS.search(each.read_text())]


def step_limit_s(step, later, deadline_s, left_s):
    """Its own share, or more if the later steps leave more."""
    spare_s = left_s - deadline_s * sum(STEPS[each] for each in later)
    return min(left_s, max(STEPS[step] * deadline_s, spare_s))


def unpack(wheels, folder):
    for wheel in sorted(wheels.glob("*.whl")):
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        except zipfile.BadZipFile:
            refuse(f"{wheel} is damaged")
    sys.path.insert(0, folder)
    needed = map(str.split, (ROOT / "scripts/offline_wheels.txt").read_text().splitlines())
    if missing := [name for name, module in needed if not find_spec(module)]:
        refuse(f"neither this Python nor {wheels} has {', '.join(missing)}")


def refuse(problem):
    advice = "Run scripts/offline_wheels.sh where there is a network, and bring its folder."
    print(f"error: {problem}. {advice}", file=sys.stderr)
    sys.exit(2)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add, suites = parser.add_argument, ROOT / "benchmarks/suites"

    def path(text):
        return Path(text).resolve()

    add("--deadline", type=float, default=570, help="seconds for the whole run")
    add(
        "--steps",
        nargs="+",
        choices=[*STEPS, "benchmark"],
        default=list(STEPS),
        help="benchmark stands for defaults and tuning",
    )
    add("--target", default="cuda", help="emulator:sm_90 rehearses")
    add("--suite", type=path, default=suites / "h100.json")
    add("--samples", type=path, default=suites / "samples.json", help="for smoke and sanitizer")
    add("--tests", type=path, nargs="+", help="test files; by default all with gpu tests")
    add("--wheels", type=path, default=ROOT / "wheels")
    add("--out", type=path, default=ROOT / "benchmarks/results/latest")
    options, rest = parser.parse_known_args()
    if "benchmark" in options.steps:
        options.steps += ["defaults", "tuning"]
    if options.target.startswith("emulator"):  # PyTorch cannot run on it
        options.steps = [step for step in options.steps if step != "models"]
    options.steps = [step for step in STEPS if step in options.steps]
    return options, rest


def run_steps(run, steps, deadline_s, end):
    outcomes = dict.fromkeys(steps, UNFINISHED)
    for i, step in enumerate(steps):
        start = time.monotonic()
        limit_s = step_limit_s(step, steps[i + 1 :], deadline_s, end - start)
        if limit_s >= _LEAST_STEP_S:
            run.say(f"== {step}, for at most {limit_s:.0f} s")
            outcomes[step] = getattr(run, step)(start + limit_s)
            run.say(f"== {step}: {outcomes[step]} after {time.monotonic() - start:.0f} s")
    return outcomes


def main():
    start = time.monotonic()
    options, rest = parse_options()
    end = start + options.deadline
    with tempfile.TemporaryDirectory(prefix="warptune-wheels-") as unpacked:
        unpack(options.wheels, unpacked)
        paths = [*(str(ROOT / each) for each in SOURCES), unpacked, os.environ.get("PYTHONPATH")]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        environment["PYTHONUNBUFFERED"] = "1"
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each child would compile it all again
        options.out.mkdir(parents=True, exist_ok=True)
        run = Run(options, rest, environment)
        outcomes = run_steps(run, options.steps, options.deadline, end - _CLOSING_S)
        run.print_table(end)
    run.say(", ".join(f"{step} {outcome}" for step, outcome in outcomes.items()))
    if UNFINISHED in outcomes.values():
        run.say(f"To go on, call this again with the files in {options.out}.")
    sys.exit({PASSED: 0, FAILED: 1, UNFINISHED: 3}[worst(outcomes.values())])


if __name__ == "__main__":
    main()
