"""Rehearsals at tiny sizes. They check what is reported, and never a speed."""

import importlib
import json
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest

from tests.making import ROOT, THOROUGH, conv, gemv, matmul, problem
from warptune_workers.devices import find_device


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, ROOT / script, *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def suite(folder, *workloads):
    (folder / "suite.json").write_text(json.dumps([each.to_json() for each in workloads]))
    return folder / "suite.json"


def test_the_cpu_benchmark_times_peers_limits_and_the_plain_product(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    path = suite(tmp_path, gemv(1, 32, 128, "float32", ("gptq", 32), bias=True, activation="relu"))
    saved = tmp_path / "results.json"
    table = run("benchmarks/kernels.py", path, "--target", "cpu", "--trials", 0, "-o", saved)
    report = json.loads(saved.read_text())
    (row,) = report["workloads"].values()
    assert (set(row["peers"]), row["failures"]) == ({"PyTorch int4", "ONNX Runtime"}, {})
    assert "oneDNN, dense weights" in row["unranked_peers"]
    speedup = min(row["peers"].values()) / row["latency_us"]
    assert report["geometric_mean"]["all"] == pytest.approx(speedup)
    assert f"| {speedup:.2f} | {row['latency_us'] / row['unfused_us']:.2f} |" in table
    assert row["floor_us"] > 0


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    # transformers imports a package that is called as benchmarks/kernels.py is.
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    yield importlib.import_module
    sys.modules.pop("kernels", None)


BEFORE, AFTER = {"residual": "before_activation"}, {"residual": "after_activation"}
REORDERED = {"format": "gptq", "group_size": 32, "act_order": True}
LAYERS = [
    conv(8, 16, 16, "float32", kernel=1, bias=True, activation="relu", alpha=2, **BEFORE),
    conv(8, 16, 16, "float32", groups=16, stride=2, padding=[0, 0, 1, 1], activation="relu6"),
    conv(6, 8, 16, "float32", groups=2, layout="nchw", activation="hardswish", **AFTER),
    conv(6, 8, 8, "float32", bias=True, **AFTER),
    matmul(5, 24, 16, batch=3, layout="tn", alpha=0.125, **AFTER),
    matmul(5, 24, 16, bias=True, activation="gelu_erf", constants=["b"], **BEFORE),
    gemv(2, 24, 16, "float32", bias=True, gated=True, activation="silu", **AFTER),
    gemv(2, 24, 16, "float32", layout="nn", activation="gelu", alpha=-3, **AFTER),
    matmul(5, 32, 96, quant=REORDERED, bias=True, gated=True, alpha=0.5, **AFTER),
]


@pytest.mark.parametrize("workload", LAYERS, ids=lambda each: each.describe())
def test_every_cpu_peer_computes_the_layer(benchmarks, workload):
    pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    peers, (inputs, expected) = benchmarks("peers"), problem(workload)
    for name, peer in peers.peers_for(workload, on_gpu=False).items():
        if name != "Inductor" or THOROUGH:  # it compiles the eager peer, for seconds
            function, tensors = peer.prepare(workload, inputs, "cpu")
            result = peers.as_array(workload, function(*tensors)).reshape(expected.shape)
            error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
            assert error <= peer.error_bound(workload), name


def test_a_row_that_is_left_out_is_listed_and_counts_in_no_mean(benchmarks):
    module, row = benchmarks("report"), {"workload": {"op": "gemv"}, "description": "a layer"}
    extras = [{"speedup": 2}, {"speedup": 8}, {"speedup": 0.1, "left_out": "slow peers"}]
    report = module.load_report(None, find_device("cpu"))
    report["workloads"] = {place: row | extra for place, extra in enumerate(extras)}
    module.summarise(report)
    table = module.markdown(report)
    assert "of 2 speedups is 4.00 (gemv 4.00), and the least is 2.00" in table
    assert "| 0.10 |" in table
    assert "left out of the mean: slow peers" in table


def test_tuning_goes_on_with_the_worst_speedup_and_leaves_failures_for_last(benchmarks):
    states = [
        {"failure": "a fault"},
        {"latency_us": 1, "speedup": 1.2},
        {"latency_us": 1, "speedup": 0.1, "trials": [{}]},
        {"latency_us": 1, "speedup": 0.6},
    ]
    workloads = [matmul(m, 8, 8) for m in range(1, 6)]
    rows = {workload.key: row for workload, row in zip(workloads, states, strict=False)}

    def order(trials):
        options = Namespace(trials=trials, peers_only=False)
        return [each.m for each in benchmarks("kernels").still_to_do(workloads, rows, options)]

    assert (order(trials=8), order(trials=0)) == ([4, 2, 5, 1], [5, 1])
