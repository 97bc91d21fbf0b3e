"""The replay benchmarks, on tables that the tests generate. These can fail on search quality."""

import gzip
import importlib
import itertools
import json
import math
import statistics
import sys
from random import Random

import pytest

from tests.making import ROOT
from warptune_compiler.space import ESTIMATE
from warptune_tuner import device_model, search

HEADER = "m,n,k,dtype,layout,tile_m,tile_n,tile_k,stages,warps,time_us,cublas_us"
TILES = list(itertools.product((32, 64, 128), (32, 64, 128), (32, 64), (3,), (4,)))


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def run(benchmark_module, monkeypatch, capsys):
    def main(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--json"])
        benchmark_module(name).main()
        return json.loads(capsys.readouterr().out)

    return main


def tiled_kernel(path):
    """Some 5,000 rows, where the best sizes depend on each other and large tiles fail."""
    rng, rows = Random(0), ["x,y,tile_x,tile_y,unroll,shared,time_ms"]
    sizes = (1, 2, 3, 4, 6, 8)
    for row in itertools.product((8, 16, 32, 48, 64, 128), sizes, sizes, sizes, (1, 2), (0, 1)):
        x, y, tile_x, tile_y, unroll, shared = row
        misfit = math.hypot(math.log(x * y / 128), math.log(tile_x * tile_y / 8), math.log(x / 32))
        time = (1 + misfit + 0.3 * (shared == 0) + 0.2 * (unroll == 1)) * rng.uniform(1, 1.02)
        rows.append(",".join(map(str, (*row, "" if tile_x * tile_y > 36 else time))))
    path.write_text("\n".join(rows))
    return path


def matmuls(path, count, seed):
    """The best tile_m goes by the layout, and tile_n by k's alignment, which distance ignores."""
    rng, rows = Random(seed), [HEADER]
    for _ in range(count):
        m, n, k = (128 * rng.randint(8, 40) for _ in range(3))
        layout = rng.choice(("nn", "nt"))
        best = (32 if layout == "nn" else 128, 32 if k % 256 else 128, 64)
        for tile in TILES:
            misfit = sum(abs(math.log2(a / b)) for a, b in zip(tile, best, strict=False))
            time = m * n * k / 1e8 * (1 + 0.25 * misfit)
            rows.append(",".join(map(str, (m, n, k, "float16", layout, *tile, time, 1))))
    path.write_text("\n".join(rows))
    return path


def test_the_search_is_far_ahead_of_a_random_choice(benchmark_module, tmp_path, monkeypatch):
    replay = benchmark_module("replay")
    table = replay.read_space(tiled_kernel(tmp_path / "table.csv"))

    def after_80():
        runs = (replay.tuner(table, seed, 80) for seed in range(3))
        return statistics.fmean(replay.quality(table, times, [80])[0] for times in runs)

    assert after_80() > 0.93
    # The same check fails once proposals are random.
    monkeypatch.setattr(search, "evolve", lambda genes, *rest: {})
    rng = Random(0)
    monkeypatch.setattr(
        search, "choose", lambda _, __, ___, genes, *rest: iter(lambda: genes.random(rng), None)
    )
    assert after_80() < 0.88


def test_a_small_table_is_used_up_by_every_method(run, tmp_path):
    rows = [
        f"{x},{kind},{'' if x == 3 else 1 + abs(x - 7) + len(kind)}"
        for x in range(1, 12)
        for kind in ("a", "bb")
        if (x, kind) != (5, "a")
    ]
    (tmp_path / "table.csv").write_text("\n".join(["x,kind,time_ms", *rows]))
    report = run("replay", tmp_path / "table.csv", "--seeds", 1)
    assert report["mean"] == report["random"] == report["evolution"]
    assert report["mean"] == {"50": 1, "100": 1, "200": 1}


def test_the_device_model_makes_the_first_pick(run, tmp_path, monkeypatch):
    tables = matmuls(tmp_path / "history.csv", 60, 0), matmuls(tmp_path / "new.csv", 20, 1)
    report = run("replay", "--history", *tables)
    assert list(report["mean"]) == list(report["p5"]) == ["1", "3", "5"]
    assert report["mean"]["1"] > 0.97
    assert report["p5"]["3"] == 1
    assert report["random"]["1"] < 0.7
    monkeypatch.setattr(device_model, "learn", lambda searches: None)
    assert run("replay", "--history", *tables)["mean"]["1"] < 0.9


def test_a_table_reads_the_same_as_a_spreadsheet_saves_it(benchmark_module, tmp_path):
    measured = benchmark_module("measured")
    clean = matmuls(tmp_path / "clean.csv", 2, 0)
    lines = [", ".join(reversed(line.split(","))) for line in clean.read_text().splitlines()]
    saved = tmp_path / "saved.csv.gz"
    saved.write_bytes(gzip.compress("\r\n".join([*lines, ",,,", ""]).encode("utf-8-sig")))
    target = measured.cuda_target("sm_90")
    first, second = (
        [(table.workload, table.times) for table in measured.read_matmuls(path, target)]
        for path in (clean, saved)
    )
    assert first == second
    assert len(first) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("m,n,k\n1,2,3", "no column dtype"),
        (f"{HEADER}\n8,8,8,float16,nn,16,16,16,2,4,-1,1", "a time of -1"),
        (f"{HEADER}\n8,8,8,float16,nn,0,16,16,2,4,1,1", "tile_m is '0'"),
        (f"{HEADER}\n8,8,8,float16,nn,16,16,16,2,4,,1", "no row has a time"),
        (f"{HEADER}\n8,8,8,float16,xy,16,16,16,2,4,1,1", "layout"),
        (f"{HEADER}\n8,8,8", "more or fewer columns"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(run, tmp_path, capsys, text, cause):
    (path := tmp_path / "bad.csv").write_text(text)
    with pytest.raises(SystemExit):
        run("replay", "--history", path, path)
    assert cause in capsys.readouterr().err


def test_fitting_recovers_a_slower_card(run, benchmark_module, tmp_path):
    measured, estimate = benchmark_module("measured"), benchmark_module("estimate")
    target = measured.cuda_target("sm_90")
    path, rows = matmuls(tmp_path / "table.csv", 8, 0), [HEADER]
    with estimate.using(estimate.cost.RATES[80]):
        for table in measured.read_matmuls(path, target):
            shape = [getattr(table.workload, name) for name in measured.WORKLOAD_COLUMNS]
            for tile in TILES:
                time = table.features(table.config(tile))[ESTIMATE] + 3
                rows.append(",".join(map(str, (*shape, *tile, time, 1))))
    path.write_text("\n".join(rows))
    assert run("estimate", path)["large_median_error"] > 0.2
    assert run("estimate", path, "--fit")["large_median_error"] < 0.1
