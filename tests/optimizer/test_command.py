"""`warptune optimize`: what it tunes, what it chooses, and what it refuses."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.optimizer.optimizing import (
    assert_agree,
    default_bundle,
    drawn,
    operators,
    optimize,
    signed,
)
from warptune.errors import InputError, WarptuneError
from warptune_service.importers.options import ModelOptions
from warptune_service.optimizer.optimizing import Optimizer
from warptune_service.optimizer.source import read_source


def command(*arguments):
    line = [sys.executable, "-m", "warptune_service", "optimize", *map(os.fspath, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


def files_in(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.fixture
def linear(graph):
    return graph("float[4,rows,16] x", "p = MatMul(x, w) y = Relu(p)", w=signed(16, 24))


def altered(old, new):
    """Gives default bundles, with one change to their C."""

    def bundle(workload):
        made = default_bundle(workload)
        assert any(old in data for data in made.files.values())
        return replace(made, files={name: x.replace(old, new) for name, x in made.files.items()})

    return bundle


def test_it_tunes_what_has_no_record_and_only_once(linear, tmp_path):
    options = linear, "-o", tmp_path / "a/b", "--dim", "rows=2", "--db", tmp_path / "db"
    untuned = json.loads(command(*options, "--time-limit", "0", "--json").stdout)
    assert [each["why_not"] for each in untuned["layers"]] == ["it has no record"]
    first, again = (command(*options, "--time-limit", "1", "--replace-all") for _ in range(2))
    assert "tuning on cpu" in first.stderr and "tuning" not in again.stderr
    assert "outputs differ by" in again.stdout
    assert files_in(tmp_path / "a/b") == ["libwarptune_ops.so", "model.onnx"]
    assert operators(tmp_path / "a/b/model.onnx")["ours.Product"] == 1
    assert_agree(linear, tmp_path / "a/b", drawn(x=(4, 2, 16)))


def test_a_slower_kernel_is_left_out(linear, tmp_path):
    sleeping = altered(
        b"wt_pool* wt_host) {", b"wt_pool* wt_host) { int usleep(unsigned); usleep(100000);"
    )
    optimizer = Optimizer(read_source(linear, ModelOptions(dim={"rows": 2}), None), None)
    bundles = {each: sleeping(each) for each in optimizer.workloads}
    report = optimizer.write(bundles, tmp_path / "fast", takes_slower=False, say=print)
    assert [x.why_not for _, _, x in report.layers] == ["ONNX Runtime's is faster"]
    assert operators(tmp_path / "fast/model.onnx") == {"MatMul": 1, "Relu": 1}


def test_a_wrong_kernel_is_left_out(linear):
    folder, report = optimize(linear, "rows=2", bundle=altered(b"vmaxps", b"vminps"))
    assert "differs from ONNX Runtime's" in report.layers[0][2].why_not
    assert operators(folder / "model.onnx") == {"MatMul": 1, "Relu": 1}


def test_nothing_is_written_if_the_outputs_differ(graph, tmp_path):
    """This model magnifies the last bits of its product."""
    body = "p = Gemm(x, w, b) q = Mul(p, huge) y = Sin(q)"
    path = graph("float[8,512] x", body, w=signed(512, 16), b=(16,), huge=1e9)
    with pytest.raises(WarptuneError, match=r"nothing was written.*y differs"):
        optimize(path)
    assert files_in(tmp_path) == ["model.onnx"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--target", "cuda"], "is for the CPU. On a GPU, use warptune.torch.optimize"),
        ([], "the model leaves rows open"),
        (["--dim", "rows=2", "-o", "."], "is the original model's own folder"),
    ],
)
def test_bad_options_are_refused(linear, tmp_path, arguments, cause):
    arguments = [tmp_path if each == "." else each for each in arguments]
    done = command(linear, "-o", tmp_path / "fast", *arguments)
    assert done.returncode == 2 and cause in done.stderr
    assert files_in(tmp_path) == ["model.onnx"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"z": np.zeros(1)}, "has no array named x; the model's inputs are x"),
        ({"x": np.zeros((4, 16))}, "x has 2 axes, and needs 3"),
        ({"x": np.zeros((4, 2, 15))}, "fails on in.npz"),
        ({"x": np.array([{}])}, "is not an .npz file of plain arrays"),
    ],
)
def test_a_bad_example_is_refused(linear, tmp_path, arrays, cause):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read_source(linear, ModelOptions(), tmp_path / "in.npz").check_that_it_runs()


def test_a_genai_folder_for_cuda_is_refused(tmp_path):
    decoder = {"filename": "model.onnx", "head_size": 8}
    decoder["session_options"] = {"provider_options": [{"cuda": {}}]}
    config = {"model": {"decoder": decoder, "context_length": 8, "vocab_size": 8}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="was built for cuda"):
        read_source(tmp_path, ModelOptions(), None)
