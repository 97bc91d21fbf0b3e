"""The GPU host's script, rehearsed on the emulator with faults planted in its surroundings."""

import json
import os
import re
import runpy
import subprocess
import sys
import zipfile

import pytest

from tests.making import ROOT, SUITES, gemv, matmul
from warptune import read_workloads
from warptune_compiler.build import functions
from warptune_compiler.codegen.cuda import cuda_source
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.cuda.catalogue import TEMPLATES
from warptune_compiler.templates.registry import search_space, templates

SCRIPT = ROOT / "scripts/on_gpu.py"
FAULTING, INT4, PLAIN = matmul(8, 8, 777), gemv(2, 32, 128, quant=("gptq", 32)), matmul(8, 8, 8)

# Every process reads this as it starts. It makes the kernels whose k is 777 write to address 8.
FAULTING_KERNELS = """
import importlib.machinery, re, sys

class Saboteur:
    def find_spec(self, name, path, target=None):
        if name != "warptune_compiler.codegen.cuda":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), sabotage(module))
        return spec

def sabotage(module):
    honest = module.cuda_source
    def cuda_source(*arguments):
        source = honest(*arguments)
        stray = r"\\g<0> *(volatile int*)8 = 0;"
        return re.sub(r"__global__[^{]*{", stray, source) if "777" in source else source
    module.cuda_source = cuda_source

sys.meta_path.insert(0, Saboteur())
"""
HANG = "import time; time.sleep(10**6)"


class Host:
    """Calls the script with a folder of planted modules on its path."""

    def __init__(self, folder):
        self.folder, self.planted, self.out = folder, folder / "planted", folder / "out"
        self.planted.mkdir()

    def plant(self, module, source):
        (self.planted / f"{module}.py").write_text(source)

    def file(self, name, *workloads):
        (self.folder / name).write_text(json.dumps([each.to_json() for each in workloads]))
        return self.folder / name

    def call(self, *arguments, status, python=(sys.executable,), **variables):
        fixed = ["--target", "emulator:sm_90", "--out", self.out, "--wheels", self.folder]
        done = subprocess.run(
            [*python, SCRIPT, *map(str, [*fixed, *arguments])],
            env={**os.environ, "PYTHONPATH": str(self.planted), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def rows(self):
        rows = json.loads((self.out / "results.json").read_text())["workloads"].values()
        return sorted(rows, key=lambda row: row["place"])


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_the_samples_reach_every_template():
    target = parse_target("sm_90")
    samples = read_workloads(SUITES / "samples.json")
    assert {type(each) for w in samples for each in templates(w, target)} == set(TEMPLATES)


def instructions(workload, target, schedule):
    """The PTX that a kernel spells out, whatever the sizes and types of its operands."""
    ((_, function),) = functions(workload, target, schedule)
    statements = re.findall(r'asm(?: volatile)?\(\s*"(.*?)"', cuda_source(lower(function, target)))
    opcodes = re.findall(r"(?:^|[;{:] )([a-z]\w*\.[\w.:]+)", "; ".join(statements))
    return {re.sub(r"\.(m\d+n\d+k\d+|[vx]\d|b?f16(x2)?)\b", "", each) for each in opcodes}


def test_the_samples_reach_every_instruction_of_a_default():
    target, script = parse_target("sm_90"), runpy.run_path(ROOT / "scripts/run_samples.py")
    small = script["small"](target)
    reached = {
        instruction
        for workload in read_workloads(script["SAMPLES"])
        for schedule in script["schedules"](workload, small)
        for instruction in instructions(workload, small, schedule)
    }
    for part in ("multicast::cluster", "im2col", "bar.arrive"):  # the last is ping-pong's
        assert any(part in instruction for instruction in reached)
    for suite in ("h100.json", "gpu_other.json"):
        for workload in read_workloads(SUITES / suite):
            used = instructions(workload, target, search_space(workload, target).default)
            assert used <= reached, workload.describe()


def test_a_fault_costs_one_row_a_hanging_peer_one_cell_and_a_second_call_goes_on(host):
    pytest.importorskip("torch")
    host.plant("sitecustomize", FAULTING_KERNELS)
    host.plant("vllm", HANG)
    suite = host.file("suite.json", FAULTING, INT4)
    options = ["--suite", suite, "--peer-limit", 5, "--trials", 2]
    samples = host.file("samples.json", FAULTING, PLAIN)
    printed = host.call("--steps", "defaults", "smoke", "--samples", samples, *options, status=1)
    assert "x777 nt float32, matmul_simt: fault" in printed
    assert "x8 nt float32, matmul_simt: right" in printed
    assert printed.endswith("smoke failed, defaults failed\n")
    faulted, int4 = host.rows()
    assert "ILLEGAL_ADDRESS" in faulted["failure"]
    assert int4["failures"] == {"Marlin": "still running after 5 s"}
    assert set(int4["peer_errors"]) == {"PyTorch int4", "cuBLAS, dense weights"}

    host.plant("sitecustomize", "")
    printed = host.call("--steps", "benchmark", *options, "--subset", 0, status=0)
    assert "emulated: these are not times" in printed
    mended, same = host.rows()
    assert same == int4
    assert (len(mended["trials"]), "failure" in mended) == (2, False)


def test_a_failing_set_up_fails_each_step_with_its_cause(host):
    suite = host.file("suite.json", PLAIN)
    printed = host.call(
        *("--steps", "smoke", "defaults", "--suite", suite, "--samples", suite),
        status=1,
        CXX="no-such-compiler",
        WARPTUNE_EMULATOR_CACHE=str(host.folder / "cache"),
    )
    smoke, defaults = printed.split("== defaults, for")
    assert "no C++ compiler" in smoke
    assert "no C++ compiler" in defaults
    assert printed.endswith("smoke failed, defaults failed\n")


def test_a_step_in_which_every_peer_failed_fails(host):
    host.plant("torch", "raise ImportError('libcudnn is missing')")
    printed = host.call("--steps", "defaults", "--suite", host.file("suite.json", PLAIN), status=1)
    assert "cuBLAS failed: ImportError: libcudnn is missing" in printed
    assert "every peer failed" in printed


def test_the_deadline_stops_a_hanging_step_and_keeps_the_tests_that_passed(host):
    host.plant("test_calls", f"def test_first(): pass\ndef test_second(): {HANG}")
    options = ["--steps", "tests", "sanitizer", "--tests", host.planted / "test_calls.py"]
    printed = host.call(*options, "--deadline", 12, status=3, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "tests unfinished, sanitizer unfinished" in printed

    host.plant("test_calls", "def test_first(): assert False\ndef test_second(): pass")
    printed = host.call(*options, "--samples", host.file("samples.json", PLAIN), status=0)
    assert "1 passed" in printed
    assert printed.count("matmul_simt: right") == 1


def test_a_step_in_which_every_test_was_skipped_fails(host):
    host.plant("test_calls", "import pytest\ndef test_it(): pytest.skip('no GPU')")
    printed = host.call("--steps", "tests", "--tests", host.planted / "test_calls.py", status=1)
    assert "every test was skipped" in printed


def test_missing_wheels_are_named_at_once_and_none_is_unpacked_in_place(host):
    with zipfile.ZipFile(host.folder / "alembic-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("alembic/__init__.py", "")
    before = set(host.folder.rglob("*"))
    printed = host.call(status=2, python=(sys.executable, "-S"))
    assert "has annotated-types, mako, nvidia-ml-py, pydantic" in printed
    assert "scripts/offline_wheels.sh" in printed
    assert set(host.folder.rglob("*")) == before
