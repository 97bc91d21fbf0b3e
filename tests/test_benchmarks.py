"""Rehearsals at tiny sizes. They check what is reported, and never a speed."""

import json
import subprocess
import sys

import pytest

from tests.making import ROOT, conv, gemv, matmul


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, ROOT / script, *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def suite(folder, *workloads):
    (folder / "suite.json").write_text(json.dumps([each.to_json() for each in workloads]))
    return folder / "suite.json"


def test_the_gpu_benchmark_saves_resumes_and_outlives_its_peers(tmp_path):
    pytest.importorskip("torch")
    path = suite(
        tmp_path,
        matmul(64, 64, 64, "float16", bias=True, activation="gelu"),
        gemv(2, 32, 128, quant=("gptq", 32)),
    )
    options = [path, "--target", "emulator:sm_90", "--trials", 2, "-o", tmp_path / "results.json"]
    (first,) = json.loads(run("benchmarks/kernels.py", *options, "--subset", "0", "--json"))[
        "workloads"
    ].values()
    assert "emulated: these are not times" in run("benchmarks/kernels.py", *options)
    matmul_row, int4_row = json.loads((tmp_path / "results.json").read_text())["workloads"].values()
    assert matmul_row == first
    assert (len(int4_row["trials"]), int4_row["peers"]) == (2, {})
    assert "right on the CPU" in int4_row["failures"]["PyTorch int4 (bfloat16)"]
    assert "right on the CPU" in first["failures"]["cuBLASLt fused"]


def test_the_cpu_benchmark_times_peers_and_limits(tmp_path):
    pytest.importorskip("torch")
    path = suite(tmp_path, conv(8, 16, 16, "float32", bias=True, activation="relu"))
    report = json.loads(
        run("benchmarks/kernels.py", path, "--target", "cpu", "--trials", 2, "--json")
    )
    (row,) = report["workloads"].values()
    assert set(row["peers"]) == {"PyTorch", "oneDNN prepacked"}
    assert report["geometric_mean"]["all"] == pytest.approx(
        min(row["peers"].values()) / row["latency_us"]
    )
    assert row["floor_us"] > 0


def test_replay_reads_any_table_and_finds_a_small_ones_optimum(tmp_path):
    rows = [
        f"{x},{kind},{'' if x == 3 else 1 + abs(x - 7) + len(kind)}"
        for x in range(1, 12)
        for kind in ("a", "bb")
        if (x, kind) != (5, "a")
    ]
    (tmp_path / "table.csv").write_text("\n".join(["x,kind,time_ms", *rows]))
    report = json.loads(run("benchmarks/replay.py", tmp_path / "table.csv", "--seeds", 1, "--json"))
    assert (
        report["mean"] == report["random"] == report["evolution"] == {"50": 1, "100": 1, "200": 1}
    )
