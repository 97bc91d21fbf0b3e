"""How many threads a CPU kernel runs is settled at the call.

OpenMP keeps the threads that it starts, so each case counts those of a fresh process.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.making import ROOT, assert_close, matmul, problem
from tests.needs import require
from warptune.internal.bundle import Bundle
from warptune.internal.cpu import load_library
from warptune.internal.export import export_c
from warptune.internal.host import can_run, host_cpu
from warptune.internal.plan import evaluate
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target

two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
WORKLOAD = matmul(64, 96, 32)
STORED = ROOT / "tests" / "fixtures" / "cpu_fixed_threads.wtk"  # of WORKLOAD, on two threads

CALLER = """
import os, sys, threading, numpy as np, warptune
kernel = warptune.load(sys.argv[1])
a, b = np.ones((64, 32), "float32"), np.ones((96, 32), "float32")
{setting}
def count():
    before, out = len(os.listdir("/proc/self/task")), np.empty((64, 96), "float32")
    for _ in range(2):  # the second call is made in C
        out[:] = 0
        assert (kernel(a=a, b=b, out=out) == 32).all()
    print(1 + len(os.listdir("/proc/self/task")) - before)
threading.Thread(target=count).start()
"""
MAIN = r"""
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include "k.h"

int main(int count, char** words) {
  static float a[64 * 32], b[96 * 32], out[64 * 96];
  cpu_set_t one = {0};
  CPU_SET(sched_getcpu(), &one);
  if (count > 1) sched_setaffinity(0, sizeof one, &one);
  for (int i = 0; i < 96 * 32; ++i) a[i % (64 * 32)] = b[i] = 1;
  const size_t size = warptune_k_workspace_bytes();
  if (warptune_k(a, b, out, malloc(size), size, 0)) return 1;
  for (int i = 0; i < 64 * 96; ++i) if (out[i] != 32) return 2;
  return system("ls /proc/$PPID/task | wc -l");
}
"""
PIN = "os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})"


def built(threads, balanced):
    knobs = {"block_m": 16, "block_n": 32, "pack_a": True, "pack_b": "block"}
    schedule = Schedule("cpu_matmul", {**knobs, "threads": threads, "balanced": balanced})
    return build(WORKLOAD, parse_target({"kind": "cpu", "threads": threads}), schedule)


@pytest.fixture(scope="module", params=["built", "stored"])
def path(request, tmp_path_factory):
    if request.param == "stored":
        require(can_run("sse2"), "an x86 CPU")
        return STORED
    path = tmp_path_factory.mktemp("threads") / "k.wtk"
    path.write_bytes(built(2, balanced=False).to_bytes())
    return path


def threads_of(command, omp_num_threads):
    environment = {**os.environ, "OMP_NUM_THREADS": str(omp_num_threads)}
    return int(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@two_cores
@pytest.mark.parametrize(
    ("omp_num_threads", "setting", "threads"), [(8, "", 2), (1, "", 1), (2, PIN, 1)]
)
def test_a_loaded_kernel_obeys_the_process(path, omp_num_threads, setting, threads):
    command = [sys.executable, "-c", CALLER.format(setting=setting), path]
    assert threads_of(command, omp_num_threads) == threads


@two_cores
def test_a_loaded_kernel_obeys_pytorch_in_every_thread(path):
    require(importlib.util.find_spec("torch"), "PyTorch")
    script = CALLER.format(setting="import torch; torch.set_num_threads(1)")
    assert threads_of([sys.executable, "-c", script, path], 2) == 1


@two_cores
def test_exported_c_obeys_the_process(path, tmp_path):
    for name, text in {**export_c(Bundle.read(path), "k"), "main.c": MAIN}.items():
        (tmp_path / name).write_text(text)
    subprocess.run(["cc", "-fopenmp", "k.c", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    main = tmp_path / "main"
    assert [threads_of([main], 8), threads_of([main], 1), threads_of([main, "pin"], 2)] == [2, 1, 1]


Share = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, Share, ctypes.c_void_p, ctypes.c_int64)


class Pool(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_int64), ("run", Run))


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(("offered", "used"), [(3, 3), (9, 5)])
def test_a_hosts_pool_runs_the_blocks(offered, used, balanced):
    bundle, (inputs, expected) = built(5, balanced), problem(WORKLOAD)
    (plan,) = bundle.manifest.plans
    (launch,) = plan.launches
    tensors = {**inputs, "out": np.full(expected.shape, np.nan, np.float32)}
    tensors |= {each.name: np.empty(evaluate(each.bytes, {}), np.uint8) for each in plan.workspace}
    words = np.array([tensors[each.name].ctypes.data for each in launch.arguments])
    counts = []

    def run_backwards(pool, share, state, count):
        counts.append(count)
        for i in reversed(range(count)):
            share(state, i)

    entry = load_library(bundle.files["kernel.so"])[f"{launch.kernel}_on"]
    entry(words.ctypes, ctypes.byref(Pool(offered, Run(run_backwards))))
    assert counts == [used]
    assert_close(tensors["out"], expected, WORKLOAD)


@pytest.mark.parametrize(
    ("value", "is_one"), [("1", True), (" 1,4", True), ("999", False), ("x", False)]
)
def test_kernels_are_tuned_for_the_threads_that_they_will_get(monkeypatch, value, is_one):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = host_cpu.__wrapped__().threads
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert host_cpu.__wrapped__().threads == (1 if is_one else cores)
